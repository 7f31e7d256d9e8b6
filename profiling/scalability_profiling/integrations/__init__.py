"""Recording of loops that do not call a `Recorder`: frameworks, and unmodified scripts."""
