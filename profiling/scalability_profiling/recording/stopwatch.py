"""Time epochs, steps and sections on one rank."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from time import perf_counter_ns
from typing import Any

from scalability_profiling.recording import opened_files
from scalability_profiling.recording.collective_log import CollectiveLog
from scalability_profiling.recording.device_clock import DeviceClock
from scalability_profiling.recording.gpus import Sampler
from scalability_profiling.recording.guard import guarded
from scalability_profiling.recording.scores import ScoreLog
from scalability_profiling.recording.settings import Settings
from scalability_profiling.recording.training import TrainingWatch
from scalability_profiling.recording.window import EARLIEST_STEP, SETTLING_STEPS, ProfilerWindow
from scalability_profiling.recording.work import BatchSizes, Loaders, LoaderWork
from scalability_profiling.shared import schema
from scalability_profiling.shared.spool.writer import SpoolWriter

#: Without epochs, the device is synchronised once both this time and these steps have passed.
SYNC_INTERVAL_NS, SYNC_INTERVAL_STEPS = 5 * 10**9, 10
#: A bit of the running step's flags, which is never stored.
_STEP_WATCHED = 1 << 16


@dataclass(eq=False)
class Loop:
    """One pass over a loader."""

    work: LoaderWork
    loader_id: int
    steps: int = 0
    timed: bool = False


@dataclass
class _Epoch:
    """The running epoch. `position` counts timed epochs from 0; `number` is the script's own."""

    position: int
    number: int
    start_ns: int
    flags: int = 0
    #: The loops that ran in it, each with the steps that it had done before.
    loops: dict[Loop, int] = field(default_factory=dict)


