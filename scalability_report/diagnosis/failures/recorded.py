"""Find a failure in the errors that a recording kept."""

from __future__ import annotations

from pathlib import Path

from scalability_profiling.shared.schema import FAILED
from scalability_report.diagnosis.evidence import Evidence
from scalability_report.endings import Failure, Transcript, first_cause
from scalability_report.endings.clues import ErrorReport, Speaker
from scalability_report.endings.spellings import meaning


def recorded_failure(evidence: Evidence) -> Failure | None:
    """Return the first cause among the ranks' recorded errors, if any of them is one."""
    errors = [
        ErrorReport(
            Speaker(Path(evidence.format), rank=rank, host=state.host),
            state.error,
            order=rank,
            progress=0,
            kind=meaning(state.error) or "exception",
        )
        for rank, state in evidence.ranks.items()
        if state.error and state.status == FAILED
    ]
    failure = first_cause(Transcript(errors=errors))
    return failure if failure and failure.explains_waits else None
