"""Remember in a job's folder where it was published, and find out what has become of it there."""

from __future__ import annotations

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path

from scalability_profiling.shared import schema
from scalability_profiling.shared.error_text import redact
from scalability_profiling.shared.job.data import Job
from scalability_profiling.shared.spool import RECEIPT_FILES
from scalability_profiling.shared.spool.handover import read_state, write_state
from scalability_profiling.shared.store import settings
from scalability_profiling.shared.store.uri import resolve_tracking_uri
from scalability_profiling.shared.store.writing import OwnRun, Writer

#: MLflow makes this experiment along with a store, so its age tells one store from its successor.
_FIRST_EXPERIMENT = "0"


@dataclass(frozen=True)
class Receipt:
    """The note that a job was published to a store. A job has one for each such store."""

    store: str
    run_id: str
    store_created_ms: int | None


def write_receipt(job: Job, writer: Writer, run_id: str) -> None:
    """Note in the job's folder which run it was published to.

    A failure to write is ignored, so that a read-only spool can still be published.
    """
    if job.folder is None or ((known := _read(job.folder, writer)) and known.run_id == run_id):
        return
    receipt = Receipt(redact(writer.uri), run_id, _created_ms(writer))
    write_state(job.folder, _name(writer), **asdict(receipt))


def remembered_run(job: Job, writer: Writer) -> OwnRun | None:
    """Return the run that the job went to, if that is still there."""
    if job.folder is None:
        return None
    receipt = _read(job.folder, writer)
    run_id = receipt.run_id if receipt else _publishers_run(job, writer)
    return writer.run_if_tagged(run_id, schema.TAG_JOB_ID, job.info.job_id) if run_id else None


def was_published(job: Job, writer: Writer) -> bool:
    """Return whether this very store once held the job, and not an earlier one in its place."""
    if job.folder is None:
        return False
    if receipt := _read(job.folder, writer):
        return receipt.store_created_ms == _created_ms(writer)
    if not _publishers_run(job, writer):
        return False
    ended_ms = job.info.started_ms + job.info.last_record_ns // 10**6
    return bool((_created_ms(writer) or 0) < ended_ms)


def _publishers_run(job: Job, writer: Writer) -> str | None:
    """Return the run that the job's own publisher noted. Earlier releases left no receipt."""
    assert job.folder is not None
    own_store = redact(resolve_tracking_uri(job.info.tracking_uri)) == redact(writer.uri)
    return read_state(job.folder).get("run_id") if own_store else None


def _created_ms(writer: Writer) -> int | None:
    """Return when the store was made, in Unix milliseconds, or None if it does not say."""
    try:
        first = writer.experiment(_FIRST_EXPERIMENT)
    except Exception as error:
        # A server that hides it does so every time. Any other failure says nothing of its age.
        if getattr(error, "error_code", None) not in (
            "PERMISSION_DENIED",
            "INVALID_PARAMETER_VALUE",
        ):
            raise
        return None
    return first.created_ms if first else None


def _read(folder: Path, writer: Writer) -> Receipt | None:
    try:
        return Receipt(**read_state(folder, _name(writer)))
    except TypeError:
        return None


def _name(writer: Writer) -> str:
    """Return the file name of the receipt for this store and workspace."""
    place = f"{redact(writer.uri).rstrip('/')} {settings.workspace()}"
    digest = hashlib.sha256(place.encode(errors="replace")).hexdigest()[:12]
    return RECEIPT_FILES.replace("*", digest)
