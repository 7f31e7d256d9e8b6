"""What the workloads measure without the recorder, and where they leave it.

A rank writes these records as JSON, and the checks read them back in the parent process.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

#: The two launches: one rank alone, then several that communicate.
SOLO, GROUP = "solo", "group"
#: The recorded jobs. Each has a spool of this name in its launch's folder.
STEADY, OVERHEAD, MIX, SLOW = "steady", "overhead", "mix", "slow"
#: The last two again with `collectives="timed"`, which makes a difference only on GPUs.
MIX_TIMED, SLOW_TIMED = "mix-timed", "slow-timed"


@dataclass(frozen=True)
class Steady:
    """Epochs of equal steps that only compute."""

    steps_per_epoch: int
    #: Each epoch's length, from an idle device to an idle device.
    epoch_s: list[float]
    #: Each step's computation on the device, over all epochs.
    compute_s: list[float]
    #: The sampled power, integrated over each epoch. None if it could not be sampled.
    energy_j: list[float] | None
    #: Why it could not be, or else which GPU was sampled.
    energy_note: str


@dataclass(frozen=True)
class Overhead:
    """The mean step time in short runs that alternate between recording and not recording."""

    recorded_s: list[float]
    unrecorded_s: list[float]


@dataclass(frozen=True)
class Mix:
    """One rank's steps, each of which computes and then all-reduces one buffer."""

    size_bytes: int
    #: The two parts of each step on the device. The all-reduce includes waiting for peers.
    compute_s: list[float]
    all_reduce_s: list[float]
    #: The mean time of a call in each of several bursts of all-reduces with nothing in between.
    burst_s: list[float]


@dataclass(frozen=True)
class SoloTimings:
    """The result of the launch of one rank."""

    #: The GPUs that torch sees. The rank ran on the first, or without any on a CPU.
    gpus: int
    steady: Steady
    overhead: Overhead


@dataclass(frozen=True)
class GroupTimings:
    """One rank's result of the launch of several."""

    #: By the name of the recorded job.
    jobs: dict[str, Mix]


def timings_file(folder: Path, rank: int) -> Path:
    """Return the file in a launch's folder to which a rank writes its result."""
    return folder / f"timings-{rank}.json"
