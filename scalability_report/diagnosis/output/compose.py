"""A diagnosis as a document, for the terminal and for the page."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from scalability_profiling.shared.wording import (
    NOT_MEASURED,
    counted,
    format_numbers,
    number,
    percent,
)
from scalability_report.diagnosis.evidence import WATCHDOG
from scalability_report.diagnosis.examination import Examination
from scalability_report.diagnosis.failures import Ending
from scalability_report.diagnosis.hangs import Hang, last_operations
from scalability_report.diagnosis.layout.topology import DP, PP, TP, RankGrid, Topology
from scalability_report.diagnosis.output.steps import next_steps
from scalability_report.diagnosis.output.verdicts import headline, layout_sentence, slow_sentence
from scalability_report.diagnosis.slow.patterns import Patterns
from scalability_report.diagnosis.slow.statistics import COLUMNS, LastArrivals
from scalability_report.diagnosis.slow.timing import Timing
from scalability_report.render.document import (
    Block,
    Column,
    Document,
    Heading,
    Item,
    Items,
    Paragraph,
    Picture,
    RowGroup,
    TextTable,
)

#: The rows of a table without --verbose.
MAX_ROWS = 16

Row = tuple[str, ...]

#: Every figure that a page can have, by name.
CAPTIONS = {
    "wait_graph": "An arrow runs from the ranks that wait to those that they wait for.",
    "lateness": "How late each rank's own work made it. Grey is not measured.",
    "step_times": "The time of each step after start-up.",
}


def compose(
    found: Examination, pictures: Collection[str] = (), *, verbose: bool, warnings: bool = False
) -> Document:
    """Return the diagnosis as a document, with those figures that `pictures` names.

    Without `verbose`, long tables keep their most telling rows. A terminal gets its `warnings` on
    standard error instead.
    """
    most = None if verbose else MAX_ROWS
    shown = {
        name: [Picture(name, text)] if name in pictures else [] for name, text in CAPTIONS.items()
    }
    blocks = list(_ending(found.ending, is_all=not (found.topologies or found.hang)))
    if found.hang:
        blocks += [*_hang(found.hang, found), *shown["wait_graph"]]
        blocks += _waits(found.hang, most)
    with_positions = found.hang or found.test == "hang" or (verbose and found.test == "all")
    if with_positions and found.topologies:
        blocks += _positions(found.topologies[0], found.hang, most)
    if timing := found.timing:
        suspects = timing.slow_ranks
        blocks += [Heading("Slow ranks")] if suspects or timing.remarks or shown["lateness"] else []
        if suspects:
            blocks.append(Items(tuple(Item(slow_sentence(s, timing)) for s in suspects[:most])))
        if timing.inseparable and (suspects or found.hang):
            late = format_numbers(timing.inseparable)
            blocks.append(Paragraph(f"Ranks {late} were late together, and cannot be told apart."))
        blocks += [*map(Paragraph, timing.remarks), *shown["lateness"]]
        if timing.patterns:
            blocks += [
                Heading("Steps"),
                _steps(timing.patterns, timing.origin),
                *shown["step_times"],
            ]
            if timing.patterns.periods and (verbose or found.test == "slow"):
                blocks.append(_periods(timing.patterns, most))
        if verbose or found.test == "slow" or not found.hang:
            tables = list(_rank_tables(timing, most))
            blocks += [Heading("Ranks"), *tables] if tables else []
    if found.layout and (verbose or found.test == "parallel"):
        blocks += [Heading("Groups"), _groups(found.layout, most)]
    if warnings and found.warnings:
        blocks += [Heading("Warnings"), Items(tuple(map(Item, found.warnings)))]
    blocks += [Heading("What to do next"), Items(tuple(map(Item, next_steps(found))))]
    read = " ".join(map(_read, found.topologies)) or "This rests on the job's output."
    if found.layout is not None and found.test != "parallel":
        read += f" {layout_sentence(found)}"
    return Document(headline(found), read, tuple(blocks))


def _table(caption: str, columns: Sequence[Column], rows: Sequence[Row], of: int) -> TextTable:
    """Return a table of the rows. Its caption says so if they are fewer than the `of` there are."""
    if len(rows) < of:
        caption += f" These are {len(rows)} of {of:,} rows; --verbose and --json give all."
    return TextTable(caption, tuple(columns), (RowGroup("", "", tuple(rows)),))


def _words(*titles: str) -> list[Column]:
    """Return columns that hold text rather than numbers."""
    return [Column(title, numeric=False) for title in titles]


def _read(topology: Topology) -> str:
    """Return a sentence on how much was read from one source."""
    evidence = topology.evidence
    at_least = "at least " if evidence.format == WATCHDOG and not evidence.world_size else ""
    return (
        f"Read {counted(len(evidence.operations), 'operation')} of {len(evidence.ranks):,} of "
        f"{at_least}{counted(topology.world_size, 'rank')} ({evidence.format})."
    )


def _ending(ending: Ending, *, is_all: bool) -> Iterator[Block]:
    """Yield a failure's line and the last step. `is_all` says that there is no other evidence."""
    if failure := ending.failure:
        yield Heading("Failure")
        items = [Item(failure.message, "The line:"), Item(failure.file, "From:")]
        if failure.code_line:
            items.append(Item(failure.code_line, "The code:"))
        yield Items(tuple(items))
    if ending.last_line and (is_all or failure):
        yield Paragraph(f"The last sign of progress: {ending.last_line}")


