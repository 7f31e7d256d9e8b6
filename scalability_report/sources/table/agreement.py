"""Check that a table's times and throughputs tell the same story about its scaling."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from scalability_report.model import RATES, Run
from scalability_report.sources.table.repeats import series_of
from scalability_report.sources.table.row import Row
from scalability_report.sources.table.speeds import AGREEMENT, Speed
from scalability_report.sources.table.stated import column_flag


@dataclass(frozen=True)
class _Pair:
    """A time and a throughput of one row."""

    row: Row
    run: Run
    time: Speed
    rate: Speed


def note_disagreements(read: Iterable[tuple[Row, Run, Sequence[Speed]]]) -> None:
    """Leave a note where a time and a throughput give different efficiencies.

    Where a row states its batch, its step time has been checked against its throughput already.
    """
    series: dict[Hashable, dict[int, list[_Pair]]] = {}
    for row, run, speeds in read:
        has_batch = run.facts.global_batch_size or run.training.tokens_per_step
        times = [s for s in speeds if s.basis == "epoch" or (s.basis == "step" and not has_batch)]
        rate = next((speed for speed in speeds if speed.basis in RATES), None)
        if times and rate and not row.layout.is_summary:
            key = (series_of(run), run.facts.dataset_size, times[0].header.text, rate.header.text)
            sizes = series.setdefault(key, {})
            sizes.setdefault(run.world_size, []).append(_Pair(row, run, times[0], rate))
    for sizes in series.values():
        base, *others = (pairs for _, pairs in sorted(sizes.items()))
        if remark := next(filter(None, (_disagreement(base, pairs) for pairs in others)), None):
            base[0].row.note(remark)


def _disagreement(base: Sequence[_Pair], pairs: Sequence[_Pair]) -> str | None:
    first, pair = base[0], pairs[0]
    growth = pair.run.world_size / first.run.world_size
    by_time = fmean(p.time.time_s for p in base) / fmean(p.time.time_s for p in pairs) / growth
    by_rate = fmean(p.rate.time_s for p in base) / fmean(p.rate.time_s for p in pairs) / growth
    # A step's work may stay the same or grow with the workers. An epoch's grows only if so stated.
    may_grow = pair.time.basis == "step" or pair.run.scaling == "weak"
    readings = (by_time, by_time * growth) if may_grow else (by_time,)
    allowed = AGREEMENT + sum(p.time.rounding + p.rate.rounding for p in (first, pair)) / 2
    if any(abs(reading / by_rate - 1) <= allowed for reading in readings):
        return None
    by_time = min(readings, key=lambda reading: abs(reading / by_rate - 1))
    time, rate = pair.time.header.text, pair.rate.header.text
    used, other = (rate, time) if pair.run.basis in RATES else (time, rate)
    return (
        f"Time and throughput disagree: at a size of {pair.run.world_size:,}, “{rate}” gives an "
        f"efficiency of {by_rate * 100:.0f} % and “{time}” one of {by_time * 100:.0f} %. “{used}” "
        f"is used. To use “{other}” instead, add {column_flag('ignore', used)}."
    )
