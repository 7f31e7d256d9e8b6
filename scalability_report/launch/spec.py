"""The description of a study: its strategies, sizes and launcher."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from scalability_profiling.shared.layout import LAYOUT_KEYS
from scalability_profiling.shared.wording import counted
from scalability_report.launch.allocation import Allocation
from scalability_report.launch.placeholders import fill

LAUNCHERS = ("torchrun", "mpirun", "mpiexec", "slurm")
#: The option of `record` that ends a job once its step time is known.
STABLE_OPTION = "--stable-within"
#: Placeholders whose values exist only once a job runs, and the variables that hold them.
LATE_VALUES = {
    "master_addr": "MASTER_ADDR",
    "master_port": "MASTER_PORT",
    "scratch": "SCALABILITY_SCRATCH",
}
#: Stands around such a variable's name until a script is written. It is a private-use character.
LATE_MARK = "\ue000"
#: An axis's value, or a placeholder's.
Value = int | str
#: Longer words for a combination are shortened, in the name of a job's folder and of its series.
_MAX_COMBINATION_LENGTH = 80


@dataclass(frozen=True)
class Combination:
    """One value of each axis, and what follows from them at one size. Empty without axes."""

    axes: dict[str, Value] = field(default_factory=dict)
    #: What the job is given as its `--layout`.
    layout: dict[str, int] = field(default_factory=dict)
    #: The placeholders that it adds: the axes, the layout, and derived ones such as dp.
    values: dict[str, Value] = field(default_factory=dict)

    def describe(self, *, with_layout: bool = True) -> str:
        """Return the axes as `tp=2, compile=on`, or only those that are no part of a layout."""
        names = [name for name in self.axes if with_layout or name not in LAYOUT_KEYS]
        return ", ".join(f"{name}={self.axes[name]}" for name in names)


@dataclass(frozen=True)
class Strategy:
    """One way to run the training, and the sizes to run it at."""

    name: str
    #: The script and its arguments, with placeholders still in them.
    command: tuple[str, ...]
    workers: tuple[int, ...]
    #: The options of `record`, as `--name=value`.
    recording: tuple[str, ...] = ()
    params: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    #: What runs at each size. A size that is not listed has one job, without axes.
    combinations: dict[int, tuple[Combination, ...]] = field(default_factory=dict)
    #: The stated layout and global batch, as `--name=value`.
    splitting: tuple[str, ...] = ()
    #: What the user should know before the jobs start, such as what is skipped. Whole sentences.
    remarks: tuple[str, ...] = ()
    #: The most workers on a node. None where the launcher decides that.
    workers_per_node: int | None = None

    def jobs(self, workers: int, repeat: int) -> list[PlannedJob]:
        combinations = self.combinations.get(workers, [Combination()])
        return [PlannedJob(self, workers, repeat, one) for one in combinations]


@dataclass(frozen=True)
class Slurm:
    """A study's settings for SLURM. mpiexec uses the time and the workers of a node."""

    account: str | None = None
    partition: str | None = None
    time: str | None = None
    gpus_per_node: int | None = None
    workers_per_node: int | None = None
    cpus_per_worker: int | None = None
    exclusive: bool = True
    setup: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    report_options: tuple[str, ...] = ()
    #: The template's text.
    template: str | None = None

    @property
    def most_per_node(self) -> int | None:
        """The most workers on a node: as stated, or else one for each GPU."""
        return self.workers_per_node or self.gpus_per_node

    def layout(self, workers: int) -> tuple[int, int] | None:
        """Return the fewest nodes for `workers`, and the most workers on one when spread evenly.

        Returns None if neither the workers nor the GPUs per node are set.
        """
        return spread(workers, self.most_per_node) if self.most_per_node else None


