"""Reduce a PyTorch profiler trace to where its time went."""
