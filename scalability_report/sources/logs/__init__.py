"""Read the output of training programs. A format is a description over the shared scanner."""
