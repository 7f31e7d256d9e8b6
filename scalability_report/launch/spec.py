"""The description of a study: its strategies, sizes and launcher."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path

from scalability_profiling.shared.wording import counted
from scalability_report.launch.placeholders import fill

LAUNCHERS = ("torchrun", "mpirun", "slurm")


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


@dataclass(frozen=True)
class Slurm:
    """A study's settings for SLURM."""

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

    def layout(self, workers: int) -> tuple[int, int] | None:
        """Return the fewest nodes for `workers`, and the most workers on one when spread evenly.

        Returns None if neither the workers nor the GPUs per node are set.
        """
        room = self.workers_per_node or self.gpus_per_node
        if room is None:
            return None
        nodes = -(-workers // room)
        return nodes, -(-workers // nodes)


@dataclass(frozen=True)
class PlannedJob:
    """One repeat of one strategy at one size."""

    strategy: Strategy
    workers: int
    repeat: int

    @property
    def name(self) -> str:
        return f"{slug(self.strategy.name)}-{self.workers}-run{self.repeat}"

    @property
    def label(self) -> str:
        return f"{self.strategy.name}, {counted(self.workers, 'worker')}, run {self.repeat}"

    @property
    def values(self) -> dict[str, int | str]:
        return {"workers": self.workers, "repeat": self.repeat, "strategy": self.strategy.name}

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

    def jobs(self) -> list[PlannedJob]:
        """Return the jobs in launch order: every size once, then every size again for each repeat.

        That way a machine's slow hour does not fall on one size.
        """
        return [
            PlannedJob(strategy, workers, repeat)
            for repeat in range(1, self.repeats + 1)
            for workers in sorted({size for one in self.strategies for size in one.workers})
            for strategy in self.strategies
            if workers in strategy.workers
        ]


def slug(name: str) -> str:
    """Return a file name for `name` that no other name gives, even where case is ignored."""
    plain = re.sub(r"[^a-z0-9_]+", "-", name.lower())[:40].strip("-")
    if plain == name:
        return plain
    return f"{plain}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}".lstrip("-")
