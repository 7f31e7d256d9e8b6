"""Gather what the ranks' profiles say about their steps."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from scalability_profiling.shared.attribution.arrays import Floats, Integers, Lengths
from scalability_profiling.shared.attribution.replay import Program
from scalability_profiling.shared.attribution.window import Window, usual_s, without_head_start
from scalability_profiling.shared.job.calls import match_calls
from scalability_profiling.shared.job.data import Rank
from scalability_profiling.shared.job.holding import Holding
from scalability_profiling.shared.job.info import ProfiledSteps
from scalability_profiling.shared.job.merged_steps import is_thinned, step_counts
from scalability_profiling.shared.job.timeline import Timeline

#: Compute only, overlap, exposed communication, exposed memory and idle, in this order.
_PARTS = 5
#: A replay takes about two seconds for so many calls.
_MOST_REPLAYED_CALLS = 300_000


def profiled_parts_s(timeline: Timeline) -> Floats | None:
    """Return the five parts of each rank's mean profiled step, or None if there is no profile."""
    parts_s = np.full((len(timeline.ranks), _PARTS), np.nan)
    for index, profile, columns in _profiles(timeline):
        busy_ns = (profile.compute_only_ns, profile.overlap_ns, profile.exposed_comm_ns)
        parts_ns = [*busy_ns, profile.exposed_memory_ns, profile.idle_ns]
        # Waiting for a peer's section or profiler looks like communication in the trace.
        parts_ns[2] = max(parts_ns[2] - sum(timeline.waited_ns[index][columns].tolist()), 0)
        parts_s[index] = [part_ns / profile.steps / 1e9 for part_ns in parts_ns]
    return None if np.isnan(parts_s).all() else _filled(parts_s)


def profiled_span(timeline: Timeline) -> slice | None:
    """Return the stretch of columns whose calls a profile timed, if there is one."""
    if not any(len(rank.tables["profiled_calls"]["group"]) for rank in timeline.ranks):
        return None
    edges = [int(at) for _, _, own in _profiles(timeline) if len(own) for at in own[[0, -1]]]
    return slice(min(edges), max(edges) + 1) if edges else None


def make_window(timeline: Timeline, parts_s: Floats, holding: Holding | None) -> Window:
    """Return each rank's mean profiled step.

    `parts_s` comes from `profiled_parts_s`, and `holding` is that of the profiled calls.
    """
    profiles = list(_profiles(timeline))
    shared = profiles[0][2]
    for columns in {id(columns): columns for _, _, columns in profiles}.values():
        shared = np.intersect1d(shared, columns)
    step_exposed_s = _step_exposed_s(timeline, profiles, shared)
    exposed_s, rest_s = parts_s[:, 2], parts_s[:, 3] + parts_s[:, 4]

    def mean_s(matrix_ns: Floats | Lengths, columns: Integers) -> Floats:
        return np.asarray(matrix_ns[:, columns].sum(axis=1) / max(len(columns), 1) / 1e9)

    if step_exposed_s is not None:
        typical = without_head_start(timeline.longest_ns[shared] / 1e9)
        rest_s = rest_s - mean_s(timeline.stall_ns, shared)
        shared, step_exposed_s = shared[typical], step_exposed_s[:, typical]
        exposed_s = step_exposed_s.mean(axis=1)
        rest_s = np.maximum(rest_s + mean_s(timeline.stall_ns, shared), 0)
    net_s = timeline.net_ns[:, shared] / 1e9
    extra_s = np.zeros(len(net_s))
    if len(shared):
        extra_s = np.maximum(net_s - usual_s(net_s.max(axis=0)), 0).mean(axis=1)
    held_s = waiting_s = None
    if holding and holding.held_ns is not None and holding.waiting_ns is not None:
        held_s, waiting_s = (
            mean_s(ns, shared - holding.span.start) for ns in (holding.held_ns, holding.waiting_ns)
        )
        # A rank without a profile has no timed call.
        held_s, waiting_s = (_filled(np.where(held_s > 0, s, np.nan)) for s in (held_s, waiting_s))
    return Window(
        compute_s=parts_s[:, 0] + parts_s[:, 1],
        overlap_s=parts_s[:, 1],
        exposed_s=exposed_s,
        rest_s=rest_s,
        stall_s=mean_s(timeline.stall_ns, shared),
        extra_s=extra_s,
        step_exposed_s=exposed_s[:, None] if step_exposed_s is None else step_exposed_s,
        lengths_s=(net_s - timeline.stall_ns[:, shared] / 1e9).max(axis=0),
        held_s=held_s if holding and holding.lateness else None,
        waiting_s=waiting_s if holding and holding.lateness else None,
    )


def profiled_programs(timeline: Timeline) -> list[Program] | None:
    """Return each rank's profiled calls, unless a rank has none or there are too many to replay."""
    span = profiled_span(timeline)
    counts = [len(rank.tables["profiled_calls"]["group"]) for rank in timeline.ranks]
    if span is None or not all(counts) or sum(counts) > _MOST_REPLAYED_CALLS:
        return None
    programs = []
    for calls in match_calls(timeline.ranks, "profiled_calls"):
        start_ns, duration_ns = calls.rows["start_ns"], calls.rows["duration_ns"]
        for index, (first, last) in enumerate(pairwise(calls.bounds), calls.ranks.start):
            # The table also holds the calls of a window that was taken again.
            latest = start_ns[first:last] >= timeline.begin_ns(index)[span.start]
            at = first + np.flatnonzero(latest & np.isfinite(calls.shortest_ns[first:last]))
            own = (start_ns[at], duration_ns[at], calls.match[at], calls.shortest_ns[at])
            programs.append(Program(*own))
    return programs


_Profile = tuple[int, ProfiledSteps, Integers]


def _profiles(timeline: Timeline) -> Iterator[_Profile]:
    """Yield each rank that has a profile: its position, the profile, and its steps' columns."""
    last = None
    for index, rank in enumerate(timeline.ranks):
        profile = rank.info.profile
        if profile and not rank.info.gaps:
            rows, first = timeline.step_row[index], _first_row(rank, profile)
            if last != (last := (first, profile.steps, rows.tobytes())):  # Most ranks agree.
                columns = np.flatnonzero((rows >= first) & (rows < first + profile.steps))
            yield index, profile, columns


def _first_row(rank: Rank, profile: ProfiledSteps) -> int:
    """Return the row of the profile's first step in the rank's table of steps."""
    if not is_thinned(rank):
        return profile.first_step
    done = np.cumsum(step_counts(rank.tables["steps"]))
    return int(done.searchsorted(profile.first_step, side="right"))


def _step_exposed_s(
    timeline: Timeline, profiles: list[_Profile], shared: Integers
) -> Floats | None:
    """Return the exposed time in each step that all profiles share, if it was recorded."""
    if not len(shared) or not all(profile.step_exposed_ns for _, profile, _ in profiles):
        return None
    exposed_s = np.full((len(timeline.ranks), len(shared)), np.nan)
    for index, profile, _ in profiles:
        offsets = timeline.step_row[index, shared] - _first_row(timeline.ranks[index], profile)
        own_ns = np.take(profile.step_exposed_ns or [], offsets) - timeline.waited_ns[index, shared]
        exposed_s[index] = np.maximum(own_ns, 0) / 1e9
    return _filled(exposed_s)


def _filled(values: Floats) -> Floats:
    """Give the ranks that lack a value the mean of the others, or 0 if all lack it."""
    known = values[~np.isnan(values).reshape(len(values), -1).any(axis=1)]
    return np.where(np.isnan(values), known.mean(axis=0) if len(known) else 0, values)
