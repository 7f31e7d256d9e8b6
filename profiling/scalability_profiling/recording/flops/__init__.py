"""Count the FLOPs of a real step, without changing what it computes."""
