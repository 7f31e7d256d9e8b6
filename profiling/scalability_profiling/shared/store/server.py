"""A store behind a server: metrics come in bulk, and finished runs from a cache."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from scalability_profiling.shared.error_text import redact
from scalability_profiling.shared.store.base import (
    POINT,
    History,
    MissingArtifactError,
    StoredRun,
    history_of,
    missing_artifact,
)
from scalability_profiling.shared.store.cache import RunCache
from scalability_profiling.shared.store.client import ClientStore

# The limits of MLflow's bulk endpoint. It cuts a longer reply short without a word.
BULK_RUNS = 100
BULK_ROWS = 25_000
#: How long to remember that an artifact is missing, since it may yet be uploaded.
_ABSENCE_KEPT_FOR_S = 3600


class ServerStore(ClientStore):
    """Reads a store behind a server, with a cache for finished runs."""

    def __init__(self, uri: str) -> None:
        super().__init__(uri)
        self._cache = RunCache(redact(uri))
        self._has_bulk = uri.startswith(("http:", "https:"))

    def histories(self, runs: Sequence[StoredRun], key: str) -> Iterator[tuple[str, History]]:
        name, lacking = f"metric/{key}", []
        for run in runs:
            if (kept := self._cache.get(run, name)) is not None:
                yield run.run_id, np.frombuffer(kept, POINT)
            else:
                lacking.append(run)
        by_id = {run.run_id: run for run in lacking}
        for run_id, history in self._fetch(lacking, key):
            self._cache.put(by_id[run_id], name, history.tobytes())
            yield run_id, history

    def artifact(self, run: StoredRun, path: str) -> bytes:
        if (kept := self._cache.get(run, f"artifact/{path}")) is not None:
            return kept
        if self._cache.get(run, f"absent/{path}", _ABSENCE_KEPT_FOR_S) is not None:
            raise missing_artifact(path)
        try:
            data = super().artifact(run, path)
        except MissingArtifactError:
            self._cache.put(run, f"absent/{path}", b"")
            raise
        self._cache.put(run, f"artifact/{path}", data)
        return data

    def forget(self, run: StoredRun) -> None:
        self._cache.forget(run)

    def _fetch(self, runs: list[StoredRun], key: str) -> Iterator[tuple[str, History]]:
        """Yield each run's id and history, in batches whose size adapts to the server's limit."""
        done, size = 0, BULK_RUNS
        while done < len(runs):
            batch = runs[done : done + size]
            found = self._bulk(batch, key) if self._has_bulk else None
            if found is None and self._has_bulk and len(batch) > 1:
                size = max(len(batch) // 2, 1)
                continue
            yield from super().histories(batch, key) if found is None else found.items()
            done += len(batch)
            # With replies this small, a batch of twice the size should still fit.
            if found and sum(map(len, found.values())) < BULK_ROWS // 3:
                size = min(2 * size, BULK_RUNS)

    def _bulk(self, runs: list[StoredRun], key: str) -> dict[str, History] | None:
        """Return the runs' histories by run id, from a single request.

        Returns None if the reply may have been cut short, or the server has no such endpoint.
        """
        points: dict[str, list[tuple[int, int, float]]] = {run.run_id: [] for run in runs}
        try:
            from mlflow.utils.credentials import get_default_host_creds
            from mlflow.utils.rest_utils import http_request

            reply = http_request(
                get_default_host_creds(self._uri),
                "/ajax-api/2.0/mlflow/metrics/get-history-bulk",
                "GET",
                params={"run_id": list(points), "metric_key": key, "max_results": BULK_ROWS},
            )
            rows = reply.json()["metrics"]
            for row in rows:
                points[row["run_id"]].append((row["step"], row["timestamp"], row["value"]))
            found = {run_id: history_of(some) for run_id, some in points.items()}
        except Exception:  # It is not a public endpoint. The client will name a real fault.
            self._has_bulk = False
            return None
        return found if len(rows) < BULK_ROWS and all(points.values()) else None
