"""A sentence on the largest part of the time that a size loses, whether or not it has a finding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from scalability_profiling.shared.wording import number
from scalability_report.analysis.breakdown import loss_of
from scalability_report.analysis.findings.model import Finding
from scalability_report.analysis.findings.remedies import fewer_transfers
from scalability_report.analysis.pipelines import bubble_of
from scalability_report.analysis.scaling import Point, Series
from scalability_report.model import UNITS

#: Shares that are put down to rounding: of a point's time in a loss, and of a loss in its parts.
_TIME_ROUNDING, _LOSS_ROUNDING = 1e-9, 0.005

_NAMES = {
    "compute": "in its own computation",
    "communication": "in transfers that no computation hides",
    "waiting": "spent waiting for its peers",
    "data_loading": "spent waiting for batches",
    "other": "outside computation, communication and data loading",
}
#: The kinds of finding that can account for each part.
_EXPLAINED_BY = {
    "compute": ("oversubscribed", "throttling", "serial", "straggler"),
    "communication": ("communication", "oversubscribed"),
    "waiting": ("straggler", "unbalanced_stage", "serial", "throttling", "oversubscribed"),
    "data_loading": ("data_loading", "straggler"),
    "other": ("serial", "oversubscribed", "straggler"),
}
_COMPARE_TRACES = "Record both sizes with keep_traces=True, and `scalability trace` would show"
_WITHOUT_FINDING = {
    "compute": "We cannot tell why. Smaller batches use a device less well, and ranks on one host "
    f"share its memory, caches and power. {_COMPARE_TRACES} which kernels grew.",
    "waiting": "Small differences between ranks add up, since each step waits for its slowest.",
    "data_loading": "More loader workers or faster storage would shorten that.",
    "other": "That is Python, copies, idle gaps and work between steps, and we cannot tell which. "
    f"{_COMPARE_TRACES} the copies and the gaps.",
}


@dataclass(frozen=True)
class LargestLoss:
    """The largest part of the time that a point loses, with sentences that explain it."""

    #: One of the breakdown's parts. None if what was measured does not show where it went.
    part: str | None
    loss_s: float
    message: str


def largest_loss(series: Series, point: Point, findings: Sequence[Finding]) -> LargestLoss | None:
    """Return the largest part of the point's loss, or None if it reaches its ideal time."""
    total_s = point.time_s - point.ideal_time_s
    if point is series.baseline or total_s <= _TIME_ROUNDING * point.time_s:
        return None
    amount, unit = UNITS[series.basis]
    lost = f"Each {unit} takes {number(total_s * amount)} s longer than the ideal"
    parts = loss_of(series, point)
    if parts is None:
        unknown = "We cannot tell where it goes. Runs made with `scalability record` would show it."
        return LargestLoss(None, total_s, f"{lost}. {unknown}")
    part = max(parts, key=lambda name: parts[name] or 0)
    loss_s = parts[part] or 0
    if part == "other" and parts["communication"] is None:
        unknown = (
            f"We cannot tell where {number(loss_s * amount)} s of it go. Recording this size and "
            "the baseline with the profile on would show it."
        )
        return LargestLoss(None, loss_s, f"{lost}. {unknown}")
    share = f"The largest part, {number(loss_s * amount)} s for the average rank, is {_NAMES[part]}"
    if loss_s > (1 + _LOSS_ROUNDING) * total_s:
        share += "; other parts beat their ideal"
    return LargestLoss(part, loss_s, f"{lost}. {share}. {_why(point, part, loss_s, findings)}")


def _why(point: Point, part: str, loss_s: float, findings: Sequence[Finding]) -> str:
    causes = [f.cause for f in findings if f.point is point and f.cause.kind in _EXPLAINED_BY[part]]
    bubble = bubble_of(point) if part == "waiting" else None
    if bubble and bubble.measured_s >= loss_s / 2:
        return "Most of that is the pipeline's bubble."
    if causes and sum(cause.cost_s or 0 for cause in causes) >= loss_s / 2:
        return f"The finding “{causes[0].title}” accounts for it."
    return fewer_transfers(point) if part == "communication" else _WITHOUT_FINDING[part]
