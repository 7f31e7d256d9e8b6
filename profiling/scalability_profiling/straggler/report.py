"""Compare what the ranks measured in one interval."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

#: The names of the two sections that Megatron has.
STEP, FETCH = "step", "batch"
#: A rank whose score is below this is flagged.
THRESHOLD = 0.75
#: A difference below this time, or this share of the slowest step, is noise whatever its ratio.
NEGLIGIBLE_MS, _NEGLIGIBLE_SHARE = 1.0, 0.02
#: A TP group is named when it is slower than the others' median by at least this fraction.
_SLOW_GROUP_EXCESS = 0.1
#: A line names at most so many slow ranks.
_MAX_NAMED = 8

_METRICS = {
    "Rtt": ("rtt_ms", "ms"),
    "Pwr": ("power_w", "W"),
    "Tmp": ("temperature_c", "C"),
    "Utl": ("utilization_pct", "%"),
    "Clk": ("clock_mhz", "MHz"),
    "DRtt": ("fetch_ms", "ms"),
    "Etpt": ("throughput_tf", "TF"),
}
# How far from the others' median a reading must be, most telling first. Negative means below.
_STANDING_OUT = (("Clk", -0.05), ("Tmp", 0.12), ("Pwr", -0.15), ("Utl", -0.15), ("Pwr", 0.15))


@dataclass(frozen=True)
class RankInterval:
    """What one rank measured between two reports."""

    host: str
    #: The time per iteration, by section.
    sections_ms: dict[str, float]
    #: The least that each section has taken on this rank in any interval.
    best_ms: dict[str, float]
    #: The readings, by Megatron's abbreviation. What was not measured is left out.
    values: dict[str, float]


@dataclass(frozen=True)
class StragglerReport:
    """The comparison of all ranks. Scores run from 0 to 1, by section and then by rank."""

    #: The fastest rank's time over this rank's.
    relative_scores: dict[str, dict[int, float]]
    #: The rank's own best time over its present one.
    individual_scores: dict[str, dict[int, float]]
    #: The ranks that are slow against the others, the slowest first.
    stragglers: list[int]
    #: With a TP size: the ranks of the slowest group, and the one whose GPU stands out.
    tp_group: list[int] | None
    suspect_rank: int | None
    lines: list[str]
    metrics: dict[str, float]


def compare(ranks: Sequence[RankInterval], listed: int, tp_size: int | None) -> StragglerReport:
    """Score the ranks against the fastest and against their own best, and name the slow ones.

    If `listed` is above 1, so many ranks with the lowest and the highest throughput are listed.
    """
    names = dict.fromkeys(name for rank in ranks for name in rank.sections_ms)
    times_ms = {
        name: {r: one.sections_ms[name] for r, one in enumerate(ranks) if one.sections_ms.get(name)}
        for name in names
    }
    relative = {}
    for name, own in times_ms.items():
        fastest_ms = min(own.values(), default=0)
        relative[name] = {rank: fastest_ms / ms for rank, ms in own.items()}
    individual = {
        name: {r: ranks[r].best_ms[name] / ms for r, ms in own.items()}
        for name, own in times_ms.items()
    }
    lines, metrics = _extremes(ranks)
    lines += _lists(ranks, listed)
    noise_ms = max(
        NEGLIGIBLE_MS, _NEGLIGIBLE_SHARE * max(times_ms.get(STEP, {}).values(), default=0)
    )
    lost_ms: dict[int, float] = {}
    for against, scores in (("the fastest rank", relative), ("their own best", individual)):
        for name, by_rank in scores.items():
            lost = {r: times_ms[name][r] * (1 - s) for r, s in by_rank.items() if s < THRESHOLD}
            slow = sorted((r for r in lost if lost[r] > noise_ms), key=by_rank.__getitem__)
            if slow:
                shown = ", ".join(
                    f"{r} on {ranks[r].host} ({by_rank[r]:.2f})" for r in slow[:_MAX_NAMED]
                )
                more = f" and {len(slow) - _MAX_NAMED} more" if len(slow) > _MAX_NAMED else ""
                lines.append(f"^^^^ Ranks slow in {name!r} against {against}: {shown}{more}")
            if scores is relative and by_rank:
                metrics[f"min_score/{name}"] = min(by_rank.values())
                lost_ms.update({r: max(lost[r], lost_ms.get(r, 0)) for r in slow})
    stragglers = sorted(lost_ms, key=lambda rank: -lost_ms[rank])
    metrics["stragglers"] = len(stragglers)
    group = suspect = None
    if (
        tp_size
        and tp_size > 1
        and (found := _slow_group(times_ms.get(STEP, {}), tp_size, noise_ms))
    ):
        group, excess = found
        suspect, evidence = _standing_out(ranks, group)
        lines.append(
            f"^^^^ TP group {group[0] // tp_size} (ranks {group[0]}-{group[-1]}) is the straggler, "
            f"{excess:.0%} slower than the others. {evidence}"
        )
    return StragglerReport(relative, individual, stragglers, group, suspect, lines, metrics)


def _known(ranks: Sequence[RankInterval], key: str) -> list[tuple[float, int]]:
    """Return the (value, rank) pairs of the ranks that have this reading, the lowest first."""
    return sorted((one.values[key], r) for r, one in enumerate(ranks) if key in one.values)


def _extremes(ranks: Sequence[RankInterval]) -> tuple[list[str], dict[str, float]]:
    """Return Megatron's line of each reading's minimum and maximum, and the same as metrics."""
    parts, metrics = [time.strftime("[%Y-%m-%d %H:%M:%S]")], {}
    for key, (name, unit) in _METRICS.items():
        known = _known(ranks, key)
        for label, end, at in (("Mn", "min", 0), ("Mx", "max", -1)):
            if not known:
                parts.append(f"{label}{key}/Rnk: n/a")
                continue
            value, rank = known[at]
            parts.append(f"{label}{key}/Rnk: {value:.2f}{unit}/{rank}")
            metrics[f"{end}_{name}"] = value
    if known := _known(ranks, "Rtt"):
        metrics["slowest_rank"] = known[-1][1]
    return [" | ".join(parts)], metrics


def _lists(ranks: Sequence[RankInterval], listed: int) -> list[str]:
    """Return Megatron's lines of the ranks with the lowest and the highest throughput."""
    known = _known(ranks, "Etpt")
    if listed < 2 or not known:
        return []
    count = min(listed, len(known))
    bottom, top = (
        "".join(f" {value:.2f}/{rank}," for value, rank in some)
        for some in (known[:count], known[-count:])
    )
    return [
        f"^^^^ Bottom {count} Ranks with lowest  Etpt(TF):{bottom}",
        f"^^^^ Top    {count} Ranks with highest Etpt(TF):{top}",
    ]


