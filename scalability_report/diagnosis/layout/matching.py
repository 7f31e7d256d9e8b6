"""Join the ranks' streams into communicators, in time that grows with the rows alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from scalability_profiling.shared.attribution.arrays import median
from scalability_profiling.shared.wording import format_numbers, named
from scalability_report.diagnosis.evidence import MEGATRACE, WATCHDOG, Evidence
from scalability_report.diagnosis.layout import inference
from scalability_report.diagnosis.layout.clocks import clock_offsets
from scalability_report.diagnosis.layout.grid import grid_of
from scalability_report.diagnosis.layout.series import CallSeries, families, series_of
from scalability_report.diagnosis.layout.topology import (
    DP,
    GLOBAL,
    OTHER,
    PP,
    TP,
    Communicator,
    RankGrid,
    Topology,
)
from scalability_report.diagnosis.layout.watchdog_groups import with_silent_members

#: A communicator needs this many members and calls for a stray to stand out. If more than one
#: member in this many strays, the usual times are themselves in doubt.
_LEAST_MEMBERS, _LEAST_CALLS, _MEMBERS_PER_STRAY = 3, 8, 4


def find_topology(evidence: Evidence, layout: RankGrid | None = None) -> Topology:
    """Work out a job's communicators, layout and clock offsets.

    `layout` is the user's. Without it, one is inferred where the logs allow.
    """
    evidence = _numbered(evidence)
    communicators = _keyed(evidence)
    highest = max([*evidence.ranks, *(max(c.members) for c in communicators)])
    world_size = max(evidence.world_size or 0, layout.world_size if layout else 0, highest + 1)
    if evidence.format == WATCHDOG:
        world_size = max(world_size, evidence.least_world_size)
        evidence = with_silent_members(evidence, world_size)
        communicators = _keyed(evidence)
    by_content = evidence.format == MEGATRACE
    streams = range(len(evidence.streams)) if by_content else ()
    series = [one for index in streams if (one := series_of(evidence, index))]
    found = families([one for one in series if not (one.solitary or one.shared)])
    # A hash can join ranks, but it tells nothing of those that left no file.
    if by_content and (not communicators or len(evidence.ranks) < world_size):
        inferred = inference.layout_from_families(
            evidence, found, [one for one in series if one.solitary], world_size
        )
    elif evidence.format == WATCHDOG:
        inferred = None  # The messages show only the groups that timed out.
    else:
        inferred = inference.layout_from_members(evidence, communicators, world_size)
    warnings = []
    if layout and inferred and layout != inferred:
        warnings.append(
            f"The layout was given as {layout}, but the calls look like {inferred}. The given one "
            "is used. If it is wrong, so may the verdict be; leave it out to use the other."
        )
    layout = layout or inferred
    world_size = max(world_size, layout.world_size if layout else 0)
    absent = [rank for rank in range(world_size) if rank not in evidence.ranks]
    communicators = [_with_role(c, layout, absent if by_content else ()) for c in communicators]
    keyless = [[one for one in f if evidence.streams[one.stream].key is None] for f in found]
    communicators += _recovered(
        [f for f in keyless if f], layout, world_size, absent, trusted=layout == inferred
    )
    if shared := sorted({one.rank for one in series if one.shared}):
        warnings.append(
            f"On {named(shared)}, communicators share a stream and cannot be "
            "told apart, so those calls are left out. A Megatrace build that logs groupHash can."
        )
    topology = Topology(evidence, communicators, layout, world_size, {}, tuple(warnings))
    narrowed = [part for one in communicators for part in _narrowed(one, topology)]
    topology = replace(topology, communicators=narrowed)
    topology = replace(topology, clock_offset_ns=clock_offsets(topology))
    return replace(topology, communicators=[_without_strays(c, topology) for c in narrowed])


def _numbered(evidence: Evidence) -> Evidence:
    """Return the evidence with each stream's calls numbered by position, if all opCounts are 0.

    Newer NCCL leaves them at 0 on one node.
    """
    table = evidence.operations
    if evidence.format != MEGATRACE or not len(table) or table.sequence.any():
        return evidence
    sequence = np.empty(len(table), dtype=np.int64)
    for stream in range(len(evidence.streams)):
        rows = evidence.rows_of_stream(stream)
        sequence[rows] = np.arange(len(rows))
    return replace(evidence, operations=replace(table, sequence=sequence))


def _keyed(evidence: Evidence) -> list[Communicator]:
    """Return the communicators that the source names, by joining the streams that share a key."""
    keyed: dict[str, dict[int, int]] = defaultdict(dict)
    for index, stream in enumerate(evidence.streams):
        if stream.key is not None:
            keyed[stream.key].setdefault(stream.rank, index)
    communicators = []
    for key, streams in keyed.items():
        views = [evidence.streams[index] for index in streams.values()]
        members = next((view.members for view in views if view.members), sorted(streams))
        described = views[0].description not in ("", "undefined")
        communicators.append(
            Communicator(views[0].description if described else key, members, streams)
        )
    return communicators


def _with_role(found: Communicator, layout: RankGrid | None, absent: Sequence[int]) -> Communicator:
    """Return the communicator with its role, and with the absent ranks that complete its group."""
    if layout is None or len(found.members) < (1 if absent else 2):
        return found
    present = set(found.members)
    for role in (GLOBAL, TP, DP, PP) if absent else ():
        group = layout.group(role, min(present))
        lacking = len(group) - len(present)
        if 0 < lacking == sum(r in group for r in absent) and all(r in group for r in present):
            return replace(found, members=group, role=role)
    return replace(found, role=inference.role_in(layout, found.members) or OTHER)


def _recovered(
    found: Sequence[Sequence[CallSeries]],
    layout: RankGrid | None,
    world_size: int,
    absent: Sequence[int],
    *,
    trusted: bool,
) -> Iterator[Communicator]:
    """Yield the communicators of families whose streams have no key.

    The layout says how a family divides; its calls say along which dimension.
    """
    if layout is None:
        for family in found:
            if len(family) > 1 and not family[0].pairwise:
                everyone = len(family) + len(absent) == world_size
                name, role = ("all ranks", GLOBAL) if everyone else ("group", OTHER)
                yield from _divided(
                    family, name, role, lambda _: range(world_size), absent if everyone else ()
                )
        return
    pipelines: dict[int, CallSeries] = {}
    for family in found:
        for one in family if family[0].pairwise and layout.pp > 1 else ():
            if one.rank not in pipelines or len(one.sequence) > len(pipelines[one.rank].sequence):
                pipelines[one.rank] = one
    yield from _divided(list(pipelines.values()), PP, PP, lambda r: layout.group(PP, r), absent)
    roles = list(_roles([f for f in found if not f[0].pairwise], layout, len(absent)))
    if trusted:  # A gap or a fault can make a stream look unlike those of its peers.
        joined = [([one for f, r in roles if r == role for one in f], role) for role in (TP, DP)]
        roles = [*joined, *(pair for pair in roles if pair[1] not in (TP, DP))]
    for family, role in roles:
        if role == OTHER:  # The embedding's gradient, between the first and the last stage.
            yield from _divided(
                family, "embedding", role, lambda r: layout.group(PP, r)[:: layout.pp - 1], absent
            )
        else:
            name = "all ranks" if role == GLOBAL else role
            yield from _divided(family, name, role, lambda r, o=role: layout.group(o, r), absent)


def _roles(
    found: Sequence[Sequence[CallSeries]], layout: RankGrid, absent: int
) -> Iterator[tuple[Sequence[CallSeries], str]]:
    """Yield each family of collectives with the role that its calls suggest.

    A family that fits no role is left out, since wrong peers would blame the wrong rank.
    """
    busiest = inference.busiest_streams(found) if layout.tp > 1 else {}
    has_gradients: set[int] = set()
    volume = [
        np.median([one.largest_size * float(one.sequence[-1] + 1) for one in f]) for f in found
    ]
    for _, family in sorted(zip(volume, found, strict=True), key=lambda pair: -pair[0]):
        stages = {layout.stage(one.rank) for one in family}
        at_ends = layout.pp > 1 and stages == {0, layout.pp - 1}
        ranks = [one.rank for one in family]
        if 2 * sum(busiest.get(one.rank) is one for one in family) > len(family):
            yield family, TP
        elif not inference.is_bulk(family):
            if len(stages) == layout.pp and 2 * (len(family) + absent) > layout.world_size:
                yield family, GLOBAL
        elif at_ends and (
            layout.dp == 1 or 2 * len(has_gradients.intersection(ranks)) > len(ranks)
        ):
            yield family, OTHER
        elif layout.dp > 1 and 2 * len(has_gradients.intersection(ranks)) < len(ranks):
            yield [one for one in family if one.rank not in has_gradients], DP
            has_gradients.update(ranks)
        elif layout.tp == layout.world_size == len(family) + absent:
            yield family, GLOBAL


def _narrowed(found: Communicator, topology: Topology) -> Iterator[Communicator]:
    """Yield the communicator, or one for each replica if it only seemed to span all ranks.

    Small calls that every rank makes may be those of each replica's model-parallel group.
    """
    layout = topology.layout
    if not (
        found.inferred
        and found.role == GLOBAL
        and layout
        and 1 < layout.dp < layout.world_size
        and inference.leave_by_replica(topology.evidence, grid_of(topology.evidence, found), layout)
    ):
        yield found
        return
    members: dict[int, list[int]] = defaultdict(list)
    for rank in found.members:
        members[layout.replica(rank)].append(rank)
    for ranks in members.values():
        if streams := {rank: found.streams[rank] for rank in ranks if rank in found.streams}:
            name = f"model-parallel [{format_numbers(ranks, 4)}]"
            yield Communicator(name, ranks, streams, OTHER, inferred=True)


def _without_strays(found: Communicator, topology: Topology) -> Communicator:
    """Return an inferred communicator without the members whose calls are whole steps away.

    A stream with few calls left can be mistaken for another that looks like it.
    """
    if not found.inferred or found.role in (TP, PP) or len(found.streams) < _LEAST_MEMBERS:
        return found
    grid = grid_of(topology.evidence, found)
    if len(grid.sequence) < _LEAST_CALLS:
        return found
    offsets = np.array([topology.clock_offset_ns.get(rank, 0) for rank in grid.ranks.tolist()])
    time_ns = topology.evidence.operations.time_ns
    times = np.where(grid.rows >= 0, time_ns[grid.rows] - time_ns[grid.rows.max()], np.nan)
    times = (times - offsets[:, None])[:, len(grid.sequence) // 2 :]
    usual = median(times, 0)
    strays = set(grid.ranks[median(np.abs(times - usual), 1) > np.diff(usual).max()].tolist())
    if not strays or _MEMBERS_PER_STRAY * len(strays) > len(found.streams):
        return found
    streams = {rank: stream for rank, stream in found.streams.items() if rank not in strays}
    return replace(found, members=[r for r in found.members if r not in strays], streams=streams)


def _divided(
    family: Sequence[CallSeries],
    name: str,
    role: str,
    group_of: Callable[..., range],
    absent: Sequence[int],
) -> Iterator[Communicator]:
    """Yield a communicator for each group that `group_of` splits a family's ranks into."""
    groups: dict[range, dict[int, int]] = defaultdict(dict)
    for one in family:
        groups[group_of(one.rank)][one.rank] = one.stream
    lacking: dict[range, list[int]] = defaultdict(list)
    for rank in absent:
        if rank in (group := group_of(rank)):
            lacking[group].append(rank)
    for group, streams in groups.items():
        members = sorted([*streams, *lacking[group]])
        if len(members) > 1:
            label = name if role == GLOBAL else f"{name} [{format_numbers(members, 4)}]"
            yield Communicator(label, members, streams, role, inferred=True)
