"""What the report says of large models: layouts, tokens, FLOP/s, MFU and memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from scalability_profiling.shared.wording import NOT_MEASURED, listing, number, percent
from scalability_report.analysis.layouts import BestLayouts, Contest
from scalability_report.analysis.results import Results
from scalability_report.analysis.scaling import Point, Series, size_noun
from scalability_report.figures.layouts import speed_per_worker, speed_unit
from scalability_report.model import Exclusion
from scalability_report.render.document import Column, Item, RowGroup, TextTable
from scalability_report.report.export import GIB
from scalability_report.report.tables import size_column

#: Up to this many layouts, the report lists them all. report.json always does.
_MAX_LISTED = 40

Columns = dict[Column, Callable[[Point], str]]


def winners_table(results: Results) -> TextTable | None:
    """Return the table of the best layout at each size, or None if there was no choice."""
    points = [point for best in results.choices for point in best.series.points]
    columns = {
        Column("Efficiency", "%"): lambda p: percent(p.efficiency),
        **_rate_columns(points),
    }

    def row(best: BestLayouts, contest: Contest) -> tuple[str, ...]:
        winner, size = best.winner(contest), f"{contest.world_size:,}"
        counts = (f"{contest.tried:,}", f"{len(contest.failures):,}")
        if winner is None:
            outcomes = sorted(set(map(_outcome, contest.failures)))
            return (size, f"none: {' or '.join(outcomes)}", *[NOT_MEASURED] * len(columns), *counts)
        return (size, _layout_name(winner, results), *_cells(columns, winner), *counts)

    groups = [
        RowGroup(best.series.label, _model(best.series), tuple(row(best, c) for c in best.contests))
        for best in results.choices
    ]
    caption = (
        "The fastest layout at each size. Efficiency is against the fastest at the smallest size. "
        "DP, TP, PP, CP and EP are data, tensor, pipeline, context and expert parallelism."
    )
    size = size_column([best.series for best in results.choices])
    titles = (size, Column("Best layout", numeric=False), *columns)
    return _table(caption + _memory_caption(points), (*titles, *_COUNTS), groups)


_COUNTS = (Column("Tried"), Column("Failed"))


def layouts_table(results: Results) -> TextTable | None:
    """Return the table of every layout that was tried, unless there are too many."""
    contests = [contest for best in results.choices for contest in best.contests]
    if sum(contest.tried for contest in contests) > _MAX_LISTED:
        return None
    columns = _rate_columns([point for contest in contests for point in contest.points])

    def rows(contest: Contest) -> Iterator[tuple[str, ...]]:
        size = f"{contest.world_size:,}"
        for point in contest.points:
            yield (size, _layout_name(point, results), *_cells(columns, point))
        for one in contest.failures:
            yield (size, f"{one.layout}: {_outcome(one)}", *[NOT_MEASURED] * len(columns))

    groups = [
        RowGroup(best.series.workload, "", tuple(row for c in best.contests for row in rows(c)))
        for best in results.choices
    ]
    size = size_column([best.series for best in results.choices])
    titles = (size, Column("Layout", numeric=False), *columns)
    return _table("Every layout that was tried, the fastest of each size first.", titles, groups)


def training_table(results: Results) -> TextTable | None:
    """Return the table of layout, tokens, FLOP/s and memory for the series that had no rivals."""
    chosen = {id(best.series) for best in results.choices}
    listed = {id(p) for best in results.choices for c in best.contests for p in c.points}
    series = [s for s in results.series if id(s) not in chosen and id(s.points[0]) not in listed]
    too_large = [one for one in results.excluded if one.kind == "out_of_memory" and one.world_size]
    series = [
        one
        for one in series
        if any(map(_tells_of_model, one.points)) or any(map(one.was_tried_by, too_large))
    ]
    points = [point for one in series for point in one.points]
    columns = _rate_columns(points)
    if speed_unit(points) not in ("Tokens/s", "TFLOP/s"):  # The summary has these.
        columns.pop(next(iter(columns)))
    if not (too_large or any(c != NOT_MEASURED for p in points for c in _cells(columns, p))):
        return None

    def rows(one: Series) -> tuple[tuple[str, ...], ...]:
        by_size = {
            failure.world_size or 0: ("out of memory", *[NOT_MEASURED] * len(columns))
            for failure in too_large
            if one.was_tried_by(failure)
        }
        for point in one.points:
            by_size[point.world_size] = (str(point.layout or NOT_MEASURED), *_cells(columns, point))
        return tuple((f"{size:,}", *cells) for size, cells in sorted(by_size.items()))

    groups = [RowGroup(one.label, _model(one), rows(one)) for one in series]
    titles = (size_column(series), Column("Layout", numeric=False), *columns)
    return _table(f"How each size trains its model.{_memory_caption(points)}", titles, groups)


def _tells_of_model(point: Point) -> bool:
    """Return whether the point has anything for the table of how it trains."""
    rates = point.rates
    known = (rates.tokens_per_s, rates.flops_per_s, rates.mfu, rates.peak_memory_bytes)
    return point.layout is not None or any(known)


def method(results: Results) -> Iterator[Item]:
    """Yield the items of the "Method" section on FLOPs, MFU and layouts."""
    points = [point for _, point in results.measured_points]
    sources = {s.run.training.flops_source: None for p in points for s in p.runs if s.flops}
    sentences = [f"FLOPs are {source}." for source in sources if source]
    peaks = {
        f"{p.rates.peak_tflops:,g} TFLOP/s {_peak_origin(p, results)}": None
        for p in points
        if p.rates.peak_tflops
    }
    if peaks:
        sentences.append(
            "MFU is model FLOP/s, without recomputation, over the peak without sparsity: "
            f"{listing(peaks)}. It does not compare fairly between makers."
        )
    if any(p.rates.mfu is not None and not p.rates.peak_tflops for p in points):
        where = "Where no peak is named, " if peaks else ""
        sentences.append(f"{where}MFU is as the source states it, by the source's own convention.")
    if sentences:
        yield Item(" ".join(sentences), "FLOPs and MFU.")
    if results.choices:
        yield Item(
            "Layouts are never averaged with each other. At each size the one with the highest "
            "throughput wins, and the winners form the series that the advice uses.",
            "Layouts.",
        )


def _peak_origin(point: Point, results: Results) -> str:
    workload = point.runs[0].workload
    if point.rates.peak_tflops == results.options.peak_tflops:
        return "as given"
    return f"for {workload.gpu_model} in {workload.precision}"


def _rate_columns(points: Sequence[Point]) -> Columns:
    unit, worker = speed_unit(points), size_noun(points)
    per_worker = [(p.rates.flops_per_s or 0) / p.world_size for p in points]
    amount, prefix = (1e12, "T") if max(per_worker, default=0) >= 1e12 else (1e9, "G")
    columns: Columns = {
        Column(unit, f"per {worker}"): lambda p: number(speed_per_worker(p, unit)),
        Column(f"{prefix}FLOP/s", f"per {worker}"): lambda p: number(
            p.rates.flops_per_s and p.rates.flops_per_s / p.world_size / amount
        ),
        Column("MFU", "%"): lambda p: percent(p.rates.mfu),
        Column("Memory", "GiB"): lambda p: _gib(p.rates.peak_memory_bytes),
        Column("Headroom", "GiB"): lambda p: _gib(p.rates.headroom_bytes),
    }
    if unit != "Tokens/s" and any(point.rates.tokens_per_s for point in points):
        columns[Column("Tokens/s", f"per {worker}")] = lambda p: number(
            p.rates.tokens_per_s and p.rates.tokens_per_s / p.world_size
        )
    return columns


def _gib(size_bytes: float | None) -> str:
    return number(size_bytes and size_bytes / GIB)


def _cells(columns: Columns, point: Point) -> list[str]:
    return [cell(point) for cell in columns.values()]


def _memory_caption(points: Sequence[Point]) -> str:
    on_gpu = {p.runs[0].run.memory.on_gpu for p in points if p.rates.peak_memory_bytes}
    kinds = {True: "the fullest GPU", False: "the largest rank's process"}
    whose = " or, on CPUs, of ".join(text for kind, text in kinds.items() if kind in on_gpu)
    return f" Memory is the peak of {whose}." if whose else ""


def _model(series: Series) -> str:
    """Return what is known of the series' model and is not in its label already."""
    words = series.points[0].runs[0].workload.model_words().values()
    return ", ".join(word for word in words if word not in series.label)


def _layout_name(point: Point, results: Results) -> str:
    """Return the point's layout, after its strategy if parallel jobs of several competed."""
    strategies = {
        other.runs[0].run.strategy
        for best in results.choices
        for contest in best.contests
        for other in contest.points
        if other.world_size > 1
    }
    named = len(strategies) > 1 and point.world_size > 1
    return f"{point.runs[0].run.strategy}: {point.layout}" if named else str(point.layout)


def _outcome(failure: Exclusion) -> str:
    return "out of memory" if failure.kind == "out_of_memory" else "failed"


def _table(caption: str, columns: Sequence[Column], groups: Sequence[RowGroup]) -> TextTable | None:
    return TextTable(caption, tuple(columns), tuple(groups)).narrowed() if groups else None
