"""Append a rank's measurements to its spool file, from a background thread."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from scalability_profiling.shared.announce import get_logger
from scalability_profiling.shared.error_text import describe_error
from scalability_profiling.shared.masking import mask_facts
from scalability_profiling.shared.schema import LATEST_STEPS, TABLES, TRACES_FOLDER
from scalability_profiling.shared.spool import compress, create_file, spare_spool, write_interval_s
from scalability_profiling.shared.spool.thinning import Thinner, keeps_operators, whole_steps

#: How often the background thread takes in what was added. It writes that when a record is due.
FLUSH_INTERVAL_S = 1.0
#: An idle rank writes an empty record this often, so that other hosts see that it is alive.
HEARTBEAT_INTERVAL_S = 30.0
#: How much may wait in memory while the file cannot be written.
MAX_UNWRITTEN_BYTES = 16 * 2**20
#: The most warnings kept for a rank. Each new one writes the whole list again.
_MAX_NOTES = 100

_log = get_logger()


def as_columns(rows: Iterable[Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """Return each table's columns by their names. A row starts with the name of its table."""
    by_table: dict[str, list[Sequence[Any]]] = {}
    for row in rows:
        by_table.setdefault(row[0], []).append(row)
    return {
        table: dict(zip(TABLES[table], [*map(list, zip(*added, strict=True))][1:], strict=True))
        for table, added in by_table.items()
    }


def _extend(record: dict[str, Any], later: dict[str, Any]) -> None:
    """Add a later record's rows and facts to a record."""
    for name, part in later.items():
        if name not in record or name == LATEST_STEPS:
            record[name] = part
        elif name == "info":
            record[name].update(part)
        else:
            for column, values in part.items():
                record[name][column] += values


