"""Upload a job's artifacts to one run, to which several nodes may write at once.

MLflow has no lock, so one node can overwrite the tables that another has just merged. A spool that
lacks some ranks therefore also uploads its own as a part, which no other node writes. The tables
can always be rebuilt from the parts.

Some stores refuse to replace a file. There each version of the tables gets a folder of its own,
which a tag of the run names once it is whole.
"""

from __future__ import annotations

import hashlib
import io
import tempfile
import uuid
import zipfile
from collections.abc import Iterable
from pathlib import Path

from scalability_profiling.errors import DamagedRunError
from scalability_profiling.shared import schema
from scalability_profiling.shared.job.artifacts import (
    MANIFEST,
    read_artifacts,
    tables_folder,
    write_artifacts,
)
from scalability_profiling.shared.job.data import Job, Rank
from scalability_profiling.shared.store.writing import OwnRun

PARTS_FOLDER = f"{schema.ARTIFACT_FOLDER}/parts"

#: The names in a folder of artifacts, with each file's size in bytes.
Listing = dict[str, int | None]


class Uploads:
    """Reads, merges and uploads the artifacts of one run. `changed` says if any was uploaded."""

    def __init__(self, run: OwnRun) -> None:
        self._run = run
        self.changed = False
        self.has_parts = False
        self._manifest: bytes | None = None

    def stored(self) -> Job | None:
        """Return the job as reports would read it, or None if its tables are missing or damaged."""
        return self._tables(self._run.files_in(schema.ARTIFACT_FOLDER))[0]

    def with_stored(self, job: Job) -> Job:
        """Return the job together with every rank that the run holds."""
        listed = self._run.files_in(schema.ARTIFACT_FOLDER)
        return _merged(job, self._tables(listed)[0], *self._parts(listed))

    def join(self, job: Job) -> Job:
        """Offer the job's ranks to other nodes, and return it with theirs, ready for `store`."""
        listed = self._run.files_in(schema.ARTIFACT_FOLDER)
        if job.absent_ranks:
            self._store_part(job, listed)
            listed = self._run.files_in(schema.ARTIFACT_FOLDER)
        parts = self._parts(listed)
        stored, self._manifest = self._tables(listed)
        self.has_parts = bool(parts)
        return _merged(job, stored, *parts)

    def store(self, job: Job) -> None:
        """Upload the tables and traces that the run lacked at `join`."""
        with tempfile.TemporaryDirectory(prefix="scalability-") as scratch:
            paths = write_artifacts(job, Path(scratch))
            if paths[-1].read_bytes() != self._manifest:
                self._store_tables(paths)
        self._store_traces(job)

    def store_ranks(self, ranks: Iterable[Rank]) -> None:
        """Replace the tables with those of all of a job's ranks, holding few of them at a time."""
        with tempfile.TemporaryDirectory(prefix="scalability-") as scratch:
            self._store_tables(write_artifacts(ranks, Path(scratch)))

    def store_preview(self, name: str, content: bytes) -> bool:
        """Put a file at the top of the run's artifacts, and return whether that changed them."""
        size_bytes = len(content)
        is_alike = self._run.files_in(None).get(name) == size_bytes
        if is_alike and self._run.download(name, size_bytes) == content:
            return False
        with tempfile.TemporaryDirectory(prefix="scalability-") as scratch:
            Path(scratch, name).write_bytes(content)
            return self._run.upload(Path(scratch, name))

    def _store_tables(self, paths: list[Path]) -> None:
        """Replace the tables, or put them into a new folder if the store refuses that."""
        in_place = schema.TAG_TABLES not in self._run.tags
        if in_place and all(self._upload(path, schema.ARTIFACT_FOLDER) for path in paths):
            return
        tags = {schema.TAG_TABLES: uuid.uuid4().hex[:12]}
        for path in paths:
            self._upload(path, tables_folder(tags))
        self._run.log([], {}, tags)

    def _store_part(self, job: Job, listed: Listing) -> None:
        """Upload this spool's ranks as a part, unless the run has them as they are now."""
        digest = hashlib.sha256(repr(list(job.ranks)).encode()).hexdigest()[:8]
        stem = f"{min(job.ranks):05d}-{digest}"
        known = [part for part in self._parts(listed, stem) if part]
        job = _merged(job, *known)
        if _progress(job) in map(_progress, known):
            return
        with tempfile.TemporaryDirectory(prefix="scalability-") as scratch:
            part = Path(scratch, f"{stem}.zip")
            with zipfile.ZipFile(part, "w") as archive:
                for path in write_artifacts(job, Path(scratch)):
                    archive.write(path, path.name)
            if not self._upload(part, PARTS_FOLDER):
                newer = part.with_stem(f"{stem}-{uuid.uuid4().hex[:8]}")
                self._upload(part.rename(newer), PARTS_FOLDER)

    def _store_traces(self, job: Job) -> None:
        paths = sorted((job.folder / schema.TRACES_FOLDER).glob("*.json.gz")) if job.folder else []
        sizes = self._run.files_in(schema.TRACES_FOLDER) if paths else {}
        for path in paths:
            if sizes.get(path.name) != path.stat().st_size:
                self._upload(path, schema.TRACES_FOLDER)

    def _parts(self, listed: Listing, stem: str = "") -> list[Job | None]:
        sizes = self._run.files_in(PARTS_FOLDER) if "parts" in listed else {}
        names = (name for name in sorted(sizes) if name.startswith(stem) and name.endswith(".zip"))
        return [self._part(name, sizes[name]) for name in names]

    def _part(self, name: str, size_bytes: int | None) -> Job | None:
        """Read a part. Return None while its node still writes it: that node merges afterwards."""
        data = self._run.download(f"{PARTS_FOLDER}/{name}", size_bytes)
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                return read_artifacts(archive.read)
        except (zipfile.BadZipFile, KeyError, DamagedRunError):
            return None

    def _tables(self, listed: Listing) -> tuple[Job | None, bytes | None]:
        """Return the stored job and its manifest, or two Nones if they are missing or damaged."""
        manifests, folder = [], tables_folder(self._run.tags)
        if folder != schema.ARTIFACT_FOLDER:
            listed = self._run.files_in(folder)

        def fetch(name: str) -> bytes:
            if name not in listed:
                raise DamagedRunError(f"its artifact {name} is missing")
            data = self._run.download(f"{folder}/{name}", listed[name])
            if name == MANIFEST:
                manifests.append(data)
            return data

        try:
            return read_artifacts(fetch), manifests[0]
        except DamagedRunError:
            return None, None

    def _upload(self, path: Path, folder: str | None) -> bool:
        uploaded = self._run.upload(path, folder)
        self.changed |= uploaded
        return uploaded


def _merged(job: Job, *others: Job | None) -> Job:
    for other in others:
        job = job.merged_with(other) if other else job
    return job


def _progress(job: Job) -> list[tuple[int, str, object]]:
    """Return how far each rank has come, to tell two versions of a job apart."""
    return [(r.info.last_record_ns, r.status, r.info.stuck) for r in job.ranks.values()]
