"""Time epochs, steps and sections on one rank."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from time import perf_counter_ns
from typing import Any

from scalability_profiling.recording.collective_log import CollectiveLog
from scalability_profiling.recording.device_clock import DeviceClock
from scalability_profiling.recording.gpus import Sampler
from scalability_profiling.recording.guard import guarded
from scalability_profiling.recording.settings import Settings
from scalability_profiling.recording.window import ProfilerWindow
from scalability_profiling.recording.work import BatchSizes, Loaders, LoaderWork, batch_length
from scalability_profiling.shared import schema
from scalability_profiling.shared.spool.writer import SpoolWriter

# Without epochs, the device is synchronised once both have passed.
SYNC_INTERVAL_NS = 5 * 10**9
SYNC_INTERVAL_STEPS = 10


@dataclass(eq=False)
class Loop:
    """One pass over a loader."""

    work: LoaderWork
    loader_id: int
    steps: int = 0
    timed: bool = False


@dataclass
class _Epoch:
    position: int
    number: int
    start_ns: int
    flags: int = 0
    #: The loops that ran in it, each with the steps that it had done before.
    loops: dict[Loop, int] = field(default_factory=dict)


class Stopwatch:
    """A state machine: callers report edges, and rows go to the spool.

    `begin_step`, `fetched` and `end_step` run in every step, so they do as little as they can.
    """

    def __init__(
        self,
        spool: SpoolWriter,
        origin_ns: int,
        sampler: Sampler,
        settings: Settings,
        on_first_work: Callable[[], None],
    ) -> None:
        self._spool = spool
        self._origin_ns = origin_ns
        self._sampler = sampler
        self._on_first_work = on_first_work
        self._device = DeviceClock(spool)
        self._window = ProfilerWindow(
            spool, settings.profile, settings.keep_traces, self._own_pause, self._device
        )
        self.local_rank = 0
        #: Whether a `Recorder`'s latest loop came to its end, with no `break` or exception.
        self.loop_ran_out = False
        #: The one that trains.
        self.thread = threading.get_ident()
        self._closed = False
        self._work_described = False
        self._loaders = Loaders()
        self._batch_sizes = BatchSizes()

        self._epoch: _Epoch | None = None
        self._epoch_position = schema.NO_EPOCH
        self._epochs = 0
        self._pause_depth = 0
        self._paused_ns = 0
        self._other_edges = 0  # of sections, and of epochs and steps that are not timed

        self._known_loop: Loop | None = None  # already entered into the current epoch
        self._open_loop: Loop | None = None  # whose step is running
        self._steps = 0
        self._start_ns = self._fetched_ns = self._flags = 0
        self._marks: list[Any] = []
        self._unread_steps = 0  # that the device has yet to finish
        self._synced_at = (0, 0)
        self._has_worked = False
        self._next_look = 1

    def follow_collectives(self, log: CollectiveLog) -> None:
        """Have the ends of calls on a device read after each step, and profiles time them."""
        self._device.after_collecting = log.collect
        self._window.collectives = log

    def now_ns(self) -> int:
        return perf_counter_ns() - self._origin_ns

    def position(self) -> object:
        """Changes at every edge of an epoch, fetch, step or section. Any thread may ask."""
        steps = (self._steps, self._start_ns, self._fetched_ns)
        return *steps, self._epoch_position, self._other_edges

    def begin_epoch(self, number: int | None) -> bool:
        """False if the epoch is not timed, because it is inside a section."""
        if self._closed or self._pause_depth:
            self._other_edges += 1
            return False
        self._leave_loops()
        self._start_work()
        self._settle_device()
        self._epoch_position, self._known_loop = self._epochs, None
        number = self._epochs if number is None else number
        self._epoch = _Epoch(self._epochs, number, self.now_ns())
        self._epochs += 1
        return True

    @property
    def epoch(self) -> object:
        """Identifies the running epoch."""
        return self._epoch

    @property
    def steps(self) -> int:
        return self._steps

    @property
    def is_idle(self) -> bool:
        """No epoch, step or section is running."""
        return not (self._epoch or self._open_loop or self._pause_depth)

    def end_epoch(self, *, cut: bool, short: bool = False, at_ns: int | None = None) -> None:
        epoch = self._epoch
        if epoch is None:
            return
        if self._open_loop:
            self.end_loop(self._open_loop)
        self._epoch, self._epoch_position, self._known_loop = None, schema.NO_EPOCH, None
        carried = bool(epoch.flags & schema.EPOCH_CARRIED)
        planned, samples = [], []
        for loop, before in epoch.loops.items():
            work = LoaderWork(batch_size=loop.work.batch_size) if carried else loop.work
            planned.append(work.steps)
            samples.append(work.samples(loop.steps - before))
        if first := next((loop for loop in epoch.loops if loop.steps), None):
            if note := self._batch_sizes.add(first.work.batch_size):
                self._spool.note(note)
            if self._batch_sizes.changed_after_warm_up:
                self._spool.describe(work=asdict(first.work))
        flags = (
            epoch.flags | (schema.EPOCH_CUT if cut else 0) | (schema.EPOCH_SHORT if short else 0)
        )

        def write(end_ns: int) -> None:
            times = (epoch.start_ns, end_ns)
            totals = (_sum(planned), _sum(samples))
            self._spool.add(("epochs", epoch.position, epoch.number, *times, *totals, flags))

        if at_ns is None:
            self._device.when_idle(lambda idle_ns: write(idle_ns - self._origin_ns))
        elif self._unread_steps:  # If the device never finishes them, the epoch has no row.
            self._device.after_earlier_marks(functools.partial(write, at_ns))
        else:
            write(at_ns)
        self._sampler.mark_edge()

    def begin_step(self, loop: Loop, *, may_profile: bool = True) -> bool:
        """Call before the fetch. False for a loop inside a step or a section: it is not timed."""
        if self._pause_depth or self._closed:
            self._other_edges += 1
            return False
        if self._open_loop:
            if loop.timed or loop.loader_id != self._open_loop.loader_id:
                self._other_edges += 1
                return False
            self.end_loop(self._open_loop)  # An earlier pass over this loader was abandoned.
        self._flags = 0
        if loop is not self._known_loop:
            self._enter_loop(loop)
        elif self._steps >= self._next_look:
            # Steps show which devices are in use. Looking is slow, so it is done ever more rarely.
            self._next_look = 2 * self._steps
            self.find_devices()
        if self._device.timeline:
            self._device.rule.carry_on()
            if self._window.unreduced:
                self._window.reduce_left_over()
        due = may_profile and self._steps >= self._window.next_step
        if due and self._window.begin_step(self._steps, loop.steps, loop.work):
            self._flags |= schema.STEP_PROFILED
        self._open_loop = loop
        self._paused_ns = 0
        self._fetched_ns = -1
        if self._device.timeline:
            self._marks = [self._device.mark()]
        self._start_ns = perf_counter_ns()
        return True

    def fetched(self, batch: Any) -> None:
        self._fetched_ns = perf_counter_ns()
        if self._device.timeline:
            self._marks.append(self._device.mark())
        if self._flags & schema.STEP_FIRST and self._open_loop:
            self._describe_work(self._open_loop.work, batch)

    def end_step(self, loop: Loop, at_ns: int | None = None) -> None:
        end_ns = at_ns or perf_counter_ns()
        if self._open_loop is not loop:
            return
        self._open_loop = None
        start_ns, flags = self._start_ns, self._flags
        fetch_ns = self._fetched_ns - start_ns
        loop.steps += 1
        self._steps += 1
        if not (self._device.timeline and self._submit(fetch_ns)):
            duration_ns = end_ns - start_ns
            start_ns -= self._origin_ns
            self._spool.add_step(
                (self._epoch_position, start_ns, duration_ns, fetch_ns, fetch_ns, flags)
            )
            if self._window.watching:
                self._window.observe(duration_ns - self._paused_ns, fetch_ns, flags)
        if flags & schema.STEP_PROFILED:
            self._window.end_step(cut=bool(flags & schema.STEP_CUT))

    def end_loop(self, loop: Loop) -> None:
        """The loader ran out, or the loop was left."""
        if self._open_loop is loop and self._fetched_ns >= 0:
            self._flags |= schema.STEP_CUT
            self.end_step(loop)
        elif self._open_loop is loop:
            self._open_loop = None
            loop.work.ran_out_after(loop.steps)
        if loop.timed and loop.steps > 1 and (note := self._loaders.add(loop.work)):
            self._spool.note(note)
        self.leave_loop(loop)

    def leave_loop(self, loop: Loop) -> None:
        if loop is self._known_loop and not self._open_loop:
            self._window.end_loop(self._steps)
            if self._epoch is None:
                self._synchronize()

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        aside = self._pause_depth or threading.get_ident() != self.thread
        if self._closed:
            yield
        elif aside:
            start_ns = self.now_ns()
            # A section in another thread says nothing of the training's progress.
            edge = threading.get_ident() == self.thread
            self._other_edges += edge
            try:
                yield
            finally:
                self._other_edges += edge
                self._spool.add(("pauses", name, schema.PAUSE_ASIDE, start_ns, self.now_ns()))
        else:
            self._window.before_section(name)
            with self._pause(name, schema.PAUSE_SECTION), self._window.section(name):
                yield
                if self._window.is_open:
                    self._synchronize()  # Its kernels belong inside its mark in the trace.

    def finish_device_work(self, *, failed: bool) -> None:
        """Call first when the recording ends. After a failure, no device is waited for again."""
        if failed:
            self._device.rule.given_up = True
            self._window.give_up()
        self._device.drain()

    def close(self) -> None:
        self._leave_loops()
        self._window.close()
        self._device.close()
        self._closed = True

    def find_devices(self) -> None:
        self._sampler.attach(self._device.find_devices(self._steps), self.local_rank)

    def _leave_loops(self) -> None:
        """End what a break or an exception left open while its iterator was still referenced."""
        if self._open_loop:
            self.end_loop(self._open_loop)
        self.end_epoch(cut=True)

    def _start_work(self) -> None:
        self.thread = threading.get_ident()
        self._on_first_work()
        if not self._has_worked:
            self._has_worked = True
            self._device.forget_start_up()
        self.find_devices()

    def _enter_loop(self, loop: Loop) -> None:
        self._known_loop = loop
        if not loop.timed:
            loop.timed = True
            self._flags = schema.STEP_FIRST
            self._start_work()
            self._window.begin_loop(self._steps, loop.work)
        elif self._epoch:
            self._epoch.flags |= schema.EPOCH_CARRIED
        if self._epoch:
            self._epoch.loops.setdefault(loop, loop.steps)

    def _describe_work(self, work: LoaderWork, batch: Any) -> None:
        if work.batch_size is None:
            with guarded(self._spool, "Reading the batch size"):
                work.batch_size = batch_length(batch)
        # A loop inside an epoch outranks a trial loop before the epochs.
        if not self._work_described or (self._epochs == 1 and self._epoch):
            if not self._epoch or len(self._epoch.loops) == 1:
                self._spool.describe(work=asdict(work))
            self._work_described = True

    def _own_pause(self) -> contextlib.AbstractContextManager[None]:
        return self._pause("profiler", schema.PAUSE_RECORDER)

    @contextlib.contextmanager
    def _pause(self, name: str, kind: int) -> Iterator[None]:
        starts_ns: list[int] = []
        self._device.when_idle(starts_ns.append)
        host_start_ns = perf_counter_ns()
        self._pause_depth += 1
        self._other_edges += 1
        self._sampler.mark_edge()

        def write(end_ns: int) -> None:
            start_ns = starts_ns[0] if starts_ns else host_start_ns
            origin_ns = self._origin_ns
            self._spool.add(("pauses", name, kind, start_ns - origin_ns, end_ns - origin_ns))

        try:
            yield
        finally:
            self._pause_depth -= 1
            self._other_edges += 1
            self._device.when_idle(write)
            self._sampler.mark_edge()
            if not self._pause_depth:
                self._paused_ns += perf_counter_ns() - host_start_ns

    def _settle_device(self) -> None:
        self._synchronize()
        self._sampler.mark_edge()

    def _synchronize(self) -> None:
        self._device.synchronize()
        self._synced_at = (self.now_ns(), self._steps)

    def _submit(self, fetch_ns: int) -> bool:
        """Leave the step to be timed by the device. False if the host must time it."""
        marks, self._marks = [*self._marks, self._device.mark()], []
        if len(marks) < 3 or len(marks) % 2 == 0 or None in marks:
            return False
        step = (self._epoch_position, fetch_ns, self._flags, self._paused_ns)
        self._unread_steps += 1
        self._device.submit(marks, functools.partial(self._write_device_step, *step))
        synced_ns, synced_steps = self._synced_at
        if (
            self._epoch is None
            and self._steps - synced_steps >= SYNC_INTERVAL_STEPS
            and self.now_ns() - synced_ns >= SYNC_INTERVAL_NS
        ):
            self._synchronize()
        return True

    def _write_device_step(
        self, epoch: int, fetch_ns: int, flags: int, paused_ns: int, times_ns: list[int]
    ) -> None:
        """`times_ns` are a pair around each fetch, and then the step's end."""
        self._unread_steps -= 1
        start_ns, duration_ns = times_ns[0] - self._origin_ns, max(times_ns[-1] - times_ns[0], 0)
        stall_ns = max(sum(times_ns[1::2]) - sum(times_ns[:-1:2]), 0)
        self._spool.add_step((epoch, start_ns, duration_ns, fetch_ns, stall_ns, flags))
        if self._window.watching:
            self._window.observe(duration_ns - paused_ns, stall_ns, flags)


def _sum(counts: list[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known and len(known) == len(counts) else None
