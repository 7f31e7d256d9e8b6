"""Find the size of a job in what its launcher, its framework and NCCL print."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Final

from scalability_report.diagnosis.evidence import MAX_WORLD_SIZE

#: What stands between a name and its value in flags, dictionaries and Megatron's table.
_IS: Final = rb"""["']?(?: ?\.{2,}| *[:=]| is)? *["'\[]?(\d{1,6})(?![\d.]\d|\w|:\d)"""
#: For each figure, the expressions that state it. Each begins with plain text, which is fast.
_STATEMENTS: Final = {
    "size": [
        rb"orld[_ -][sS]izes?" + _IS,
        rb"WORLD_SIZE" + _IS,
        rb"um[_ ]processes" + _IS,  # Accelerate
        rb", MEMBER: \d+/(\d{1,6})",  # Lightning
        rb"registered\. Starting with (\d{1,6}) processes",
        rb"barrier_key:1 with (\d{1,6}) nodes",  # torch up to 2.0, which calls ranks nodes here
    ],
    "group": [rb"rank \d+ n[rR]anks (\d{1,6}) ", rb"\[nranks=(\d{1,6})\]"],  # NCCL
    "peers": [rb"connected peer ranks is : (\d{1,6})"],  # gloo
    "per_node": [rb"nproc[_-]per[_-]node" + _IS, rb"NPROC_PER_NODE" + _IS],
    "nodes": [rb"nnodes" + _IS, rb"NNODES" + _IS, rb"min_nodes" + _IS],
    "rank": [rb"\[rank(\d{1,6})\]:", rb"rank +: (\d{1,6}) \(local_rank"],
}
_EXPRESSIONS: Final = [
    (figure, re.compile(pattern))
    for figure, patterns in _STATEMENTS.items()
    for pattern in patterns
]
#: What precedes a size that is a node's, a group's or a checkpoint's.
_OF_A_PART: Final = re.compile(
    rb"(?i)(?:(?<!dist)(?<!global)[_-]|(?:local|group|parallel|\b[dtpe]p|checkpoint|saved) )[wn]?$"
)
_LOOK_BACK_BYTES: Final = 16
#: torchrun ends the ranks that still run, names the first that failed, and then lists all that did.
_ENDED: Final = re.compile(
    rb"Sending process (\d+) closing"
    rb"|\) local_rank: \d+ \(pid: (\d+)\)"
    rb"|exitcode +: -?\d+ \(pid: (\d+)\)"
)


class JobSize:
    """Is fed blocks of a job's output, and remembers the sizes that they state."""

    def __init__(self) -> None:
        self._seen: dict[str, set[int]] = defaultdict(set)
        #: The processes of the node and attempt that torchrun is ending.
        self._pids: set[bytes] = set()
        self._listing = False

    def feed(self, block: bytes) -> None:
        for signalled, first, listed in _ENDED.findall(block) if b" (pid: " in block else ():
            if self._listing and not listed:  # Another node's processes, or another attempt's.
                self._pids = set()
            self._listing = not signalled
            self._pids.add(signalled or first or listed)
            self._seen["ended"].add(min(len(self._pids), MAX_WORLD_SIZE))
        for figure, expression in _EXPRESSIONS:
            for match in expression.finditer(block):
                before = block[max(match.start() - _LOOK_BACK_BYTES, 0) : match.start()]
                if figure == "size" and _is_of_a_part(before):
                    continue
                if int(match[1]) < MAX_WORLD_SIZE:
                    self._seen[figure].add(int(match[1]))

    @property
    def least(self) -> int:
        """The number of ranks that the job must have had, or 0 if nothing is known."""
        counted = max(self._largest("group"), self._largest("ended"))
        return max(self._largest("rank", 1), self._largest("peers", 1), counted)

    def stated(self, least: int) -> int | None:
        """Return the size that the output states, for a job known to have `least` ranks or more.

        A smaller figure is a default or a group's size. Of NCCL's and gloo's groups, the largest is
        taken for the whole job. The launcher's flags count last, since scripts echo unused ones.
        """
        launched = self._largest("per_node") * self._largest("nodes")
        grouped = max(self._largest("group"), self._largest("peers", 1))
        sizes = (self._largest("size"), grouped, launched)
        least = max(least, self.least, 2)
        size = next((size for size in sizes if least <= size < MAX_WORLD_SIZE), None)
        # A launcher that is given no number of nodes starts one.
        if size is None and not self._seen["nodes"] and self._largest("per_node") >= least:
            return self._largest("per_node")
        return size

    def _largest(self, figure: str, plus: int = 0) -> int:
        return max((value + plus for value in self._seen[figure]), default=0)


def _is_of_a_part(before: bytes) -> bool:
    """Return whether the text before a size qualifies it. The dashes of a flag do not."""
    return bool(_OF_A_PART.search(before.replace(b"--", b"  ")))
