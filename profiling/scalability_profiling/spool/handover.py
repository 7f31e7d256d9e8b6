"""The small file through which a job's publisher tells its ranks how far it has come."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

_NAME = "publisher.json"


def read_state(job_folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((job_folder / _NAME).read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def write_state(job_folder: Path, **state: Any) -> None:
    """Best effort: what MLflow holds decides what is published, never this file."""
    draft = job_folder / f".{_NAME}.{os.getpid()}"
    with contextlib.suppress(OSError):
        draft.write_text(json.dumps(state))
        draft.replace(job_folder / _NAME)
