"""Turn a framework's hooks into the epochs and steps that a plain loop would give."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Concatenate, ParamSpec

from scalability_profiling.copies import is_starting_process
from scalability_profiling.errors import InputError
from scalability_profiling.integrations import hooks
from scalability_profiling.integrations.hooks import Listener, LoaderPass
from scalability_profiling.integrations.loop_recording import CHECKPOINT, VALIDATION, LoopRecording
from scalability_profiling.recording import active, supervision
from scalability_profiling.recording.settings import Settings, check_name
from scalability_profiling.recording.work import LoaderWork, batch_length
from scalability_profiling.shared import schema

P = ParamSpec("P")


def _guarded(
    method: Callable[Concatenate[Driver, LoopRecording, P], None],
) -> Callable[Concatenate[Driver, P], None]:
    """Pass a method the running recording, or skip it if there is none.

    An error in the method ends the recording, and does not reach the training.
    """

    @functools.wraps(method)
    def guarded(driver: Driver, /, *arguments: P.args, **keywords: P.kwargs) -> None:
        if driver.recording is None or driver.recording.ended:
            return
        try:
            method(driver, driver.recording, *arguments, **keywords)
        except Exception as error:
            hooks.warn_of_failure(error)
            driver.fail(error)

    return guarded


class Driver(Listener):
    """Records the training that a framework's callback reports to it.

    Frameworks have no hook around a fetch, so the loaders themselves are watched.

    A step runs from the end of the one before. An epoch ends with its last step, whatever the
    framework does before it says so. Without settings, the driver is inert.
    """

    def __init__(self, settings: Settings | None) -> None:
        self._settings = settings
        self._was_used = False
        self.recording: LoopRecording | None = None
        self._previous: Listener | None = None
        self._datasets: list[Any] = []
        self._section: tuple[str, int] | None = None
        self._section_over = self._in_batch = self._timing = False
        self._exhausted = self._resumed = False
        #: When the device finished the latest step, if that was seen and nothing followed.
        self._idle_ns: int | None = None
        #: When the running save began, if that was within another section.
        self._inner_save_ns: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the settings, since trainers are pickled to start ranks.

        Any other copy of a driver that has been used is inert.
        """
        running = self.recording is not None and not self.recording.ended
        works = not self._was_used or (is_starting_process() and not running)
        return Driver, (self._settings if works else None,)

    @property
    def is_inert(self) -> bool:
        return self._settings is None

    def prepare(self) -> None:
        """Start watching loaders. Call it before the framework first iterates over one."""
        if self.is_inert:
            return
        hooks.watch_loaders()
        hooks.watch_checkpoints()
        supervision.current.claim()
        if not hooks.is_listening():
            hooks.listen(Listener())

    def begin(self) -> None:
        """Start a recording, unless the driver is inert or something else is recording."""
        if self._settings is None:
            return
        self._was_used = True
        # The last attempt may have raised without anyone telling us.
        if self.recording and not self.recording.ended:
            self.end(RuntimeError("training was started again"))
        self.prepare()
        self.recording = None
        if active.spools:  # A Recorder or another callback is at work.
            return
        try:
            self.recording = LoopRecording(self._settings)
        except Exception as error:
            hooks.warn_of_failure(error)
            return
        supervision.current.endings.append(self._end_early)
        self._previous = hooks.listen(self)

    @_guarded
    def number_steps_from(self, recording: LoopRecording, global_step: int) -> None:
        """Note the framework's step count as training begins. A checkpoint may have restored it."""
        recording.stopwatch.number_steps_from(int(global_step), is_resumed=global_step > 0)

    @_guarded
    def log(self, recording: LoopRecording, figures: Mapping[str, object]) -> None:
        """Record quality figures that the framework has logged."""
        for name, value in figures.items():
            with contextlib.suppress(InputError):
                recording.stopwatch.log_between_steps(check_name("A figure's name", name), value)

    @_guarded
    def begin_epoch(
        self,
        recording: LoopRecording,
        work: LoaderWork,
        loaders: Iterable[Any],
        number: int,
        *,
        resumed: bool = False,
    ) -> None:
        """Begin an epoch over these training loaders, unless a limit stops the script.

        `resumed` says that it starts partway through, from a checkpoint.
        """
        self._close_section(recording)
        self._close_epoch(recording)
        if recording.out_of_steps() or supervision.current.out_of_epochs(recording.epochs):
            supervision.current.stop()
        self._datasets = [getattr(loader, "dataset", None) for loader in loaders]
        self._exhausted, self._resumed = False, resumed
        recording.begin_epoch(work, number)
        recording.begin_step()

    @_guarded
    def begin_batch(self, recording: LoopRecording, batch: Any = None) -> None:
        self._close_section(recording)
        if not recording.in_step and recording.out_of_steps():
            supervision.current.stop()
        if not recording.in_step and recording.in_epoch:  # The loader holds more than it claimed.
            recording.begin_step()
        self._in_batch, self._idle_ns = True, None
        if recording.loader.batch_size is None:
            recording.loader.batch_size = batch_length(batch)

    @_guarded
    def end_batch(self, recording: LoopRecording, *, updated: bool) -> None:
        """Count a batch, and end the step if the optimizer `updated` the model."""
        if not recording.in_step:
            return
        self._in_batch, self._idle_ns = not updated, None
        recording.add_batches(1)
        if not updated:
            return
        recording.end_step()
        if recording.batches == recording.loader.steps or recording.out_of_steps():
            recording.end_loop()
            self._idle_ns = recording.stopwatch.settle()
        else:
            recording.begin_step()

    @_guarded
    def end_epoch(self, recording: LoopRecording) -> None:
        self._close_epoch(recording)

    @_guarded
    def begin_section(self, recording: LoopRecording, name: str) -> None:
        """Begin a section, such as validation, unless it is running already."""
        if self._section and self._section[0] == name and not self._section_over:
            return
        self._close_section(recording)
        recording.stopwatch.step_aside()
        self._section, self._section_over = (name, recording.stopwatch.settle()), False
        self._idle_ns = self._idle_ns or self._section[1]

    @_guarded
    def end_section(self, recording: LoopRecording, *, lingering: bool = False) -> None:
        """End the section. A `lingering` one within a step lasts until training goes on."""
        self._section_over = True
        if not (lingering and recording.in_step):
            self._close_section(recording)

    def end(self, error: BaseException | None) -> None:
        recording = self.recording
        if recording is None or recording.ended:
            return
        hooks.listen(self._previous)
        with contextlib.suppress(Exception):
            recording.prepare_end(error)
            self._close_section(recording)
            if error is None:
                self._close_epoch(recording)
        recording.end(error)

    def _end_early(self, error: BaseException | None) -> None:
        """End the recording when the script ends before the framework says that training has."""
        if error is None and not supervision.current.stops:
            error = RuntimeError("training was left before its end")
        self.end(error)

    def fail(self, error: Exception) -> None:
        self.end(error)

    def begin_fetch(self, source: LoaderPass) -> None:
        recording = self.recording
        assert recording is not None
        recording.stopwatch.progress()
        dataset = getattr(source.loader, "dataset", None)
        trains = hooks.grad_enabled() and (
            self._in_batch or any(dataset is known for known in self._datasets)
        )
        self._timing = False
        if self._section and not self._section_over:
            return
        if trains:
            self._close_section(recording)
            self._timing = recording.in_step
            if self._timing:
                recording.stopwatch.begin_fetch()
        elif not self._in_batch or not hooks.grad_enabled():
            self.begin_section(VALIDATION)  # Its workers start before the framework's hook.

    def end_fetch(self, source: LoaderPass, batch: Any) -> None:
        recording = self.recording
        if recording is None or not self._timing:
            return
        recording.stopwatch.end_fetch()
        recording.saw_fetch = True
        if batch is hooks.EXHAUSTED:
            self._exhausted = True
        elif recording.loader.batch_size is None:
            recording.loader.batch_size = batch_length(batch)

    def begin_save(self) -> None:
        if self._section and not self._section_over:
            self._inner_save_ns = time.perf_counter_ns()
        else:
            self.begin_section(CHECKPOINT)

    def end_save(self) -> None:
        start_ns, self._inner_save_ns = self._inner_save_ns, None
        if start_ns is None:
            self.end_section()
        elif self.recording:
            self.recording.stopwatch.add_pause(
                CHECKPOINT, schema.PAUSE_ASIDE, start_ns, time.perf_counter_ns()
            )

    def _close_section(self, recording: LoopRecording) -> None:
        if self._section:
            (name, start_ns), self._section = self._section, None
            recording.stopwatch.settle()
            recording.stopwatch.add_pause(
                name, schema.PAUSE_SECTION, start_ns, time.perf_counter_ns()
            )

    def _close_epoch(self, recording: LoopRecording) -> None:
        if not recording.in_epoch:
            return
        if recording.in_step and recording.step_batches:
            recording.end_step(self._idle_ns, updated=False)
        end_ns = self._idle_ns or recording.stopwatch.settle()
        whole = recording.batches == recording.loader.steps or (
            self._exhausted and not self._resumed
        )
        if whole:
            recording.ran_out()
        recording.end_epoch(end_ns, short=not whole)
        self._idle_ns, self._in_batch = None, False
