"""Find the epochs and steps of a plain PyTorch loop.

An epoch is a pass over the loader that feeds the updates. A step runs from one of its fetches to
the first after an update, so accumulated batches and several optimizers make one step. Without a
loader, a step runs from update to update. No decision depends on a clock, so all ranks agree.
"""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from scalability_profiling.integrations import hooks
from scalability_profiling.integrations.hooks import Listener, LoaderPass
from scalability_profiling.integrations.limits import StopRepeater
from scalability_profiling.integrations.loop_recording import LoopRecording
from scalability_profiling.integrations.other_work import OtherWork
from scalability_profiling.integrations.validation import (
    LoaderUse,
    LoopVerdict,
)
from scalability_profiling.launcher import initialised_distributed, rank_and_size
from scalability_profiling.recording import supervision
from scalability_profiling.recording.work import LoaderWork, inspect_loader
from scalability_profiling.shared import schema
from scalability_profiling.shared.announce import get_logger

#: If so many updates follow a loader's first batch, the script is not training from that loader.
MAX_UPDATES_OF_A_BATCH = 16
#: A script that imports `Recorder` may take so many trial steps before it makes one.
TRIAL_STEPS = 100

_log = get_logger()


class PlainLoop(Listener):
    """Records a training loop from torch's events alone.

    While `expects_recorder` is true at the start, the trial steps are kept out of the spool, so
    that they can be discarded if the script goes on to record itself.
    """

    def __init__(self, expects_recorder: Callable[[], bool]) -> None:
        self._supervisor = supervision.current
        self._expects_recorder = expects_recorder
        self._origin_ns = time.perf_counter_ns()
        self._recording: LoopRecording | None = None
        self._other_work = OtherWork(self._origin_ns)
        self._detector = self._other_work.detector
        #: The pass whose epoch is open, and those that feed its steps.
        self._main: LoaderPass | None = None
        self._feeders: set[LoaderPass] = set()
        #: How many batches the main pass had given by the epoch's first update.
        self._first_batches = 0
        #: When the main pass ended. Its epoch stays open, since updates may follow.
        self._ended_ns: int | None = None
        #: Whether that pass covered its epoch, and whether its last batches still await an update.
        self._whole = self._owes_update = False
        #: When the first update came that the ended pass does not account for.
        self._stray_ns: int | None = None
        #: Whether the open epoch's batches are copies of an earlier pass's, and so are not fetched.
        self._replaying = False
        #: When the running step began, and when the latest update ended.
        self._step_ns = self._update_ns = 0
        #: The backward passes since the latest update.
        self._backward_passes = 0
        #: Each optimizer's updates in the running step.
        self._updates: Counter[int] = Counter()
        #: The optimizer whose updates mark the steps where fetches cannot.
        self._lead: int | None = None
        #: Whether a feeder besides the main pass was read, or ran out, since the latest update.
        self._other_fed = self._other_ran_out = False
        #: Whether several loaders feed the updates in turn, so that fetches do not mark the steps.
        self._taking_turns = False

    def begin_fetch(self, source: LoaderPass) -> None:
        recording = self._recording
        if recording is not None:
            recording.stopwatch.progress()
        elif self._supervisor.options.hang_timeout_s and initialised_distributed():
            self._start()  # The first step can hang too.
        if recording is None or source not in self._feeders:
            if self._main and source.loader is self._main.loader and hooks.grad_enabled():
                self._stop_at_limit(between_epochs=not self._main.alive)
            self._detector.begin_fetch(source)
            return
        if self._detector:
            self._detector.training_fetch()
        if source is self._main and self._updates and not self._taking_turns:
            self._next_step(recording)
        recording.stopwatch.begin_fetch()

    def end_fetch(self, source: LoaderPass, batch: Any) -> None:
        recording = self._recording
        if recording is None or source not in self._feeders:
            self._detector.end_fetch(source, batch)
            return
        recording.stopwatch.end_fetch()
        if source is not self._main:
            self._other_fed = True
            if batch is hooks.EXHAUSTED:
                self._other_ran_out = True
                self._feeders.discard(source)
        elif batch is hooks.EXHAUSTED:
            self._end_pass(recording)
        elif batch is not hooks.FAILED:
            recording.add_batches(1)

    def dropped(self, source: LoaderPass) -> None:
        recording = self._recording
        # An exception drops an iterator just as a `break` does, and `__del__` cannot see it.
        with recording.stopwatch.without_waiting() if recording else contextlib.nullcontext():
            if recording and source is self._main and self._ended_ns is None:
                # If other things came first, a variable kept the iterator after its loop.
                self._end_pass(recording, self._update_ns if self._detector else None)
            else:
                self._feeders.discard(source)
                self._detector.dropped(source)

    def made_optimizer(self) -> None:
        self._other_work.ready_ns = time.perf_counter_ns()
        self._detector.leave_passes()

    def set_mode(self, module: Any, training: bool) -> None:
        self._other_work.set_mode(module, training)

    def begin_save(self) -> None:
        self._other_work.begin_save()

    def end_save(self) -> None:
        self._other_work.end_save()

    def backward(self) -> None:
        self.before_update()
        self._backward_passes += 1
        self._detector.backward()

    def before_update(self) -> None:
        if self._supervisor.stops:
            self._supervisor.stop()
        if (
            self._recording
            and self._ended_ns is not None
            and not self._awaits_update(self._recording)
        ):
            self._stop_at_limit(between_epochs=True)

    def updated(self, optimizer: int) -> None:
        recording = self._recording or self._start()
        self._other_ran_out = False
        if self._backward_passes and recording.steps <= 1:  # An epoch's last update may be short.
            # Optimizers that take turns, as in a GAN, go over the same batch again.
            is_alone = self._lead in (None, optimizer)
            recording.backward_passes = self._backward_passes if is_alone else None
        self._backward_passes = 0
        fed = self._main is not None and self._ended_ns is None and not self._replaying
        verdict = LoopVerdict([], [], [])
        if self._detector:
            verdict = self._detector.classify(
                updated=True, fed=fed and bool(recording.step_batches)
            )
            self._add_validations(recording, verdict)
        feeders = [use for use in verdict.feeders if use.source.alive or use.source.exhausted]
        if feeders and (not fed or any(self._restarts(use) for use in feeders)):
            self._begin_epoch(recording, feeders, optimizer)
        elif fed:
            self._update_in_pass(recording, verdict.feeders, optimizer)
        elif self._is_lead(optimizer):
            self._update_without_pass(recording, verdict.feeders)
        last = recording.batches == recording.loader.steps  # No fetch may follow to mark the end.
        self._update_ns = recording.stopwatch.settle() if last else time.perf_counter_ns()
        if recording.steps == TRIAL_STEPS or recording.epochs == 1:
            recording.release()

    def end(self, error: BaseException | None) -> None:
        """Close what is open and end the recording, as failed if `error` says so."""
        recording = self._recording
        if recording is None or recording.ended:
            return
        hooks.listen(StopRepeater())
        try:
            recording.prepare_end(error)
            self._add_validations(recording, self._detector.classify(updated=False, fed=False))
            if error is None or self._ended_ns is not None or isinstance(error, SystemExit):
                self._end_epoch(recording)
        finally:
            recording.end(error)

    def fail(self, error: Exception) -> None:
        if self._recording:
            self._recording.end(error)

    def withdraw(self) -> None:
        """Discard the recording, because the script records itself."""
        if self._recording:
            self._recording.discard()

    def _start(self) -> LoopRecording:
        start_ns = time.perf_counter_ns()
        recording = LoopRecording(supervision.settings_for(), self._origin_ns, held=True)
        self._recording = self._other_work.recording = recording
        self._supervisor.endings.append(self.end)
        recording.stopwatch.add_pause(
            "start", schema.PAUSE_RECORDER, start_ns, time.perf_counter_ns()
        )
        if not self._expects_recorder():
            recording.release()
        return recording

    def _add_validations(self, recording: LoopRecording, verdict: LoopVerdict) -> None:
        self._other_work.add_validations(recording, verdict, has_ended=self._ended_ns is not None)

    def _restarts(self, use: LoaderUse) -> bool:
        """Return whether this is a new pass over the main loader."""
        return self._main is not None and use.source.loader is self._main.loader

    def _is_lead(self, optimizer: int) -> bool:
        """Count an update, and return whether its optimizer is the one that marks the steps.

        Another optimizer takes over if it runs twice between two updates of that one.
        """
        self._updates[optimizer] += 1
        if self._lead is None or self._updates[optimizer] > 1:
            self._lead = optimizer
        if optimizer == self._lead:
            self._updates.clear()
        return optimizer == self._lead

    def _begin_epoch(
        self, recording: LoopRecording, feeders: list[LoaderUse], optimizer: int
    ) -> None:
        """End the open epoch and begin another, whose main pass is the longest of `feeders`."""
        if self._replaying:  # What looked like a cached epoch was work between two real ones.
            recording.end_loop()
            recording.forget_epoch()
        self._end_epoch(recording)
        self._stop_at_limit(between_epochs=False)
        works = {use: inspect_loader(use.source.loader) for use in feeders}
        main = max(feeders, key=lambda use: works[use].steps or 0)
        work = works[main]
        work.batch_size = work.batch_size or main.batch_size
        work.fingerprint = main.fingerprint
        if work.steps is None and not recording.epochs:
            self._warn_of_no_epochs("loader has no length. If it never runs out")
        start_ns = min(use.start_ns for use in feeders)
        recording.begin_epoch(work, start_ns=start_ns)
        recording.begin_step(start_ns)
        self._add_fetches(recording, feeders)
        recording.add_batches(main.batches)
        self._main, self._first_batches = main.source, main.batches
        self._feeders = {use.source for use in feeders}
        self._lead, self._updates, self._other_fed = optimizer, Counter([optimizer]), False
        if main.source.exhausted:
            self._end_pass(recording)

    def _add_fetches(self, recording: LoopRecording, uses: list[LoaderUse]) -> None:
        for use in uses:
            recording.stopwatch.add_fetch(use.fetch_ns)
            recording.saw_fetch = True

    def _update_in_pass(
        self, recording: LoopRecording, others: list[LoaderUse], optimizer: int
    ) -> None:
        """Handle an update that comes while the main pass is running."""
        self._add_fetches(recording, others)
        self._feeders.update(use.source for use in others if use.source.alive)
        if self._taking_turns:
            if self._is_lead(optimizer):
                self._next_step(recording)
            return
        self._updates[optimizer] += 1
        repeats, other_fed = self._updates[optimizer], self._other_fed or bool(others)
        self._other_fed = False
        if repeats > 1 and other_fed:  # Loaders take turns, so no pass over one is an epoch.
            recording.irregular = self._taking_turns = True
            self._next_step(recording, self._update_ns)
            self._next_step(recording)
        elif repeats >= MAX_UPDATES_OF_A_BATCH and not recording.steps and recording.batches == 1:
            recording.end_loop()
            recording.forget_epoch()
            recording.steps, recording.saw_fetch, recording.irregular = repeats - 1, False, True
            self._main, self._feeders = None, set()
            self._other_work.ready_ns = self._update_ns
            self._update_without_pass(recording, [])

    def _update_without_pass(self, recording: LoopRecording, uses: list[LoaderUse]) -> None:
        """Handle an update that no running pass feeds."""
        if self._ended_ns is not None:
            self._update_after_pass(recording, self._ended_ns)
            return
        if recording.loop is None:
            loader = inspect_loader(uses[0].source.loader) if uses else LoaderWork()
            recording.begin_loop(LoaderWork(batch_size=loader.batch_size, replicas=loader.replicas))
            recording.begin_step(min([self._other_work.ready_ns, *(use.start_ns for use in uses)]))
        if recording.steps == TRIAL_STEPS and not self._replaying:
            self._warn_of_no_epochs("steps come from no pass over a DataLoader. If that stays so")
        self._add_fetches(recording, uses)
        recording.add_batches(sum(use.batches for use in uses))
        self._next_step(recording)

    def _awaits_update(self, recording: LoopRecording) -> bool:
        """Return whether gradients are left over, or a prefetcher still holds batches."""
        assert self._main is not None
        return self._owes_update or (self._main.exhausted and (recording.steps_left or 0) > 0)

    def _update_after_pass(self, recording: LoopRecording, ended_ns: int) -> None:
        """Handle an update that comes after the main pass has ended."""
        if self._owes_update:
            self._owes_update, self._ended_ns = False, recording.stopwatch.settle()
            recording.steps += 1
        elif self._awaits_update(recording):
            recording.begin_step(ended_ns)
            recording.end_step()
            self._ended_ns = recording.stopwatch.settle()
        elif self._stray_ns is None:
            self._stray_ns = recording.stopwatch.settle()
        else:  # Updates go on without fetches, as from the copies that itertools.cycle keeps.
            stray_ns, self._stray_ns, work = self._stray_ns, None, recording.loader
            recording.irregular |= not self._whole
            self._end_epoch(recording)
            self._replaying = True
            size = recording.batches_per_step
            work = replace(work, steps=work.steps and -(-work.steps // size) * size)
            recording.begin_epoch(work, start_ns=ended_ns)
            recording.begin_step(ended_ns)
            recording.end_step(stray_ns)
            recording.begin_step(stray_ns)
            self._next_step(recording)

    def _next_step(self, recording: LoopRecording, at_ns: int | None = None) -> None:
        """End the running step and begin the next, unless a limit stops the script."""
        recording.end_step(at_ns)
        self._updates.clear()
        stop = recording.out_of_steps()
        if self._replaying and (recording.steps_left or 0) <= 0:
            work = recording.loader
            recording.end_epoch(recording.stopwatch.settle(), short=False)
            stop = stop or self._supervisor.out_of_epochs(recording.epochs)
            recording.begin_epoch(work)
        self._step_ns = recording.stopwatch.settle() if stop else time.perf_counter_ns()
        if stop:
            self._supervisor.stop()
        recording.begin_step(at_ns)

    def _end_pass(self, recording: LoopRecording, at_ns: int | None = None) -> None:
        """End the main pass, which ran out or was left. Its epoch stays open."""
        assert self._main is not None
        exhausted, worked = self._main.exhausted, bool(self._updates)
        self._whole = (
            exhausted or self._other_ran_out or recording.batches == recording.loader.steps
        )
        self._owes_update = (
            not worked and bool(recording.step_batches) and (exhausted or self._backward_passes > 0)
        )
        if recording.in_step and (worked or (self._owes_update and self._whole)):
            recording.end_step(at_ns, updated=worked)
        elif not exhausted:  # The batch that it fetched last was not used.
            recording.batches -= recording.step_batches
            self._whole = self._other_ran_out or recording.batches == recording.loader.steps
            at_ns = at_ns and self._step_ns
            if recording.in_step and self._step_ns and not at_ns:
                recording.stopwatch.write_off_step(self._step_ns)
        if self._whole:
            recording.ran_out()
        recording.end_loop()
        self._ended_ns = at_ns or time.perf_counter_ns()
        if not at_ns:
            recording.stopwatch.when_settled(self._postpone_end)
        self._feeders, self._updates = set(), Counter()

    def _postpone_end(self, idle_ns: int) -> None:
        """Move the end of the pass to when the device had caught up with the host."""
        if self._ended_ns is not None:
            self._ended_ns = max(self._ended_ns, idle_ns)

    def _end_epoch(self, recording: LoopRecording) -> None:
        if self._main is None or self._replaying:
            recording.end_epoch(self._step_ns, short=True)
        else:
            if self._ended_ns is None:  # The script holds on to an iterator that it has left.
                self._end_pass(recording, self._update_ns)
            assert self._ended_ns is not None
            # A resumed job passes over batches in what looks like its first step.
            resumed = (
                self._first_batches > 2 * recording.batches_per_step
                and (recording.steps_left or 0) > 0
            )
            recording.end_epoch(self._stray_ns or self._ended_ns, short=resumed or not self._whole)
        self._main = self._ended_ns = self._stray_ns = None
        self._feeders, self._replaying, self._owes_update = set(), False, False

    def _stop_at_limit(self, *, between_epochs: bool) -> None:
        """Stop the script if it is at a limit. With `between_epochs`, the open epoch counts."""
        recording = self._recording
        if recording and (
            recording.out_of_steps()
            or self._supervisor.out_of_epochs(
                recording.epochs + 1 if between_epochs else recording.epochs
            )
        ):
            self._supervisor.stop()

    def _warn_of_no_epochs(self, condition: str) -> None:
        options = self._supervisor.options
        if options.max_epochs and not options.max_steps and rank_and_size()[0] == 0:
            _log.warning(
                "scalability: the training's %s, --max-epochs may never end the job. Add "
                "--max-steps.",
                condition,
            )
