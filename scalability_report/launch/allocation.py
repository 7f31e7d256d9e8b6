"""Find the nodes that a scheduler has already given us, to run a study's jobs on some of them."""

from __future__ import annotations

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from scalability_report.decoding import decode_text, read_limited

#: Enough for a line for each of a million ranks.
_MAX_HOST_FILE_BYTES = 64 * 2**20
_HOST_LINE = re.compile(r"^[ \t]*([^\s#:]+)(?::([0-9]+)|[^#\n]*?\bslots=([0-9]+))?", re.MULTILINE)


@dataclass(frozen=True)
class Allocation:
    """The nodes at hand."""

    nodes: int
    #: The GPUs or tasks of a node, where the scheduler states them.
    slots: int | None = None
    #: For mpiexec. srun finds the nodes by itself.
    hosts: tuple[str, ...] = ()
    #: The seconds that the user says are left, where no scheduler can be asked.
    time_left_s: float | None = None
    #: Whether nothing states the workers of a node, so that the largest size is spread over all.
    is_spread: bool = False


def slurm_allocation() -> Allocation | None:
    """Return the SLURM allocation that this process runs in, if it does, without its slots."""
    nodes = os.environ.get("SLURM_JOB_NUM_NODES", "")
    if not (nodes.isdecimal() and int(nodes) and os.environ.get("SLURM_JOB_ID")):
        return None
    return Allocation(int(nodes))


def read_host_file(path: Path, remedy: str = "Name a file of hosts.") -> Allocation:
    """Read hosts that are listed once for each slot, as PBS does, or as `a slots=4` or `a:4`."""
    text = decode_text(read_limited(path, _MAX_HOST_FILE_BYTES, remedy), "replace")
    slots: Counter[str] = Counter()
    for line in _HOST_LINE.finditer(text):
        slots[line[1]] += int(line[2] or line[3] or 1)
    return Allocation(len(slots), min(slots.values(), default=None), tuple(slots))
