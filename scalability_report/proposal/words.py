"""Marks, numbers and names that the proposal's sentences and tables share."""

from __future__ import annotations

from collections.abc import Sequence

from scalability_profiling.shared.wording import counted, listing, number, percent
from scalability_report.proposal.budget import Budget, Row

FORECAST, ASSUMED = "*", "†"
#: With four significant digits, a total that is recomputed from the page is within 0.1 %.
DIGITS = 4
#: A sentence names at most this many kinds of run, and otherwise counts them.
_MAX_NAMED = 3


def precise(value: float | None) -> str:
    return number(value, DIGITS)


def as_percent(fraction: float) -> str:
    return f"{percent(fraction)}\u00a0%"


def as_given(value: float) -> str:
    """Format a number from the plan with all its digits."""
    for amount, word in ((1e12, "trillion"), (1e9, "billion"), (1e6, "million")):
        if value >= amount and value % (amount / 100) == 0:
            return f"{value / amount:,.15g} {word}"
    return f"{value:,.12g}" if value < 1e12 else f"{value:,.0f}"


def given_percent(fraction: float) -> str:
    return f"{100 * fraction:.6g}\u00a0%"


def forecast_mark(rows: Sequence[Row]) -> str:
    """Return the mark for a figure that rests on these rows."""
    return FORECAST if any(row.sizing.forecast for row in rows) else ""


def unit_words(budget: Budget) -> str:
    plan = budget.plan
    return plan.base_unit_name if plan.unit_name == plan.unit else plan.unit_name


def names(rows: Sequence[Row]) -> str:
    return listing(f"“{row.kind.name}”" for row in rows)


def scope(budget: Budget, rows: Sequence[Row]) -> str:
    """Return words such as ` for “Ablations”`, or none if the rows are all there are."""
    if len(rows) == len(budget.rows):
        return ""
    return f" for {names(rows) if len(rows) <= _MAX_NAMED else f'{len(rows)} kinds of run'}"


def full_size(row: Row) -> str:
    """Return a row's size with its nodes or GPUs, such as "16 GPUs (4 nodes)"."""
    sizing = row.sizing
    text = sizing.series.size_words(sizing.world_size)
    if sizing.series.in_nodes:
        return f"{text} ({counted(round(sizing.gpus), 'GPU')})" if sizing.gpus else text
    return f"{text} ({counted(sizing.nodes, 'node')})" if sizing.nodes else text
