"""A job's artifacts in one run, to which several nodes may write at once.

MLflow has no lock, so one node can overwrite the tables that another has just merged. A spool that
lacks some ranks therefore also uploads its own as a part, which no other node writes. The tables
can always be rebuilt from the parts.
"""

from __future__ import annotations

import hashlib
import tempfile
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

from scalability_profiling import schema
from scalability_profiling.errors import DamagedRunError
from scalability_profiling.job.artifacts import MANIFEST, read_artifacts, write_artifacts
from scalability_profiling.job.data import Job

if TYPE_CHECKING:
    from mlflow import MlflowClient

PARTS_FOLDER = f"{schema.ARTIFACT_FOLDER}/parts"


class Uploads:
    def __init__(self, client: MlflowClient, run_id: str) -> None:
        self._client = client
        self._run_id = run_id
        self.changed = False
        self.has_parts = False
        self._manifest: bytes | None = None

    def with_stored(self, job: Job) -> Job:
        """The job together with every rank that the run holds."""
        listed = self._list(schema.ARTIFACT_FOLDER)
        return _merged(job, self._tables(listed)[0], *self._parts(listed).values())

    def join(self, job: Job) -> Job:
        """Offer its ranks to other nodes, and give the job with theirs, ready for `store`."""
        listed = self._list(schema.ARTIFACT_FOLDER)
        if job.absent_ranks:
            self._store_part(job, listed)
            listed = self._list(schema.ARTIFACT_FOLDER)
        parts = self._parts(listed)
        stored, self._manifest = self._tables(listed)
        self.has_parts = bool(parts)
        return _merged(job, stored, *parts.values())

    def store(self, job: Job) -> None:
        """Upload what the run lacked at `join`."""
        with tempfile.TemporaryDirectory(prefix="scalability-") as scratch:
            paths = write_artifacts(job, Path(scratch))
            if paths[-1].read_bytes() != self._manifest:
                for path in paths:
                    self._upload(path, schema.ARTIFACT_FOLDER)
        self._store_traces(job)

    def _store_part(self, job: Job, listed: dict[str, int | None]) -> None:
        digest = hashlib.sha256(repr(list(job.ranks)).encode()).hexdigest()[:8]
        name = f"{min(job.ranks):05d}-{digest}.zip"
        exists = "parts" in listed and name in self._list(PARTS_FOLDER)
        known = self._part(name) if exists else None
        job = _merged(job, known)
        if known and _progress(known) == _progress(job):
            return
        with tempfile.TemporaryDirectory(prefix="scalability-") as scratch:
            with zipfile.ZipFile(Path(scratch, name), "w") as archive:
                for path in write_artifacts(job, Path(scratch)):
                    archive.write(path, path.name)
            self._upload(Path(scratch, name), PARTS_FOLDER)

    def _store_traces(self, job: Job) -> None:
        paths = sorted((job.folder / schema.TRACES_FOLDER).glob("*.json.gz")) if job.folder else []
        sizes = self._list(schema.TRACES_FOLDER) if paths else {}
        for path in paths:
            if sizes.get(path.name) != path.stat().st_size:
                self._upload(path, schema.TRACES_FOLDER)

    def _parts(self, listed: dict[str, int | None]) -> dict[str, Job | None]:
        names = self._list(PARTS_FOLDER) if "parts" in listed else {}
        return {name: self._part(name) for name in sorted(names) if name.endswith(".zip")}

    def _part(self, name: str) -> Job | None:
        """None while its node still writes it. That node merges afterwards."""
        with tempfile.TemporaryDirectory(prefix="scalability-") as scratch:
            path = self._client.download_artifacts(self._run_id, f"{PARTS_FOLDER}/{name}", scratch)
            try:
                with zipfile.ZipFile(path) as archive:
                    return read_artifacts(archive.read)
            except (zipfile.BadZipFile, KeyError, DamagedRunError):
                return None

    def _tables(self, listed: dict[str, int | None]) -> tuple[Job | None, bytes | None]:
        """The stored job and its manifest, unless they are missing or damaged."""
        manifests = []

        def fetch(name: str) -> bytes:
            if name not in listed:
                raise DamagedRunError(f"its artifact {name} is missing")
            with tempfile.TemporaryDirectory(prefix="scalability-") as scratch:
                remote = f"{schema.ARTIFACT_FOLDER}/{name}"
                path = self._client.download_artifacts(self._run_id, remote, scratch)
                data = Path(path).read_bytes()
            if name == MANIFEST:
                manifests.append(data)
            return data

        try:
            return read_artifacts(fetch), manifests[0]
        except DamagedRunError:
            return None, None

    def _list(self, folder: str) -> dict[str, int | None]:
        listed = self._client.list_artifacts(self._run_id, folder)
        return {Path(entry.path).name: entry.file_size for entry in listed}

    def _upload(self, path: Path, folder: str) -> None:
        self._client.log_artifact(self._run_id, str(path), folder)
        self.changed = True


def _merged(job: Job, *others: Job | None) -> Job:
    for other in others:
        job = job.merged_with(other) if other else job
    return job


def _progress(job: Job) -> list[tuple[int, str, object]]:
    return [(r.info["last_record_ns"], r.status, r.info.get("stuck")) for r in job.ranks.values()]
