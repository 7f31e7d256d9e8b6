"""Sort out the clues that still stand at the end: what was survived or provoked does not."""

from __future__ import annotations

import signal
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Final

from scalability_report.endings.clues import (
    ECHOES,
    Clue,
    ErrorReport,
    Exit,
    Speaker,
    Stop,
    Transcript,
)
from scalability_report.endings.ranks import Roster

#: One line of progress after an error may be a slower rank's, or a progress bar's last redraw.
_STEPS_TO_SURVIVE: Final = 2


@dataclass(frozen=True)
class Standing:
    """The clues to a job's end in their order, with global ranks and hosts where known."""

    #: Errors that may be the cause. A known rank has at most one.
    causes: list[ErrorReport]
    #: Errors that only show that another rank was stuck or gone.
    echoes: list[ErrorReport]
    #: The processes that failed by themselves, and not because their launcher ended them.
    exits: list[Exit]
    stops: list[Stop]
    #: Every process that a launcher names, and those that it had to kill after a signal.
    launched: list[Speaker]
    unresponsive: frozenset[int]
    roster: Roster

    @property
    def victims(self) -> set[int]:
        """The ranks that are known to have failed only because of another."""
        return ranks_of(self.echoes) - ranks_of(self.causes)


def ranks_of(clues: list[ErrorReport] | list[Exit]) -> set[int]:
    """Return the global ranks that are known among the clues' speakers."""
    return {clue.speaker.rank for clue in clues if clue.speaker.rank is not None}


def find_standing(found: Transcript) -> Standing:
    """Return the clues that were neither survived nor caused by an order to stop."""
    roster = Roster(found)
    stops = [one for one in found.stops if not _was_outlived(one, found)]
    launched = [roster.placed(one) for one in found.exits if not _was_outlived(one, found)]
    exits = _own_exits(launched, stops, found)
    errors = [roster.placed(one) for one in found.errors]
    # Being ended makes ranks raise errors. A kill for memory is only reported afterwards.
    not_from_outside = ("cleanup", "oom_kill", "signalled")
    ended = next((one for one in stops if one.reason not in not_from_outside), None)
    if ended and not any(one.order < ended.order for one in exits):
        errors = [one for one in errors if not _follows(one, ended)]
    # After a timeout has ended a rank, its workers and wrappers raise errors without a rank.
    if exits and any(one.kind == "timeout" for one in errors):
        errors = [e for e in errors if e.speaker.rank is not None or not _is_aftermath(e, exits[0])]
    by_process: dict[object, list[ErrorReport]] = defaultdict(list)
    for one in _not_survived(errors, exits, found):
        by_process[one.speaker if one.speaker.rank is None else one.speaker.rank].append(one)
    standing = [one for own in by_process.values() for one in _decisive(own)]
    standing.sort(key=lambda one: one.order)
    stuck = {one.pid for one in found.unresponsive}
    return Standing(
        causes=[one for one in standing if one.kind not in ECHOES],
        echoes=[one for one in standing if one.kind in ECHOES],
        exits=exits,
        stops=stops,
        launched=[one.speaker for one in launched],
        unresponsive=frozenset(ranks_of([one for one in launched if one.speaker.pid in stuck])),
        roster=roster,
    )


def _follows(clue: Clue, other: Clue) -> bool:
    return clue.speaker.file == other.speaker.file and clue.order > other.order


def _is_aftermath(error: ErrorReport, first_exit: Exit) -> bool:
    return error.kind in ("exception", "killed") and _follows(error, first_exit)


def _was_outlived(clue: Clue, found: Transcript) -> bool:
    """Whether a job was started again after this failure or stop, and then trained to its end."""
    has_finished = found.finish is not None and _follows(found.finish, clue)
    return has_finished and found.progress_after(clue) >= _STEPS_TO_SURVIVE


