"""Compare the fingerprints that ranks print under TORCH_DISTRIBUTED_DEBUG=DETAIL."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Final

from scalability_profiling.shared.wording import named
from scalability_report.endings.clues import ErrorReport
from scalability_report.endings.spellings import squeezed, unwrapped

_CLAIM: Final = unwrapped(
    r"Rank (?P<rank>\d{1,6}) is running (?:inconsistent )?collective: (?:CollectiveFingerPrint\()?"
    r"(?:SequenceNumber=(?P<sequence>\d+),?)?(?:OpType=)?(?P<operation>[A-Z_]+)"
    r"(?:, TensorShape=(?P<shape>\[[\d,]*\]))?(?:, TensorDtypes=(?P<type>\w+))?"
)
#: Of so many different calls the sentence tells.
_MAX_CALLS: Final = 3


def compare_fingerprints(errors: Sequence[ErrorReport]) -> tuple[set[int], str]:
    """Return the ranks that differ and a clause on how, which is empty without fingerprints.

    Where most ranks agree, the others are returned. Otherwise all that disagree are.
    """
    calls: dict[int, str] = {}
    is_global = True
    for error in errors:
        for index, claim in enumerate(_CLAIM.finditer(squeezed(error.text))):
            rank = int(claim["rank"])
            if index == 0:  # A rank speaks of itself first, by its place in the group.
                is_global &= error.speaker.rank in (None, rank)
                calls[rank] = _in_words(claim)
            else:
                calls.setdefault(rank, _in_words(claim))
    ranks_of: dict[str, list[int]] = defaultdict(list)
    for rank, call in sorted(calls.items()):
        ranks_of[call].append(rank)
    if len(ranks_of) < 2:
        return set(), ""
    ordered = sorted(ranks_of.items(), key=lambda pair: len(pair[1]))
    clause = ", while ".join(f"{named(r)} called {call}" for call, r in ordered[:_MAX_CALLS])
    if not is_global:
        return set(), f"within one group, {clause}"
    most = ordered[-1][1]
    return set(calls) - set(most if 2 * len(most) > len(calls) else ()), clause


def _in_words(claim: re.Match[str]) -> str:
    operation = claim["operation"].lower().strip("_").replace("allreduce", "all_reduce")
    number = f" #{claim['sequence']}" if claim["sequence"] else ""
    tensor = " ".join(filter(None, [claim["type"], claim["shape"]]))
    return f"{operation}{number}" + (f" with {tensor}" if tensor else "")
