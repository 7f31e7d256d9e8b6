"""Speedup, efficiency and cost at each size of a series."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, stdev
from typing import Literal

from scalability_profiling.shared.layout import Layout
from scalability_profiling.shared.wording import counted
from scalability_report.analysis.rates import Rates, measure_rates
from scalability_report.analysis.series import WORK_TOLERANCE, Replicates, SeriesRuns
from scalability_report.analysis.steady import comparable_work, mean_of_known
from scalability_report.analysis.targets import has_missed, until_target
from scalability_report.model import RATES, Basis, Exclusion, Run, Scaling

#: A series has no speedup if its ranks never communicate, or if the work of a step is not known.
NoSpeedup = Literal["independent", "unknown_work"]


@dataclass(frozen=True)
class Assumptions:
    """What the user states in place of what the runs do not show."""

    scaling: Scaling | None = None
    watts: float | None = None
    peak_tflops: float | None = None


@dataclass(frozen=True)
class Point:
    """One size of a series. Times, energy and cost are per epoch, step or sample."""

    world_size: int
    runs: Replicates
    time_s: float
    time_std_s: float | None
    time_range_s: tuple[float, float]
    ideal_time_s: float
    speedup: float
    efficiency: float
    rates: Rates
    step_time_s: float | None
    fetch_s: float | None
    data_loading_s: float | None
    worker_hours: float
    gpu_hours: float | None
    energy_wh: float | None
    energy_estimated: bool
    cpu_energy_wh: float | None
    energy_range_wh: tuple[float, float] | None
    utilization_pct: float | None
    utilization_range_pct: tuple[float, float] | None
    computation_fraction: float | None
    computation_vs_other: float | None

    @property
    def samples_per_s(self) -> float | None:
        return self.rates.samples_per_s

    @property
    def layout(self) -> Layout | None:
        return self.runs[0].run.facts.layout

    @property
    def scaled_up(self) -> bool:
        """Whether any of its times was scaled up from an epoch that was cut short."""
        return any(m.completed < 1 or m.scaled_up for run in self.runs for m in run.counted)

    @property
    def repeats(self) -> int:
        return sum(steady.run.repeats for steady in self.runs)


@dataclass(frozen=True)
class Law:
    """How the work changes with the size, and how we know."""

    scaling: Scaling
    source: Literal["recorded", "assumed", "given", "throughput"]
    #: False if the recorded work neither stays fixed nor grows in step with the workers.
    regular: bool = True


@dataclass(frozen=True)
class Series:
    """One strategy and workload, measured at one or more sizes."""

    strategy: str
    workload: str
    #: The strategy, with as much of the workload as tells it from the strategy's other series.
    label: str
    basis: Basis
    law: Law
    #: The first point, or the non-distributed runs that stand in for one worker.
    baseline: Point
    points: tuple[Point, ...]
    #: Why its sizes cannot be compared. Each point then has itself as its baseline.
    no_speedup: NoSpeedup | None = None
    #: The same runs, timed until they reached their target. It lacks the sizes at which none did.
    to_target: Series | None = None
    #: Runs that ended before their target, and have no other time. No point holds them.
    untimed: tuple[Run, ...] = ()

    @property
    def judged(self) -> Series:
        """The series by which sizes are advised: by time to target, if two sizes have that."""
        return self.to_target if self.to_target and len(self.to_target.curve) > 1 else self

    @property
    def in_nodes(self) -> bool:
        """Whether its sizes count nodes rather than ranks."""
        return self.baseline.runs[0].run.in_nodes

    @cached_property
    def size_noun(self) -> str:
        """What every document calls the things that its sizes count."""
        return size_noun(self.points)

    def size_words(self, world_size: int) -> str:
        """Return a size with its noun, such as "16 GPUs"."""
        return counted(world_size, self.size_noun)

    def at(self, world_size: int) -> Point | None:
        """Return its point of this size, if it has one."""
        return next((point for point in self.points if point.world_size == world_size), None)

    def measured_at(self, world_size: int) -> Point | None:
        """Return its point of this size, which may be the baseline that it borrows."""
        return self.baseline if world_size == self.baseline.world_size else self.at(world_size)

    @property
    def all_points(self) -> tuple[Point, ...]:
        """Its points, after the baseline if it borrows one."""
        return (self.baseline, *self.points) if self.borrows_baseline else self.points

    def missed(self, world_size: int | None = None) -> list[Run]:
        """Return the runs that never reached their target, at one size or at all."""
        timed = [s.run for point in self.all_points for s in point.runs if has_missed(s)]
        return [run for run in (*timed, *self.untimed) if world_size in (None, run.world_size)]

    def reached(self, world_size: int) -> int:
        """Return how many runs of this size reached their target."""
        point = self.measured_at(world_size)
        runs = [steady.run for steady in point.runs] if point else []
        return sum(run.repeats for run in runs if run.quality.time_to_target_s)

    @property
    def unreached_sizes(self) -> list[int]:
        """The sizes at which runs had a target, and none reached it."""
        return sorted({run.world_size for run in self.missed() if not self.reached(run.world_size)})

    @property
    def comparable_parts(self) -> list[Series]:
        """Itself or, if its sizes cannot be compared, a series for each size."""
        if not self.no_speedup:
            return [self]
        return [replace(self, baseline=point, points=(point,)) for point in self.points]

    def was_tried_by(self, excluded: Exclusion) -> bool:
        """Return whether an excluded run may have been meant for this series."""
        runs = [point.runs[0].run for point in self.points]
        is_its_workload = excluded.workload in (None, runs[0].workload)
        return is_its_workload and excluded.strategy in {run.strategy for run in runs}

    @property
    def borrows_baseline(self) -> bool:
        return self.baseline is not self.points[0]

    @property
    def curve(self) -> tuple[Point, ...]:
        """The points by rising size, starting with the baseline even if that is borrowed.

        Sizes that cannot be compared form no curve, which leaves only the first.
        """
        return self.points[:1] if self.no_speedup else self.all_points


def size_noun(points: Iterable[Point]) -> str:
    """Return what the points' sizes count: "GPU", "worker", "node", or such as "GPU or node".

    Ranks are called GPUs if their source counts as many GPUs, or names the GPU and gives no count.
    """

    def has_a_gpu_each(run: Run) -> bool:
        gpus = run.facts.gpus
        return bool(run.facts.gpu_model) if gpus is None else gpus == run.world_size

    runs = [steady.run for point in points for steady in point.runs]
    by_rank = [run for run in runs if not run.in_nodes]
    noun = "GPU" if all(map(has_a_gpu_each, by_rank)) else "worker"
    if len(by_rank) == len(runs):
        return noun
    return f"{noun} or node" if by_rank else "node"


def size_label(series: Iterable[Series]) -> str:
    """Return the title of a column or axis of these series' sizes, such as "GPUs"."""
    nouns = size_noun(point for one in series for point in one.points).replace(" or ", "s or ")
    return f"{nouns[0].upper()}{nouns[1:]}s"


