"""The small files in a job's folder that are written beside the ranks' own."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from scalability_profiling.shared.nesting import load_json
from scalability_profiling.shared.spool import EXIT_FILE, PUBLISHER_FILE, REJECTION_FILE


def read_state(job_folder: Path, name: str = PUBLISHER_FILE) -> dict[str, Any]:
    """Return what a state file holds, or an empty dict if it is missing or damaged."""
    try:
        return dict(load_json((job_folder / name).read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def write_state(job_folder: Path, name: str = PUBLISHER_FILE, /, **state: Any) -> None:
    """Replace a state file atomically. A read-only folder or a full disk is ignored."""
    draft = job_folder / f".{name}.{os.getpid()}"
    with contextlib.suppress(OSError):
        draft.write_text(json.dumps(state))
        draft.replace(job_folder / name)


def reject(job_folder: Path, reason: str) -> None:
    """Have every reader take the job as failed, although its ranks ended well."""
    write_state(job_folder, REJECTION_FILE, reason=reason)


def read_rejection(job_folder: Path) -> str | None:
    """Return the reason that `reject` was given, if it was called."""
    return read_state(job_folder, REJECTION_FILE).get("reason")


def write_exit(job_folder: Path, exit_ns: int) -> None:
    """Note when rank 0's process ends, which may be long after its spool file was closed."""
    draft = job_folder / f".{EXIT_FILE}"
    with contextlib.suppress(OSError):
        draft.write_text(f"{exit_ns}\n")
        draft.replace(job_folder / EXIT_FILE)


def read_exit(job_folder: Path) -> int | None:
    """Return what `write_exit` noted, or None if it has not."""
    try:
        return int((job_folder / EXIT_FILE).read_text())
    except (OSError, ValueError):
        return None
