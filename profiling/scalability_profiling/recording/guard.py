"""Keep a fault in the recording away from the training."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from scalability_profiling.shared.error_text import describe_error
from scalability_profiling.shared.spool.writer import SpoolWriter


@contextlib.contextmanager
def guarded(spool: SpoolWriter, activity: str) -> Iterator[None]:
    """Turn an error into a warning, on stderr and in the report."""
    try:
        yield
    except Exception as error:
        spool.note(f"{activity} failed, and training went on without it: {describe_error(error)}")