def infer_law(sizes: Sequence[Replicates]) -> Law:
    """Tell strong from weak scaling by the work that the runs recorded, or else assume strong."""
    runs = [replicates[0] for replicates in sizes]
    if runs[0].run.basis == "run":  # Every size has the same target to reach.
        return Law("strong", "recorded")
    work = comparable_work(runs)
    if work is None or len(runs) < 2:
        return Law("strong", "assumed")
    shares = [amount / run.run.world_size for amount, run in zip(work, runs, strict=True)]
    if max(work) <= min(work) * (1 + WORK_TOLERANCE):
        return Law("strong", "recorded")
    if max(shares) <= min(shares) * (1 + WORK_TOLERANCE):
        return Law("weak", "recorded")
    grows = work[-1] / work[0] > (runs[-1].run.world_size / runs[0].run.world_size) ** 0.5
    return Law("weak" if grows else "strong", "recorded", regular=False)


def measure_series(
    group: SeriesRuns,
    baseline: Replicates | None,
    given: Assumptions,
    workload: str,
    label: str,
) -> Series:
    """Work out the speedup, efficiency and cost at each size of a group, and return the series.

    `baseline` is the non-distributed runs that it borrows, if any. A `given` scaling overrides
    what the runs recorded.
    """
    sizes = [*([baseline] if baseline else []), *group.sizes]
    law, stated = infer_law(sizes), group.first.run.scaling
    if group.basis in RATES:
        law = Law("strong", "throughput")  # The time per sample already allows for the work.
    elif given.scaling or (stated and stated != law.scaling):
        law = Law(given.scaling or stated or law.scaling, "given")
    if no_speedup := _why_no_speedup(group, law, len(sizes)):
        points = [_point(runs, runs, law, given) for runs in group.sizes]
    else:
        points = [_point(runs, sizes[0], law, given) for runs in sizes]
    own = tuple(points[-len(group.sizes) :])
    series = Series(group.strategy, workload, label, group.basis, law, points[0], own, no_speedup)
    if no_speedup == "independent":
        return series
    return replace(series, to_target=_to_target(series, sizes, given))


