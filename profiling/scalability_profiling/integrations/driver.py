"""Turn a framework's hooks into the epochs and steps that a plain loop would give."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, ParamSpec

from scalability_profiling.copies import is_starting_process
from scalability_profiling.integrations import hooks
from scalability_profiling.integrations.hooks import Listener, Pass
from scalability_profiling.integrations.loop_recording import VALIDATION, LoopRecording
from scalability_profiling.recording import active, supervision
from scalability_profiling.recording.settings import Settings
from scalability_profiling.recording.work import LoaderWork, batch_length
from scalability_profiling.shared import schema
from scalability_profiling.shared.announce import get_logger
from scalability_profiling.shared.error_text import describe_error

P = ParamSpec("P")

_log = get_logger()


def _guarded(
    method: Callable[Concatenate[Driver, LoopRecording, P], None],
) -> Callable[Concatenate[Driver, P], None]:
    """Do nothing outside a recording, and keep a fault away from the training."""

    @functools.wraps(method)
    def guarded(driver: Driver, /, *arguments: P.args, **keywords: P.kwargs) -> None:
        if driver.pace is None or driver.pace.ended:
            return
        try:
            method(driver, driver.pace, *arguments, **keywords)
        except Exception as error:
            _warn(error)
            driver.fail(error)

    return guarded


def _warn(error: Exception) -> None:
    _log.warning(
        "scalability: recording failed, and training goes on without it or its limits: %s",
        describe_error(error),
    )


class Driver(Listener):
    """Frameworks have no hook around a fetch, so the loaders themselves are watched.

    A step runs from the end of the one before. An epoch ends with its last step, whatever the
    framework does before it says so. Without settings, the driver is inert.
    """

    def __init__(self, settings: Settings | None) -> None:
        self._settings = settings
        self._was_used = False
        self.pace: LoopRecording | None = None
        self._previous: Listener | None = None
        self._datasets: list[Any] = []
        self._section: tuple[str, int] | None = None
        self._section_over = self._in_batch = self._timing = False
        self._exhausted = self._resumed = False
        #: When the device finished the latest step, if that was seen and nothing followed.
        self._idle_ns: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Trainers are pickled to start ranks. Any other copy of a used driver is inert."""
        running = self.pace is not None and not self.pace.ended
        works = not self._was_used or (is_starting_process() and not running)
        return Driver, (self._settings if works else None,)

    @property
    def is_inert(self) -> bool:
        return self._settings is None

    def prepare(self) -> None:
        """Call before the framework first iterates over its loader."""
        if self.is_inert:
            return
        hooks.watch_loaders()
        supervision.current.claim()
        if not hooks.is_listening():
            hooks.listen(Listener())

    def begin(self) -> None:
        if self._settings is None:
            return
        self._was_used = True
        if self.pace and not self.pace.ended:  # The last attempt raised, and nobody told us.
            self.end(RuntimeError("training was started again"))
        self.prepare()
        self.pace = None
        if active.spools:  # A Recorder or another callback is at work.
            return
        try:
            self.pace = LoopRecording(self._settings)
        except Exception as error:
            _warn(error)
            return
        supervision.current.endings.append(self._end_early)
        self._previous = hooks.listen(self)

    @_guarded
    def begin_epoch(
        self,
        pace: LoopRecording,
        work: LoaderWork,
        loaders: Iterable[Any],
        number: int,
        *,
        resumed: bool = False,
    ) -> None:
        self._close_section(pace)
        self._close_epoch(pace)
        if pace.out_of_steps() or supervision.current.out_of_epochs(pace.epochs):
            supervision.current.stop()
        self._datasets = [getattr(loader, "dataset", None) for loader in loaders]
        self._exhausted, self._resumed = False, resumed
        pace.begin_epoch(work, number)
        pace.begin_step()

    @_guarded
    def begin_batch(self, pace: LoopRecording, batch: Any = None) -> None:
        self._resume(pace)
        self._in_batch, self._idle_ns = True, None
        if pace.loader.batch_size is None:
            pace.loader.batch_size = batch_length(batch)

    @_guarded
    def end_batch(self, pace: LoopRecording, *, updated: bool) -> None:
        if not pace.in_step:
            return
        self._in_batch, self._idle_ns = not updated, None
        pace.add_batches(1)
        if not updated:
            return
        pace.end_step()
        if pace.batches == pace.loader.steps or pace.out_of_steps():
            pace.end_loop()
            self._idle_ns = pace.watch.settle()
        else:
            pace.begin_step()

    @_guarded
    def end_epoch(self, pace: LoopRecording) -> None:
        self._close_epoch(pace)

    @_guarded
    def begin_section(self, pace: LoopRecording, name: str) -> None:
        if self._section and self._section[0] == name and not self._section_over:
            return
        self._close_section(pace)
        pace.watch.step_aside()
        self._section, self._section_over = (name, pace.watch.settle()), False
        self._idle_ns = self._idle_ns or self._section[1]

    @_guarded
    def end_section(self, pace: LoopRecording, *, lingering: bool = False) -> None:
        """A `lingering` section lasts until training goes on."""
        self._section_over = True
        if not (lingering and pace.in_step):
            self._close_section(pace)

    def end(self, error: BaseException | None) -> None:
        pace = self.pace
        if pace is None or pace.ended:
            return
        hooks.listen(self._previous)
        with contextlib.suppress(Exception):
            pace.prepare_end(error)
            self._close_section(pace)
            if error is None:
                self._close_epoch(pace)
        pace.end(error)

    def _end_early(self, error: BaseException | None) -> None:
        """The script is ending, and the framework has not said that training is over."""
        if error is None and not supervision.current.stops:
            error = RuntimeError("training was left before its end")
        self.end(error)

    def fail(self, error: Exception) -> None:
        self.end(error)

    def begin_fetch(self, source: Pass) -> None:
        pace = self.pace
        assert pace is not None
        pace.watch.progress()
        dataset = getattr(source.loader, "dataset", None)
        trains = hooks.grad_enabled() and (
            self._in_batch or any(dataset is known for known in self._datasets)
        )
        self._timing = False
        if self._section and not self._section_over:
            return
        if trains:
            self._close_section(pace)
            self._timing = pace.in_step
            if self._timing:
                pace.watch.begin_fetch()
        elif not self._in_batch or not hooks.grad_enabled():
            self.begin_section(VALIDATION)  # Its workers start before the framework's hook.

    def end_fetch(self, source: Pass, batch: Any) -> None:
        pace = self.pace
        if pace is None or not self._timing:
            return
        pace.watch.end_fetch()
        pace.saw_fetch = True
        if batch is hooks.EXHAUSTED:
            self._exhausted = True
        elif pace.loader.batch_size is None:
            pace.loader.batch_size = batch_length(batch)

    def _resume(self, pace: LoopRecording) -> None:
        self._close_section(pace)
        if not pace.in_step and pace.out_of_steps():
            supervision.current.stop()
        if not pace.in_step and pace.in_epoch:  # The loader holds more than it claimed.
            pace.begin_step()

    def _close_section(self, pace: LoopRecording) -> None:
        if self._section:
            (name, start_ns), self._section = self._section, None
            pace.watch.settle()
            pace.watch.add_pause(name, schema.PAUSE_SECTION, start_ns, time.perf_counter_ns())

    def _close_epoch(self, pace: LoopRecording) -> None:
        if not pace.in_epoch:
            return
        if pace.in_step and pace.step_batches:
            pace.end_step(self._idle_ns, updated=False)
        end_ns = self._idle_ns or pace.watch.settle()
        whole = pace.batches == pace.loader.steps or (self._exhausted and not self._resumed)
        if whole:
            pace.ran_out()
        pace.end_epoch(end_ns, short=not whole)
        self._idle_ns, self._in_batch = None, False
