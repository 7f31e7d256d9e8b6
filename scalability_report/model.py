"""The records that every source returns, and their validation. None always means not measured."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from scalability_profiling.errors import InputError
from scalability_profiling.shared.job.facts import JobFacts
from scalability_profiling.shared.job.holding import Lateness
from scalability_profiling.shared.job.machines import Machines
from scalability_profiling.shared.job.memory import Memory
from scalability_profiling.shared.job.pipeline import Pipeline
from scalability_profiling.shared.job.quality import Quality
from scalability_profiling.shared.job.shares import RankTimes
from scalability_profiling.shared.job.summary import Section
from scalability_profiling.shared.job.traffic import Traffic
from scalability_profiling.shared.job.training import Training
from scalability_profiling.shared.job.wall import WallTime
from scalability_profiling.shared.layout import Layout
from scalability_profiling.shared.schema import FINISHED

#: The work that a time refers to. A run that gives only its throughput has a time per sample,
#: token or FLOP. One that gives only the time that it took to reach its target has a time per run.
Basis = Literal["epoch", "step", "sample", "token", "flop", "run"]
Scaling = Literal["strong", "weak"]
Source = Literal["recorder", "traces", "itwinai", "metrics", "table", "log"]

#: Cost and energy are shown for this many epochs, steps or samples, under this name.
UNITS: dict[Basis, tuple[int, str]] = {
    "epoch": (1, "epoch"),
    "step": (1, "step"),
    "sample": (10**6, "million samples"),
    "token": (10**9, "billion tokens"),
    "flop": (10**18, "exaFLOP"),
    "run": (1, "run"),
}
#: The bases that come from a throughput: how much work its unit stands for, and the unit.
RATES: dict[Basis, tuple[int, str]] = {
    "sample": (1, "samples/s"),
    "token": (1, "tokens/s"),
    "flop": (10**12, "TFLOP/s"),
}
MAX_WORLD_SIZE = 10_000_000
#: The strategy of runs whose source names none.
UNNAMED = "training"
#: The share by which rounding may carry a value past its upper limit.
_ROUNDING_TOLERANCE = 1e-9


def speed(basis: Basis, time_s: float) -> float:
    """Return a time as reports show it: in seconds, or as a throughput in the unit of `RATES`."""
    return 1 / time_s / RATES[basis][0] if basis in RATES else time_s


def speed_unit_of(basis: Basis) -> str:
    """Return the unit of what `speed` gives."""
    return RATES[basis][1] if basis in RATES else "s"


class NoRunsError(InputError):
    """The source exists, but holds no run that can be used."""


@dataclass(frozen=True)
class Measurement:
    """One whole epoch of a run or, in a run without epochs, its mean step."""

    time_s: float
    number: int = 0
    step_time_s: float | None = None
    fetch_s: float | None = None
    data_loading_s: float | None = None
    energy_wh: float | None = None
    utilization_pct: float | None = None
    #: The share of the epoch that ran. Below 1, the figures above are scaled up to the whole.
    completed: float = 1.0
    #: The source says that it was scaled up, and not by how much.
    scaled_up: bool = False
    #: Steps that were profiled, and are counted at the mean of the others.
    replaced_steps: int = 0
    #: The steps that ran, where they were counted.
    steps: int = 0
    #: How many GPUs the energy rests on, and how many of those had a hardware counter.
    measured_gpus: int = 0
    counter_gpus: int = 0
    #: The share of the time that the energy's samples cover.
    energy_coverage: float = 1.0
    cpu_energy_wh: float | None = None
    ranks: RankTimes | None = None
    #: Dies that the energy includes because they share a card's meter, but are not the job's.
    foreign_dies: int = 0
    #: In a run that joins attempts: how many epochs of its own attempt came before this one.
    index_in_attempt: int | None = None


@dataclass(frozen=True)
class Run:
    """The settings and measurements of one attempt at a job."""

    name: str
    run_id: str
    strategy: str
    world_size: int
    status: str = FINISHED
    source: Source = "recorder"
    basis: Basis = "epoch"
    #: Every epoch, including the warm-up.
    epochs: tuple[Measurement, ...] = ()
    #: With one epoch or none: the figures once step time had settled, and the steps before that.
    settled: Measurement | None = None
    warmup_steps: int | None = None
    facts: JobFacts = field(default_factory=JobFacts)
    params: dict[str, str] = field(default_factory=dict)
    sections: tuple[Section, ...] = ()
    computation_fraction: float | None = None
    computation_vs_other: float | None = None
    energy_reason: str | None = None
    profile_reason: str | None = None
    warnings: tuple[str, ...] = ()
    traffic: tuple[Traffic, ...] = ()
    lateness: Lateness | None = None
    collectives_reason: str | None = None
    machines: Machines = field(default_factory=Machines)
    #: A label for the work done. Runs with different labels are never averaged.
    workload: str = ""
    #: Only a table states the next five fields. A row may be the mean of several runs.
    scaling: Scaling | None = None
    in_nodes: bool = False
    repeats: int = 1
    time_std_s: float | None = None
    energy_estimated: bool = False
    #: Why a cause of lost time may have been missed, and what would show it. Whole sentences.
    doubts: tuple[str, ...] = ()
    training: Training = field(default_factory=Training)
    memory: Memory = field(default_factory=Memory)
    pipeline: Pipeline | None = None
    wall: WallTime | None = None
    quality: Quality = field(default_factory=Quality)
    #: The recorded attempts that it joins, each of which continued the one before.
    attempts: int = 1


@dataclass(frozen=True)
class Ceiling:
    """One operation's nccl-tests result. Each point is (size in bytes, bus bandwidth in GB/s)."""

    operation: str
    group_size: int | None
    points: tuple[tuple[int, float], ...]


