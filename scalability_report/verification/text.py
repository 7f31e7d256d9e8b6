"""The checks as a table for the terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from scalability_report.verification.verdicts import Check
from scalability_report.wording import NOT_MEASURED, number

_ROW = "{:<9}{:<17}{:<13}{:<13}{:<13}{}"
_REASON_INDENT = " " * 9


def format_checks(checks: Sequence[Check]) -> str:
    """Return a row for each check, with any reason below it, and a last line that counts them."""
    lines = [_ROW.format("", "Check", "Measured", "Expected", "Tolerance", "")]
    for check in checks:
        figures = (check.measured, check.expected, check.tolerance)
        cells = [_figure(value, check.unit) for value in figures]
        lines.append(_ROW.format(check.status, check.name, *cells, check.note or ""))
        if check.reason:
            noise = f" (noise: {_figure(check.noise, check.unit)})" if check.noise else ""
            lines.append(f"{_REASON_INDENT}Reason: {check.reason}{noise}.")
    counts = Counter(check.status for check in checks)
    lines.append(f"{counts['pass']} passed, {counts['fail']} failed, {counts['skipped']} skipped.")
    return "\n".join(line.rstrip() for line in lines)


def _figure(value: float | None, unit: str | None) -> str:
    if value is None:
        return NOT_MEASURED
    if unit == "rank":
        return f"rank {value}"
    if unit == "s":
        return f"{value * 1000:.2f} ms"
    if unit == "fraction":
        return f"{value:.3f}"
    return f"{number(value)} {unit}"
