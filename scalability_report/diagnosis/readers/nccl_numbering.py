"""Number the calls on a communicator alike on all members, even where lines are lost.

Position is right until a line is lost. opCount survives that, but it counts launches: grouped
calls share one, sends and receives advance it on some members only, and it can stay at 0.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from scalability_report.diagnosis.evidence import RECV, SEND, UNKNOWN
from scalability_report.diagnosis.readers.nccl_processes import Handle
from scalability_report.diagnosis.readers.scanning import (
    ColumnArrays,
    Integers,
    Rows,
    rows_by_value,
)

#: opCount is not used for repairs if more of a member's launches are short of calls, or more calls
#: are absent, than a fixed number plus one in so many.
_SHORT_LAUNCHES, _LAUNCHES_PER_SHORT, _ABSENT_CALLS, _CALLS_PER_ABSENT = 2, 20, 8, 10


class View:
    """One member's calls on a communicator."""

    def __init__(self, handle: Handle, table: ColumnArrays) -> None:
        self.handle = handle
        rows = handle.rows
        operation = table["operation"][rows]
        is_transfer = (operation == SEND) | (operation == RECV)
        self.collectives = rows[~is_transfer]
        transfers = rows[is_transfer]
        lanes = table["root"][transfers] * 2 + (operation[is_transfer] == RECV)
        #: The rows of sends and receives, keyed by twice the peer's place, plus 1 for receiving.
        self.lanes = {lane: transfers[some] for lane, some in rows_by_value(lanes).items()}
        self.opcount: Integers = table["opcount"][rows]
        steps = np.diff(self.opcount)
        #: Whether its opCount mostly goes up by one, so that a longer step means lost lines.
        self.counts = bool(
            (steps >= 0).all() and np.count_nonzero(steps == 1) * 2 > np.count_nonzero(steps)
        )
        #: Before each call, the launches of which no line is left.
        self.lost = np.zeros(len(rows), np.int64)
        if self.counts:
            self.lost = self.opcount - np.cumsum(np.concatenate([[0], steps > 0]))
        #: Lines known to be lost, and how many of them the numbering allows for.
        self.losses = int(self.lost[-1]) if len(rows) else 0
        self.repaired = 0
        #: The number of its last collective, whose line may be among the lost.
        self.last = len(self.collectives)


def number_calls(views: Sequence[View], table: ColumnArrays) -> None:
    """Fill the column "sequence" for one communicator."""
    for view in views:
        for rows in (view.collectives, *view.lanes.values()):
            table["sequence"][rows] = np.arange(1, len(rows) + 1)
    if any(view.lanes for view in views):
        _repair_by_shortfall(views, table)
    else:
        _repair_by_opcount([view for view in views if len(view.opcount)], table)


def _repair_by_opcount(views: Sequence[View], table: ColumnArrays) -> None:
    """Renumber collectives around lost lines, by lining up the members' opCounts.

    A launch is taken to have as many calls as on the member that shows the most of it.
    """
    if not any(view.counts for view in views) or any((np.diff(v.opcount) < 0).any() for v in views):
        return
    launches = [np.unique(v.opcount, return_index=True, return_counts=True) for v in views]
    values = np.unique(np.concatenate([own for own, _, _ in launches]))
    places = [np.searchsorted(values, own) for own, _, _ in launches]
    widths = np.zeros(len(values), np.int64)
    for place, (_, _, counts) in zip(places, launches, strict=True):
        widths[place] = np.maximum(widths[place], counts)
    for view, place, (_, _, counts) in zip(views, places, launches, strict=True):
        # Launches that differ this much are not losses: the members' counters run differently.
        narrower = np.count_nonzero(counts[:-1] < widths[place[:-1]])
        absent = (widths[place[:-1]] - counts[:-1]).sum()
        stuck = len(counts) == 1 and counts[0] > 2 * np.median(widths) + 2 and len(values) > 2
        if (
            stuck
            or narrower > _SHORT_LAUNCHES + len(counts) // _LAUNCHES_PER_SHORT
            or absent > _ABSENT_CALLS + len(view.opcount) // _CALLS_PER_ABSENT
        ):
            return
    before = np.cumsum(widths) - widths + values - np.arange(len(values))
    for view, place, (_, firsts, counts) in zip(views, places, launches, strict=True):
        numbers = np.repeat(before[place] - firsts, counts) + np.arange(1, counts.sum() + 1)
        table["sequence"][view.collectives] = numbers
        view.last = int(numbers[-1])
        view.losses = view.repaired = view.last - len(numbers)


def _repair_by_shortfall(views: Sequence[View], table: ColumnArrays) -> None:
    """Renumber calls around lost lines, on a communicator with sends and receives.

    The lost launches are of the one kind of which a member has exactly that many too few.
    """
    at = {view.handle.place: view for view in views if view.handle.place != UNKNOWN}
    most = max(len(view.collectives) for view in views)
    # Where there is one kind of call, opCount counts just that.
    simple = all(len(view.lanes) == 1 for view in views) and not most
    for view in views:
        if not view.losses:
            continue
        kinds = [(view.collectives, most)] if most else []
        for lane, rows in view.lanes.items():
            peer = at.get(lane // 2)
            opposite = view.handle.place * 2 + 1 - lane % 2
            kinds.append((rows, len(peer.lanes.get(opposite, ())) if peer else 0))
        short = [rows for rows, wanted in kinds if wanted - len(rows) == view.losses]
        if not simple and all(wanted == len(rows) for rows, wanted in kinds):
            view.losses = 0  # A large group takes several launches.
        elif simple or len(short) == 1:
            rows = short[0] if short else kinds[0][0]
            table["sequence"][rows] += view.lost[np.isin(view.handle.rows, rows)]
            view.repaired = view.losses
            if rows is view.collectives:
                view.last += view.losses


def allow_for_damage(
    damaged: Sequence[int], own: Sequence[View], fullest: Mapping[View, View], table: ColumnArrays
) -> bool:
    """Count a rank's unreadable lines as calls, where only one communicator can have lost them.

    `fullest` gives the peer that has come furthest. Returns False if later calls may be
    misnumbered.
    """
    sure = all(view.losses == view.repaired for view in own)
    if sum(view.repaired for view in own) >= len(damaged):
        return sure
    sequence, operation = table["sequence"], table["operation"]
    for row in damaged:
        candidates: list[tuple[View, Rows]] = []
        for view in own:
            peer, earlier = fullest[view], view.collectives[view.collectives < row]
            later = view.collectives[len(earlier) :]
            if view.last >= peer.last or (view.counts and len(later)):
                continue
            number = sequence[earlier[-1]] + 1 if len(earlier) else 1
            same = peer.collectives[sequence[peer.collectives] >= number][:1]
            if (operation[same] == operation[row]).any():
                candidates.append((view, later))
        if len(candidates) == 1:
            view, later = candidates[0]
            sequence[later] += 1
            view.last += 1
        elif not all(view.counts for view in own if len(view.opcount)):
            sure = False
    return sure
