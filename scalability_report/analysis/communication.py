"""A point's collectives, over its repeats."""

from __future__ import annotations

from dataclasses import replace
from statistics import fmean

from scalability_profiling.shared.job.traffic import Traffic
from scalability_report.analysis.scaling import Point
from scalability_report.analysis.series import group_by
from scalability_report.analysis.steady import mean_of_known


def traffic_of(point: Point) -> list[Traffic]:
    """Return the point's collectives by operation, group size and message size.

    Figures are means over the runs that recorded any. Groups of one rank move nothing, and are left
    out.
    """
    runs = [steady.run.traffic for steady in point.runs if steady.run.traffic]

    def kind(one: Traffic) -> tuple[str, int, int]:
        top = 1 << (one.size_bytes - 1).bit_length() if one.mixed_sizes else one.size_bytes
        return one.operation, one.group_size, top

    rows = []
    for _, same in sorted(
        group_by((t for run in runs for t in run if t.group_size > 1), kind).items()
    ):
        time_s = mean_of_known(one.time_s for one in same)
        rows.append(
            replace(
                same[0],
                size_bytes=round(fmean(one.size_bytes for one in same)),
                calls=sum(one.calls for one in same) / len(runs),
                time_s=time_s and time_s * len(same) / len(runs),
                transfer_s=mean_of_known(one.transfer_s for one in same),
                busbw_gb_s=mean_of_known(one.busbw_gb_s for one in same),
            )
        )
    return rows


def transfer_and_waiting_s(point: Point) -> tuple[float, float] | None:
    """Return the seconds that collectives spend transferring and waiting, or None if untimed.

    Both are per steady epoch or step, as means over ranks, whether or not computation hides them.
    """
    pairs = []
    for steady in point.runs:
        own = [
            (float(times.held_s.mean()), float(times.waiting_s.mean()))
            for times in (measurement.ranks for measurement in steady.counted)
            if times and times.held_s is not None and times.waiting_s is not None
        ]
        pairs += [tuple(map(fmean, zip(*own, strict=True)))] if own else []
    if not pairs:
        return None
    held_s, waiting_s = map(fmean, zip(*pairs, strict=True))
    return max(held_s - waiting_s, 0), waiting_s
