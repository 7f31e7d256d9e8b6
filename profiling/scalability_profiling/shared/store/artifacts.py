"""Where a run's artifacts are.

MLflow keeps absolute paths, which are stale once an embedded store has been copied or moved.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from scalability_profiling.shared.store.uri import local_path, sqlite_path

#: The folder beside a database in which we, and a server started there, keep artifacts.
FOLDER = "mlartifacts"
#: The scheme of artifacts that only a server can hand out.
PROXIED = "mlflow-artifacts:"


def repository(artifact_uri: str, tracking_uri: str | None = None) -> Any:
    """Return MLflow's artifact repository for one run's files.

    The client's own calls also ask for logged models, which a 2.x server answers with 404.
    """
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
    from mlflow.utils.uri import add_databricks_profile_info_to_artifact_uri

    located = add_databricks_profile_info_to_artifact_uri(artifact_uri, tracking_uri)
    return get_artifact_repository(located, tracking_uri=tracking_uri)


def roots_of(tracking_uri: str) -> list[Path]:
    """Return the folders beside an embedded store that may hold artifacts, ours first."""
    if (database := sqlite_path(tracking_uri)) is not None:
        return roots_beside(database)
    folder = local_path(tracking_uri)
    return [folder, folder.parent / FOLDER] if folder else []


def roots_beside(database: Path) -> list[Path]:
    """Return the folders beside a SQLite database that may hold artifacts, ours first."""
    return [database.parent / FOLDER, database.parent]


def places_under(roots: Sequence[Path], artifact_uri: str, name: str) -> Iterator[Path]:
    """Yield the folders under `roots` to which an artifact location may have been copied.

    Each is a root joined with a tail of the location. The shortest tail starts at the folder called
    `name`.
    """
    parts = _parts(artifact_uri)
    own = parts.index(name) if name in parts else 0
    return (root.joinpath(*parts[i:]) for root in roots for i in range(own, 0, -1))


def has_moved(location: str, tracking_uri: str) -> bool:
    """Return whether an experiment's folder belongs to the store that this one is a copy of."""
    recorded, roots = local_path(location), roots_of(tracking_uri)
    if recorded is None or not roots or any(recorded.is_relative_to(root) for root in roots):
        return False
    copies = places_under(roots, location, recorded.name)
    return not recorded.parent.exists() or any(copy.is_dir() for copy in copies)


def place_to_write(artifact_uri: str, run_id: str, tracking_uri: str) -> str:
    """Return the URI for a run's files: the recorded one, unless its store is no longer there."""
    roots, parts = roots_of(tracking_uri), _parts(artifact_uri)
    if not roots or run_id not in parts[2:]:
        return artifact_uri
    own, recorded = parts.index(run_id), local_path(artifact_uri)
    if artifact_uri.startswith(PROXIED):
        served = next(root for root in roots if root.name == FOLDER)
        return served.joinpath(*parts[1:]).as_uri()
    if recorded is None or not has_moved(str(PurePosixPath(*parts[:own])), tracking_uri):
        return artifact_uri
    found = (place for place in places_under(roots, artifact_uri, run_id) if place.is_dir())
    return next(found, roots[0].joinpath(*parts[own - 1 :])).as_uri()


def _parts(uri: str) -> tuple[str, ...]:
    recorded = local_path(uri)
    return PurePosixPath((recorded.as_posix() if recorded else uri).replace("\\", "/")).parts
