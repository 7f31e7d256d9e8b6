"""A store in MLflow's folder layout, such as `mlruns/`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import yaml

from scalability_profiling.errors import InputError
from scalability_report.sources.stores.base import (
    Store,
    StoredExperiment,
    StoredRun,
    missing_store,
    read_artifact,
)

_STATUSES = {"1": "RUNNING", "2": "SCHEDULED", "3": "FINISHED", "4": "FAILED", "5": "KILLED"}
# The base loader reads every value as text, so that an id or a name never turns into a number.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class FileStore(Store):
    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise missing_store(root)
        self._root = root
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

    def runs(self, experiment_id: str) -> list[StoredRun]:
        runs = []
        for folder in sorted((self._root / experiment_id).iterdir()):
            if not ((folder / "params").is_dir() or len(folder.name) == 32):
                continue  # The experiment's own tags, datasets or models.
            meta = _read_meta(folder / "meta.yaml")
            if meta.get("lifecycle_stage", "active") != "active":
                continue
            tags = _read_pairs(folder / "tags")
            start_ms = str(meta.get("start_time"))
            runs.append(
                StoredRun(
                    run_id=folder.name,
                    name=tags.get("mlflow.runName") or meta.get("run_name") or folder.name,
                    status=_STATUSES.get(meta.get("status", ""), "unreadable"),
                    start_ms=int(start_ms) if start_ms.isdecimal() else 0,
                    artifact_uri=meta.get("artifact_uri") or str(folder / "artifacts"),
                    tags=tags,
                    params=_read_pairs(folder / "params"),
                )
            )
        return runs

    def artifact(self, run: StoredRun, path: str) -> bytes:
        return read_artifact(run, path, [self._root, self._root.parent / "mlartifacts"])


def _read_meta(path: Path) -> dict[str, Any]:
    try:
        meta = yaml.load(path.read_bytes(), _LOADER)
    except (OSError, yaml.YAMLError):
        return {}
    return meta if isinstance(meta, dict) else {}


def _read_pairs(folder: Path) -> dict[str, str]:
    """Each file is a value. A key with a slash lies in a subfolder."""
    return {
        path.relative_to(folder).as_posix(): path.read_text("utf-8", errors="replace")
        for path in folder.rglob("*")
        if path.is_file()
    }