class Stopwatch:
    """Times epochs, steps and sections, and writes a row to the spool for each.

    It is a state machine, to which callers report each edge: a beginning or an end.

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
        self._training = TrainingWatch(spool, settings)
        self._scores = ScoreLog(spool, self._device, origin_ns)
        self.local_rank = 0
        #: Whether a `Recorder`'s latest loop came to its end, with no `break` or exception.
        self.loop_ran_out = False
        #: The id of the thread that trains.
        self.thread = threading.get_ident()
        self._closed = False
        self._work_described = False
        self._loaders = Loaders()
        self._batch_sizes = BatchSizes()

        #: The running epoch.
        self.epoch: _Epoch | None = None
        self._epoch_position = schema.NO_EPOCH
        self._epochs = 0
        self._pause_depth = 0
        self._paused_ns = 0
        self._other_edges = 0  # of sections, and of epochs and steps that are not timed

        self._known_loop: Loop | None = None  # already entered into the current epoch
        self._latest_loop: Loop | None = None
        self._open_loop: Loop | None = None  # whose step is running
        #: The number of timed steps that have ended.
        self.steps = 0
        #: The job is to end after so many steps. Another thread may set this.
        self.last_step = sys.maxsize
        self._start_ns = self._fetched_ns = self._flags = 0
        self._marks: list[Any] = []
        self._unread_steps = 0  # that the device has yet to finish
        self._synced_at = (0, 0)  # the time and step of the last synchronisation
        self._has_worked = False
        self._next_look = 1  # the step at which devices are next looked for

    def follow_collectives(self, log: CollectiveLog) -> None:
        """Collect finished GPU collectives after each step, and let profiles time their kernels."""
        self._device.after_collecting = log.collect
        self._window.collectives = log

    def now_ns(self) -> int:
        """Return the time since the recording's origin."""
        return perf_counter_ns() - self._origin_ns

    def position(self) -> object:
        """Return a value that changes at every edge of an epoch, fetch, step or section.

        Any thread may call this.
        """
        steps = (self.steps, self._start_ns, self._fetched_ns)
        return *steps, self._epoch_position, self._other_edges

    @property
    def has_last_step(self) -> bool:
        return self.last_step != sys.maxsize

    @property
    def awaits_profile(self) -> bool:
        return self._window.is_due

    def place_in_epoch(self) -> tuple[int, int | None, int]:
        """Return the steps so far, an epoch's steps if known, and how many of those are left.

        Any thread may call this.
        """
        loop, steps = self._latest_loop, self.steps
        if loop is None or not loop.work.steps or not self._epochs:
            return steps, None, 0
        return steps, loop.work.steps, max(loop.work.steps - loop.steps, 0)

    def begin_epoch(self, number: int | None) -> bool:
        """Start timing an epoch. Returns False if it is inside a section, and so is not timed."""
        if self._closed or self._pause_depth:
            self._other_edges += 1
            return False
        self._leave_loops()
        self._start_work()
        self._settle_device()
        self._epoch_position, self._known_loop = self._epochs, None
        if number is not None and not self._epochs:
            self._spool.describe(first_epoch=number)
        number = self._epochs if number is None else number
        self.epoch = _Epoch(self._epochs, number, self.now_ns())
        self._epochs += 1
        return True

    @property
    def is_idle(self) -> bool:
        """Whether no epoch, step or section is running."""
        return not (self.epoch or self._open_loop or self._pause_depth)

    def end_epoch(self, *, cut: bool, short: bool = False, at_ns: int | None = None) -> None:
        """End the running epoch, if there is one, and write its row.

        It ends at `at_ns` after the origin, or else when the device has done its queued work.
        """
        epoch = self.epoch
        if epoch is None:
            return
        if self._open_loop:
            self.end_loop(self._open_loop)
        self.epoch, self._epoch_position, self._known_loop = None, schema.NO_EPOCH, None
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
        if not cut:  # An exception may be on its way out.
            self._survey()

    def begin_step(self, loop: Loop, *, may_profile: bool = True) -> bool:
        """Start timing a step, before its batch is fetched. Returns whether it is timed.

        A loop inside a step or a section is not timed.
        """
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
        elif self.steps >= self._next_look:
            # Steps show which devices are in use. Looking is slow, so it is done ever more rarely.
            self._next_look = 2 * self.steps
            self.find_devices()
        watch = self.steps >= self._training.next_step
        if watch:
            self._survey()
        if self._device.timeline:
            self._device.rule.carry_on()
            if self._window.unreduced:
                self._window.reduce_left_over()
        due = may_profile and self.steps >= self._window.next_step
        if due and self._window.begin_step(self.steps, loop.steps, loop.work):
            self._flags |= schema.STEP_PROFILED
        if watch and may_profile:
            self._watch_step(loop)
        self._open_loop = loop
        self._paused_ns = 0
        self._fetched_ns = -1
        if self._device.timeline:
            self._marks = [self._device.mark()]
        self._start_ns = perf_counter_ns()
        return True

    def fetched(self, batch: Any) -> None:
        """Note that the loader has delivered the running step's batch."""
        self._fetched_ns = perf_counter_ns()
        if self._device.timeline:
            self._marks.append(self._device.mark())
        if self._flags & schema.STEP_FIRST and self._open_loop:
            self._describe_work(self._open_loop.work, batch)

    def end_step(self, loop: Loop, at_ns: int | None = None) -> None:
        """End the loop's running step, now or at the `perf_counter_ns` reading `at_ns`."""
        end_ns = at_ns or perf_counter_ns()
        if self._open_loop is not loop:
            return
        self._open_loop = None
        if self._flags >= _STEP_WATCHED:
            self._end_watch(whole=at_ns is None)
        start_ns, flags = self._start_ns, self._flags
        fetch_ns = self._fetched_ns - start_ns
        loop.steps += 1
        self.steps += 1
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
        """End a loop whose loader ran out, or that was left. A step left midway counts as cut."""
        if self._open_loop is loop and self._fetched_ns >= 0:
            self._flags |= schema.STEP_CUT
            self.end_step(loop)
        elif self._open_loop is loop:
            self._open_loop = None
            self._training.abandon()
            loop.work.ran_out_after(loop.steps)
        if loop.timed and loop.steps > 1 and (note := self._loaders.add(loop.work)):
            self._spool.note(note)
        self.leave_loop(loop)

    def leave_loop(self, loop: Loop) -> None:
        """Close the profiler window after a loop and, outside an epoch, wait for the device."""
        if loop is self._known_loop and not self._open_loop:
            self._window.end_loop(self.steps)
            if self.epoch is None:
                self._synchronize()

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Time a block as a pause in training.

        Inside another pause or on another thread, only its times on the host are recorded.
        """
        is_training_thread = self._is_training_thread
        if self._closed:
            yield
        elif self._pause_depth or not is_training_thread:
            start_ns = self.now_ns()
            # A section in another thread says nothing of the training's progress.
            if is_training_thread:
                self._other_edges += 1
            try:
                yield
            finally:
                if is_training_thread:
                    self._other_edges += 1
                self._spool.add(("pauses", name, schema.PAUSE_ASIDE, start_ns, self.now_ns()))
        else:
            self._window.before_section(name)
            with self._pause(name, schema.PAUSE_SECTION), self._window.section(name):
                yield
                if self._window.is_open:
                    self._synchronize()  # Its kernels belong inside its mark in the trace.

    def log(self, name: str, value: object) -> None:
        """Record a quality figure. A running step counts among those that it rests on."""
        if not self._closed:
            step = self.steps + (self._open_loop is not None and self._fetched_ns >= 0)
            self._scores.log(name, value, step, may_defer=self._is_training_thread, may_wait=True)

    def number_steps_from(self, number: int, *, is_resumed: bool = False) -> None:
        """Note the first step's number in the whole training, unless training has begun."""
        if self.is_idle and not (self.steps or self._epochs):
            self._spool.describe(first_step=number, is_resumed=is_resumed)

    def number_by_epochs(self) -> None:
        """Note that epochs tell where training stands, whatever a trial loop before them said."""
        if self.is_idle and not self._epochs:
            self._spool.describe(first_step=None)

    @property
    def _is_training_thread(self) -> bool:
        return threading.get_ident() == self.thread

    def finish_device_work(self, *, failed: bool) -> None:
        """Read the times of the work that is still queued on the device.

        Call this first when the recording ends. After a failure, no device is waited for again.
        """
        if failed:
            self._device.rule.given_up = True
            self._window.give_up()
        self._device.drain()

    def close(self) -> None:
        self._leave_loops()
        self._training.abandon()
        self._window.close()
        self._device.close()
        self._scores.close()
        self._closed = True

    def find_devices(self) -> None:
        """Look for the GPUs that the rank now uses, and sample those from here on."""
        self._sampler.attach(self._device.find_devices(self.steps), self.local_rank)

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

    def _survey(self) -> None:
        """Describe what the script trains, once. By now it has built all that a step needs."""
        if not self._training.surveyed:
            start_ns = self.now_ns()
            opened_files.note_training()
            self._training.survey()
            self._spool.add(("pauses", "survey", schema.PAUSE_RECORDER, start_ns, self.now_ns()))

    def _watch_step(self, loop: Loop) -> None:
        """Have the step watched for its tokens and FLOPs, unless it is profiled or untypical."""
        is_short = loop.steps + 1 == loop.work.steps and loop.work.ends_with_short_batch
        if self._flags & schema.STEP_PROFILED or is_short:
            return
        # A counted step is lost to the times, so the few steps of a tiny job are spared.
        may_count = loop.steps > 0 or self.steps >= EARLIEST_STEP - 1
        has_room = self.steps + SETTLING_STEPS < self._window.next_step < sys.maxsize
        if self._training.begin_step(self.steps, may_count=may_count, has_room=has_room):
            self._flags |= _STEP_WATCHED

    def _end_watch(self, *, whole: bool) -> None:
        """End a watched step. If counting slowed it, it is left out like a profiled one."""
        self._flags &= ~_STEP_WATCHED
        whole = whole and not self._flags & (schema.STEP_CUT | schema.STEP_SHORT)
        if self._training.end_step(whole=whole):
            self._flags |= schema.STEP_PROFILED

    def _enter_loop(self, loop: Loop) -> None:
        self._known_loop = self._latest_loop = loop
        if not loop.timed:
            loop.timed = True
            self._flags = schema.STEP_FIRST
            self._start_work()
            self._window.begin_loop(self.steps, loop.work)
        elif self.epoch:
            self.epoch.flags |= schema.EPOCH_CARRIED
        if self.epoch:
            self.epoch.loops.setdefault(loop, loop.steps)

    def _describe_work(self, work: LoaderWork, batch: Any) -> None:
        with guarded(self._spool, "Reading the batch size"):
            work.see_first(batch)
        # A loop inside an epoch outranks a trial loop before the epochs.
        if not self._work_described or (self._epochs == 1 and self.epoch):
            if not self.epoch or len(self.epoch.loops) == 1:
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
        if sample := self._training.sample:
            sample.suspended = True
        self._other_edges += 1
        self._sampler.mark_edge()

        def write(end_ns: int) -> None:
            start_ns = starts_ns[0] if starts_ns else host_start_ns
            self._spool.add(
                ("pauses", name, kind, start_ns - self._origin_ns, end_ns - self._origin_ns)
            )

        try:
            yield
        finally:
            self._pause_depth -= 1
            if sample:
                sample.suspended = bool(self._pause_depth)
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
        self._synced_at = (self.now_ns(), self.steps)

    def _submit(self, fetch_ns: int) -> bool:
        """Leave the step to be timed by the device. Returns False if the host must time it."""
        marks, self._marks = [*self._marks, self._device.mark()], []
        if len(marks) < 3 or len(marks) % 2 == 0 or None in marks:
            return False
        step = (self._epoch_position, fetch_ns, self._flags, self._paused_ns)
        self._unread_steps += 1
        self._device.submit(marks, functools.partial(self._write_device_step, *step))
        synced_ns, synced_steps = self._synced_at
        if (
            self.epoch is None
            and self.steps - synced_steps >= SYNC_INTERVAL_STEPS
            and self.now_ns() - synced_ns >= SYNC_INTERVAL_NS
        ):
            self._synchronize()
        return True

    def _write_device_step(
        self, epoch: int, fetch_ns: int, flags: int, paused_ns: int, times_ns: list[int]
    ) -> None:
        """Write the row of a step that the device has finished.

        `times_ns` holds a pair of times around each fetch, and then the step's end.
        """
        self._unread_steps -= 1
        start_ns, duration_ns = times_ns[0] - self._origin_ns, max(times_ns[-1] - times_ns[0], 0)
        stall_ns = max(sum(times_ns[1::2]) - sum(times_ns[:-1:2]), 0)
        self._spool.add_step((epoch, start_ns, duration_ns, fetch_ns, stall_ns, flags))
        if self._window.watching:
            self._window.observe(duration_ns - paused_ns, stall_ns, flags)


def _sum(counts: list[int | None]) -> int | None:
    """Return the total, or None if there are no counts or any is unknown."""
    known = [count for count in counts if count is not None]
    return sum(known) if known and len(known) == len(counts) else None
