"""Find the page to open, reading the store without changing it."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass
from urllib.parse import quote

from scalability_profiling.errors import InputError
from scalability_profiling.outside.publisher.view import VIEW_KEY, VIEW_TAG
from scalability_profiling.shared.error_text import redact
from scalability_profiling.shared.store.base import Store, StoredRun
from scalability_profiling.shared.store.reading import open_store
from scalability_profiling.shared.store.uri import is_database, local_path, sqlite_path
from scalability_report.sources.mlflow import find_experiment

#: Without this query, MLflow opens its pages for tracing instead of those for training.
_FOR_TRAINING = "workflowType=machine_learning"
_MOST_LINKS = 20


@dataclass(frozen=True)
class Page:
    """The page of MLflow to open, with the warnings and links to print beside it."""

    #: What follows the server's address.
    route: str
    warnings: tuple[str, ...] = ()
    #: For several experiments: some of their names, each with the route to its runs.
    links: tuple[tuple[str, str], ...] = ()


def is_served(uri: str) -> bool:
    """Return whether the store has an HTTP server of its own."""
    return uri.startswith(("http://", "https://"))


def find_page(uri: str, experiment: str | None) -> Page:
    """Return the page with an experiment's runs.

    Without a name, that is the page of a store's only experiment, or else one with the runs of all.
    A server gets its list of experiments.
    """
    if not (is_served(uri) or is_database(uri) or local_path(uri)):
        raise InputError(
            f"The pages of {redact(uri)} cannot be opened from here. Name a database, a folder or "
            "an http(s) server with --tracking-uri."
        )
    if experiment is None and is_served(uri):
        return Page("/#/experiments")
    with contextlib.closing(open_store(uri)) as store:
        if experiment is not None:
            names = {find_experiment(store, experiment, uri): experiment}
        else:
            names = {one.experiment_id: one.name for one in store.experiments() if not one.deleted}
            if len(names) > 1 and "0" in names and not store.runs("0"):
                del names["0"]  # MLflow makes this one by itself.
        routes = {key: _route_to_runs(store, key) for key in list(names)[-_MOST_LINKS:]}
        if len(routes) != 1:
            # MLflow's list of experiments leads to pages for tracing, whatever its address says.
            ids = quote(json.dumps(list(routes)), safe="")
            together = f"/#/compare-experiments/s?experiments={ids}&{_FOR_TRAINING}"
            return Page(together, links=tuple((names[key], routes[key]) for key in routes))
        ((key, route),) = routes.items()
        return Page(route, _moved(uri, store.runs(key)))


def _route_to_runs(store: Store, experiment_id: str) -> str:
    route = f"/#/experiments/{quote(experiment_id, safe='')}/runs?{_FOR_TRAINING}"
    has_view = VIEW_TAG in store.experiment_tags(experiment_id)
    return f"{route}&viewStateShareKey={VIEW_KEY}" if has_view else route


def _moved(uri: str, runs: list[StoredRun]) -> tuple[str, ...]:
    """Return a warning if the runs' artifacts are gone, which MLflow would show as having none."""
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
