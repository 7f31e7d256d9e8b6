"""Sort runs into series: one strategy and one workload, at several sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from scalability_profiling.shared.layout import Layout
from scalability_profiling.shared.schema import NON_DISTRIBUTED
from scalability_report.analysis.steady import SteadyRun
from scalability_report.model import Basis

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

#: Work that differs by less than this is the same work, split with a different remainder.
WORK_TOLERANCE = 0.02

#: The runs of one size that may be averaged.
Replicates = tuple[SteadyRun, ...]


@dataclass(frozen=True)
class SeriesRuns:
    """The runs of a series, by size."""

    sizes: tuple[Replicates, ...]
    #: Words for its layout, if its strategy tried several at one size.
    layout: str = ""
    #: What it is called in place of its runs' strategy.
    name: str = ""

    @property
    def first(self) -> SteadyRun:
        return self.sizes[0][0]

    @property
    def strategy(self) -> str:
        return self.name or self.first.run.strategy

    @property
    def basis(self) -> Basis:
        return self.first.run.basis

    @property
    def representatives(self) -> list[SteadyRun]:
        return [replicates[0] for replicates in self.sizes]


def group_by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Return the items grouped by key, with groups and items in their first order."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def form_groups(runs: Sequence[SteadyRun]) -> list[SeriesRuns]:
    """Sort the runs into series, and return these in the report's order."""
    groups = []
    kinds = group_by(
        runs, lambda r: (r.run.strategy, r.run.basis, r.workload, r.run.facts.independent)
    )
    for alike in kinds.values():
        variants = group_by(
            alike, lambda r: (r.run.world_size, _batch(r), _global_batch(r), _dataset_size(r))
        )
        groups += _separate_layouts([v for same in variants.values() for v in _by_layout(same)])
    return sorted(groups, key=_order)


def find_baseline(group: SeriesRuns, groups: Sequence[SeriesRuns]) -> Replicates | None:
    """Return the non-distributed runs that stand in for the group's one-worker runs, if any."""
    if group.first.run.world_size == 1 or group.first.run.facts.independent:
        return None
    candidates = [
        other.sizes[0]
        for other in groups
        if other.strategy == NON_DISTRIBUTED
        and other.first.run.world_size == 1
        and other.basis == group.basis
        and other.first.workload.trains_as(group.first.workload)
        and not other.layout
        and _same_hardware(other.first, group.first)
        and _same_workload(other.first, group.representatives)
    ]
    # The same batch per worker is the closer match, then the same dataset.
    return min(
        candidates,
        key=lambda c: (
            _batch(c[0]) != _batch(group.first),
            _dataset_size(c[0]) != _dataset_size(group.first),
        ),
        default=None,
    )


def describe_workload(group: SeriesRuns) -> dict[str, str]:
    """Return words for what all sizes share, keyed by "name", "batch", "data" and "hardware"."""
    runs, words = group.representatives, {}
    if group.first.run.workload:
        words["name"] = group.first.run.workload
    batch, total = _constant(map(_batch, runs)), _constant(map(_global_batch, runs))
    if batch or total:
        words["batch"] = f"batch {batch:,.0f}" if batch else f"global batch {total:,.0f}"
    samples, share = (
        _constant(map(_dataset_size, runs), WORK_TOLERANCE),
        _constant(map(_samples_per_worker, runs)),
    )
    if samples or share:
        words["data"] = f"{samples:,.0f} samples" if samples else f"{share:,.0f} samples per worker"
    if model := _hardware(group.first):
        words["hardware"] = model
    return words


def keeps_its_batch(runs: Sequence[SteadyRun]) -> bool:
    """Return whether the batch per worker or the global batch is constant, where it is known."""
    known = [run for run in runs if _batch(run)]
    return not known or bool(
        _constant(map(_batch, known)) or _constant(map(_global_batch, known), WORK_TOLERANCE)
    )


def series_order(strategy: str) -> tuple[bool, str]:
    """Return a sort key that puts the non-distributed strategy first, and the rest by name."""
    return strategy != NON_DISTRIBUTED, strategy


def _by_layout(runs: list[SteadyRun]) -> list[Replicates]:
    """Part otherwise equal runs by their layout. Those without one join the rest if these agree."""
    layouts = group_by(runs, _layout)
    if len(layouts.keys() - {None}) < 2:
        return [tuple(sorted(runs, key=lambda run: _layout(run) is None))]
    return [tuple(same) for same in layouts.values()]