@dataclass(frozen=True)
class PlannedJob:
    """One repeat of one strategy at one size, with one combination of its axes."""

    strategy: Strategy
    workers: int
    repeat: int
    combination: Combination = field(default_factory=Combination)

    @cached_property
    def setting(self) -> str:
        """The part of its name that its repeats share."""
        pairs = sorted(self.combination.axes.items())
        axes = ".".join(f"{slug(name)}-{slug(str(value))}" for name, value in pairs)
        if len(axes) > _MAX_COMBINATION_LENGTH:
            axes = slug(axes)
        return "-".join(filter(None, [slug(self.strategy.name), str(self.workers), axes]))

    @property
    def series(self) -> str:
        """The strategy that it is recorded under. Axes that no layout shows are named in it."""
        others = self.combination.describe(with_layout=False)
        name = f"{self.strategy.name} ({others})"
        if len(name) > _MAX_COMBINATION_LENGTH:
            name = f"{name[:_MAX_COMBINATION_LENGTH]}… {_digest(name)}"
        return name if others else self.strategy.name

    @property
    def name(self) -> str:
        return f"{self.setting}-run{self.repeat}"

    @property
    def label(self) -> str:
        parts = [self.strategy.name, counted(self.workers, "worker"), self.combination.describe()]
        return f"{', '.join(filter(None, parts))}, run {self.repeat}"

    @property
    def values(self) -> dict[str, Value]:
        own: dict[str, Value] = {"workers": self.workers, "repeat": self.repeat}
        if room := self.strategy.workers_per_node:
            own["nodes"], own["workers_per_node"] = spread(self.workers, room)
        own |= {name: f"{LATE_MARK}{held}{LATE_MARK}" for name, held in LATE_VALUES.items()}
        return {**own, "strategy": self.strategy.name, **self.combination.values}

    def fill(self, text: str) -> str:
        return fill(text, self.values, strict=False)


@dataclass(frozen=True)
class Spec:
    """All that is needed to launch a study's jobs."""

    experiment: str
    strategies: tuple[Strategy, ...]
    #: Where the jobs' scripts, logs and recordings are kept.
    folder: Path
    #: The jobs' working directory.
    directory: Path
    repeats: int = 1
    launcher: str = "torchrun"
    launcher_args: tuple[str, ...] = ()
    threads: int = 1
    timeout_s: float | None = None
    hang_timeout_s: float | None = None
    #: None leaves the choice to MLFLOW_TRACKING_URI, the script and the default, in that order.
    tracking_uri: str | None = None
    slurm: Slurm = Slurm()
    #: The share of the layouts that a search may try. None runs them all.
    budget: float | None = None
    #: The command that starts the ranks' Python. Empty for ours.
    python: tuple[str, ...] = ()
    #: The nodes at hand, on which the jobs run one after another.
    allocation: Allocation | None = None
    #: Without nodes at hand: whether to submit one SLURM job that runs all the others.
    one_allocation: bool = False

    @property
    def is_submitted(self) -> bool:
        """Whether the study goes through SLURM's queue."""
        return self.launcher == "slurm" and self.allocation is None

    @property
    def runs_as_steps(self) -> bool:
        """Whether the jobs share one allocation, at hand or yet to be submitted."""
        return self.allocation is not None or self.one_allocation

    @property
    def largest_size(self) -> int:
        return max(max(strategy.workers) for strategy in self.strategies)

    def jobs(self) -> list[PlannedJob]:
        """Return the jobs in launch order: every size once, then every size again for each repeat.

        That way a machine's slow hour does not fall on one size.
        """
        return [
            job
            for repeat in range(1, self.repeats + 1)
            for workers in sorted({size for one in self.strategies for size in one.workers})
            for strategy in self.strategies
            if workers in strategy.workers
            for job in strategy.jobs(workers, repeat)
        ]


def spread(workers: int, room: int) -> tuple[int, int]:
    """Return the fewest nodes with `room` workers each, and the most that one then gets."""
    nodes = -(-workers // room)
    return nodes, -(-workers // nodes)


def slug(name: str) -> str:
    """Return a file name for `name` that no other name gives, even where case is ignored."""
    plain = re.sub(r"[^a-z0-9_]+", "-", name.lower())[:40].strip("-")
    if plain == name:
        return plain
    return f"{plain}-{_digest(name)}".lstrip("-")


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
