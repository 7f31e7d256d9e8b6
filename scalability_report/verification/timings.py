"""What the workloads measure without the recorder, and where they leave it.

A rank writes these records as JSON, and the checks read them back in the parent process.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

#: The launches: one rank alone, then several that communicate, on CPUs or on GPUs.
SOLO, CPU_GROUP, GPU_GROUP = "solo", "cpu-group", "gpu-group"
#: The recorded jobs. Each has a spool of this name in its launch's folder.
STEADY, OVERHEAD, MIX, SLOW = "steady", "overhead", "mix", "slow"
#: The last two again with `collectives="timed"`, which makes a difference only on GPUs.
MIX_TIMED, SLOW_TIMED = "mix-timed", "slow-timed"


@dataclass(frozen=True)
class StepPart:
    """One part of a step, such as its computation, in every step of a job."""

    #: How long it took on the device.
    time_s: list[float]
    #: How long the rank was ready to run in it, but had to wait for a free core.
    queued_s: list[float]


@dataclass(frozen=True)
class Energy:
    """A GPU's sampled power, integrated over each epoch."""

    gpu_name: str
    epoch_j: list[float]


@dataclass(frozen=True)
class Steady:
    """Epochs of equal steps that only compute."""

    steps_per_epoch: int
    #: Each epoch's length, from an idle device to an idle device.
    epoch_s: list[float]
    compute: StepPart
    #: The sampled energy, or the reason why no GPU's power could be sampled.
    energy: Energy | str


@dataclass(frozen=True)
class TimedSteps:
    """A few steps in a row. All figures are means over them."""

    step_s: float
    #: The part of a step that was the known computation.
    compute_s: float
    #: The CPU time of the process's other threads, such as the recorder's.
    background_s: float
    #: The wait for a free core in the rest of the step.
    queued_s: float = 0.0


@dataclass(frozen=True)
class Overhead:
    """Runs of the same steps that took turns, with a recorder and without."""

    recorded: list[TimedSteps]
    unrecorded: list[TimedSteps]


@dataclass(frozen=True)
class Mix:
    """One rank's steps, each of which computes and then all-reduces one buffer."""

    size_bytes: int
    compute: StepPart
    #: It includes waiting for peers.
    all_reduce: StepPart
    #: The mean time of a call in each of several bursts of all-reduces with nothing in between.
    burst_s: list[float]


@dataclass(frozen=True)
class SoloTimings:
    """The result of the launch of one rank."""

    #: The GPUs that torch sees. The rank ran on the first, or without any on a CPU.
    gpus: int
    device_name: str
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
