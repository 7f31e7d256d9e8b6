"""Merge the watchdog's messages into what is known of each rank in each group."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from scalability_report.diagnosis.evidence import DEFAULT_GROUP, MAX_WORLD_SIZE, UNKNOWN
from scalability_report.diagnosis.readers.desync import DesyncReport
from scalability_report.diagnosis.readers.watchdog_lines import UNNAMED, Message, Timeout


@dataclass
class View:
    """What is known of one rank in one group."""

    place: int
    description: str = ""
    #: The oldest call that it is stuck in.
    call: Timeout | None = None
    status: tuple[int, int] | None = None
    #: The group's size, if a desync report gives it.
    size: int | None = None


#: By global rank and group.
Views = dict[tuple[int, str], View]


def rank_of(message: Message) -> int:
    """Return the global rank of a message's author, or its place if there is no tag."""
    return message.place if message.rank is None else message.rank


def without_echoes(messages: Sequence[Message]) -> list[Message]:
    """Return the messages without the repeats that lack a global rank.

    The exception that ends a process repeats its message without the tag.
    """
    tagged = [m for m in messages if m.rank is not None]
    places = {(m.group, m.place) for m in tagged if m.status or m.timeout}
    calls = {(m.place, m.timeout) for m in tagged if m.timeout}
    return [
        m
        for m in messages
        if m.rank is not None
        or m.report
        or not (
            (m.place, m.timeout) in calls
            or (m.group, m.place) in places
            or (m.gave_up and (UNNAMED, m.place) in places)
        )
    ]


def merge(messages: Sequence[Message]) -> Views:
    """Return a view for each rank and group that the messages tell of."""
    views: Views = {}
    named: dict[int, list[View]] = defaultdict(list)
    for message in messages:
        if message.group == UNNAMED and not message.status:
            continue
        key = rank_of(message), message.group
        if key not in views:
            views[key] = View(message.place)
            named[key[0]].append(views[key])
        view = views[key]
        view.description = view.description or message.description
        view.status = view.status or message.status
        if message.timeout or message.failed is not None:
            _keep_oldest(view, message.timeout or Timeout(message.failed))
    for message in messages:
        if message.group == UNNAMED and (timeout := message.timeout):
            # The timeout's own line names no group, but the status line that follows it does.
            # Its place counts least, because torch repeats the first one that it printed.
            own = sorted(named[rank_of(message)], key=lambda view: view.place != message.place)
            fitting = [view for view in own if view.call and view.call.sequence == timeout.sequence]
            fitting += [v for v in own if v.place == message.place and _is_pending(v, timeout)]
            if not fitting:
                fitting = [views.setdefault((rank_of(message), UNNAMED), View(message.place))]
            _keep_oldest(fitting[0], timeout)
    _adopt_unnamed(views)
    return views


def _keep_oldest(view: View, call: Timeout) -> None:
    """Note a call that timed out, unless it only queued behind the one that is known."""
    if view.call is None or _age(call) < _age(view.call):
        view.call = call


def _age(call: Timeout) -> tuple[int, bool, bool]:
    """Return a key that sorts the oldest call first, and then the fullest account of it."""
    return call.sequence or UNKNOWN, call.operation is None, call.numel_out is None


def _is_pending(view: View, call: Timeout) -> bool:
    if view.status is None or call.sequence is None:
        return False
    enqueued, completed = view.status
    return completed < call.sequence <= enqueued


def _adopt_unnamed(views: Views) -> None:
    """Move each timeout that names no group to the one group that fits it.

    A rank that was killed before its status line is in the call that its peers name.
    """
    groups: dict[tuple[int | None, int], set[str]] = defaultdict(set)
    for (rank, group), view in views.items():
        if group != UNNAMED and view.call:
            groups[view.call.sequence, rank - view.place].add(group)
    for (rank, group), view in list(views.items()):
        if group == UNNAMED and view.call:
            fitting = groups[view.call.sequence, rank - view.place]
            if len(fitting) == 1:
                _keep_oldest(views.setdefault((rank, min(fitting)), view), view.call)
                del views[rank, group]


def spacing(places: Mapping[int, int]) -> tuple[int, int] | None:
    """Return a group's first rank and the stride between its ranks, given the rank at some places.

    Returns None if they are unevenly spaced, or if one member cannot tell.
    """
    low, high = min(places), max(places)
    stride = (places[high] - places[low]) // (high - low) if high > low else 1
    first = places[low] - low * stride
    if stride < 1 or first < 0 or (high == low and first):
        return None
    fits = all(first + place * stride == rank for place, rank in places.items())
    return (first, stride) if fits else None


def add_report(views: Views, report: DesyncReport, job_size: int) -> bool:
    """Add the members that only a desync report tells of, and return whether they could be placed.

    `job_size` is the least that is known from other lines.
    """
    authors = [
        (group, view.call)
        for (_, group), view in views.items()
        if view.place == report.place and view.call
    ]
    authors = [one for one in authors if one[1].sequence == report.sequence] or authors
    if len(authors) > 1:
        return False
    group, call = authors[0] if authors else (UNNAMED, Timeout(report.sequence, report.operation))
    known = {key[0]: view for key, view in views.items() if key[1] == group}
    places = {view.place: rank for rank, view in known.items()} or {report.place: report.place}
    found = spacing(places)
    description = next((view.description for view in known.values()), "")
    alone = len(places) == 1 and group != DEFAULT_GROUP
    # One member of a part of the job does not show how far apart the members are.
    if found is None or (alone and (description or (report.size or job_size) < job_size)):
        return False
    first, stride = found
    if first + stride * max((report.place, *dict(report.states))) >= MAX_WORLD_SIZE:
        return False
    author = views.setdefault((first + stride * report.place, group), View(report.place, call=call))
    author.size = report.size or author.size
    for place, state in report.states:
        view = views.setdefault((first + stride * place, group), View(place, description))
        if view.call or view.status:
            continue
        if state.finished:
            view.status = state.sequence, state.sequence
        elif state.sequence <= (call.sequence or 0):
            view.call = Timeout(state.sequence, state.operation or None)
        else:  # Some versions count a call as started once it is queued behind the stuck one.
            view.call = replace(call, numel_in=None, numel_out=None)
    return True
