"""What every kind of store offers."""

from __future__ import annotations

import abc
import difflib
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from scalability_profiling.errors import DamagedRunError, InputError
from scalability_profiling.tracking import describe_error, local_path


@dataclass(frozen=True)
class StoredExperiment:
    experiment_id: str
    name: str
    deleted: bool


@dataclass(frozen=True)
class StoredRun:
    run_id: str
    name: str
    status: str
    start_ms: int
    artifact_uri: str
    tags: dict[str, str] = field(default_factory=dict)
    params: dict[str, str] = field(default_factory=dict)


class Store(abc.ABC):
    #: How many threads can usefully fetch at once.
    parallel_reads = 1

    @abc.abstractmethod
    def experiments(self) -> list[StoredExperiment]: ...

    @abc.abstractmethod
    def runs(self, experiment_id: str) -> list[StoredRun]:
        """All that are not deleted."""

    @abc.abstractmethod
    def artifact(self, run: StoredRun, path: str) -> bytes:
        """Raises DamagedRunError if the run has no such file."""

    def experiment(self, name: str) -> StoredExperiment | None:
        named = (experiment for experiment in self.experiments() if experiment.name == name)
        return min(named, key=lambda experiment: experiment.deleted, default=None)

    def close(self) -> None:  # noqa: B027
        """Release what the store holds open."""


def read_artifact(run: StoredRun, path: str, roots: Sequence[Path]) -> bytes:
    """Read an artifact of a store that we opened directly.

    MLflow keeps absolute artifact paths, which are stale once a store is copied. So first look
    for the same folders under `roots`, beside the store.
    """
    recorded = local_path(run.artifact_uri)
    parts = PurePosixPath(
        (recorded.as_posix() if recorded else run.artifact_uri).replace("\\", "/")
    )
    own = parts.parts.index(run.run_id) if run.run_id in parts.parts else 0
    places = [root.joinpath(*parts.parts[i:]) for root in roots for i in range(own, 0, -1)]
    for place in [*places, *([recorded] if recorded else [])]:
        try:
            return (place / path).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError as error:
            raise DamagedRunError(
                f"its artifact cannot be read ({describe_error(error)})"
            ) from None
    if recorded or run.artifact_uri.startswith("mlflow-artifacts:"):
        raise missing_artifact(path)
    return _download(run, path)


def missing_artifact(path: str) -> DamagedRunError:
    return DamagedRunError(
        f"its artifact {path} is missing; copy the artifact folder along with the store, or run "
        "`scalability sync` on the job's spool"
    )


def missing_store(path: Path) -> InputError:
    neighbours = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    near = difflib.get_close_matches(path.name, neighbours, n=1)
    hint = f" Did you mean {path.parent / near[0]}?" if near and near[0] != path.name else ""
    return InputError(
        f"There is no MLflow store at {path}.{hint} Name the store with --tracking-uri or "
        "MLFLOW_TRACKING_URI, or go to the folder in which the jobs ran."
    )


def _download(run: StoredRun, path: str) -> bytes:
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    with tempfile.TemporaryDirectory(prefix="scalability-") as folder:
        try:
            repository = get_artifact_repository(run.artifact_uri)
            return Path(repository.download_artifacts(path, folder)).read_bytes()
        except Exception as error:
            raise DamagedRunError(
                f"its artifact {path} could not be fetched ({describe_error(error)})"
            ) from None