def _hang(hang: Hang, found: Examination) -> Iterator[Block]:
    """Yield the section on a hang: its causes, and the hosts and stacks of the named ranks."""
    if hang.causes or hang.waits:
        yield Heading("Hang")
    if hang.causes:
        yield Items(tuple(Item(cause.message) for cause in hang.causes[:MAX_ROWS]))
    states = found.topologies[0].evidence.ranks if found.topologies else {}
    hosts: dict[str, list[int]] = defaultdict(list)
    for rank in hang.culprits or hang.suspects:
        if host := found.ending.hosts.get(rank):
            hosts[host].append(rank)
    if 0 < len(hosts) <= MAX_ROWS:
        yield Paragraph(
            "Hosts: " + "; ".join(f"{format_numbers(r)} on {h}" for h, r in hosts.items()) + "."
        )
    for rank in [r for r in hang.culprits or hang.suspects if r in states and states[r].stack][:2]:
        yield Paragraph(f"The stack of rank {rank}, innermost last:")
        yield Items(tuple(map(Item, states[rank].stack[-10:])))


def _waits(hang: Hang, most: int | None) -> list[Block]:
    """Return the table of who waits for whom, or nothing if no rank waits."""
    rows = [
        (
            format_numbers(wait.ranks, 4),
            format_numbers(wait.waiting_for, 4) or NOT_MEASURED,
            wait.communicator,
            wait.operation,
            NOT_MEASURED if wait.sequence is None else str(wait.sequence),
        )
        for wait in hang.waits[:most]
    ]
    columns = [*_words("Ranks", "Wait for", "Communicator", "Operation"), Column("Number")]
    return (
        [_table("Waits, nearest to the cause first.", columns, rows, len(hang.waits))]
        if rows
        else []
    )


def _positions(topology: Topology, hang: Hang | None, most: int | None) -> list[Block]:
    """Return the section on last operations, with the awaited communicators first."""
    alike: dict[Row, list[int]] = defaultdict(list)
    for last in last_operations(topology):
        state = {True: "completed", False: "pending", None: NOT_MEASURED}[last.completed]
        sequence = NOT_MEASURED if last.sequence is None else str(last.sequence)
        alike[last.communicator, last.operation or NOT_MEASURED, sequence, state].append(last.rank)
    named = {*hang.culprits, *hang.suspects} if hang else set()
    awaited = (
        {wait.communicator for wait in hang.waits if named & {*wait.waiting_for}} if hang else ()
    )
    ordered = sorted(
        alike, key=lambda row: (row[0] not in awaited, row[0], named.isdisjoint(alike[row]))
    )
    rows = [(row[0], format_numbers(alike[row], 4), *row[1:]) for row in ordered[:most]]
    columns = [*_words("Communicator", "Ranks", "Operation"), Column("Number"), *_words("State")]
    caption = "Each rank's last operation on each communicator."
    return [Heading("Last operations"), _table(caption, columns, rows, len(alike))] if rows else []


def _steps(patterns: Patterns, origin: str) -> Items:
    """Return the sentences on step time: its range, outliers, drift and missing calls."""
    known = patterns.step_s[np.isfinite(patterns.step_s)]
    items = [
        f"Steps are numbered from 0, and begin {number(patterns.bounds_s[0])} s after {origin}. "
        f"The {len(known):,} that count take {number(patterns.usual_s)} s at the median, and "
        f"from {number(float(known.min()))} to {number(float(known.max()))} s."
    ]
    if outliers := patterns.outliers:
        items.append(f"Steps far from the median: {format_numbers(outliers)}.")
    if (drift := patterns.drift) is not None:
        way = "grows" if drift > 0 else "falls"
        items.append(f"Step time {way} steadily, by {percent(abs(drift), 0)} % over the run.")
    items += [
        f"Steps that lack a call of {period.operation} on {period.communicator}: "
        f"{format_numbers(period.missing_in)}."
        for period in patterns.periods
        if period.missing_in
    ][:5]
    return Items(tuple(map(Item, items)))


