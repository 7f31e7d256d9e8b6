"""The logger's figures, in bounded memory. Counts and totals are exact; samples are the latest."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_SAMPLES = 2000
#: Further sizes of an operation are counted under the next power of two.
MAX_SIZES = 256
#: All kinds of call share this budget of samples, but each may keep at least the minimum.
SAMPLE_BUDGET, _MIN_SAMPLES = 200_000, 100


@dataclass
class LedgerEntry:
    """The count and the latest samples of one operation at one size."""

    #: As in `comms_dict`: the count, latencies, algorithm bandwidths and bus bandwidths.
    public: list[Any] = field(default_factory=lambda: [0, [], [], []])
    #: For each latency, what identifies the same call on other ranks.
    identities: list[Hashable] = field(default_factory=list)
    timed: int = 0
    total_ms: float = 0.0


class Ledger:
    """Holds a `LedgerEntry` for each operation and size. Any thread may add to it."""

    def __init__(self) -> None:
        self.comms_dict: dict[str, dict[int, list[Any]]] = {}
        self._entries: dict[tuple[str, int], LedgerEntry] = {}
        self._lock = threading.Lock()

    def add(
        self, name: str, size_bytes: int, sample: Sequence[float] | None, identity: Hashable
    ) -> None:
        """Count a call. If it was timed, `sample` is its latency (ms) and two bandwidths."""
        with self._lock:
            sizes = self.comms_dict.setdefault(name, {})
            if size_bytes not in sizes and len(sizes) >= MAX_SIZES:
                size_bytes = 1 << (int(size_bytes) - 1).bit_length()
            if size_bytes not in sizes:  # Also after the user has cleared comms_dict.
                self._entries[name, size_bytes] = LedgerEntry()
                sizes[size_bytes] = self._entries[name, size_bytes].public
            entry = self._entries[name, size_bytes]
            entry.public[0] += 1
            if sample is None:
                return
            entry.timed += 1
            entry.total_ms += sample[0]
            entry.identities.append(identity or (name, size_bytes, entry.public[0]))
            for values, value in zip(entry.public[1:], sample, strict=True):
                values.append(value)
            most = min(MAX_SAMPLES, max(SAMPLE_BUDGET // len(self._entries), _MIN_SAMPLES))
            if len(entry.identities) > most:
                for values in (entry.identities, *entry.public[1:]):
                    del values[:-most]

    def snapshot(self) -> dict[tuple[str, int], LedgerEntry]:
        """Return a copy of the entries, by operation and size in bytes."""
        with self._lock:
            return {
                (name, size): LedgerEntry(
                    [e.public[0], *map(list, e.public[1:])], list(e.identities), e.timed, e.total_ms
                )
                for name, sizes in self.comms_dict.items()
                for size in sorted(sizes)
                if (e := self._entries.get((name, size)))
            }
