"""A comparison as people read it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from scalability_profiling.shared.wording import NOT_MEASURED, counted, listing, number
from scalability_report.analysis.series import group_by
from scalability_report.comparison.changes import Change
from scalability_report.comparison.matching import Unmatched
from scalability_report.comparison.noise import FALSE_ALARMS
from scalability_report.model import UNITS, Basis
from scalability_report.render.document import Column, RowGroup, TextTable
from scalability_report.render.terminal import format_table


def by_place(told: Iterable[tuple[Change | Unmatched, str]]) -> list[str]:
    """Return each distinct text once, after the strategies and sizes that it holds for."""
    return [
        f"{places(point for point, _ in some)}: {text}."
        for text, some in group_by(told, lambda one: one[1]).items()
    ]


def places(points: Iterable[Change | Unmatched]) -> str:
    """Return the points' strategies and sizes in words, such as `ddp at 2 and 4; fsdp at 8`."""
    return "; ".join(
        f"{strategy} at {listing(_sizes(some), 20)}"
        for strategy, some in group_by(points, lambda point: point.strategy).items()
    )


def _sizes(points: Sequence[Change | Unmatched]) -> Iterable[str]:
    """Yield each size in rising order, with its layout or the number of its layouts."""
    for size, some in sorted(group_by(points, lambda point: point.world_size).items()):
        layouts = {point.layout for point in some} - {""}
        words = min(layouts) if len(layouts) == 1 else counted(len(layouts), "layout")
        yield f"{size} ({words})" if layouts else str(size)


def tables(changes: Sequence[Change]) -> list[str]:
    """Return the changes as text tables, one for each unit of time and of size."""
    alike = group_by(changes, lambda change: (change.basis, change.size_unit))
    return [format_table(_table(basis, some)) for (basis, _), some in alike.items()]


def headline(changes: Sequence[Change]) -> str:
    """Return the lines that sum up at how many points B is slower or faster, and where most."""
    sentences = []
    for verdict in ("slower", "faster"):
        if some := [change for change in changes if change.verdict == verdict]:
            most = max(some, key=lambda change: abs(change.change_fraction))
            cause = f", mostly in {most.category.replace('_', ' ')}" if most.category else ""
            where = (
                f"{len(some)} of {len(changes):,} points" if len(changes) > 1 else "the only point"
            )
            sentences.append(
                f"B is {verdict} at {where}"
                f"{', most for' if len(some) > 1 else ':'} {places([most])} "
                f"({most.change_fraction * 100:+.1f} % time{cause})."
            )
    if not sentences:
        sentences = [f"No time changed beyond the noise, at {counted(len(changes), 'point')}."]
    if any(change.differences for change in changes):
        sentences.append("A and B differ in work or hardware.")
    return "\n".join(sentences)


def _table(basis: Basis, changes: Sequence[Change]) -> TextTable:
    scale, unit = UNITS[basis]
    by_layout = any(change.layout for change in changes)
    columns = (
        Column("Nodes" if changes[0].size_unit == "node" else "Workers"),
        *([Column("Layout", numeric=False)] if by_layout else []),
        Column("Runs", "A, B"),
        Column("A", "s"),
        Column("B", "s"),
        Column("Change", "%"),
        Column("Noise", "%"),
        Column("Verdict", numeric=False),
        Column("Where", "s", numeric=False),
    )
    groups = tuple(
        RowGroup(strategy, workload, tuple(_row(change, scale, by_layout) for change in some))
        for (strategy, workload), some in group_by(
            changes, lambda change: (change.strategy, change.workload)
        ).items()
    )
    caption = (
        f"Time per {unit}. Chance alone takes some point beyond its noise in about one comparison "
        f"of {1 / FALSE_ALARMS:.0f}."
    )
    if any(change.assumed_spread for change in changes):
        caption += " ~ marks noise that is assumed, not measured."
    return TextTable(caption, columns, groups)


def _row(change: Change, scale: int, by_layout: bool) -> tuple[str, ...]:
    parts = change.breakdown_change_s or {}
    moved = [(name, (parts[name] or 0) * scale) for name in change.changed_categories]
    where = [f"{n.replace('_', ' ')} {'+' if s > 0 else '-'}{number(abs(s))}" for n, s in moved]
    noise = f"{change.noise_fraction * 100:.1f}" if change.noise_fraction < 10 else ">1000"
    return (
        f"{change.world_size:,}",
        *([change.layout] if by_layout else []),
        f"{change.runs_a}, {change.runs_b}",
        number(change.time_a_s * scale),
        number(change.time_b_s * scale),
        f"{change.change_fraction * 100:+.1f}",
        f"{'~' if change.assumed_spread else ''}{noise}",
        change.verdict.replace("_", " "),
        ", ".join(where) if parts else NOT_MEASURED,
    )
