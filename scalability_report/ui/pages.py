"""Find the page to open, reading the store without changing it."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from urllib.parse import quote

from scalability_profiling.errors import InputError
from scalability_profiling.publisher.view import VIEW_KEY, VIEW_TAG
from scalability_profiling.store.base import StoredRun
from scalability_profiling.store.reading import open_store
from scalability_profiling.store.uri import is_database, local_path, sqlite_path
from scalability_profiling.tracking import redact
from scalability_report.sources.mlflow import find_experiment


@dataclass(frozen=True)
class Page:
    #: What follows the server's address.
    route: str
    warnings: tuple[str, ...] = ()


def is_served(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def find_page(uri: str, experiment: str | None) -> Page:
    """Without a name: the store's only experiment that has runs, else the list of all."""
    if not (is_served(uri) or is_database(uri) or local_path(uri)):
        raise InputError(
            f"The pages of {redact(uri)} cannot be opened from here. Name a database, a folder or "
            "an http(s) server with --tracking-uri."
        )
    listing = Page("/#/experiments")
    if experiment is None and is_served(uri):
        return listing
    with contextlib.closing(open_store(uri)) as store:
        if experiment is not None:
            ids = [find_experiment(store, experiment, uri)]
        else:
            ids = [one.experiment_id for one in store.experiments() if not one.deleted]
            # MLflow makes experiment 0 by itself.
            ids = [one for one in ids if one != "0" or len(ids) == 1 or store.runs(one)]
        if len(ids) != 1:
            return listing
        runs = store.runs(ids[0])
        has_view = VIEW_TAG in store.experiment_tags(ids[0])
    # Without the workflow, MLflow opens its pages for tracing.
    route = f"/#/experiments/{quote(ids[0], safe='')}/runs?workflowType=machine_learning"
    return Page(route + f"&viewStateShareKey={VIEW_KEY}" * has_view, _moved(uri, runs))


def _moved(uri: str, runs: list[StoredRun]) -> tuple[str, ...]:
    """MLflow shows a run whose artifacts it cannot find as one that has none."""
    database = sqlite_path(uri)
    home = database.parent if database else local_path(uri)
    folders = [folder for run in runs if (folder := local_path(run.artifact_uri))]
    if home is None or not folders or any(f.is_relative_to(home) or f.exists() for f in folders):
        return ()
    return (
        f"The runs name artifacts in {folders[0].parent.parent}, which is not there, so MLflow "
        "shows only their params and metrics. If the store was moved, `scalability report "
        "--publish` stores a report that shows.",
    )
