"""A store in MLflow's folder layout, such as `mlruns/`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from scalability_profiling.errors import InputError
from scalability_profiling.shared.store.artifacts import roots_of
from scalability_profiling.shared.store.base import (
    History,
    Store,
    StoredExperiment,
    StoredRun,
    history_of,
    missing_store,
    read_artifact,
)

_STATUSES = {"1": "RUNNING", "2": "SCHEDULED", "3": "FINISHED", "4": "FAILED", "5": "KILLED"}
#: MLflow names a run's folder by its id, a UUID in hexadecimal.
_RUN_ID_LENGTH = 32
# The base loader reads every value as text, so that an id or a name never turns into a number.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class FileStore(Store):
    """Reads a file store's folders directly, without MLflow."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise missing_store(root)
        self._root = root
        self._folders: dict[str, Path] = {}
        if not self.experiments():
            raise InputError(
                f"The folder {root} holds no MLflow experiment. Name a file store such as mlruns, "
                "or a database such as mlflow.db."
            )

    def experiments(self) -> list[StoredExperiment]:
        found = []
        for parent in (self._root, self._root / ".trash"):
            for path in sorted(parent.glob("*/meta.yaml")):
                meta = _read_meta(path)
                if "name" in meta and "artifact_location" in meta:
                    found.append(
                        StoredExperiment(path.parent.name, meta["name"], parent != self._root)
                    )
        return found

    def experiment_tags(self, experiment_id: str) -> dict[str, str]:
        return _read_pairs(self._root / experiment_id / "tags")

    def _all_runs(self, experiment_id: str) -> list[StoredRun]:
        runs = []
        for folder in sorted((self._root / experiment_id).iterdir()):
            if not ((folder / "params").is_dir() or len(folder.name) == _RUN_ID_LENGTH):
                continue  # The experiment's own tags, datasets or models.
            meta = _read_meta(folder / "meta.yaml")
            if meta.get("lifecycle_stage", "active") != "active":
                continue
            tags = _read_pairs(folder / "tags")
            start_ms = str(meta.get("start_time"))
            self._folders[folder.name] = folder
            runs.append(
                StoredRun(
                    run_id=folder.name,
                    name=tags.get("mlflow.runName") or meta.get("run_name") or folder.name,
                    status=_STATUSES.get(meta.get("status", ""), "unreadable"),
                    start_ms=int(start_ms) if start_ms.isdecimal() else 0,
                    artifact_uri=meta.get("artifact_uri") or str(folder / "artifacts"),
                    tags=tags,
                    params=_read_pairs(folder / "params"),
                    metric_keys=frozenset(_files_in(folder / "metrics")),
                )
            )
        return runs

    def histories(self, runs: Sequence[StoredRun], key: str) -> Iterator[tuple[str, History]]:
        for run in runs:
            yield run.run_id, _read_metric(self._folders[run.run_id] / "metrics" / key)

    def artifact(self, run: StoredRun, path: str) -> bytes:
        with contextlib.suppress(OSError):
            return (self._folders[run.run_id] / "artifacts" / path).read_bytes()
        return read_artifact(run, path, roots_of(self._root.as_uri()))


def _read_meta(path: Path) -> dict[str, Any]:
    try:
        meta = yaml.load(path.read_bytes(), _LOADER)
    except (OSError, yaml.YAMLError):
        return {}
    return meta if isinstance(meta, dict) else {}


def _files_in(folder: Path) -> dict[str, Path]:
    """Return the files under a folder by their keys. A key with a slash lies in a subfolder."""
    found = {}
    for parent, _, names in os.walk(folder):
        prefix = parent[len(str(folder)) + 1 :].replace(os.sep, "/")
        # Skip what macOS leaves in a folder that it copies or shows.
        for name in (name for name in names if not name.startswith(("._", ".DS_Store"))):
            found[f"{prefix}/{name}" if prefix else name] = Path(parent, name)
    return found


def _read_pairs(folder: Path) -> dict[str, str]:
    return {
        key: path.read_text("utf-8", errors="replace") for key, path in _files_in(folder).items()
    }


def _read_metric(path: Path) -> History:
    """Read a metric's file, in which each line is a timestamp, a value and a step.

    A last line without its line break is skipped, since a killed job may have left it torn.
    """
    points = []
    for line in path.read_bytes().split(b"\n")[:-1]:
        with contextlib.suppress(ValueError):
            time_ms, value, step, *_ = (*line.split(), b"0")
            if abs(int(step)) < 2**63 and abs(int(time_ms)) < 2**63:
                points.append((int(step), int(time_ms), float(value)))
    return history_of(points)
