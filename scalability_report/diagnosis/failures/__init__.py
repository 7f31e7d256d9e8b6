"""How a job ended: its first failure, weighed against any hang that other evidence shows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from scalability_profiling.shared.schema import FINISHED, KILLED
from scalability_report.diagnosis.evidence import WATCHDOG, Evidence
from scalability_report.diagnosis.failures.recorded import recorded_failure
from scalability_report.diagnosis.failures.timeouts import hang_of_timeouts, silent_ranks
from scalability_report.diagnosis.hangs import Hang
from scalability_report.endings import Failure, Transcript, first_cause, quote
from scalability_report.endings.spellings import NO_NUMBER_LOSS
from scalability_report.endings.standing import find_standing

__all__ = ["Ending", "judge_ending"]


@dataclass(frozen=True)
class Ending:
    """What is known of how a job ended."""

    failure: Failure | None = None
    #: The job's output or its recording says that it ran to its end.
    ended_well: bool = False
    #: Training itself came to its end, whatever happened to the job afterwards.
    has_trained: bool = False
    #: The last loss that the output gives is NaN or infinite.
    has_diverged: bool = False
    #: The output's last word on its progress, which is its end if it ended well.
    last_line: str | None = None
    #: The ranks that said nothing while their peers lost a connection or timed out.
    silent: tuple[int, ...] = ()
    #: Every rank's host that any source names.
    hosts: Mapping[int, str] = field(default_factory=dict)
    #: Its recording says that it was killed, and neither a failure nor a hang says why.
    was_killed: bool = False


def judge_ending(
    output: Transcript, found: Sequence[Evidence], hang: Hang | None, world_size: int | None
) -> tuple[Ending, Hang | None]:
    """Return how the job ended, and the hang that remains once its failure is known.

    `hang` is the verdict on the first of `found`.
    """
    clues = find_standing(output)
    failure = first_cause(output)
    if hang is None and (failure is None or not failure.explains_waits):
        failure = next(filter(None, map(recorded_failure, found)), failure)
    size = world_size or output.world_size
    if failure and failure.explains_waits:
        # A rank that has died explains the timeouts better than another rank's silence does.
        if hang and failure.ranks and found[0].format == WATCHDOG:
            hang = hang if hang.culprits and set(hang.culprits) <= set(failure.ranks) else None
    else:
        hang = hang or hang_of_timeouts(output, clues, size)
        if hang and failure and failure.detail == "unexplained":
            failure = None
    states = [(rank, state) for evidence in found for rank, state in evidence.ranks.items()]
    finish = output.final_finish
    # What a job script prints after a failure is no sign of progress.
    if finish and any(one.is_fatal and one.order < finish.order for one in clues.causes):
        finish = None
    statuses = {state.status for _, state in states}
    has_finished = finish is not None or statuses == {FINISHED}
    last_line = finish.text if finish else output.last_progress
    if failure and len(output.slurm_jobs) > 1:  # Another job's progress says nothing of this one.
        last_line = output.last_progress_of.get(Path(failure.file))
    ending = Ending(
        failure=failure,
        ended_well=has_finished and not (failure or hang),
        has_trained=has_finished,
        has_diverged=bool(NO_NUMBER_LOSS.search(output.last_progress or "")),
        last_line=last_line and quote(last_line),
        silent=silent_ranks(output, clues, size)[0],
        hosts=clues.roster.host_of_rank | {rank: s.host for rank, s in states if s.host},
        was_killed=KILLED in statuses and not (has_finished or failure or hang),
    )
    return ending, hang
