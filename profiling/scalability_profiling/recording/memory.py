"""Follow a rank's memory: its peaks, its level between steps, and whether it ran out."""

from __future__ import annotations

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from scalability_profiling.device import cuda
from scalability_profiling.device import memory as allocator
from scalability_profiling.recording.gpus import name_cuda_device
from scalability_profiling.recording.guard import guarded
from scalability_profiling.shared.error_text import text_of
from scalability_profiling.shared.spool.writer import SpoolWriter

#: The steps between two rows are the steps so far over this. A million steps give under 400 rows.
_STEPS_DIVISOR = 32
#: The least time between two rows. It is some hundred times what reading /proc, or torch's table
#: of statistics, takes.
_HOST_GAP_NS, _GPU_GAP_NS = 10 * 10**6, 100 * 10**6
#: How torch's CPU allocator, C++, the CUDA and HIP runtimes, NCCL and cuBLAS word a RuntimeError.
_NO_MEMORY = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|_STATUS_ALLOC_FAILED"
    r"|(CUDA|HIP)( error:| driver error:| failure( \d+)?)? '?out of memory",
    re.IGNORECASE,
)
#: Enough for a user in thousands of groups, whose numbers come before the memory.
_MOST_STATUS_BYTES = 2**16


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether the error, or one that led to it, says that memory ran out."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if (
            isinstance(error, MemoryError)
            or type(error).__name__ == "OutOfMemoryError"
            or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
            or (isinstance(error, RuntimeError) and _NO_MEMORY.search(text_of(error)))
        ):
            return True
        error = error.__cause__ or error.__context__
    return False


class _Resident(NamedTuple):
    """The process's resident memory."""

    peak_bytes: int
    current_bytes: int
    #: Without mapped files, whose pages pile up as a data set is read, and can be dropped.
    anonymous_bytes: int


def _read_resident() -> _Resident | None:
    """Return the process's memory, or None without Linux's /proc.

    `getrusage` is no substitute: its peak starts at that of the launcher.
    """
    try:
        # Between steps the caches are cold, and a file object with a pattern costs 0.2 ms more.
        descriptor = os.open("/proc/self/status", os.O_RDONLY)
        try:
            status = os.read(descriptor, _MOST_STATUS_BYTES)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    peak, current, anonymous = (
        int(status.partition(label)[2].partition(b"kB")[0] or 0) * 1024
        for label in (b"\nVmHWM:", b"\nVmRSS:", b"\nRssAnon:")
    )
    return _Resident(peak or current, current, anonymous or current) if current else None


#: By CUDA device, or None for the host: a high-water mark that the profiler or an earlier
#: recording in this process has set. It says nothing of the running job until it moves.
_stale_marks: dict[int | None, int] = {}


class MemoryWatch:
    """Writes the rank's peaks to its facts, and its levels to the table `memory_samples`.

    All readings are taken in the training thread. Levels are then comparable, since each is taken
    between two steps, and no thread of ours can wait for the allocator's lock.
    """

    def __init__(self, spool: SpoolWriter) -> None:
        self._spool = spool
        #: `after_step` wants to be called from this step on.
        self.next_step = 1
        self._next_row_step = self._next_search_step = 1
        self._next_row_ns = 0
        #: By CUDA device, or None for the host.
        self._peaks: dict[int | None, int] = {}
        self._gpus: dict[int, dict[str, Any]] = {}
        #: The resident memory that the recorder's own work has left behind.
        self._own_bytes = 0
        self._described: dict[str, Any] = {}
        self._ran_out = False

    def begin(self) -> None:
        # So that a job that is killed leaves a peak that is about a second old.
        self._spool.before_flush.append(lambda: setattr(self, "next_step", 0))
        allocator.before_reset.append(self._read_peaks)
        self._read_peaks(search=True)

    def after_step(self, steps: int) -> None:
        """Renew the peaks and, if a row is due after so many steps, write the levels."""
        now_ns, due = self._spool.now_ns(), steps >= self._next_row_step
        if due:
            self._next_row_step = steps + max(steps // _STEPS_DIVISOR, 1)
        self.next_step = self._next_row_step
        if now_ns < self._next_row_ns:
            return
        if search := steps >= self._next_search_step:
            self._next_search_step = 4 * steps
        levels = self._read_peaks(search=search)
        if due:
            self._next_row_ns = now_ns + (_GPU_GAP_NS if self._gpus else _HOST_GAP_NS)
            self._spool.add(("memory_samples", now_ns, steps, *levels))

    @contextlib.contextmanager
    def own_work(self) -> Iterator[None]:
        """Keep the host memory that a block takes out of the job's figures."""
        self._read_peaks()
        before = _read_resident()
        try:
            yield
        finally:
            if before and (after := _read_resident()):
                added_bytes = after.current_bytes - before.current_bytes
                self._own_bytes = max(self._own_bytes + added_bytes, 0)
                _stale_marks[None] = after.peak_bytes

    def close(self, error: BaseException | None) -> None:
        """Take the last reading. `error` is what the job failed with, if it did."""
        with contextlib.suppress(ValueError):
            allocator.before_reset.remove(self._read_peaks)
        self._ran_out = is_out_of_memory(error)
        self._read_peaks(search=True)
        if resident := _read_resident():
            _stale_marks[None] = resident.peak_bytes
        _stale_marks.update({device: allocator.usage(device).peak_bytes for device in self._gpus})

    def _read_peaks(self, *, search: bool = False) -> tuple[int | None, int | None, int | None]:
        """Renew the peaks, and return the levels as the columns of `memory_samples`.

        With `search`, look at every GPU and not only at those known to be in use.
        """
        host_bytes, usages = None, []
        with guarded(self._spool, "Reading the memory"):
            if resident := _read_resident():
                own = self._own_bytes
                self._raise_peak(None, resident.peak_bytes, resident.current_bytes, own)
                host_bytes = resident.anonymous_bytes - own
            if search:
                self._find_gpus()
            for device in self._gpus:
                usages.append(usage := allocator.usage(device))
                self._raise_peak(device, usage.peak_bytes, usage.reserved_bytes)
        facts = {
            "resident_peak_bytes": self._peaks.get(None),
            "gpus": [{**g, "peak_bytes": self._peaks.get(d, 0)} for d, g in self._gpus.items()],
            "used_cuda": bool(self._gpus) or cuda.is_initialised(),
            "ran_out": self._ran_out,
        }
        if facts != self._described:
            self._described = facts
            self._spool.describe(memory=facts)
        return (host_bytes, *usages[0][:2]) if usages else (host_bytes, None, None)

    def _raise_peak(self, device: int | None, mark: int, current: int, own: int = 0) -> None:
        highest = current if mark == _stale_marks.get(device) else mark
        self._peaks[device] = max(self._peaks.get(device, 0), highest - own)

    def _find_gpus(self) -> None:
        """Add the GPUs on which torch now holds memory, and put the fullest first."""
        try:
            held = cuda.reserved_bytes()
        except RuntimeError:  # A pluggable allocator keeps no statistics.
            return
        for device in held.keys() - self._gpus.keys():
            uuid, capacity = name_cuda_device(device)[0], allocator.capacity_bytes(device)
            self._gpus[device] = {"uuid": uuid, "capacity_bytes": capacity}
            allocator.watch_resets()
        self._gpus = dict(sorted(self._gpus.items(), key=lambda item: -held.get(item[0], 0)))