def _to_target(series: Series, sizes: Sequence[Replicates], given: Assumptions) -> Series | None:
    """Return the series as timed until its target. `sizes` begin with any borrowed baseline."""
    reached = [some for runs in sizes if (some := tuple(filter(None, map(until_target, runs))))]
    law = Law("strong", "recorded")
    points = [_point(runs, reached[0], law, given) for runs in reached]
    own = tuple(point for point in points if series.at(point.world_size))
    if not own:
        return None
    return replace(series, basis="run", law=law, baseline=points[0], points=own, no_speedup=None)


def _why_no_speedup(group: SeriesRuns, law: Law, sizes: int) -> NoSpeedup | None:
    """Return why a group's sizes cannot be compared, or None if they can.

    Someone who writes step times into a table means them to be compared. A recorded script has made
    no such promise: its step usually grows with the ranks.
    """
    run = group.first.run
    if run.facts.independent:
        return "independent"
    is_guess = run.source == "recorder" and run.basis == "step" and law.source == "assumed"
    return "unknown_work" if is_guess and sizes > 1 else None


def _point(runs: Replicates, base: Replicates, law: Law, given: Assumptions) -> Point:
    size, times_s = runs[0].run.world_size, [run.time_s for run in runs]
    time_s, base_time_s = _mean_time_s(runs), _mean_time_s(base)
    more_workers = size / base[0].run.world_size
    if law.regular:
        more_work = more_workers if law.scaling == "weak" else 1.0
    else:
        own_work, base_work = comparable_work([runs[0], base[0]]) or (1, 1)
        more_work = own_work / base_work
    speedup = more_work * base_time_s / time_s
    # A source that says nothing of hardware is taken to mean a GPU per worker.
    gpus = fmean(size if run.run.facts.gpus is None else run.run.facts.gpus for run in runs)
    gpus = 0 if runs[0].run.in_nodes else gpus
    energies = [run.energy_wh for run in runs if not run.run.energy_estimated]
    estimated = mean_of_known(energies) is None
    if estimated and given.watts:
        energies = [given.watts * (gpus or size) * time_s / 3600]
    elif estimated:
        energies = [run.energy_wh for run in runs]
    utilizations = [run.mean("utilization_pct") for run in runs]
    return Point(
        world_size=size,
        runs=runs,
        time_s=time_s,
        time_std_s=stdev(times_s) if len(runs) > 1 else runs[0].run.time_std_s,
        time_range_s=(min(times_s), max(times_s)),
        ideal_time_s=base_time_s * more_work / more_workers,
        speedup=speedup,
        efficiency=speedup / more_workers,
        rates=measure_rates(runs, time_s, gpus, given.peak_tflops),
        step_time_s=mean_of_known(run.mean("step_time_s") for run in runs),
        fetch_s=mean_of_known(run.mean("fetch_s") for run in runs),
        data_loading_s=mean_of_known(run.mean("data_loading_s") for run in runs),
        worker_hours=size * time_s / 3600,
        gpu_hours=gpus * time_s / 3600 if gpus else None,
        energy_wh=mean_of_known(energies),
        energy_estimated=estimated and mean_of_known(energies) is not None,
        cpu_energy_wh=mean_of_known(run.mean("cpu_energy_wh") for run in runs),
        energy_range_wh=_range(energies),
        utilization_pct=mean_of_known(utilizations),
        utilization_range_pct=_range(utilizations),
        computation_fraction=mean_of_known(run.run.computation_fraction for run in runs),
        computation_vs_other=mean_of_known(run.run.computation_vs_other for run in runs),
    )


def samples_to_target(point: Point) -> float | None:
    """Return the mean samples that the point's runs took to reach their target, if they say."""
    return mean_of_known(steady.run.quality.samples_to_target for steady in point.runs)


def _mean_time_s(runs: Replicates) -> float:
    return sum(r.time_s * r.run.repeats for r in runs) / sum(r.run.repeats for r in runs)


def _range(values: list[float | None]) -> tuple[float, float] | None:
    known = [value for value in values if value is not None]
    return (min(known), max(known)) if known else None
