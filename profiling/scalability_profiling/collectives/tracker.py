"""Number each collective, follow it to its end, and tell the listeners."""

from __future__ import annotations

import contextlib
import time
import weakref
from typing import Any

from scalability_profiling.collectives.calls import COLLECTIVES, Call, Group, Listener
from scalability_profiling.collectives.device_timing import DeviceTiming
from scalability_profiling.collectives.host_timing import HostTiming
from scalability_profiling.collectives.operators import Operator
from scalability_profiling.device import waiting
from scalability_profiling.shared.announce import get_logger
from scalability_profiling.shared.error_text import describe_error

_log = get_logger()


class Tracker:
    """Holds the process's groups and pending calls, for all listeners."""

    def __init__(self, torch: Any) -> None:
        self._dist = torch.distributed
        #: Each listener, with whether it wants operations on a device timed.
        self.listeners: dict[Listener, bool] = {}
        #: The calls that have not ended, in the order in which they began.
        self.pending: dict[Call, None] = {}
        self.groups: list[Group] = []
        self._known: dict[str, tuple[weakref.ref[Any], Group]] = {}
        self.host = HostTiming(self.end)
        self.device = DeviceTiming(self.end)
        self._latest_ns = 0
        self.fault: str | None = None

    def begin(
        self,
        operator: Operator,
        operation: str,
        process_group: Any,
        size_bytes: int,
        peer: int,
        on_device: bool,
    ) -> Call:
        """Number a new call, tell the listeners, and return it. `peer` is a group rank or -1."""
        known = self._known.get(process_group.group_name)
        group = known[1] if known and known[0]() is process_group else self._meet(process_group)
        group.on_device |= on_device
        if peer >= 0 and group.members:
            peer = group.members[peer]
        stream = (operation, peer) if operation in ("send", "recv") else COLLECTIVES
        sequence = group.counts[stream] = group.counts.get(stream, 0) + 1
        size_bytes *= group.size if operator.shard else 1
        call = Call(operator.function, operation, group, peer, size_bytes, stream, sequence)
        for listener in self.listeners:
            if (when_ended := listener(call)) is not None:
                call.when_ended.append(when_ended)
        call.start_ns = self._latest_ns = max(time.perf_counter_ns(), self._latest_ns + 1)
        self.pending[call] = None
        return call

    def withdraw(self, call: Call) -> None:
        """Forget a call whose arguments torch refused, since the peers know nothing of it."""
        self.pending.pop(call, None)
        call.group.counts[call.stream] -= 1

    def end(self, call: Call, duration_ns: int | None) -> None:
        """End a call and tell its listeners, unless it has ended already."""
        if self.pending.pop(call, True):
            return
        call.duration_ns = None if call.failed else duration_ns
        try:
            for when_ended in call.when_ended:
                when_ended(call)
        except Exception as error:
            self.complain(error)

    def settle(self, limit_s: float) -> None:
        """Wait for the calls under way to end, but at most `limit_s` in case the job hangs."""
        deadline_s = time.monotonic() + limit_s
        self.host.sweep()
        while self.host.awaited and time.monotonic() < deadline_s:
            time.sleep(waiting.POLL_INTERVAL_S)
        may_be_stuck = waiting.has_exception_at_hand()
        waiting.poll(self.device.collect, 0 if may_be_stuck else deadline_s - time.monotonic())

    def complain(self, error: Exception) -> None:
        """Keep and log the first error in the capture. Later ones are ignored."""
        if self.fault is None:
            self.fault = describe_error(error)
            _log.warning("scalability: a collective could not be recorded: %s", self.fault)

    def _meet(self, process_group: Any) -> Group:
        """Return the `Group` of a new process group. One of the same name and ranks is reused."""
        name, members = process_group.group_name, []
        with contextlib.suppress(KeyError, ValueError):
            members = self._dist.get_process_group_ranks(process_group)
        known = self._known.get(name)
        if known and known[1].members == members:
            group = known[1]
        else:
            description = getattr(process_group, "group_desc", "")
            group = Group(name, members, process_group.size(), description)
            self.groups.append(group)
        self._known[name] = (weakref.ref(process_group), group)
        return group
