"""Epochs of optimizer steps, each of one batch or several. All integrations count through this."""

from __future__ import annotations

import atexit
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

VALIDATION = "validation"
CHECKPOINT = "checkpoint"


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
        self.watch = self._session.stopwatch
        self.loader = LoaderWork()
        self.loop: Loop | None = None
        self.in_epoch = self.in_step = self.ended = False
        #: Steps that ended with an update, and epochs that were closed.
        self.steps = self.epochs = 0
        #: Of the running loop, and of the running step.
        self.batches = self.step_batches = 0
        self.saw_fetch = False
        #: The job's passes over its data are no epochs.
        self.irregular = False
        self._step_sizes: Counter[int] = Counter()
        self._first_dataset: int | None = None
        self._has_length = False
        self._supervisor.endings.append(self.end)
        atexit.register(self._end_at_exit)
        self._session.begin()

    @property
    def batches_per_step(self) -> int:
        """The commonest number. A first step may fetch ahead, and a last one be short."""
        sizes = self._step_sizes
        return max(sizes, key=lambda size: (sizes[size], size), default=1)

    @property
    def steps_left(self) -> int | None:
        """In the running epoch."""
        if self.loop is None or self.loader.steps is None:
            return None
        return -(-self.loader.steps // self.batches_per_step) - self.loop.steps

    def release(self) -> None:
        start_ns = time.perf_counter_ns()
        if self._session.release():
            self.watch.add_pause("start", schema.PAUSE_RECORDER, start_ns, time.perf_counter_ns())

    def note(self, text: str) -> None:
        self._session.spool.note(text)

    def begin_loop(self, loader: LoaderWork) -> None:
        self.loader, self.batches = loader, 0
        self.loop = Loop(LoaderWork(), id(loader))
        self._convert()

    def begin_epoch(
        self, loader: LoaderWork, number: int | None = None, start_ns: int | None = None
    ) -> None:
        self.watch.open_epoch(number, start_ns)
        self.in_epoch = True
        self._has_length |= loader.steps is not None
        self.begin_loop(loader)

    def begin_step(self, start_ns: int | None = None) -> None:
        assert self.loop is not None
        self.in_step, self.step_batches = True, 0
        self.watch.open_step(self.loop, start_ns)

    def add_batches(self, count: int) -> None:
        self.batches += count
        self.step_batches += count

    def end_step(self, end_ns: int | None = None, *, updated: bool = True) -> None:
        assert self.loop is not None
        self.in_step = False
        last = not updated or self.batches == self.loader.steps
        short = last and 0 < self.step_batches < self.batches_per_step
        self.watch.close_step(self.loop, end_ns, short=short)
        self.steps += updated
        if updated and self.step_batches:
            self._step_sizes[self.step_batches] += 1
            if self.steps <= 8:
                self._convert()
                self.watch.describe_work(self.loop.work)

    def end_loop(self) -> None:
        """A step that is still open did nothing, and is forgotten."""
        self.in_step = False
        self.watch.forget_step()
        if self.loop is not None:
            self.watch.leave_loop(self.loop)

    def ran_out(self) -> None:
        """The batches so far are the whole epoch, whatever length the loader claimed."""
        self.loader = replace(self.loader, steps=self.batches)
        self._has_length = True

    def end_epoch(self, end_ns: int, *, short: bool) -> None:
        """A `short` epoch is scaled up to its loader's length."""
        self.end_loop()
        if not self.in_epoch or self.loop is None or not self.loop.steps:
            self.forget_epoch()
            return
        self._convert()
        if not self.epochs:
            self.watch.describe_work(self.loop.work)
        self._compare_datasets()
        self.watch.close_epoch(end_ns, short=short)
        self.in_epoch, self.loop = False, None
        self.epochs += 1

    def forget_epoch(self) -> None:
        self.watch.forget_epoch()
        self.in_epoch, self.loop = False, None

    def out_of_steps(self) -> bool:
        if self._supervisor.out_of_steps(self.steps):
            return True
        # A stream has epochs only by the stated number of samples.
        stated, batch_size = self._settings.samples_per_epoch, self.loader.batch_size
        if self._has_length or not stated or not batch_size:
            return False
        samples = self.batches * batch_size * (self.loader.replicas or rank_and_size()[1])
        return self._supervisor.out_of_epochs(samples / stated)

    def prepare_end(self, error: BaseException | None) -> None:
        """Call before closing what is open, so that a failed script waits for no device."""
        self._session.finish_device_work(error)

    def end(self, error: BaseException | None) -> None:
        if self._leave():
            facts: dict[str, Any] = {"no_loader": not self.saw_fetch}
            if self.irregular or (not self._has_length and self.epochs < 2):
                facts["no_epochs"] = True
            self._session.spool.describe(**facts)
            self.end_loop()
            self._session.end(error)

    def discard(self) -> None:
        if self._leave():
            self._session.discard()

    def _leave(self) -> bool:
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

    def _convert(self) -> None:
        assert self.loop is not None
        loader, size = self.loader, self.batches_per_step
        self.loop.work = replace(
            loader,
            steps=None if loader.steps is None else -(-loader.steps // size),
            batch_size=loader.batch_size and loader.batch_size * size,
            drawn=None if loader.steps is None else loader.samples(loader.steps),
            shared_iterator=False,
        )

    def _compare_datasets(self) -> None:
        size = self.loader.dataset_size
        self._first_dataset = self._first_dataset or size
        if size and self._first_dataset not in (size, -1):
            self.note(
                f"The job trained on datasets of different sizes ({self._first_dataset:,} and "
                f"{size:,}), and each pass over one counts as an epoch. Mark the epochs with a "
                "Recorder."
            )
            self._first_dataset = -1
