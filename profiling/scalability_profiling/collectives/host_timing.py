"""See the end of an operation that the host carries out, as on gloo."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from scalability_profiling.collectives.calls import Call

#: A pipeline computes between issuing one of these and waiting for it.
_POINT_TO_POINT = frozenset({"send", "recv"})
#: gloo gives these no future, so they end when the wait for them does.
_WITHOUT_FUTURE = _POINT_TO_POINT | {"reduce_scatter"}
#: Beyond so many outputs that nobody has waited on, the oldest call is left untimed.
_MAX_OUTPUTS = 4096
#: A sweep is due when the works kept exceed twice those left by the last sweep by this many.
_SWEEP_MARGIN = 8


class HostTiming:
    """Follows the calls that the host runs, and passes each to `end` with its duration in ns."""

    def __init__(self, end: Callable[[Call, int | None], None]) -> None:
        self._end = end
        self._by_work: dict[int, tuple[Any, Call]] = {}
        self._by_output: dict[int, Call] = {}
        self._sweep_from = _SWEEP_MARGIN
        #: Callbacks that a backend's thread has yet to run. Python must not exit before them.
        self.awaited: set[Call] = set()

    def follow(self, call: Call, work: Any, synchronous: bool, output: Any) -> None:
        """Arrange to see a call's end, through its future or else through the wait for it.

        `output` is the tensor on which a functional collective's caller will wait.
        """
        # A synchronous call is waited for at once, and seeing that costs less than a callback.
        if not synchronous and call.operation not in _WITHOUT_FUTURE:
            try:
                future = work.get_future()
            except RuntimeError:
                pass
            else:
                self.awaited.add(call)
                future.add_done_callback(functools.partial(self._completed, call))
                return
        call.until_wait = not synchronous
        if output is not None or len(self._by_work) >= self._sweep_from:
            self.sweep()
        self._by_work[id(work)] = (work, call)
        if output is not None:
            if (older := self._by_output.pop(output.data_ptr(), None)) is not None:
                self._end(older, None)
            self._by_output[output.data_ptr()] = call
            if len(self._by_output) > _MAX_OUTPUTS:
                self._end(self._by_output.pop(next(iter(self._by_output))), None)

    def wrap_wait(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `Work.wait`, so that a call ends when the wait for it returns."""

        @functools.wraps(wait)
        def timed(work: Any, *arguments: Any, **keywords: Any) -> Any:
            known = self._by_work.pop(id(work), None)
            return self._timed(known and known[1], wait, work, *arguments, **keywords)

        return timed

    def wait_for_output(self, wait: Callable[..., Any], keyset: Any, tensor: Any) -> Any:
        """Run a functional collective's `wait` on a tensor, and end the call that writes it."""
        call = self._by_output.pop(tensor.data_ptr(), None) if self._by_output else None
        self.sweep(call)
        return self._timed(call, wait, keyset, tensor)

    def sweep(self, waited_for: Call | None = None) -> None:
        """Let go of work that no Python code holds any more, since it keeps its tensors alive."""
        functional = {waited_for, *self._by_output.values()}
        for key, entry in list(self._by_work.items()):
            if sys.getrefcount(entry[0]) > 2:  # More than the entry's and the argument's.
                continue
            self._by_work.pop(key, None)
            if entry[1] not in functional:
                self._end(entry[1], None)
        self._sweep_from = _SWEEP_MARGIN + 2 * len(self._by_work)

    def _timed(self, call: Call | None, wait: Any, *arguments: Any, **keywords: Any) -> Any:
        if call is None:
            return wait(*arguments, **keywords)
        call.failed = True
        if call.operation in _POINT_TO_POINT:
            call.waited_from_ns = perf_counter_ns()
        try:
            result = wait(*arguments, **keywords)
            call.failed = False
            return result
        finally:
            self._end(call, perf_counter_ns() - call.start_ns)

    def _completed(self, call: Call, future: Any) -> None:
        duration_ns = perf_counter_ns() - call.start_ns
        try:
            future.value()
        except Exception:
            call.failed = True
        self._end(call, duration_ns)
        self.awaited.discard(call)