def _separate_layouts(variants: list[Replicates]) -> list[SeriesRuns]:
    """Split the variants into series: one for each layout, if any size was run with several.

    Otherwise the layout may change with the size, as when each size is one tensor parallel group.
    A batch per rank that changes the global batch is left to `_separate`.
    """
    laid_out = [(v[0], layout) for v in variants if (layout := _layout(v[0]))]
    splits = group_by(laid_out, lambda pair: pair[0].run.world_size).values()
    batches = group_by(
        laid_out, lambda pair: (pair[0].run.world_size, pair[1].split, _global_batch(pair[0]))
    ).values()
    by_batch = any(len({layout.micro_batch for _, layout in same}) > 1 for same in batches)
    if not by_batch and all(len({layout.split for _, layout in same}) == 1 for same in splits):
        return _separate(variants)

    def family(variant: Replicates) -> str:
        layout = _layout(variant[0])
        if layout is None:
            return "layout unknown"
        return (layout if by_batch else replace(layout, micro_batch=None)).describe(with_dp=False)

    return [
        replace(group, layout=words)
        for words, same in group_by(variants, family).items()
        for group in _separate(same)
    ]


def _separate(variants: list[Replicates]) -> list[SeriesRuns]:
    """Split the variants into series with one variant of each size, taking the longest first.

    There is more than one series only where a size was run with several workloads.
    """
    at_size = group_by((v[0] for v in variants), lambda r: r.run.world_size).values()
    ways: list[Sequence[Callable[[SteadyRun], Hashable]]] = []
    if any(len({(_batch(r), _global_batch(r)) for r in runs}) > 1 for runs in at_size):
        ways.append((_batch, _global_batch))
    if any(len({_dataset_size(r) for r in runs}) > 1 for runs in at_size):
        ways.append((_dataset_size, _samples_per_worker))
    groups = []
    while variants:
        lines = [line for keys in itertools.product(*ways) for line in _lines(variants, keys)]
        longest = max(lines, key=len)
        groups.append(SeriesRuns(tuple(sorted(longest, key=lambda v: v[0].run.world_size))))
        taken = {id(variant) for variant in longest}
        variants = [variant for variant in variants if id(variant) not in taken]
    return groups


def _lines(
    variants: list[Replicates], keys: Sequence[Callable[[SteadyRun], Hashable]]
) -> list[list[Replicates]]:
    """Return the groups of variants that agree in all keys, with at most one of each size."""
    alike = group_by(variants, lambda variant: tuple(key(variant[0]) for key in keys))
    return [list({v[0].run.world_size: v for v in line}.values()) for line in alike.values()]


def _same_hardware(one: SteadyRun, other: SteadyRun) -> bool:
    unknown = None in (one.run.facts.gpus, other.run.facts.gpus)
    return unknown or _hardware(one) == _hardware(other)


def _same_workload(single: SteadyRun, runs: list[SteadyRun]) -> bool:
    both = [run for run in (single, *runs) if _dataset_size(run)]
    same_data = not both or any(
        _constant(map(k, both), WORK_TOLERANCE) for k in (_dataset_size, _samples_per_worker)
    )
    return same_data and keeps_its_batch([single, *runs])


def _constant(values: Iterable[float | None], tolerance: float = 0) -> float | None:
    """Return the first value if all are known and agree within `tolerance`, or else None."""
    listed = list(values)
    known = [value for value in listed if value]
    if len(known) < len(listed) or max(known) > min(known) * (1 + tolerance):
        return None
    return known[0]


def _order(group: SeriesRuns) -> tuple[object, ...]:
    first = group.first
    workload = (
        first.run.workload,
        first.workload.parameters or 0,
        first.workload.sequence_length or 0,
        _hardware(first) or "",
        _batch(first) or 0,
        _dataset_size(first) or 0,
    )
    return (group.basis, series_order(group.strategy), *workload)


def _layout(steady: SteadyRun) -> Layout | None:
    return steady.run.facts.layout


def _hardware(steady: SteadyRun) -> str | None:
    return steady.run.facts.gpu_model


def _batch(steady: SteadyRun) -> int | None:
    return steady.run.facts.batch_size


def _global_batch(steady: SteadyRun) -> int | None:
    return steady.run.facts.global_batch_size


def _dataset_size(steady: SteadyRun) -> int | None:
    return steady.run.facts.dataset_size


def _samples_per_worker(steady: SteadyRun) -> float | None:
    size = _dataset_size(steady)
    return size / steady.run.world_size if size else None