class SpoolWriter:
    """Takes rows from any thread, and keeps them in memory until `open` names the file."""

    def __init__(self, origin_ns: int) -> None:
        self._origin_ns = origin_ns
        self._queue: deque[tuple[Any, ...]] = deque()
        #: Add a row: the table's name, then its columns in the schema's order.
        self.add: Callable[[tuple[Any, ...]], None] = self._queue.append
        self._steps: list[int] = []
        #: Add a row to the steps table. One flat list gives the garbage collector nothing to do.
        self.add_step: Callable[[tuple[int, ...]], None] = self._steps.extend
        self.path: Path | None = None
        self._descriptor: int | None = None
        self._world_size, self._opened_s = 1, 0.0
        self._thinner = Thinner(whole_steps(self._world_size))
        self._next_record: dict[str, Any] = {}
        self._unwritten = bytearray()
        self._sequence = 0
        self._last_record_s = 0.0
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._notes: set[str] = set()
        self._warned = False
        #: Run at the start of each flush, one at a time, to add rows and facts.
        self.before_flush: list[Callable[[], None]] = []
        #: Gets the columns of the steps that a flush has taken in.
        self.on_steps: Callable[[dict[str, list[int]]], None] | None = None

    def now_ns(self) -> int:
        """Return the time since the recording's origin."""
        return time.perf_counter_ns() - self._origin_ns

    def describe(self, **facts: Any) -> None:
        """Set facts about the rank. A later value replaces an earlier one."""
        self.add(("info", facts))

    def note(self, message: str, *, log: bool = True) -> None:
        """Record a warning for the report, once."""
        if message not in self._notes and len(self._notes) < _MAX_NOTES:
            self._notes.add(message)
            self.describe(notes=sorted(self._notes))
            if log:
                _log.warning("scalability: %s", message)

    def open(self, path: Path, header: dict[str, Any]) -> None:
        """Create the file, write the header as a record of its own, and start flushing."""
        self._descriptor = create_file(path)
        self.path = path
        self._world_size, self._opened_s = header.get("world_size", 1), time.monotonic()
        whole = whole_steps(self._world_size)
        with_operators = keeps_operators(header.get("rank", 0), self._world_size)
        self._thinner = Thinner(whole, with_operators=with_operators)
        self._encode({"info": {**header, "whole_steps": whole}})
        self.flush()
        threading.Thread(target=self._keep_flushing, name="scalability-spool", daemon=True).start()

    def keep_trace(self, source: Path) -> None:
        """Put a compressed copy of a trace in the job's folder, in place of the rank's last one."""
        if self.path is None:
            return
        compress(source, self.path.parent / TRACES_FOLDER / f"{self.path.stem}.json.gz")

    def discard(self) -> None:
        """Give up on recording: rows are dropped from now on."""
        self._queue.clear()
        self._steps.clear()
        self.add = self.add_step = deque[tuple[Any, ...]](maxlen=0).append

    def flush(self, *, only_if_due: bool = False) -> None:
        """Write the rows that have been added, or a heartbeat if one is due.

        With `only_if_due`, they wait for the next record that the job's age and size call for.
        """
        with self._lock:
            for prepare in list(self.before_flush):
                try:
                    prepare()
                except Exception as error:
                    cause = f"{type(error).__name__}: {describe_error(error)}"
                    self.note(f"Part of the recording failed: {cause}")
            if self._descriptor is None:
                return
            record = self._drain()
            _extend(self._next_record, self._thinner.thin(record, is_last=self._closed.is_set()))
            now_s = time.monotonic()
            silent_s = now_s - self._last_record_s
            interval_s = write_interval_s(now_s - self._opened_s, self._world_size)
            is_due = not only_if_due or silent_s + FLUSH_INTERVAL_S > interval_s
            if is_due and (self._next_record or silent_s > HEARTBEAT_INTERVAL_S):
                self._encode(self._next_record)
                self._next_record = {}
            self._write(self._descriptor)
            if self.on_steps and "steps" in record:
                self.on_steps(record["steps"])

    def close(self) -> None:
        self._closed.set()
        self.flush()
        with self._lock:
            descriptor, self._descriptor = self._descriptor, None
        self.discard()
        if descriptor is not None:
            os.close(descriptor)

    def rescue(self) -> Path | None:
        """Copy the file, with what the disk did not take, to the spare spool. Call after `close`.

        Returns the copy's job folder, or None if nothing was left unwritten.
        """
        if self.path is None or not self._unwritten:
            return None
        target = spare_spool() / self.path.parent.name / self.path.name
        target.parent.mkdir(exist_ok=True)
        if target != self.path:
            shutil.copyfile(self.path, target)
        with target.open("ab") as file:
            file.write(self._unwritten)
        self._unwritten.clear()
        return target.parent

    def _keep_flushing(self) -> None:
        while not self._closed.wait(FLUSH_INTERVAL_S):
            self.flush(only_if_due=True)

    def _drain(self) -> dict[str, Any]:
        """Take the waiting rows, and return them as one record with each table in columns."""
        take = self._queue.popleft
        # Counted together and in this order, so that no epoch is written before its steps.
        queued, values = len(self._queue), len(self._steps)
        rows = [take() for _ in range(queued)]
        record: dict[str, Any] = {}
        if values:
            names = TABLES["steps"]
            record["steps"] = {n: self._steps[i : values : len(names)] for i, n in enumerate(names)}
            del self._steps[:values]
        for _, facts in (row for row in rows if row[0] == "info"):
            record.setdefault("info", {}).update(facts)
        return record | as_columns(row for row in rows if row[0] != "info")

    def _encode(self, record: dict[str, Any]) -> None:
        """Number a record, mask its secrets, and add its line to the unwritten bytes."""
        record = {"sequence": self._sequence, "time_ns": self.now_ns(), **record}
        if "info" in record:
            record["info"] = mask_facts(record["info"])
        self._sequence += 1
        self._last_record_s = time.monotonic()
        # Past the limit a record is dropped, and the reader sees the hole in the sequence.
        if len(self._unwritten) < MAX_UNWRITTEN_BYTES or "info" in record:
            body = json.dumps(record, separators=(",", ":"), default=str).encode()
            self._unwritten += b"%08x %s\n" % (zlib.crc32(body), body)

    def _write(self, descriptor: int) -> None:
        try:
            while self._unwritten:
                del self._unwritten[: os.write(descriptor, self._unwritten)]
        except OSError as error:
            with contextlib.suppress(OSError):
                os.utime(descriptor)  # Other hosts take a silent file for a dead rank.
            if not self._warned:
                self._warned = True
                _log.warning(
                    "scalability: cannot write %s (%s). Training goes on, and measurements wait "
                    "in memory. Free some space, or point SCALABILITY_SPOOL elsewhere.",
                    self.path,
                    error.strerror,
                )
