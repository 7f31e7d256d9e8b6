"""Readers that turn each kind of input into the records of `model`."""
