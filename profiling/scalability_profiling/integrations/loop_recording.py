"""Count batches into optimizer steps, and steps into epochs, for all integrations."""

from __future__ import annotations

import atexit
import math
import sys
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from scalability_profiling.launcher import rank_and_size
from scalability_profiling.recording import supervision
from scalability_profiling.recording.session import Session
from scalability_profiling.recording.settings import Settings
from scalability_profiling.recording.stopwatch import Loop
from scalability_profiling.recording.work import LoaderWork
from scalability_profiling.shared import schema
from scalability_profiling.shared.layout import DEGREES

VALIDATION = "validation"
CHECKPOINT = "checkpoint"

#: The size of a step is stated anew after each of these first steps, as one alone may be untypical.
_SIZING_STEPS = 8


class LoopRecording:
    """One rank's recording. A loader's `LoaderWork` is in batches, and the loop's is in steps.

    Args:
        origin_ns: The earliest time that will be passed in.
        held: Keep the run out of the spool until `release`, so that it can still be discarded.
    """

    def __init__(
        self, settings: Settings, origin_ns: int | None = None, *, held: bool = False
    ) -> None:
        self._settings = settings
        self._supervisor = supervision.current
        self._session = Session(settings, origin_ns, held=held)
        self.stopwatch = self._session.stopwatch
        self.loader = LoaderWork()
        self.loop: Loop | None = None
        self.in_epoch = self.in_step = self.ended = False
        #: Steps that ended with an update, and epochs that were closed.
        self.steps = self.epochs = 0
        #: The batches so far in the running loop, and in the running step.
        self.batches = self.step_batches = 0
        self.saw_fetch = False
        #: The backward passes of an early update, if they are seen and there is one optimizer.
        self.backward_passes: int | None = None
        #: Whether the job's passes over its data cannot be taken for epochs.
        self.irregular = False
        self._step_sizes: Counter[int] = Counter()
        #: The size of the first epoch's dataset, or -1 once another size has been warned of.
        self._first_dataset: int | None = None
        self._has_length = False
        self._supervisor.endings.append(self.end)
        atexit.register(self._end_at_exit)
        self._session.begin()

    @property
    def batches_per_step(self) -> int:
        """The commonest number of batches in a step.

        A first step may fetch ahead, and a last one may be short.
        """
        sizes = self._step_sizes
        return max(sizes, key=lambda size: (sizes[size], size), default=1)

    @property
    def steps_left(self) -> int | None:
        """How many steps remain in the running epoch, or None if its length is unknown."""
        if self.loop is None or self.loader.steps is None:
            return None
        return -(-self.loader.steps // self.batches_per_step) - self.loop.steps

    def release(self) -> None:
        """Let a held run into the spool. The time that this takes is recorded as a pause."""
        start_ns = time.perf_counter_ns()
        if self._session.release():
            self.stopwatch.add_pause(
                "start", schema.PAUSE_RECORDER, start_ns, time.perf_counter_ns()
            )

    def note(self, text: str) -> None:
        """Record a warning for the report, once."""
        self._session.spool.note(text)

    def begin_loop(self, loader: LoaderWork) -> None:
        """Begin a series of steps, without opening an epoch."""
        self.loader, self.batches = loader, 0
        self.loop = Loop(LoaderWork(), id(loader))
        self._count_work_in_steps()

    def begin_epoch(
        self, loader: LoaderWork, number: int | None = None, start_ns: int | None = None
    ) -> None:
        self.stopwatch.open_epoch(number, start_ns)
        self.in_epoch = True
        self._has_length |= loader.steps is not None
        self.begin_loop(loader)

    def begin_step(self, start_ns: int | None = None) -> None:
        assert self.loop is not None
        self.in_step, self.step_batches = True, 0
        self.stopwatch.open_step(self.loop, start_ns)

    def add_batches(self, count: int) -> None:
        self.batches += count
        self.step_batches += count

    def end_step(self, end_ns: int | None = None, *, updated: bool = True) -> None:
        """End the running step. It counts towards `steps` only if it `updated` the model."""
        assert self.loop is not None
        self.in_step = False
        last = not updated or self.batches == self.loader.steps
        short = last and 0 < self.step_batches < self.batches_per_step
        self.stopwatch.close_step(self.loop, end_ns, short=short)
        if updated:
            self.steps += 1
        if updated and self.step_batches:
            self._step_sizes[self.step_batches] += 1
            if self.steps <= _SIZING_STEPS:
                self._count_work_in_steps()
                self.stopwatch.describe_work(self.loop.work)

    def end_loop(self) -> None:
        """End the series of steps. A step that is still open did nothing, and is forgotten."""
        self.in_step = False
        self.stopwatch.forget_step()
        if self.loop is not None:
            self.stopwatch.leave_loop(self.loop)

    def ran_out(self) -> None:
        """Take the batches so far as the whole epoch, whatever length the loader claimed."""
        self.loader = replace(self.loader, steps=self.batches)
        self._has_length = True

    def end_epoch(self, end_ns: int, *, short: bool) -> None:
        """End the epoch, or forget it if it has no steps.

        A `short` epoch is scaled up to its loader's length.
        """
        self.end_loop()
        if not self.in_epoch or self.loop is None or not self.loop.steps:
            self.forget_epoch()
            return
        self._count_work_in_steps()
        if not self.epochs:
            self.stopwatch.describe_work(self.loop.work)
        self._compare_datasets()
        self.stopwatch.close_epoch(end_ns, short=short)
        self.in_epoch, self.loop = False, None
        self.epochs += 1

    def forget_epoch(self) -> None:
        self.stopwatch.forget_epoch()
        self.in_epoch, self.loop = False, None

    def out_of_steps(self) -> bool:
        """Return whether the job is at its limit of steps or, on a stream, of epochs."""
        is_stable = self.stopwatch.steps >= self.stopwatch.last_step
        if is_stable or self._supervisor.out_of_steps(self.steps):
            return True
        # A stream has epochs only by the stated number of samples.
        stated, batch_size = self._settings.samples_per_epoch, self.loader.batch_size
        if self._has_length or not stated or not batch_size:
            return False
        samples = self.batches * batch_size * self._replicas()
        return self._supervisor.out_of_epochs(samples / stated)

    def prepare_end(self, error: BaseException | None) -> None:
        """Finish with the device. Call it first, so that a failed script waits for no device."""
        self._session.finish_device_work(error)

    def end(self, error: BaseException | None) -> None:
        if self._unregister():
            facts: dict[str, Any] = {"no_loader": not self.saw_fetch}
            if self.irregular or (not self._has_length and self.epochs < 2):
                facts["no_epochs"] = True
            self._session.spool.describe(**facts)
            self.end_loop()
            self._session.end(error)

    def discard(self) -> None:
        if self._unregister():
            self._session.discard()

    def _replicas(self) -> int:
        """Return how many different batches the ranks read at once, as far as this one knows."""
        stated = {**(self._settings.layout or {}), **self._supervisor.seen_layout}
        split = math.prod(stated.get(name, 1) for name in DEGREES if name != "dp")
        return self.loader.replicas or stated.get("dp") or max(rank_and_size()[1] // split, 1)

    def _unregister(self) -> bool:
        """Mark the recording as ended. Return False if it had ended already."""
        if self.ended:
            return False
        self.ended = True
        atexit.unregister(self._end_at_exit)
        if self.end in self._supervisor.endings:
            self._supervisor.endings.remove(self.end)
        return True

    def _end_at_exit(self) -> None:
        self._supervisor.end_recordings(
            None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        )

    def _count_work_in_steps(self) -> None:
        """Set the loop's work from the loader's, which is counted in batches."""
        assert self.loop is not None
        loader, size = self.loader, self.batches_per_step
        self.loop.work = replace(
            loader,
            steps=None if loader.steps is None else -(-loader.steps // size),
            batch_size=loader.batch_size and loader.batch_size * size,
            drawn=None if loader.steps is None else loader.samples(loader.steps),
            shared_iterator=False,
            batches=size,
            backward_passes=self.backward_passes,
        )

    def _compare_datasets(self) -> None:
        """Warn once if this epoch's dataset differs in size from the first one's."""
        size = self.loader.dataset_size
        self._first_dataset = self._first_dataset or size
        if size and self._first_dataset not in (size, -1):
            self.note(
                f"The job trained on datasets of different sizes ({self._first_dataset:,} and "
                f"{size:,}), and each pass over one counts as an epoch. Mark the epochs with a "
                "Recorder."
            )
            self._first_dataset = -1
