"""Open the meter for this node's GPUs."""

from __future__ import annotations

import contextlib
import sys

from scalability_profiling.errors import ScalabilityError
from scalability_profiling.meters.amd import AmdMeter
from scalability_profiling.meters.base import Meter
from scalability_profiling.meters.nvml import NvmlMeter


def open_gpu_meter() -> Meter:
    """Open the meter of the vendor that torch was built for or, without one, whichever works."""
    version = getattr(sys.modules.get("torch"), "version", None)
    if getattr(version, "hip", None):
        return AmdMeter()
    try:
        return NvmlMeter()
    except ScalabilityError:
        if not getattr(version, "cuda", None):
            with contextlib.suppress(ScalabilityError):
                return AmdMeter()
        raise
