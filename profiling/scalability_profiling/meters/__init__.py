"""Meters of energy and other readings: NVIDIA and AMD GPUs, and CPU packages."""
