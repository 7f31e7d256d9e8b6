"""Read a table of numbers, as people save it."""
