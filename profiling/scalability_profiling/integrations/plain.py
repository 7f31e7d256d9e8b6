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
from scalability_profiling.integrations.asides import Asides, LoopVerdict, Spells, Visit
from scalability_profiling.integrations.hooks import Listener, Pass
from scalability_profiling.integrations.loop_recording import CHECKPOINT, VALIDATION, LoopRecording
from scalability_profiling.integrations.onlookers import Stopped
from scalability_profiling.launcher import initialised_distributed, rank_and_size
from scalability_profiling.recording import supervision
from scalability_profiling.recording.work import LoaderWork, inspect_loader
from scalability_profiling.shared import schema
from scalability_profiling.shared.announce import get_logger

#: After so many updates on a loader's first batch, the loader was only looked at.
MAX_UPDATES_OF_A_BATCH = 16
#: A script that imports `Recorder` may take so many trial steps before it makes one.
TRIAL_STEPS = 100

_log = get_logger()


class PlainLoop(Listener):
    def __init__(self, expects_recorder: Callable[[], bool] = lambda: False) -> None:
        self._supervisor = supervision.current
        self._expects_recorder = expects_recorder
        self._origin_ns = self._ready_ns = time.perf_counter_ns()
        self._pace: LoopRecording | None = None
        self._asides = Asides(self._step_aside, self._when_settled)
        #: The pass whose epoch is open, and those that feed its steps.
        self._main: Pass | None = None
        self._feeders: set[Pass] = set()
        self._first_batches = 0
        #: When the main pass ended. Its epoch stays open, since updates may follow.
        self._ended_ns: int | None = None
        self._whole = self._owes_update = self._replaying = False
        self._stray_ns: int | None = None
        self._step_ns = self._update_ns = self._save_ns = 0
        self._updates: Counter[int] = Counter()
        self._lead: int | None = None
        self._learned = self._other_fed = self._other_ran_out = self._taking_turns = False
        self._spells = Spells()

    def begin_fetch(self, source: Pass) -> None:
        pace = self._pace
        if pace is not None:
            pace.watch.progress()
        elif self._supervisor.options.hang_timeout_s and initialised_distributed():
            self._start()  # The first step can hang too.
        if pace is None or source not in self._feeders:
            if self._main and source.loader is self._main.loader and hooks.grad_enabled():
                self._stop_at_limit(between_epochs=not self._main.alive)
            self._asides.begin_fetch(source)
            return
        if self._asides:
            self._asides.training_fetch()
        if source is self._main and self._updates and not self._taking_turns:
            self._next_step(pace)
        pace.watch.begin_fetch()

    def end_fetch(self, source: Pass, batch: Any) -> None:
        pace = self._pace
        if pace is None or source not in self._feeders:
            self._asides.end_fetch(source, batch)
            return
        pace.watch.end_fetch()
        if source is not self._main:
            self._other_fed = True
            if batch is hooks.EXHAUSTED:
                self._other_ran_out = True
                self._feeders.discard(source)
        elif batch is hooks.EXHAUSTED:
            self._end_pass(pace)
        elif batch is not hooks.FAILED:
            pace.add_batches(1)

    def dropped(self, source: Pass) -> None:
        pace = self._pace
        # An exception drops an iterator just as a `break` does, and `__del__` cannot see it.
        with pace.watch.without_waiting() if pace else contextlib.nullcontext():
            if pace and source is self._main and self._ended_ns is None:
                # If other things came first, a variable kept the iterator after its loop.
                self._end_pass(pace, self._update_ns if self._asides else None)
            else:
                self._feeders.discard(source)
                self._asides.dropped(source)

    def made_optimizer(self) -> None:
        self._ready_ns = time.perf_counter_ns()
        self._asides.leave_visits()

    def set_mode(self, module: Any, training: bool) -> None:
        if training:
            self._asides.leave_visits()
            self._asides.end_evaluation()
        elif not self._spells.are_training and any(p.requires_grad for p in module.parameters()):
            self._asides.begin_evaluation()

    def begin_save(self) -> None:
        self._asides.interrupt_evaluation()
        self._save_ns = self._step_aside()

    def end_save(self) -> None:
        if self._pace:
            self._add_section(CHECKPOINT, self._save_ns, time.perf_counter_ns())

    def backward(self) -> None:
        self.before_update()
        self._learned = True
        self._asides.backward()

    def before_update(self) -> None:
        if self._supervisor.stops:
            self._supervisor.stop()
        if self._pace and self._ended_ns is not None and not self._awaits_update(self._pace):
            self._stop_at_limit(between_epochs=True)

    def updated(self, optimizer: int) -> None:
        pace = self._pace or self._start()
        self._learned = self._other_ran_out = False
        fed = self._main is not None and self._ended_ns is None and not self._replaying
        verdict = LoopVerdict([], [], [])
        if self._asides:
            verdict = self._asides.judge(updated=True, fed=fed and bool(pace.step_batches))
            self._add_validations(pace, verdict)
        feeders = [v for v in verdict.feeders if v.source.alive or v.source.exhausted]
        if feeders and (not fed or any(self._restarts(visit) for visit in feeders)):
            self._begin_epoch(pace, feeders, optimizer)
        elif fed:
            self._update_in_pass(pace, verdict.feeders, optimizer)
        elif self._is_lead(optimizer):
            self._update_without_pass(pace, verdict.feeders)
        last = pace.batches == pace.loader.steps  # No fetch may follow to mark the end.
        self._update_ns = pace.watch.settle() if last else time.perf_counter_ns()
        if pace.steps == TRIAL_STEPS or pace.epochs == 1:
            pace.release()

    def end(self, error: BaseException | None) -> None:
        pace = self._pace
        if pace is None or pace.ended:
            return
        hooks.listen(Stopped())
        try:
            pace.prepare_end(error)
            self._add_validations(pace, self._asides.judge(updated=False, fed=False))
            if error is None or self._ended_ns is not None or isinstance(error, SystemExit):
                self._end_epoch(pace)
        finally:
            pace.end(error)

    def fail(self, error: Exception) -> None:
        if self._pace:
            self._pace.end(error)

    def withdraw(self) -> None:
        """The script records itself."""
        if self._pace:
            self._pace.discard()

    def _start(self) -> LoopRecording:
        start_ns = time.perf_counter_ns()
        self._pace = pace = LoopRecording(supervision.settings_for(), self._origin_ns, held=True)
        self._supervisor.endings.append(self.end)
        pace.watch.add_pause("start", schema.PAUSE_RECORDER, start_ns, time.perf_counter_ns())
        if not self._expects_recorder():
            pace.release()
        return pace

    def _step_aside(self) -> int:
        if self._pace is None:
            return time.perf_counter_ns()
        self._pace.watch.step_aside()
        return self._pace.watch.settle()

    def _when_settled(self, report: Callable[[int], None]) -> None:
        if self._pace is None:
            report(time.perf_counter_ns())
        else:
            self._pace.watch.when_settled(report)

    def _add_section(self, name: str, start_ns: int, end_ns: int) -> None:
        assert self._pace is not None
        self._pace.watch.add_pause(name, schema.PAUSE_SECTION, start_ns, end_ns)
        self._ready_ns = max(self._ready_ns, end_ns)

    def _add_validations(self, pace: LoopRecording, verdict: LoopVerdict) -> None:
        for span in verdict.validations:
            self._add_section(VALIDATION, *span)
        if not verdict.bare:
            return
        if pace.loop is None:  # Before training, evaluation mode may have covered any set-up.
            self._ready_ns = max(self._ready_ns, verdict.bare[-1][1])
            return
        ended = self._ended_ns is not None
        # In an epoch's first step, the pass before it still counts as the main one.
        if not ended or any(visit.start_ns < verdict.bare[-1][0] for visit in verdict.feeders):
            if note := self._spells.add(pace.epochs + ended, pace.steps):
                pace.note(note)
            if self._spells.are_training:
                return
        for span in verdict.bare:
            self._add_section(VALIDATION, *span)

    def _restarts(self, visit: Visit) -> bool:
        return self._main is not None and visit.source.loader is self._main.loader

    def _is_lead(self, optimizer: int) -> bool:
        """One optimizer marks the steps. Another takes over if it runs twice as often."""
        self._updates[optimizer] += 1
        if self._lead is None or self._updates[optimizer] > 1:
            self._lead = optimizer
        if optimizer == self._lead:
            self._updates.clear()
        return optimizer == self._lead

    def _begin_epoch(self, pace: LoopRecording, feeders: list[Visit], optimizer: int) -> None:
        if self._replaying:  # What looked like a cached epoch was work between two real ones.
            pace.end_loop()
            pace.forget_epoch()
        self._end_epoch(pace)
        self._stop_at_limit(between_epochs=False)
        works = {visit: inspect_loader(visit.source.loader) for visit in feeders}
        main = max(feeders, key=lambda visit: works[visit].steps or 0)
        work = works[main]
        work.batch_size = work.batch_size or main.batch_size
        if work.steps is None and not pace.epochs:
            self._warn_of_no_epochs("loader has no length. If it never runs out")
        start_ns = min(visit.start_ns for visit in feeders)
        pace.begin_epoch(work, start_ns=start_ns)
        pace.begin_step(start_ns)
        self._add_fetches(pace, feeders)
        pace.add_batches(main.batches)
        self._main, self._first_batches = main.source, main.batches
        self._feeders = {visit.source for visit in feeders}
        self._lead, self._updates, self._other_fed = optimizer, Counter([optimizer]), False
        if main.source.exhausted:
            self._end_pass(pace)

    def _add_fetches(self, pace: LoopRecording, visits: list[Visit]) -> None:
        for visit in visits:
            pace.watch.add_fetch(visit.fetch_ns)
            pace.saw_fetch = True

    def _update_in_pass(self, pace: LoopRecording, others: list[Visit], optimizer: int) -> None:
        self._add_fetches(pace, others)
        self._feeders.update(visit.source for visit in others if visit.source.alive)
        if self._taking_turns:
            if self._is_lead(optimizer):
                self._next_step(pace)
            return
        self._updates[optimizer] += 1
        repeats, other_fed = self._updates[optimizer], self._other_fed or bool(others)
        self._other_fed = False
        if repeats > 1 and other_fed:  # Loaders take turns, so no pass over one is an epoch.
            pace.irregular = self._taking_turns = True
            self._next_step(pace, self._update_ns)
            self._next_step(pace)
        elif repeats >= MAX_UPDATES_OF_A_BATCH and not pace.steps and pace.batches == 1:
            pace.end_loop()
            pace.forget_epoch()
            pace.steps, pace.saw_fetch, pace.irregular = repeats - 1, False, True
            self._main, self._feeders, self._ready_ns = None, set(), self._update_ns
            self._update_without_pass(pace, [])

    def _update_without_pass(self, pace: LoopRecording, visits: list[Visit]) -> None:
        if self._ended_ns is not None:
            self._update_after_pass(pace, self._ended_ns)
            return
        if pace.loop is None:
            loader = inspect_loader(visits[0].source.loader) if visits else LoaderWork()
            pace.begin_loop(LoaderWork(batch_size=loader.batch_size))
            pace.begin_step(min([self._ready_ns, *(visit.start_ns for visit in visits)]))
        if pace.steps == TRIAL_STEPS and not self._replaying:
            self._warn_of_no_epochs("steps come from no pass over a DataLoader. If that stays so")
        self._add_fetches(pace, visits)
        pace.add_batches(sum(visit.batches for visit in visits))
        self._next_step(pace)

    def _awaits_update(self, pace: LoopRecording) -> bool:
        """Gradients are left over, or a prefetcher still holds batches."""
        assert self._main is not None
        return self._owes_update or (self._main.exhausted and (pace.steps_left or 0) > 0)

    def _update_after_pass(self, pace: LoopRecording, ended_ns: int) -> None:
        if self._owes_update:
            self._owes_update, self._ended_ns = False, pace.watch.settle()
            pace.steps += 1
        elif self._awaits_update(pace):
            pace.begin_step(ended_ns)
            pace.end_step()
            self._ended_ns = pace.watch.settle()
        elif self._stray_ns is None:
            self._stray_ns = pace.watch.settle()
        else:  # Updates go on without fetches, as from the copies that itertools.cycle keeps.
            stray_ns, self._stray_ns, work = self._stray_ns, None, pace.loader
            pace.irregular |= not self._whole
            self._end_epoch(pace)
            self._replaying = True
            size = pace.batches_per_step
            work = replace(work, steps=work.steps and -(-work.steps // size) * size)
            pace.begin_epoch(work, start_ns=ended_ns)
            pace.begin_step(ended_ns)
            pace.end_step(stray_ns)
            pace.begin_step(stray_ns)
            self._next_step(pace)

    def _next_step(self, pace: LoopRecording, at_ns: int | None = None) -> None:
        pace.end_step(at_ns)
        self._updates.clear()
        stop = pace.out_of_steps()
        if self._replaying and (pace.steps_left or 0) <= 0:
            work = pace.loader
            pace.end_epoch(pace.watch.settle(), short=False)
            stop = stop or self._supervisor.out_of_epochs(pace.epochs)
            pace.begin_epoch(work)
        self._step_ns = pace.watch.settle() if stop else time.perf_counter_ns()
        if stop:
            self._supervisor.stop()
        pace.begin_step(at_ns)

    def _end_pass(self, pace: LoopRecording, at_ns: int | None = None) -> None:
        """The main pass ran out, or was left."""
        assert self._main is not None
        exhausted, worked = self._main.exhausted, bool(self._updates)
        self._whole = exhausted or self._other_ran_out or pace.batches == pace.loader.steps
        self._owes_update = not worked and bool(pace.step_batches) and (exhausted or self._learned)
        if pace.in_step and (worked or (self._owes_update and self._whole)):
            pace.end_step(at_ns, updated=worked)
        elif not exhausted:  # The batch that it fetched last was not used.
            pace.batches -= pace.step_batches
            self._whole = self._other_ran_out or pace.batches == pace.loader.steps
            at_ns = at_ns and self._step_ns
            if pace.in_step and self._step_ns and not at_ns:
                pace.watch.write_off_step(self._step_ns)
        if self._whole:
            pace.ran_out()
        pace.end_loop()
        self._ended_ns = at_ns or time.perf_counter_ns()
        if not at_ns:
            pace.watch.when_settled(self._postpone_end)
        self._feeders, self._updates = set(), Counter()

    def _postpone_end(self, idle_ns: int) -> None:
        """The pass that the host has ended lasted until the device had caught up."""
        if self._ended_ns is not None:
            self._ended_ns = max(self._ended_ns, idle_ns)

    def _end_epoch(self, pace: LoopRecording) -> None:
        if self._main is None or self._replaying:
            pace.end_epoch(self._step_ns, short=True)
        else:
            if self._ended_ns is None:  # The script holds on to an iterator that it has left.
                self._end_pass(pace, self._update_ns)
            assert self._ended_ns is not None
            # A resumed job passes over batches in what looks like its first step.
            resumed = self._first_batches > 2 * pace.batches_per_step and (pace.steps_left or 0) > 0
            pace.end_epoch(self._stray_ns or self._ended_ns, short=resumed or not self._whole)
        self._main = self._ended_ns = self._stray_ns = None
        self._feeders, self._replaying, self._owes_update = set(), False, False

    def _stop_at_limit(self, *, between_epochs: bool) -> None:
        pace = self._pace
        if pace and (
            pace.out_of_steps() or self._supervisor.out_of_epochs(pace.epochs + between_epochs)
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
