"""The files that a study's job read before it trained, as rank 0 stores them."""

from __future__ import annotations

import hashlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

from scalability_profiling.shared.spool.handover import read_state, write_state

#: The variable in which a study names the file for the list.
LIST_VARIABLE = "SCALABILITY_OPENED_FILES"
SETTINGS_SUFFIXES = (
    *(".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".conf", ".gin", ".py"),
    *(".json5", ".jsonnet", ".xml", ".txt", ".env"),
)
_MAX_SETTINGS_BYTES = 2**20  # A larger file with such a name is data.


@dataclass(frozen=True)
class OpenedFiles:
    """Files by their absolute paths."""

    #: When each of the newest had last been written, in nanoseconds since 1970.
    modified_ns: dict[str, int] = field(default_factory=dict)
    #: The digests of those that hold settings.
    settings: dict[str, str] = field(default_factory=dict)
    #: The list was stored as the first step ended, so its file's time says when training began.
    is_training: bool = False

    def save(self, path: Path) -> None:
        write_state(path.parent, path.name, **asdict(self))

    @classmethod
    def load(cls, path: Path) -> OpenedFiles:
        """Return the stored list, or an empty one if the job left none."""
        return cls(**read_state(path.parent, path.name))


def file_digest(path: Path) -> str | None:
    """Return the SHA-256 of a file of code or settings. None if it is missing or too large."""
    try:
        is_data = path.suffix != ".py" and path.stat().st_size > _MAX_SETTINGS_BYTES
        if is_data or not path.is_file():
            return None
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return None
