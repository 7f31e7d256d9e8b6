"""Results from files, as they are kept in MLflow: each run holds its record as one JSON file."""

from __future__ import annotations

from dataclasses import replace

import msgspec

from scalability_profiling.errors import DamagedRunError
from scalability_profiling.shared.store.base import Store, StoredRun
from scalability_report.model import Exclusion, Run

#: The tag of such a run, which holds a digest of its record.
IMPORT_TAG = "scalability.import"
FOLDER, FILE = "scalability", "imported.json"
_FORMAT_VERSION = 1


class _Stored(msgspec.Struct, omit_defaults=True):
    format_version: int
    run: Run | None = None
    exclusion: Exclusion | None = None


def encode(found: Run | Exclusion) -> bytes:
    """Return a record as JSON, without its name and id, which the MLflow run holds."""
    if isinstance(found, Run):
        stored = _Stored(_FORMAT_VERSION, run=replace(found, name="", run_id=""))
    else:
        stored = _Stored(_FORMAT_VERSION, exclusion=replace(found, run="", run_id=""))
    return msgspec.json.encode(stored, order="sorted")


def read_imported(store: Store, run: StoredRun) -> Run | Exclusion:
    """Return the record that an imported run holds, or why it cannot be read."""
    try:
        stored = msgspec.json.decode(store.artifact(run, f"{FOLDER}/{FILE}"), type=_Stored)
    except (DamagedRunError, msgspec.DecodeError) as error:
        return Exclusion(run.name, f"its import is damaged ({error}); import it again", run.run_id)
    if stored.format_version == _FORMAT_VERSION and stored.run:
        return replace(stored.run, name=run.name, run_id=run.run_id)
    if stored.format_version == _FORMAT_VERSION and stored.exclusion:
        return replace(stored.exclusion, run=run.name, run_id=run.run_id)
    reason = f"it is in format {stored.format_version}; upgrade scalability-report"
    return Exclusion(run.name, reason, run.run_id)
