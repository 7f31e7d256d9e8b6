"""Write a rank's collectives to its spool: exact totals, and single calls that thin out."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from time import perf_counter_ns
from typing import Any

from scalability_profiling.collectives import hook
from scalability_profiling.collectives.calls import Call, Group
from scalability_profiling.shared import schema
from scalability_profiling.shared.schema import MAX_UNFINISHED, encode_members
from scalability_profiling.shared.spool.writer import SpoolWriter

#: Beyond so many kinds of call, totals are kept by the power of two that a size reaches.
MAX_KINDS = 256
#: Totals are written at this interval or, if that is sooner, at the job's age over the divisor.
TOTALS_INTERVAL_NS, _TOTALS_AGE_DIVISOR = 60 * 10**9, 100
#: A wait that begins this long after its call was issued had work before it, and gets a row.
_LATE_WAIT_NS = 200_000

_CODES = {name: code for code, name in enumerate(schema.OPERATIONS)}


class CollectiveLog:
    """Records this rank's collectives.

    Training threads only queue a call. The spool's thread does the rest.
    """

    def __init__(self, spool: SpoolWriter, origin_ns: int, *, time_devices: bool) -> None:
        self._spool = spool
        self._origin_ns = origin_ns
        self._ended: deque[Call] = deque()
        self._keep = self._ended.append
        self._indices: dict[Group, int] = {}
        self._totals: dict[tuple[int, int, int], list[int]] = {}
        self._totals_due_ns = 0
        self._failed: list[Call] = []
        self._last: dict[tuple[Group, tuple[str, int]], Call] = {}
        self._last_ended: dict[tuple[Group, tuple[str, int]], Call] = {}
        self._state: object = None
        self._open = True
        #: The training's thread and the spool's may both meet a new group.
        self._numbering = threading.Lock()
        #: Told of each call as it begins, while a profile of a device is taken.
        self.on_call: Callable[[Call], None] | None = None
        self._flushes = 0
        self._tracker = hook.listen(self._began, time_devices=time_devices)
        # Another listener may have been there first, and on some ranks only.
        self._before = {group: dict(group.counts) for group in self._tracker.groups}
        spool.describe(time_devices=time_devices)
        spool.before_flush.append(self._flush)

    def close(self, *, failed: bool) -> None:
        """Stop listening. If the job `failed`, calls still pending are recorded as unfinished."""
        if failed:
            self._failed += list(self._tracker.pending)
        hook.stop_listening(self._began)
        self._open, self._totals_due_ns = False, 0

    def collect(self) -> None:
        """End the calls that the device has finished. Only a training thread may call this."""
        self._tracker.device.collect()

    def describe_marked(self, calls: Iterable[tuple[Call, int]]) -> list[list[int]]:
        """Return `TracedWindow.calls` for calls with the `perf_counter_ns` of their marks."""
        return [[*self._row(call)[:-1], at_ns - self._origin_ns] for call, at_ns in calls]

    def oldest_pending_ns(self) -> int | None:
        """Return when the oldest pending call on the host began, on the spool's clock, or None."""
        # An end on a device is only read at the next call or step, so such a call may be long over.
        pending = (call for call in list(self._tracker.pending) if not call.group.on_device)
        return min((call.start_ns - self._origin_ns for call in pending), default=None)

    def position(self) -> object:
        """Return a value that changes whenever a collective begins or ends."""
        return list(self._last.values()), len(self._tracker.pending)

    def describe_soon(self) -> None:
        """Have the next flush write the rank's latest and unfinished calls."""
        self._flushes = -1

    def _began(self, call: Call) -> Callable[[Call], None]:
        self._last[call.group, call.stream] = call
        if self.on_call:
            self.on_call(call)
        return self._keep

    def _flush(self) -> None:
        for _ in range(len(self._ended)):
            call = self._ended.popleft()
            self._last_ended[call.group, call.stream] = call
            row = self._row(call)
            group, operation, sequence, _, size_bytes, issued_ns = row
            if schema.weight_of_call(sequence):
                self._spool.add(("collectives", *row, call.duration_ns))
                if call.device_start_ns is not None:
                    start_ns = call.device_start_ns - self._origin_ns
                    self._spool.add(("device_starts", issued_ns, start_ns, int(call.in_background)))
                elif call.waited_from_ns and call.waited_from_ns - call.start_ns > _LATE_WAIT_NS:
                    start_ns = call.waited_from_ns - self._origin_ns
                    self._spool.add(("device_starts", issued_ns, start_ns, 0))
            if call.failed and len(self._failed) < MAX_UNFINISHED:
                self._failed.append(call)
            key = (group, operation, size_bytes)
            if key not in self._totals and len(self._totals) >= MAX_KINDS and size_bytes:
                key = (group, operation, 1 << (size_bytes - 1).bit_length())
            # The calls and their bytes, then the timed calls and their nanoseconds.
            total = self._totals.setdefault(key, [0, 0, 0, 0])
            total[0] += 1
            total[1] += size_bytes
            if call.duration_ns is not None:
                total[2] += 1
                total[3] += call.duration_ns
        self._flushes += 1
        if not self._open or self._flushes % (1 + len(self._last) // MAX_UNFINISHED) == 0:
            self._describe_state()  # With very many peers it is large, and is written less often.
        if self._totals and perf_counter_ns() >= self._totals_due_ns:
            interval_ns = min(self._spool.now_ns() // _TOTALS_AGE_DIVISOR, TOTALS_INTERVAL_NS)
            self._totals_due_ns = perf_counter_ns() + interval_ns
            self._spool.describe(collective_totals=[[*k, *v] for k, v in self._totals.items()])
        if self._tracker.fault:
            self._spool.note(
                f"Some collectives were not recorded: {self._tracker.fault}", log=False
            )

    def _describe_state(self) -> None:
        """Write the rank's latest and unfinished calls, from which a hang is diagnosed."""
        pending = list(self._tracker.pending) if self._open else []
        ours = [call for call in pending if self._keep in call.when_ended]
        unfinished = [c for c in dict.fromkeys(self._failed + ours) if c.duration_ns is None]
        # A call whose arguments torch refused was never issued.
        last = (
            call if call.sequence <= call.group.counts[call.stream] else self._last_ended.get(key)
            for key, call in list(self._last.items())
        )
        state = {
            "last": [self._row(call) for call in last if call],
            "unfinished": [self._row(call) for call in unfinished[:MAX_UNFINISHED]],
        }
        if state != self._state and state["last"]:
            self._state = state
            self._spool.describe(collective_state=state)
        elif ours:
            self._spool.describe()  # The record's time shows for how long they have been pending.

    def _row(self, call: Call) -> tuple[Any, ...]:
        """Return a call's columns of the collectives table, up to its start.

        A group that is seen for the first time is described in the spool.
        """
        group = call.group
        if group not in self._indices:
            self._number(group)
        before = self._before[group].get(call.stream, 0) if group in self._before else 0
        start_ns = call.start_ns - self._origin_ns
        index, sequence = self._indices[group], call.sequence - before
        return index, _CODES[call.operation], sequence, call.peer, call.size_bytes, start_ns

    def _number(self, group: Group) -> None:
        with self._numbering:
            self._indices.setdefault(group, len(self._indices))
            self._spool.describe(
                groups=[
                    {
                        "name": g.name,
                        "members": encode_members(g.members),
                        "size": g.size,
                        "description": g.description,
                        "on_device": g.on_device,
                    }
                    for g in self._indices
                ]
            )
