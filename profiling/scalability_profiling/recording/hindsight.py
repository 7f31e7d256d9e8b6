"""A stopwatch for loops that we do not drive, whose edges are often known only afterwards."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import asdict

from scalability_profiling.recording.stopwatch import Loop, Stopwatch
from scalability_profiling.recording.work import LoaderWork
from scalability_profiling.shared import schema


class Hindsight(Stopwatch):
    """A stopwatch that can also be told of an edge after it has passed.

    Times passed in are `perf_counter_ns` readings, best taken with `settle`.

    A step with an edge in the past has no CUDA event there, so the host times it.
    """

    _asked_ns = 0

    def settle(self) -> int:
        """Wait for the device's queued work, where that is allowed, and return the time."""
        self._settle_device()
        return time.perf_counter_ns()

    def when_settled(self, report: Callable[[int], None]) -> None:
        """Report what `settle` returns: at once, or later if the device may not be waited for."""
        self._device.when_idle(report)
        self._sampler.mark_edge()

    def without_waiting(self) -> contextlib.AbstractContextManager[None]:
        """Within this block `settle` gives the host's time, since the device may be stuck."""
        return self._device.rule.suspended()

    def step_aside(self) -> None:
        """Close the profiler window, since what follows may be long and not training."""
        self._window.before_section("")
        if sample := self._training.sample:
            sample.evaluating = True

    def progress(self) -> None:
        """Show the watchdog that the script is moving, although nothing is timed."""
        self._other_edges += 1

    def open_epoch(self, number: int | None, start_ns: int | None) -> None:
        """Begin an epoch, now or at the earlier time `start_ns`."""
        if self.begin_epoch(number) and self.epoch and start_ns is not None:
            self.epoch.start_ns = start_ns - self._origin_ns

    def close_epoch(self, end_ns: int, *, short: bool) -> None:
        self.end_epoch(cut=False, short=short, at_ns=end_ns - self._origin_ns)

    def forget_epoch(self) -> None:
        """Drop the running epoch without a row, so that readers pass over its steps."""
        self.epoch, self._epoch_position, self._known_loop = None, schema.NO_EPOCH, None

    def open_step(self, loop: Loop, start_ns: int | None) -> None:
        """Begin a step, now or at the earlier time `start_ns`, in which case it is not profiled."""
        if not self.begin_step(loop, may_profile=start_ns is None):
            return
        if start_ns is not None:
            self._start_ns, self._marks = start_ns, []
        elif self._marks:
            self._marks.append(self._device.mark())  # Fetches come as further pairs of marks.
        self._fetched_ns = self._start_ns

    def close_step(self, loop: Loop, end_ns: int | None, *, short: bool = False) -> None:
        """End the running step, now or at the earlier time `end_ns`."""
        if short:
            self._flags |= schema.STEP_SHORT
        if self._device.timeline and (end_ns is not None or not self._marks):
            self._synchronize()
            self._marks = []
        self.end_step(loop, end_ns)

    def write_off_step(self, host_start_ns: int) -> None:
        """Take the open step, which did no training, out of its epoch's time."""
        add = functools.partial(self.add_pause, schema.UNUSED_STEP, schema.PAUSE_RECORDER)
        marks, self._marks = [*self._marks[:1], self._device.mark()], []
        if len(marks) == 2 and None not in marks:
            # The device was still on earlier steps when the host began this one.
            self._device.submit(marks, lambda times_ns: add(*times_ns))
        else:
            self.when_settled(functools.partial(add, host_start_ns))

    def forget_step(self) -> None:
        """Drop the running step without a row."""
        self._open_loop = None
        self._training.abandon()

    def begin_fetch(self) -> None:
        if self._marks:
            self._marks.append(self._device.mark())
        self._asked_ns = time.perf_counter_ns()

    def end_fetch(self) -> None:
        self.add_fetch(time.perf_counter_ns() - self._asked_ns)
        if self._marks:
            self._marks.append(self._device.mark())

    def add_fetch(self, duration_ns: int) -> None:
        """Count this much more of the running step as waiting for the loader."""
        self._fetched_ns += duration_ns

    def add_pause(self, name: str, kind: int, start_ns: int, end_ns: int) -> None:
        """Write the row of a pause that is over. `kind` is one of `schema.PAUSE_*`."""
        if self._open_loop and start_ns >= self._start_ns:
            self._paused_ns += end_ns - start_ns
        self._spool.add(
            ("pauses", name, kind, start_ns - self._origin_ns, end_ns - self._origin_ns)
        )

    def log_between_steps(self, name: str, value: object) -> None:
        """Record a framework's figure. It rests on the steps that have ended, and never waits."""
        self._scores.log(
            name, value, self.steps, may_defer=self._is_training_thread, may_wait=False
        )

    def describe_work(self, work: LoaderWork) -> None:
        self._spool.describe(work=asdict(work))
