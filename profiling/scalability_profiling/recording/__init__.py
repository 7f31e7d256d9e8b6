"""The parts behind `Recorder`. Nothing here may raise into, block or change the training."""
