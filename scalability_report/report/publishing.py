"""Store a report in a run of its experiment, where MLflow's pages show it."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Sequence
from pathlib import Path

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.outside.publisher.description import NOTE_TAG, as_text
from scalability_profiling.outside.publisher.view import experiment_tags
from scalability_profiling.shared.error_text import describe_error, redact
from scalability_profiling.shared.schema import FINISHED
from scalability_profiling.shared.store.artifacts import has_moved
from scalability_profiling.shared.store.base import REPORT_TAG
from scalability_profiling.shared.store.reading import open_store
from scalability_profiling.shared.store.uri import exact_uri, local_path, resolve_tracking_uri
from scalability_profiling.shared.store.writing import Writer
from scalability_report.analysis.results import Results
from scalability_report.report.importing import import_runs

RUN_NAME = "Scalability report"


def publish_report(
    files: Sequence[Path], experiment: str, tracking_uri: str | None, read: Results | None = None
) -> str:
    """Upload the files to an MLflow run, and return its id. An unchanged report keeps its run.

    Results that were `read` from files become runs of the experiment too.

    Raises:
        ScalabilityError: The store could not be written. The files are as they were.
    """
    if not files or not experiment.strip():
        raise InputError("To publish a report, give its files and the name of an experiment.")
    uri = exact_uri(resolve_tracking_uri(tracking_uri))
    try:
        digest = _digest(files)
        _check_folder(uri)
        writer = Writer(uri)
        if read:
            import_runs(writer, experiment, read)
        return _store(writer, experiment, files, digest)
    except Exception as error:  # MLflow passes on the errors of each driver and artifact store.
        if isinstance(error, ScalabilityError):
            kind, cause = type(error), str(error).rstrip(".")
        else:
            kind = ScalabilityError
            # SQLAlchemy appends the statement, and MLflow keeps that.
            cause = describe_error(error).partition(" [SQL:")[0].rstrip(".")
            cause += ". Check that the store can be reached and written"
        raise kind(
            f"The report was not published to {redact(uri)}: {cause}. It is still in "
            f"{files[0].parent}."
        ) from None


def _check_folder(uri: str) -> None:
    """Raise if the URI names a folder that is neither empty nor a store.

    A folder of other things is more likely a slip than the place for a new store.
    """
    folder = local_path(uri)
    if folder is not None and folder.exists() and any(folder.iterdir()):
        open_store(uri).close()


def _experiment_for_reports(writer: Writer, name: str) -> str:
    """Return the experiment's id or, in a store that has been moved, that of a companion.

    An experiment keeps the absolute path that it was made with, and MLflow's pages look only there.
    """
    experiment, count = writer.ensure_experiment(name, experiment_tags), 0
    while has_moved(experiment.artifact_location, writer.uri):
        count += 1
        companion = f"{name} (reports)" if count == 1 else f"{name} (reports {count})"
        experiment = writer.ensure_experiment(companion, lambda _: {})
    return experiment.experiment_id


def _store(writer: Writer, experiment: str, files: Sequence[Path], digest: str) -> str:
    """Upload the files to a new run, unless a finished run has them, and return the run's id."""
    experiment_id, names = _experiment_for_reports(writer, experiment), {f.name for f in files}
    for run in writer.runs_tagged([experiment_id], REPORT_TAG, digest):
        if not run.deleted and run.status == FINISHED and names <= run.files_in(None).keys():
            return run.run_id
    note = (
        f"How {as_text(experiment)} scales: open report.html or report.pdf under Artifacts. "
        "Later reports ignore this run."
    )
    # The tag comes with the run, so that no reader ever sees one without the other.
    run = writer.create_run(experiment_id, RUN_NAME, {REPORT_TAG: digest, NOTE_TAG: note})
    try:
        for file in files:
            run.upload(file)
        run.set_status(FINISHED)
    except BaseException:
        with contextlib.suppress(Exception):
            run.delete()  # Half a report would pass for a whole one.
        raise
    return run.run_id


def _digest(files: Sequence[Path]) -> str:
    """Return a short hash of the files' names and contents, to recognise an unchanged report."""
    digest = hashlib.sha256()
    for file in sorted(files):
        digest.update(file.name.encode(errors="replace") + b"\0")
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:16]