def _slow_group(
    times_ms: Mapping[int, float], tp_size: int, noise_ms: float
) -> tuple[list[int], float] | None:
    """Return the slowest TP group's ranks and its excess as a fraction, or None if none is slow.

    The ranks of a TP group wait for each other, so they are slow together.
    """
    groups: dict[int, float] = {}
    for rank, time_ms in times_ms.items():
        groups[rank // tp_size] = max(time_ms, groups.get(rank // tp_size, 0))
    if len(groups) < 2:
        return None
    slowest = max(groups, key=groups.__getitem__)
    usual_ms = median(ms for index, ms in groups.items() if index != slowest)
    if groups[slowest] - usual_ms < max(noise_ms, _SLOW_GROUP_EXCESS * usual_ms):
        return None
    return list(range(slowest * tp_size, (slowest + 1) * tp_size)), groups[slowest] / usual_ms - 1


def _standing_out(ranks: Sequence[RankInterval], group: list[int]) -> tuple[int | None, str]:
    """Return the group's rank whose GPU readings stand out, if any, and a sentence that says so."""
    for key, least in _STANDING_OUT:
        known = _known(ranks, key)
        inside = [pair for pair in known if pair[1] in group]
        if len(inside) < 2:
            continue
        value, rank = inside[0 if least < 0 else -1]
        # It must differ from its own group and from the job, or the reading is that of a waiter.
        usual = [median(v for v, r in some if r != rank) for some in (inside, known)]
        if all(other and (value / other - 1) / least >= 1 for other in usual):
            unit = _METRICS[key][1]
            return rank, (
                f"The GPU of rank {rank} on {ranks[rank].host} stands out: {key} is "
                f"{value:.0f}{unit}, against {usual[1]:.0f}{unit}."
            )
    if any(_known(ranks, key) for key, _ in _STANDING_OUT):
        return None, "No GPU's readings stand out in it."
    return None, "There are no GPU readings to tell its ranks apart."
