"""Megatron's straggler detector, for any PyTorch job."""

from scalability_profiling.straggler.arguments import add_straggler_args, configure_from_args
from scalability_profiling.straggler.detector import StragglerDetector
from scalability_profiling.straggler.report import StragglerReport

__all__ = ["StragglerDetector", "StragglerReport", "add_straggler_args", "configure_from_args"]