def _own_exits(exits: list[Exit], stops: list[Stop], found: Transcript) -> list[Exit]:
    """Return the exits that no launcher or scheduler brought about."""
    orders = [one for one in stops if one.reason not in ("oom_kill", "signalled")][:1]
    in_summary = {one.speaker.pid for one in exits if one.speaker.host and one.speaker.pid}

    def is_own(one: Exit) -> bool:
        who = one.speaker
        if who.rank is None and who.pid in in_summary:
            return False  # torchrun's summary says the same, and more.
        if Speaker(who.file, task=who.task, pid=who.pid) in found.signalled:
            return False
        is_ordered = one.code in (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT)
        if is_ordered and "Out Of Memory" not in one.text:
            is_cleanup = one.code == -signal.SIGTERM and not one.is_first
            return not is_cleanup and not any(_follows(one, order) for order in orders)
        return True

    own = [one for one in exits if is_own(one)]
    # Where torchrun has named ranks, the exit of torchrun itself says nothing more.
    named = any(one.is_first for one in own) and found.has_agents
    return [one for one in own if not (named and one.code > 0 and one.text.startswith("srun"))]


def _not_survived(
    errors: list[ErrorReport], exits: list[Exit], found: Transcript
) -> list[ErrorReport]:
    """Return the errors after which training did not go on.

    Steps that follow an error may have been held in a buffer. So a rank's last error also stands
    if its launcher says that the rank failed.
    """
    failed = [one for one in exits if one.code > 0 or one.code == -signal.SIGABRT]
    finish = found.finish

    def is_last_word(one: ErrorReport) -> bool:
        # A job script goes on to its closing `echo`, whatever became of the training.
        is_final = one.is_fatal and not found.progress_after(one) and not found.is_finish_vouched
        is_in_order = finish is None or finish.speaker.file == one.speaker.file
        if is_final and (is_in_order or one.speaker.rank is not None):
            return True
        if finish and not exits:
            # Another file's lines cannot be put in order, but a fatal error would have had echoes.
            is_elsewhere = finish.speaker.file != one.speaker.file and one.speaker.rank is None
            if _follows(finish, one) or (is_elsewhere and one.kind == "exception"):
                return False
        is_mention = one.kind == "exception" and not one.has_traceback and one.speaker.rank is None
        if is_mention and not exits and "what():" not in one.text:
            return False
        return found.progress_after(one) < _STEPS_TO_SURVIVE

    kept = [one for one in errors if is_last_word(one)]
    silent = ranks_of(failed) - ranks_of(kept)
    last = {one.speaker.rank: one for one in errors}
    revived = [last[rank] for rank in silent if rank in last]
    has_timeouts = any(one.kind == "timeout" for one in kept)
    has_cause = any(one.kind not in ECHOES for one in (*kept, *revived))
    is_unexplained = bool(silent) or any(one.speaker.rank is None for one in failed)
    if is_unexplained and not (has_cause or has_timeouts or any(one.code < 0 for one in exits)):
        unplaced = [one for one in errors if one.speaker.rank is None and one.kind not in ECHOES]
        revived += unplaced[-1:]
    return sorted([*kept, *revived], key=lambda one: one.order)


def _decisive(errors: list[ErrorReport]) -> list[ErrorReport]:
    """Return the errors that count among those of one speaker."""
    causes = [one for one in errors if one.kind not in ECHOES]
    echoes = [one for one in errors if one.kind in ECHOES]
    if errors[0].speaker.rank is None:  # These may be any number of ranks.
        return errors
    # Once a device or a link has failed, every later error of the rank comes from that.
    lasting = next((one for one in causes if one.kind in ("device_error", "network")), None)
    if lasting and errors[0].kind != "timeout":
        lines = (one.code_line for one in errors if one.code_line)
        return [replace(lasting, code_line=lasting.code_line or next(lines, None))]
    raised = [one for one in errors if one.has_traceback]
    # An exception that another one follows was caught, unless NCCL explains the later one.
    if causes and raised and raised[-1].kind in ECHOES and causes[-1].has_traceback:
        return echoes
    if not causes or errors[0].kind in ECHOES:
        return echoes
    return [next((one for one in reversed(causes) if one.has_traceback), causes[0])]
