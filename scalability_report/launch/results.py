"""Publish a study's recordings to MLflow, and gather them into a `Study`."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.outside.publisher.sync import sync_spool
from scalability_profiling.shared.error_text import describe_error
from scalability_profiling.shared.layout import complete_layout
from scalability_profiling.shared.nesting import load_json
from scalability_profiling.shared.spool import RANK_FILES
from scalability_profiling.shared.wording import listing
from scalability_report.analysis.results import AnalysisOptions
from scalability_report.analysis.series import group_by
from scalability_report.launch.attempts import Attempt, attempts_in, job_folder, write_whole
from scalability_report.launch.causes import tag_runs
from scalability_report.launch.outcomes import JobOutcome
from scalability_report.launch.recipes import differences
from scalability_report.model import Exclusion, ExclusionKind, Run, assemble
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
    #: Sentences for the report on how the jobs were chosen.
    notes: list[str] = field(default_factory=list)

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


def publish(
    study: Path, outcomes: Mapping[str, JobOutcome], tracking_uri: str | None
) -> str | None:
    """Publish every attempt, failed ones too. Returns the error message if the store refuses."""
    for job, latest in outcomes.items():
        for attempt in attempts_in(job_folder(study, job)):
            if any(attempt.spool.glob(f"*/{RANK_FILES}")):
                for outcome in sync_spool(attempt.spool, tracking_uri):
                    if outcome.fault == "store":
                        return f"{outcome.job} was {outcome.message}"
        if latest.attempt and latest.failure:
            try:
                tag_runs(latest.attempt, latest.failure, tracking_uri)
            except Exception as error:  # MLflow's stores raise errors of many libraries.
                return f"The cause of {job}'s failure was not logged ({describe_error(error)})"
    return None


def gather(order: ReportOrder, outcomes: Mapping[str, JobOutcome], tracking_uri: str) -> Study:
    """Return a `Study` of the jobs that are done, with the others as exclusions.

    It uses the jobs' own recordings, since the experiment may hold other runs or be out of reach.
    """
    done = [(o.attempt, o.recordings) for o in outcomes.values() if o.attempt and o.recordings]
    if not done and {outcome.state for outcome in outcomes.values()} == {"out_of_memory"}:
        raise ScalabilityError(
            "Every job ran out of memory, so there is nothing to report. Try a smaller "
            "micro-batch, more workers, or a layout that splits the model."
        )
    if not done:
        raise ScalabilityError("No job is done, so there is nothing to report.")
    found = [
        ((_series(attempt), one.experiment, one.run.strategy), attempt, one.run)
        for attempt, recordings in done
        for one in recordings
    ]
    names = _series_names({key for key, _, _ in found})
    # The study's launcher is used, since a rank that is given RANK and WORLD_SIZE reports torchrun.
    named = [
        (
            attempt,
            replace(
                run,
                strategy=names[key],
                facts=replace(run.facts, launcher=attempt.facts["launcher"]),
            ),
        )
        for key, attempt, run in found
    ]
    notes = list(order.notes)
    runs: list[Run | Exclusion] = [*_keep_apart(named, notes)]
    runs += [
        _left_out(job, outcome, named)
        for job, outcome in outcomes.items()
        if not outcome.recordings
    ]
    if renamed := sorted({key[2] for key, name in names.items() if name != key[2]}):
        notes.append(
            f"The script calls different jobs {listing(renamed)}. This report keeps them apart, "
            "but in MLflow they share that strategy. Let the script's Recorder name none."
        )
    if changed := differences(attempt for attempt, _ in done):
        notes.append(f"The jobs are not all alike: {listing(changed)} changed during the study.")
    notes += _unequal_lengths(named)
    records = replace(assemble(order.experiment, "a study's jobs", runs), notes=tuple(notes))
    return Study(records, AnalysisOptions(**order.reading), order.experiment, tracking_uri)


def _unequal_lengths(found: list[tuple[Attempt, Run]]) -> list[str]:
    """Return a note for each series whose jobs ran neither as many epochs nor as many steps."""
    notes = []
    for strategy, same in group_by(found, lambda one: one[1].strategy).items():
        epochs = {len(run.epochs) for _, run in same}
        steps = {sum(epoch.steps for epoch in run.epochs) for _, run in same}
        is_cut = any(attempt.facts.get("until_stable") for attempt, _ in same)
        if len(epochs) > 1 and len(steps) > 1 and not is_cut:
            notes.append(
                f"The jobs of “{strategy}” ran between {min(epochs)} and {max(epochs)} epochs. If "
                "one resumed from another's checkpoint, have the script write to {scratch}."
            )
    return notes


def _series(attempt: Attempt) -> str:
    """Return the strategy that the study gave the job. Attempts without axes may not store it."""
    return str(attempt.facts.get("series", attempt.facts["strategy"]))


def _keep_apart(found: list[tuple[Attempt, Run]], notes: list[str]) -> list[Run]:
    """Return the runs, with their axes in their strategy where they would else be averaged.

    That happens when jobs of different combinations record one layout. It adds to `notes`.
    """
    alike = group_by(found, lambda one: (one[1].strategy, one[1].world_size, one[1].facts.layout))
    runs = []
    for same in alike.values():
        axes = [attempt.facts.get("axes", {}) for attempt, _ in same]
        differing = sorted({name for one in axes for name, _ in one.items() ^ axes[0].items()})
        for own, (_, run) in zip(axes, same, strict=True):
            words = ", ".join(f"{name}={own.get(name)}" for name in differing)
            runs.append(replace(run, strategy=f"{run.strategy} ({words})") if words else run)
        note = (
            f"Jobs that differ in {listing(differing)} recorded the same layout, so the script may "
            "ignore that. This report keeps them apart, but in MLflow they share a strategy."
        )
        if differing and note not in notes:
            notes.append(note)
    return runs


def _left_out(job: str, outcome: JobOutcome, found: list[tuple[Attempt, Run]]) -> Exclusion:
    """Return an exclusion for a job that is not done. `found` holds the runs of the others.

    A failed job's exclusion has its size and layout, so that the report does not advise them.
    """
    kind: ExclusionKind = "out_of_memory" if outcome.state == "out_of_memory" else "failed"
    exclusion = Exclusion(job, f"the job {outcome.reason}", kind=kind)
    if not (outcome.attempt and outcome.state in ("failed", "out_of_memory")):
        return exclusion
    strategy, facts = _series(outcome.attempt), outcome.attempt.facts
    size, stated = facts["workers"], facts.get("layout")
    layout = complete_layout(stated, size) if stated else None
    for attempt, run in found:
        if _series(attempt) == strategy:
            exclusion = replace(exclusion, strategy=run.strategy)  # The script may name its own.
            if stated and (run.world_size, attempt.facts.get("layout")) == (size, stated):
                layout = run.facts.layout or layout  # A repeat that ran knows the whole layout.
    return replace(exclusion, layout=layout).at(exclusion.strategy or strategy, size)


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
