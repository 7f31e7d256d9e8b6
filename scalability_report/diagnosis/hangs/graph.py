"""Who waits for whom. Ranks point to calls and calls to ranks, so the graph stays linear."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from scalability_report.diagnosis.hangs.result import Wait


@dataclass(frozen=True, eq=False)
class Block:
    """One call that has not ended."""

    communicator: str
    operation: str
    sequence: int | None
    waiters: Sequence[int]
    #: Members that never issued it.
    absent: Sequence[int] = ()
    #: Members that issued it, but have an older call unfinished.
    held: Sequence[int] = ()
    #: Members, or possible members, of which nothing is known.
    silent: Sequence[int] = ()
    #: The waiters that have no older call unfinished.
    first_for: Sequence[int] = ()

    @property
    def targets(self) -> list[int]:
        """The ranks that the call waits for, or may wait for."""
        return [*self.absent, *self.held, *self.silent]

    def __str__(self) -> str:
        call = "call" if self.operation == "unknown" else self.operation
        number = "" if self.sequence is None else f" #{self.sequence}"
        return f"{call}{number} on {self.communicator}"


def cycles(blocks: Sequence[Block]) -> list[list[int]]:
    """Return the sets of ranks that wait for each other, and for no one else."""
    # A rank is its own node. A call is the negative node `~index`.
    edges: dict[int, list[int]] = defaultdict(list)
    for index, block in enumerate(blocks):
        edges[~index] = block.targets
        for rank in block.first_for if edges[~index] else ():
            edges[rank].append(~index)
    found = []
    for component in _components(dict(edges)):
        ranks = sorted(node for node in component if node >= 0)
        if len(ranks) > 1 and all(to in component for node in component for to in edges[node]):
            found.append(ranks)
    return sorted(found)


def _components(edges: dict[int, list[int]]) -> Iterator[set[int]]:
    """Yield the strongly connected components of a graph.

    It uses Kosaraju's two passes without recursion, since a chain can be too long for that.
    """
    order, seen = [], set()
    backward: dict[int, list[int]] = defaultdict(list)
    for start in edges:
        if start in seen:
            continue
        seen.add(start)
        path = [(start, iter(edges[start]))]
        while path:
            node, rest = path[-1]
            following = next(rest, None)
            if following is None:
                order.append(path.pop()[0])
                continue
            backward[following].append(node)
            if following not in seen:
                seen.add(following)
                path.append((following, iter(edges.get(following, ()))))
    for start in reversed(order):
        if start in seen:
            seen.remove(start)
            members = [start]
            for node in members:
                fresh = seen.intersection(backward[node])
                seen -= fresh
                members.extend(fresh)
            yield set(members)


def as_waits(blocks: Sequence[Block], roots: Iterable[int]) -> tuple[Wait, ...]:
    """Return the waits to show, ordered outwards from the ranks in `roots`.

    They are each rank's oldest wait, and the one that leads to a root.
    """
    awaited: dict[int, list[Block]] = defaultdict(list)
    for block in blocks:
        for rank in block.targets:
            awaited[rank].append(block)
    queue = deque(sorted(roots))
    reached, shown = set(queue), {}
    while queue:
        for block in awaited[queue.popleft()]:
            if block not in shown:
                fresh = [rank for rank in block.first_for if rank not in reached]
                shown[block] = block.first_for
                reached.update(fresh)
                queue.extend(fresh)
    for block in blocks:
        others = [rank for rank in block.waiters if rank not in reached and block in shown]
        shown[block] = [*block.first_for, *others]
        reached.update(others)
    merged: dict[tuple[tuple[int, ...], str, str, int | None], set[int]] = defaultdict(set)
    for block, ranks in shown.items():
        if ranks:
            targets = tuple(sorted(set(block.targets)))
            merged[targets, block.communicator, block.operation, block.sequence].update(ranks)
    return tuple(Wait(tuple(sorted(ranks)), *key) for key, ranks in merged.items())
