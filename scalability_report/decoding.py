"""Read a small file that a person saved."""

import json
from pathlib import Path

from scalability_profiling.errors import InputError


def read_limited(path: Path, most_bytes: int, remedy: str) -> bytes:
    """Return a file's bytes. Raises InputError with the remedy if it is unreadable or too large."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). {remedy}") from None
    if len(data) > most_bytes:
        raise InputError(f"{path} is over the limit of {most_bytes // 2**20} MiB. {remedy}")
    return data


def decode_text(data: bytes, errors: str = "replace") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, which the standard library tells apart by the first bytes."""
    return data.decode(json.detect_encoding(data), errors)
