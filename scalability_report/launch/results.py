"""Publish a study's recordings to MLflow, and gather them into a `Study`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.outside.publisher.sync import sync_spool
from scalability_profiling.shared.error_text import describe_error
from scalability_profiling.shared.nesting import load_json
from scalability_profiling.shared.spool import RANK_FILES
from scalability_profiling.shared.wording import listing
from scalability_report.analysis.results import AnalysisOptions
from scalability_report.launch.attempts import attempts_in, job_folder, write_whole
from scalability_report.launch.outcomes import JobOutcome
from scalability_report.launch.recipes import differences
from scalability_report.model import Exclusion, Run, assemble
from scalability_report.study import Study

ORDER_FILE = "report-order.json"


@dataclass(frozen=True)
class ReportOrder:
    """The settings that the SLURM job after the study's others needs to write the report."""

    experiment: str
    jobs: list[str]
    #: The store's URI, without its credentials.
    tracking_uri: str
    #: The keywords of `AnalysisOptions` and of `Study.report`.
    reading: dict[str, Any]
    writing: dict[str, Any]

    def save(self, study: Path) -> None:
        write_whole(study / ORDER_FILE, json.dumps(asdict(self), indent=1, default=str))

    @classmethod
    def load(cls, study: Path) -> ReportOrder:
        try:
            return cls(**load_json((study / ORDER_FILE).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"{study / ORDER_FILE} cannot be read ({describe_error(error)}). Run the study "
                "again with --report-only."
            ) from None


def publish(study: Path, jobs: Iterable[str], tracking_uri: str | None) -> str | None:
    """Publish every attempt, failed ones too. Returns the error message if the store refuses."""
    for job in jobs:
        for attempt in attempts_in(job_folder(study, job)):
            if any(attempt.spool.glob(f"*/{RANK_FILES}")):
                for outcome in sync_spool(attempt.spool, tracking_uri):
                    if outcome.fault == "store":
                        return f"{outcome.job} was {outcome.message}"
    return None


def gather(order: ReportOrder, outcomes: Mapping[str, JobOutcome], tracking_uri: str) -> Study:
    """Return a `Study` of the jobs that are done, with the others as exclusions.

    It uses the jobs' own recordings, since the experiment may hold other runs or be out of reach.
    """
    done = [(o.attempt, o.recordings) for o in outcomes.values() if o.attempt and o.recordings]
    if not done:
        raise ScalabilityError("No job is done, so there is nothing to report.")
    found = [
        ((attempt.facts["strategy"], one.experiment, one.run.strategy), attempt, one.run)
        for attempt, recordings in done
        for one in recordings
    ]
    names = _series_names({key for key, _, _ in found})
    # The study's launcher is used, since a rank that is given RANK and WORLD_SIZE reports torchrun.
    runs: list[Run | Exclusion] = [
        replace(
            run, strategy=names[key], facts=replace(run.facts, launcher=attempt.facts["launcher"])
        )
        for key, attempt, run in found
    ]
    runs += [
        _left_out(job, outcome) for job, outcome in outcomes.items() if outcome.state != "done"
    ]
    notes = []
    if renamed := sorted({key[2] for key, name in names.items() if name != key[2]}):
        notes.append(
            f"The script calls different jobs {listing(renamed)}. This report keeps them apart, "
            "but in MLflow they share that strategy. Let the script's Recorder name none."
        )
    if changed := differences(attempt for attempt, _ in done):
        notes.append(f"The jobs are not all alike: {listing(changed)} changed during the study.")
    records = replace(assemble(order.experiment, "a study's jobs", runs), notes=tuple(notes))
    return Study(records, AnalysisOptions(**order.reading), order.experiment, tracking_uri)


def _left_out(job: str, outcome: JobOutcome) -> Exclusion:
    """Return an exclusion for a job that is not done.

    A failed job's exclusion has its size, so that the report does not advise that size.
    """
    facts = outcome.attempt.facts if outcome.attempt and outcome.state == "failed" else {}
    return Exclusion(job, f"the job {outcome.reason}", kind="failed").at(
        facts.get("strategy"), facts.get("workers")
    )


def _series_names(keys: set[tuple[str, str, str]]) -> dict[tuple[str, str, str], str]:
    """Return each key's series name: the recorded one, unless that would mix different jobs.

    A key is the study's strategy, and the recorded experiment and strategy.
    """
    recorded = Counter(key[2] for key in keys)
    planned = Counter(key[0] for key in keys)

    def name(key: tuple[str, str, str]) -> str:
        if recorded[key[2]] == 1:
            return key[2]
        return key[0] if planned[key[0]] == 1 and recorded[key[0]] != 1 else " / ".join(key)

    return {key: name(key) for key in keys}
