"""Pair the points of two sides, and say why the others have no partner."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from scalability_profiling.shared.wording import listing
from scalability_report.analysis.series import group_by
from scalability_report.comparison.sides import ComparedPoint, Side

_NAMES = {
    "workload": "workload",
    "batch_size": "batch size",
    "global_batch_size": "global batch size",
    "dataset_size": "dataset size",
    "parameters": "number of parameters",
    "sequence_length": "sequence length",
    "zero": "ZeRO stage",
    "micro_batch": "micro-batch",
    "gpu_model": "GPU",
    "gpus": "number of GPUs",
    "nodes": "number of nodes",
    "cpu_model": "CPU",
    "cpu_cores": "number of CPU cores",
    "threads": "number of threads",
}
_WORK_AND_HARDWARE = (
    *("workload", "batch_size", "global_batch_size"),
    *("gpu_model", "gpus", "nodes"),
    *("parameters", "precision", "sequence_length"),
    *("layout", "zero", "micro_batch", "accumulation"),
)


@dataclass(frozen=True)
class Pair:
    """A point of A and a point of B, with the same strategy and size."""

    a: ComparedPoint
    b: ComparedPoint

    @property
    def differences(self) -> list[str]:
        """How the points differ in work or hardware, so that their times measure other things."""
        return [self._both(key) for key in self._differing() if key in self._decisive()]

    @property
    def remarks(self) -> list[str]:
        """What else to know, such as another torch version, which may be the change under test."""
        remarks = [self._both(key) for key in self._differing() if key not in self._decisive()]
        for side, own, other in (("A", self.a, self.b), ("B", self.b, self.a)):
            lacking = other.facts.keys() - own.facts.keys()
            if own.layout is None:  # Naming the layout covers its parts.
                lacking -= {"zero", "micro_batch", "accumulation"}
            unknown = [_NAMES.get(k, k) for k in self._decisive() if k in lacking]
            if unknown:
                remarks.append(f"{side} does not state its {listing(unknown, 10)}")
            if own.scaled_up:
                remarks.append(f"{side}'s time is scaled up from epochs that were cut short")
        return remarks

    @property
    def on_gpus(self) -> bool:
        return any(p.facts.get("gpus") or p.facts.get("gpu_model") for p in (self.a, self.b))

    def _decisive(self) -> list[str]:
        """Return the facts in which the points must agree for their times to be comparable."""
        return [
            *_WORK_AND_HARDWARE,
            *(["dataset_size"] if self.a.basis == "epoch" else []),
            *([] if self.on_gpus else ["cpu_model"]),
        ]

    def _differing(self) -> list[str]:
        return [key for key, value in self.a.facts.items() if self.b.facts.get(key, value) != value]

    def _both(self, key: str) -> str:
        first, second = (_shown(point.facts[key]) for point in (self.a, self.b))
        return f"the {_NAMES.get(key, key)} is {first} in A and {second} in B"


@dataclass(frozen=True)
class Unmatched:
    """A point that was not compared, and the reason."""

    #: "A", "B" or "both".
    side: str
    strategy: str
    workload: str
    world_size: int
    reason: str
    #: A has it, and B's run of it failed or was excluded.
    failed: bool = False
    #: Words for its layout, if its strategy has several at this size.
    layout: str = ""


def match(first: Side, second: Side, allow_differences: bool) -> tuple[list[Pair], list[Unmatched]]:
    """Return the pairs of points that can be compared, and the points that are left over."""
    a, b = first.points, second.points
    sided = [*(("A", point) for point in a), *(("B", point) for point in b)]
    pairs, unmatched = [], []
    for group in group_by(sided, lambda one: (one[1].strategy, one[1].world_size)).values():
        left, right = ([point for side, point in group if side == name] for name in "AB")
        found = _alike(left, right)
        has_several_layouts = any(point.layout_words for _, point in group)
        left = [point for point in left if not any(point is pair.a for pair in found)]
        right = [point for point in right if not any(point is pair.b for pair in found)]
        if len(left) == len(right) == 1 and (
            not has_several_layouts or left[0].may_have(right[0].layout)
        ):
            last = Pair(left[0], right[0])
            if _unit_mismatch(last) or not allow_differences:
                reason = _unit_mismatch(last) or "; ".join(last.differences)
                unmatched.append(_unmatched("both", last.a, reason))
            else:
                found.append(last)
        else:
            for point in left:
                lost = second.why_lost(point)
                reason = f"B {lost}" if lost else _why_alone("A", point, b)
                unmatched.append(_unmatched("A", point, reason, failed=bool(lost)))
            unmatched += [_unmatched("B", point, _why_alone("B", point, a)) for point in right]
        pairs += found
    return pairs, unmatched


def _alike(left: list[ComparedPoint], right: list[ComparedPoint]) -> list[Pair]:
    """Return the pairs that agree in units, work and hardware, preferring equal workloads.

    A point that fits two of the other side's gets neither, since a guess could be the wrong one.
    """
    fitting = [Pair(one, other) for one in left for other in right if one.may_have(other.layout)]
    fitting = [pair for pair in fitting if not (_unit_mismatch(pair) or pair.differences)]
    exact = _unambiguous([pair for pair in fitting if pair.a.workload == pair.b.workload])
    return exact + _unambiguous(
        [p for p in fitting if not any(_share_a_point(p, one) for one in exact)]
    )


def _unambiguous(pairs: list[Pair]) -> list[Pair]:
    """Return the pairs that share no point with another pair."""
    return [pair for pair in pairs if sum(_share_a_point(pair, other) for other in pairs) == 1]


def _share_a_point(one: Pair, other: Pair) -> bool:
    return one.a is other.a or one.b is other.b


def _unit_mismatch(pair: Pair) -> str | None:
    """Return words for how the points differ in their unit of time or size, or None."""
    if pair.a.basis != pair.b.basis:
        return f"A has a time per {pair.a.basis} and B a time per {pair.b.basis}"
    if pair.a.size_unit != pair.b.size_unit:
        return f"A counts {pair.a.size_unit}s and B counts {pair.b.size_unit}s"
    return None


def _why_alone(side: str, point: ComparedPoint, others: Sequence[ComparedPoint]) -> str:
    same = [other for other in others if other.strategy == point.strategy]
    if rivals := [other for other in same if other.world_size == point.world_size]:
        if not any(point.may_have(rival.layout) for rival in rivals):
            return f"only {side} has this layout"
        other = "B" if side == "A" else "A"
        workload = f"{side}'s workload ({point.workload or 'unnamed'})"
        return f"{other} has no single point that matches {workload}"
    return f"only {side} has this {'size' if same else 'strategy'}"


def _unmatched(side: str, point: ComparedPoint, reason: str, failed: bool = False) -> Unmatched:
    return Unmatched(
        side, point.strategy, point.workload, point.world_size, reason, failed, point.layout_words
    )


def _shown(value: str | int) -> str:
    return f"{value:,}" if isinstance(value, int) else value or "unnamed"
