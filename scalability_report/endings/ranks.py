"""Work out each clue's global rank and host, from all that the output says of its process."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from scalability_report.endings.clues import Clue, Speaker, Transcript

AnyClue = TypeVar("AnyClue", bound=Clue)
#: A node's lines share a file and, if the launcher labels them, a task.
Node = tuple[Path, int | None]


class Roster:
    """Knows which rank a prefix, a local rank or a process id stands for."""

    def __init__(self, found: Transcript) -> None:
        self._found = found
        speakers = [clue.speaker for clue in (*found.errors, *found.exits)]
        self.tasks_are_ranks = not found.has_agents and not _has_one_task_per_node(found)
        self._first_ranks: dict[Node, set[int]] = defaultdict(set)
        self._rank_of_pid: dict[int, set[int]] = defaultdict(set)
        self.host_of_rank = {rank: host for (host, _), rank in found.rank_of_process.items()}
        for one in speakers:
            if one.rank is not None and one.local_rank is not None:
                self._first_ranks[one.file, one.task].add(one.rank - one.local_rank)
            if one.rank is not None and one.pid is not None:
                self._rank_of_pid[one.pid].add(one.rank)
        for one in speakers:
            if one.host and (rank := self.rank_of(one)) is not None:
                self.host_of_rank[rank] = one.host

    @property
    def is_one_node_from_zero(self) -> bool:
        """Whether only one torchrun speaks, and its first rank is the job's."""
        return list(self._first_ranks.values()) == [{0}]

    def rank_of(self, speaker: Speaker) -> int | None:
        """Return a speaker's global rank, or None if the output leaves it open."""
        if speaker.rank is not None:
            return speaker.rank
        if speaker.pid is not None:
            if (process := (speaker.host or "", speaker.pid)) in self._found.rank_of_process:
                return self._found.rank_of_process[process]
            if len(ranks := self._rank_of_pid.get(speaker.pid, set())) == 1:
                return min(ranks)
        if speaker.local_rank is not None:
            firsts = self._first_ranks.get((speaker.file, speaker.task), set())
            return min(firsts) + speaker.local_rank if len(firsts) == 1 else None
        return speaker.task if self.tasks_are_ranks else None

    def placed(self, clue: AnyClue) -> AnyClue:
        """Return a clue whose speaker has its global rank and host, as far as they are known."""
        rank = self.rank_of(clue.speaker)
        host = clue.speaker.host if rank is None else self.host_of_rank.get(rank)
        return replace(clue, speaker=replace(clue.speaker, rank=rank, host=host))


def _has_one_task_per_node(found: Transcript) -> bool:
    """Whether srun ran one task on each node, and there are more ranks than those tasks."""
    hosts = {one.speaker.task: one.speaker.host for one in found.exits if "srun" in one.text}
    tasks = [task for task in hosts if task is not None]
    ranks = [one.speaker.rank for one in found.errors if one.speaker.rank is not None]
    ranks += found.rank_of_process.values()
    is_spread = len(set(hosts.values())) == len(hosts)
    return bool(tasks and ranks) and is_spread and max(ranks) > max(tasks)
