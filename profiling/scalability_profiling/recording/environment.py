"""The hardware and software that a rank runs on."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import socket
import sys
from pathlib import Path
from typing import Any

from scalability_profiling.device import cuda
from scalability_profiling.launcher import initialised_distributed
from scalability_profiling.shared.processes import usable_cores
from scalability_profiling.shared.schema import encode_members


def describe_environment() -> dict[str, Any]:
    """Return the host's CPU, the software versions and torch's settings, as facts for the spool."""
    from importlib import metadata

    versions = {"python": platform.python_version()}
    with contextlib.suppress(metadata.PackageNotFoundError):
        versions["scalability_report"] = metadata.version("scalability-report")
    facts: dict[str, Any] = {
        "cpu_model": _cpu_model(),
        "cpu_cores": usable_cores(),
        "host": socket.gethostname(),
        "versions": versions,
    }
    if hasattr(os, "sched_getaffinity"):
        facts["cpu_set"] = encode_members(sorted(os.sched_getaffinity(0)))
    if torch := sys.modules.get("torch"):
        facts["threads"] = torch.get_num_threads()
        builds = {"torch": torch.__version__, "cuda": torch.version.cuda, "rocm": torch.version.hip}
        versions.update({name: str(version) for name, version in builds.items() if version})
        if dist := initialised_distributed():
            facts["backend"] = str(dist.get_backend())
            if "nccl" in facts["backend"]:
                versions["nccl"] = cuda.nccl_version()
    return facts


def _cpu_model() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as file:
        if match := re.search(r"^model name\s*:\s*(.+)$", file.read(4096), re.MULTILINE):
            return match[1]
    return platform.machine()
