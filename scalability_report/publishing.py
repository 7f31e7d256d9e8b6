"""Store a report in a run of its experiment, where MLflow's pages show it."""

from __future__ import annotations

import contextlib
import hashlib
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.publisher.description import NOTE_TAG, as_text
from scalability_profiling.schema import FINISHED
from scalability_profiling.store.base import REPORT_TAG
from scalability_profiling.store.opening import (
    configured_briefly,
    ensure_experiment,
    open_client,
)
from scalability_profiling.store.reading import exact_uri, open_store
from scalability_profiling.store.uri import local_path, resolve_tracking_uri, sqlite_path
from scalability_profiling.store.versions import require_current_schema
from scalability_profiling.tracking import describe_error, redact

if TYPE_CHECKING:
    from mlflow import MlflowClient

RUN_NAME = "Scalability report"


def publish_report(files: Sequence[Path], experiment: str, tracking_uri: str | None) -> str:
    """Give the id of the run that holds the files. An unchanged report keeps its run.

    Raises:
        ScalabilityError: The store could not be written. The files are as they were.
    """
    if not files or not experiment.strip():
        raise InputError("To publish a report, give its files and the name of an experiment.")
    uri = exact_uri(resolve_tracking_uri(tracking_uri))
    try:
        digest = _digest(files)
        with configured_briefly():
            _check_store(uri)
            return _store(open_client(uri), uri, experiment, files, digest)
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


def _check_store(uri: str) -> None:
    """A missing store is made, as by a job. One that exists must be MLflow's, and current."""
    if (database := sqlite_path(uri)) is not None and not database.exists():
        return
    folder = local_path(uri)
    if folder is not None and folder.exists() and any(folder.iterdir()):
        open_store(uri).close()
    require_current_schema(uri)


def _store(
    client: MlflowClient, uri: str, experiment: str, files: Sequence[Path], digest: str
) -> str:
    experiment_id = ensure_experiment(client, uri, experiment)
    query = f"tags.`{REPORT_TAG}` = '{digest}' and attributes.status = '{FINISHED}'"
    for run in client.search_runs([experiment_id], query):
        listed = {entry.path for entry in client.list_artifacts(run.info.run_id)}
        if listed >= {file.name for file in files}:
            return str(run.info.run_id)
    note = (
        f"How {as_text(experiment)} scales: open report.html or report.pdf under Artifacts. "
        "Later reports ignore this run."
    )
    # The tag comes with the run, so that no reader ever sees one without the other.
    tags = {REPORT_TAG: digest, NOTE_TAG: note}
    info = client.create_run(experiment_id, tags=tags, run_name=RUN_NAME).info
    try:
        _keep_beside_store(info, uri)
        for file in files:
            client.log_artifact(info.run_id, str(file))
        client.set_terminated(info.run_id, FINISHED)
    except BaseException:
        with contextlib.suppress(Exception):
            client.delete_run(info.run_id)  # Half a report would pass for a whole one.
        raise
    return str(info.run_id)


def _keep_beside_store(info: Any, uri: str) -> None:
    """Point our new run at the embedded store's own folder, for which MLflow has no call.

    An experiment keeps the absolute path that it was made with. In a store that has been copied,
    the files would go to the original's folder, or to a path from another machine.
    """
    database = sqlite_path(uri)
    home = database.parent if database else local_path(uri)
    recorded = local_path(info.artifact_uri)
    if home is None or not (recorded or info.artifact_uri.startswith("mlflow-artifacts:")):
        return
    if recorded and recorded.is_relative_to(home):
        return
    own = Path(info.experiment_id, info.run_id)
    if database:
        place = (home / "mlartifacts" / own / "artifacts").as_uri()
        with contextlib.closing(sqlite3.connect(database, timeout=10)) as connection, connection:
            connection.execute(
                "UPDATE runs SET artifact_uri = ? WHERE run_uuid = ?", (place, info.run_id)
            )
    else:
        meta = home / own / "meta.yaml"
        place = (home / own / "artifacts").as_uri()
        meta.write_text(
            yaml.safe_dump({**yaml.safe_load(meta.read_bytes()), "artifact_uri": place}), "utf-8"
        )


def _digest(files: Sequence[Path]) -> str:
    """A PDF holds the time at which it was made, and says nothing that the page does not."""
    has_page = any(file.suffix == ".html" for file in files)
    digest = hashlib.sha256()
    for file in sorted(files):
        data = file.read_bytes()
        digest.update(file.name.encode(errors="replace") + b"\0")
        digest.update(b"" if has_page and file.suffix == ".pdf" else hashlib.sha256(data).digest())
    return digest.hexdigest()[:16]
