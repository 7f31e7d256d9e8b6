"""A load, and the limits that keep it from ending the job that it should only slow."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from scalability_profiling.errors import InputError
from scalability_profiling.shared.processes import usable_cores
from scalability_profiling.shared.wording import byte_size, counted

CPU = "cpu"
MAX_DURATION_S = 86_400
MAX_CPU_WORKERS, MAX_GPU_WORKERS = 256, 16
MIN_MATRIX_SIZE, MAX_MATRIX_SIZE = 16, 32_768
#: The rows of the matrices, unless --matrix-size is given.
_CPU_MATRIX_SIZE, _GPU_MATRIX_SIZE = 512, 4096
#: What a worker takes before any matrix: on the host with numpy or torch, and as a CUDA context.
NUMPY_BYTES, TORCH_BYTES, CONTEXT_BYTES = 40 * 2**20, 2**30, 600 * 2**20


@dataclass(frozen=True)
class Load:
    """Workers that multiply square matrices of `matrix_size` rows on one device."""

    #: CPU, or a CUDA index.
    device: str
    duration_s: float
    workers: int
    matrix_size: int

    @property
    def matrix_bytes(self) -> int:
        """The memory for a worker's two factors and their product, in single precision."""
        return 3 * 4 * self.matrix_size**2


def plan_load(device: str, duration_s: float, workers: int | None, matrix_size: int | None) -> Load:
    """Return the load that the options describe, with defaults for those that are None.

    Raises InputError if an option is out of range, or the host has too little free memory.
    """
    device = device.strip().lower().removeprefix("cuda:")
    on_cpu = device == CPU
    if not on_cpu and not re.fullmatch(r"[0-9]{1,3}", device):
        raise InputError(f"--device must be a GPU's index or cpu, not {device!r:.60}.")
    if not 0 < duration_s <= MAX_DURATION_S:
        raise InputError(
            f"--duration must be above 0 and at most {MAX_DURATION_S:,} seconds, "
            f"not {duration_s:g}."
        )
    most = MAX_CPU_WORKERS if on_cpu else MAX_GPU_WORKERS
    if workers is None:
        workers = min(usable_cores(), most) if on_cpu else 1
    if not 1 <= workers <= most:
        raise InputError(f"--workers must be from 1 to {most} on this device, not {workers}.")
    if matrix_size is None:
        matrix_size = _CPU_MATRIX_SIZE if on_cpu else _GPU_MATRIX_SIZE
    if not MIN_MATRIX_SIZE <= matrix_size <= MAX_MATRIX_SIZE:
        raise InputError(
            f"--matrix-size must be from {MIN_MATRIX_SIZE} to {MAX_MATRIX_SIZE:,}, "
            f"not {matrix_size}."
        )
    load = Load(device, duration_s, workers, matrix_size)
    each_bytes = load.matrix_bytes + NUMPY_BYTES if on_cpu else TORCH_BYTES
    check_memory(load, each_bytes, _free_host_bytes(), "this host")
    return load


def check_memory(load: Load, each_bytes: int, free_bytes: int, place: str) -> None:
    """Raise InputError if the workers would take over half of the memory free on `place`."""
    if (needed_bytes := load.workers * each_bytes) > free_bytes / 2:
        raise InputError(
            f"{counted(load.workers, 'worker')} with matrices of {load.matrix_size:,} rows would "
            f"take {byte_size(needed_bytes)}, over half of the {byte_size(free_bytes)} free on "
            f"{place}. Lower --workers or --matrix-size."
        )


def _free_host_bytes() -> int:
    """Return the host's free memory, within the limits of this process's control group.

    SLURM and containers set such limits.
    """
    free = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    free += [1024 * int(kb) for kb in re.findall(r"MemAvailable: *(\d+)", _text("/proc/meminfo"))]
    for own in re.findall(r"^0::/(.*)", _text("/proc/self/cgroup"), re.MULTILINE):
        for group in (Path(own), *Path(own).parents):
            folder = Path("/sys/fs/cgroup", group)
            # The file cache is not counted, since it gives way.
            used = re.search(r"^anon (\d+)", _text(folder / "memory.stat"), re.MULTILINE)
            if used and (limit := _text(folder / "memory.max").strip()).isdigit():
                free.append(max(int(limit) - int(used[1]), 0))
    return min(free)


def _text(path: str | Path) -> str:
    """Return a file's text, or "" if it cannot be read."""
    with contextlib.suppress(OSError):
        return Path(path).read_text()
    return ""