def _periods(patterns: Patterns, most: int | None) -> TextTable:
    rows = [
        (
            period.communicator,
            period.operation,
            NOT_MEASURED if period.size is None else f"{period.size:,}",
            f"{period.calls_per_step:.4g}",
            number(period.period_s * 1000),
            str(len(period.missing_in)),
        )
        for period in patterns.periods[:most]
    ]
    columns = [
        *_words("Communicator", "Operation"),
        Column("Size", "as logged"),
        Column("Calls", "per step"),
        Column("Period", "ms"),
        Column("Missing", "steps"),
    ]
    return _table("The calls that repeat, on the first rank.", columns, rows, len(patterns.periods))


def _rank_tables(timing: Timing, most: int | None) -> Iterator[TextTable]:
    """Yield the tables with a row per rank. If they are cut, the slowest ranks stay."""
    last, slow = timing.last_arrivals, {one.rank for one in timing.slow_ranks}
    everyone = list(timing.topology.evidence.ranks)
    slow_s = last.slow_s["Total"] if last else np.zeros(timing.topology.world_size)
    ranks = sorted(sorted(everyone, key=lambda r: (r not in slow, -slow_s[r]))[:most])
    if last:
        yield from _arrival_tables(last, ranks, len(everyone))
    yield from _rate_table(timing, ranks)


def _arrival_tables(last: LastArrivals, ranks: Sequence[int], of: int) -> Iterator[TextTable]:
    above = {column: last.times_last_above_least(column) for column in COLUMNS}

    def table(caption: str, unit: str, cell: Callable[[str, int], str]) -> TextTable:
        rows = [
            (str(r), *(cell(c, r) if last.participations[c][r] else "n/a" for c in COLUMNS))
            for r in ranks
        ]
        return _table(caption, [Column("Rank"), *(Column(c, unit) for c in COLUMNS)], rows, of)

    if last.participations["Total"].any():
        yield table(
            "Cumulative slow time: the rank's arrival less the second-last, where it came last. "
            "A rank that was only delayed by another has some too. Sends do not count.",
            "s",
            lambda column, rank: f"{last.slow_s[column][rank]:,.3f}",
        )
        yield table(
            "Times last, less the smallest count in the column.",
            "calls",
            lambda column, rank: f"{above[column][rank]:,}",
        )
        yield table(
            "Times last, as a share of the rank's calls. A small bias can make it high.",
            "%",
            lambda c, rank: percent(last.times_last[c][rank] / last.participations[c][rank]),
        )


def _rate_table(timing: Timing, ranks: Sequence[int]) -> Iterator[TextTable]:
    chosen = set(ranks)
    rows = [
        (
            f"{rate.rank}*" if rate.stands_out else str(rate.rank),
            f"{rate.score:.2f}",
            number(rate.calls_per_s),
            *(
                number(1000 * s)
                for s in (
                    rate.interval_mean_s,
                    rate.interval_std_s,
                    rate.interval_p95_s,
                    rate.interval_max_s,
                )
            ),
            f"{rate.interval_cv:.2f}",
        )
        for rate in timing.rates
        if rate.rank in chosen
    ]
    columns = [
        Column("Rank"),
        Column("Score"),
        Column("Calls", "per s"),
        *(Column(title, "ms") for title in ("Mean", "Deviation", "p95", "Maximum")),
        Column("CV"),
    ]
    caption = (
        "Intervals between calls. A score of 1 is usual; * marks two of score, rate and CV "
        "standing out."
    )
    if rows:
        yield _table(caption, columns, rows, len(timing.rates))


def _groups(layout: RankGrid, most: int | None) -> TextTable:
    groups = []
    for role in (TP, PP, DP):
        found = layout.groups(role)
        rows = tuple((str(i), format_numbers(g, 64)) for i, g in enumerate(found[:most]))
        remark = f"{counted(len(found), 'group')} of {len(found[0])}"
        if len(rows) < len(found):
            remark += "; --verbose lists all"
        groups.append(RowGroup(role, remark, rows if len(found[0]) > 1 else ()))
    return TextTable(
        "The groups of the layout.", (Column("Group"), *_words("Ranks")), tuple(groups)
    )
