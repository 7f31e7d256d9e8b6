"""Record training that does not call a `Recorder`: frameworks, and unmodified scripts."""
