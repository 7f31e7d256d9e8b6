"""What changed at one size."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from scalability_profiling.shared.wording import listing
from scalability_report.comparison.matching import Pair
from scalability_report.comparison.noise import Noise
from scalability_report.comparison.sides import CATEGORIES, ComparedPoint
from scalability_report.model import Basis

Verdict = Literal["slower", "faster", "within_noise"]

#: What is put down to rounding: percentage points above a limit, and the share of a time by which
#: its breakdown may miss it.
_LIMIT_ROUNDING_PCT, _SUM_ROUNDING = 1e-9, 0.005


@dataclass(frozen=True)
class Change:
    """What changed from A to B at one size. Times are per `basis`; fractions are of A's time."""

    strategy: str
    workload: str
    world_size: int
    basis: Basis
    runs_a: int
    runs_b: int
    time_a_s: float
    time_b_s: float
    change_s: float
    change_fraction: float
    #: The slowdown that chance alone could show.
    noise_fraction: float
    #: The standard deviation between runs that was assumed, for want of repeats.
    assumed_spread: float | None
    verdict: Verdict
    #: Adds up to `change_s`. A part that either side lacks is None, and counted in `other`.
    breakdown_change_s: dict[str, float | None] | None
    #: The category that accounts for most of a change beyond the noise.
    category: str | None
    #: `category`, and any that moved by more than the noise of the whole, even if they cancel out.
    changed_categories: tuple[str, ...]
    #: How A and B differ in work or hardware. Empty unless differences were allowed.
    differences: tuple[str, ...]
    remarks: tuple[str, ...]
    #: Words for the layout, if either side has several at this size.
    layout: str = ""
    #: What `world_size` counts: "rank" or "node".
    size_unit: str = "rank"

    def exceeds(self, slowdown_pct: float) -> bool:
        """Return whether B is slower than A by more than this percentage."""
        # Exactly the limit is allowed, however it rounds.
        return self.change_fraction * 100 > slowdown_pct + _LIMIT_ROUNDING_PCT


def measure_change(pair: Pair, noise: Noise, limit_pct: float | None) -> Change:
    """Return how a pair's time changed, whether that is beyond the noise, and in which parts."""
    a, b = pair.a, pair.b
    change_s, noise_fraction = b.time_s - a.time_s, math.expm1(noise.margin)
    verdict: Verdict = "within_noise"
    if abs(math.log(b.time_s / a.time_s)) > noise.margin:
        verdict = "slower" if change_s > 0 else "faster"
    parts, remarks = _breakdown_change(pair)
    # Erratic runs widen the noise, and must not excuse a slowdown that every one of them shows.
    if verdict == "within_noise" and limit_pct is not None and _always_over(pair, limit_pct):
        verdict = "slower"
        remarks.append(
            f"every run of B is over {limit_pct:g} % slower than every run of A, which counts "
            "whatever the noise"
        )
    known = {name: value for name, value in (parts or {}).items() if value is not None}
    main = max(known, key=lambda name: known[name] * change_s, default=None)
    main = None if verdict == "within_noise" else main
    noise_s = noise_fraction * a.time_s
    moved = [name for name in known if name == main or abs(known[name]) > noise_s]
    return Change(
        strategy=a.strategy,
        workload=a.workload,
        world_size=a.world_size,
        basis=a.basis,
        runs_a=a.runs,
        runs_b=b.runs,
        time_a_s=a.time_s,
        time_b_s=b.time_s,
        change_s=change_s,
        change_fraction=change_s / a.time_s,
        noise_fraction=noise_fraction,
        assumed_spread=noise.assumed_spread,
        verdict=verdict,
        breakdown_change_s=parts,
        category=main,
        changed_categories=tuple(sorted(moved, key=lambda name: -abs(known[name]))),
        differences=tuple(pair.differences),
        remarks=(*pair.remarks, *remarks),
        layout=a.layout_words or b.layout_words,
        size_unit=a.size_unit,
    )


def _always_over(pair: Pair, limit_pct: float) -> bool:
    """Return whether both sides have repeats, and B's fastest is over the limit of A's slowest."""
    a, b = pair.a.run_times_s, pair.b.run_times_s
    return min(len(a), len(b)) > 1 and (min(b) / max(a) - 1) * 100 > limit_pct + _LIMIT_ROUNDING_PCT


def _measured_differently(pair: Pair) -> tuple[set[str], list[str]]:
    """Return the categories that could differ just by how A and B were measured, and a remark."""
    a, b = pair.a.breakdown_from, pair.b.breakdown_from
    differing = [name for name in ("compute", "communication") if a.get(name) != b.get(name)]
    if not differing:
        return set(), []
    # The profile also tells how much communication is hidden, and a CPU's compute is a share of
    # what communication leaves.
    affected = {"communication", "waiting"} if pair.a.world_size > 1 else set()
    if "compute" in differing or not pair.on_gpus:
        affected.add("compute")
    how = "; ".join(
        f"{name} from {a.get(name, 'no stated source')} in A and "
        f"{b.get(name, 'no stated source')} in B"
        for name in differing
    )
    names = listing(name for name in CATEGORIES if name in affected)
    return affected, [f"A and B were measured differently ({how}), so “other” includes {names}"]


def _breakdown_change(pair: Pair) -> tuple[dict[str, float | None] | None, list[str]]:
    """Return the change in seconds by category, or None if it is not known, and remarks on it."""
    a, b = pair.a.breakdown_s, pair.b.breakdown_s
    if a is None or b is None:
        sides = "neither side has a" if a is b else f"{'A' if a is None else 'B'} has no"
        return None, [f"{sides} breakdown, so no category is named"]
    for side, point in (("A", pair.a), ("B", pair.b)):
        if not _adds_up(point):
            return None, [f"{side}'s breakdown does not add up to its time, so it is not used"]
    parts: dict[str, float | None] = {}
    for name in CATEGORIES[:-1]:
        before, after = a[name], b[name]
        parts[name] = None if before is None or after is None else after - before
    lacking = [name.replace("_", " ") for name, value in parts.items() if value is None]
    if len(lacking) == len(parts):
        return None, ["no category was measured on both sides"]
    folded, remarks = _measured_differently(pair)
    if folded <= {name for name, value in parts.items() if value is None}:
        remarks = []
    parts |= dict.fromkeys(folded)
    parts["other"] = pair.b.time_s - pair.a.time_s - sum(filter(None, parts.values()))
    remark = f"“other” includes what was not measured on both sides: {', '.join(lacking)}"
    return parts, [remark, *remarks] if lacking else remarks


def _adds_up(point: ComparedPoint) -> bool:
    total_s = sum(filter(None, (point.breakdown_s or {}).values()))
    return math.isclose(total_s, point.time_s, rel_tol=_SUM_ROUNDING)