#: Why a run is left out: its status is not FINISHED; its job gave no result; it ran out of memory;
#: or anything else, such as damage, or a table's row that never was a job.
ExclusionKind = Literal["unfinished", "failed", "out_of_memory", "unusable"]


@dataclass(frozen=True)
class Exclusion:
    """A run that is left out of a study, and the reason."""

    run: str
    reason: str
    run_id: str = ""
    #: What was tried, where the source tells. Advice and comparisons heed a size that failed.
    strategy: str | None = None
    world_size: int | None = None
    kind: ExclusionKind = "unusable"
    layout: Layout | None = None
    #: As in `Run`. None if the source does not say which of its workloads this was.
    workload: str | None = None

    @classmethod
    def of(cls, run: Run, reason: str, kind: ExclusionKind = "unusable") -> Exclusion:
        """Return the exclusion of a run that was read, with what it tried."""
        tried = (run.strategy, run.world_size)
        return cls(run.name, reason, run.run_id, *tried, kind, run.facts.layout, run.workload)

    def at(self, strategy: object, world_size: object) -> Exclusion:
        """Return a copy with this strategy and size. A value that makes no sense becomes None."""
        size = str(world_size)
        return replace(
            self,
            strategy=strategy if isinstance(strategy, str) else None,
            world_size=int(size)
            if size.isdecimal() and len(size) <= len(str(MAX_WORLD_SIZE))
            else None,
        )


@dataclass(frozen=True)
class FileResult:
    """What was made of one file or folder."""

    name: str
    #: What it is and how many runs it gave, or why it was skipped.
    what: str
    skipped: bool = False


@dataclass(frozen=True)
class Records:
    """A study as it was read: valid runs, and the reasons for leaving out the others."""

    title: str
    origin: str
    runs: tuple[Run, ...]
    excluded: tuple[Exclusion, ...]
    #: Remarks on how the source was read, where there was more than one way.
    notes: tuple[str, ...] = ()
    #: The files that it was read from, as absolute paths. A report must not replace them.
    files: tuple[Path, ...] = ()
    #: Where files were told apart by their content: each one's outcome, and the folder of them all.
    results: tuple[FileResult, ...] = ()
    root: Path | None = None


def assemble(title: str, origin: str, found: Iterable[Run | Exclusion]) -> Records:
    """Validate the runs that a source found, and return them with the exclusions.

    Runs that share a name get eight characters of their id after it.
    """
    found = list(found)
    uses = Counter(item.name if isinstance(item, Run) else item.run for item in found)

    def unique(name: str, run_id: str) -> str:
        return (
            f"{name} ({run_id[-8:] if '-' in run_id else run_id[:8]})" if uses[name] > 1 else name
        )

    runs, excluded = [], []
    for item in found:
        if isinstance(item, Exclusion):
            excluded.append(replace(item, run=unique(item.run, item.run_id)))
        elif fault := _fault(item):
            excluded.append(replace(Exclusion.of(item, fault), run=unique(item.name, item.run_id)))
        else:
            runs.append(replace(item, name=unique(item.name, item.run_id)))
    return Records(title, origin, tuple(runs), tuple(excluded))


def _fault(run: Run) -> str | None:
    """Return the reason why a run's values are invalid, or None if they are valid."""
    if not run.strategy.strip():
        return "its strategy is empty"
    if not 1 <= run.world_size <= MAX_WORLD_SIZE:
        return f"its world size is {run.world_size}, and must be from 1 to {MAX_WORLD_SIZE:,}"
    for name in ("computation_fraction", "computation_vs_other"):
        if not _within(getattr(run, name), 1):
            return f"its {name} is {getattr(run, name)}, and must be from 0 to 1"
    for measurement in (*run.epochs, *([run.settled] if run.settled else [])):
        where = f"epoch {measurement.number}" if run.basis == "epoch" else "its steps"
        if not (_within(measurement.time_s) and measurement.time_s > 0):
            return f"the time of {where} is {measurement.time_s} s, and must be a positive number"
        if not _within(measurement.energy_wh):
            return f"the energy of {where} is {measurement.energy_wh} Wh, and must be 0 or more"
        if not _within(measurement.utilization_pct, 100):
            return f"the utilisation of {where} is {measurement.utilization_pct} %, not 0 to 100"
    return None


def _within(value: float | None, most: float = math.inf) -> bool:
    return value is None or (
        math.isfinite(value) and 0 <= value <= most * (1 + _ROUNDING_TOLERANCE)
    )
