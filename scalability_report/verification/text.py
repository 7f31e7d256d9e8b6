"""The checks as a table for the terminal."""

from __future__ import annotations

from collections import Counter

from scalability_profiling.shared.wording import NOT_MEASURED, number
from scalability_report.verification.verdicts import Verification

_ROW = "{:<9}{:<17}{:<13}{:<13}{:<13}{:<13}{}"
_REASON_INDENT = " " * 9
#: What is left unchecked, by the number of GPUs.
_UNCHECKED = {
    0: "torch sees no GPU here, so the recorder's timing of GPUs and of NCCL was not checked.",
    1: "torch sees only one GPU here, so the recorder's timing of NCCL was not checked.",
}
_AFTER_A_FAILURE = (
    "Run it again with nothing else on the devices. If a check fails again, do not rely on that "
    "figure in jobs on this node."
)


def format_verification(verification: Verification) -> str:
    """Return a row for each check, with any reason below it, and then what they add up to."""
    lines = [_ROW.format("", "Check", "Measured", "Expected", "Tolerance", "Noise", "Ran on")]
    for check in verification.checks:
        figures = (check.measured, check.expected, check.tolerance, check.noise)
        cells = [_figure(value, check.unit) for value in figures]
        lines.append(_ROW.format(check.status, check.name, *cells, check.ran_on or ""))
        if check.reason:
            lines.append(f"{_REASON_INDENT}Reason: {check.reason}.")
    counts = Counter(check.status for check in verification.checks)
    lines += [
        "",
        "Measured is the recorder's figure, and Expected was measured without the recorder.",
        f"{counts['pass']} passed, {counts['fail']} failed, {counts['skipped']} skipped.",
    ]
    if verification.gpus in _UNCHECKED:
        lines.append(_UNCHECKED[verification.gpus])
    if counts["fail"]:
        lines.append(_AFTER_A_FAILURE)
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
