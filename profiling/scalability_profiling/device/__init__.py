"""The only code in a rank that touches `torch.cuda`.

Two rules hold throughout. Nothing here creates a CUDA context: a device is used only once the
script holds memory on it, and the current device is never assumed to be the right one. And nothing
waits for a device while an exception unwinds, since the device may be stuck in a collective whose
peer is gone.
"""
