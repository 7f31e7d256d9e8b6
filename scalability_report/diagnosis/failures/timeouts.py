"""Find a hang in ranks' own timeouts, such as gloo's, which do not say what was called."""

from __future__ import annotations

import re
from typing import Final

from scalability_profiling.shared.wording import named
from scalability_report.diagnosis.evidence import MAX_WORLD_SIZE
from scalability_report.diagnosis.hangs import Hang, HangCause
from scalability_report.endings import Transcript, quote
from scalability_report.endings.standing import Standing, ranks_of

_ABSENT: Final = re.compile(r"Ranks? (\d{1,6}(?:, \d{1,6})*) failed to pass monitoredBarrier")


def silent_ranks(
    output: Transcript, clues: Standing, world_size: int | None
) -> tuple[tuple[int, ...], bool]:
    """Return the ranks that reported no error beside their peers', and whether no more can exist.

    A rank that exited with an error of its own accord is not silent, even if that error is lost.
    """
    spoke = ranks_of(clues.echoes) | ranks_of(clues.causes) | ranks_of(clues.exits)
    if not clues.echoes or not spoke:
        return (), False
    listed = {one.rank for one in clues.launched if one.rank is not None}
    size = max(spoke | listed) + 1
    is_whole = listed == set(range(size))
    if clues.roster.is_one_node_from_zero:
        # Older versions of torchrun list no rank that they ended, but say that they signalled it.
        pids = {one.pid for one in (*clues.launched, *output.signalled)} - {None}
        size, is_whole = max(size, len(pids)), is_whole or len(pids) >= size
    if world_size and world_size >= size:
        size, is_whole = world_size, True
    return tuple(rank for rank in range(min(size, MAX_WORLD_SIZE)) if rank not in spoke), is_whole


def hang_of_timeouts(output: Transcript, clues: Standing, world_size: int | None) -> Hang | None:
    """Return the hang that timeouts show, or None if no rank timed out.

    A silent rank is the culprit only if it is the only one, in a job of known size.
    """
    timeouts = [one for one in clues.echoes if one.kind == "timeout"]
    if not timeouts:
        return None
    silent, is_whole = silent_ranks(output, clues, world_size)
    waiting = ranks_of(clues.echoes)
    who = named(waiting) if waiting else "ranks"
    place = f" at {quote(timeouts[0].code_line)}" if timeouts[0].code_line else ""
    waited = f"{who} waited in vain{place}"
    absent = {
        int(rank)
        for one in timeouts
        # The barrier counts within its group, which is the whole job only if rank 0 leads it.
        if one.speaker.rank in (None, 0) and (match := _ABSENT.search(one.text))
        for rank in match[1].split(", ")
    }
    has_unplaced = any(one.speaker.rank is None for one in clues.echoes)
    is_stuck = not has_unplaced or set(silent) <= clues.unresponsive
    if absent and absent.isdisjoint(waiting) and (not silent or absent <= set(silent)):
        return _hang(tuple(sorted(absent)), f"never passed a barrier, while {waited}")
    if len(silent) == 1 and is_whole and is_stuck:
        return _hang(silent, f"reported nothing, while {waited}")
    unsure = "Hang, but not enough evidence to name a rank"
    if silent:
        cause = HangCause(silent, "no_data", f"R{named(silent)[1:]} reported nothing; {waited}.")
        return Hang((), silent, (cause,), (), f"{unsure}; look at {named(silent)}.")
    if is_whole:
        why = "No rank is missing, so their calls may differ, or the network may have failed."
    else:
        why = "A rank that is stuck says nothing, and a higher rank may be missing."
    return Hang((), (), (), (), f"{unsure}: {waited}. {why}")


def _hang(ranks: tuple[int, ...], predicate: str) -> Hang:
    clause = f"{named(ranks)} {predicate}."
    return Hang(ranks, (), (HangCause(ranks, "no_data", f"R{clause[1:]}"),), (), f"Hang: {clause}")
