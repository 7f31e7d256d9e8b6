"""Time what a plain loop does besides training: its validations and its checkpoints."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from scalability_profiling.integrations.loop_recording import CHECKPOINT, VALIDATION, LoopRecording
from scalability_profiling.integrations.validation import (
    EvalIntervals,
    LoopVerdict,
    ValidationDetector,
)
from scalability_profiling.shared import schema


class OtherWork:
    """Adds validations and checkpoints to a recording as sections, once there is a recording."""

    def __init__(self, origin_ns: int) -> None:
        self.recording: LoopRecording | None = None
        #: When the latest set-up or section ended. A step that no fetch opens begins there.
        self.ready_ns = origin_ns
        self.detector = ValidationDetector(self._begin, self._when_settled)
        self._eval_intervals = EvalIntervals()
        self._save_ns = 0

    def set_mode(self, module: Any, training: bool) -> None:
        """Note a call of a module's `train` or `eval`. A frozen module's `eval` means nothing."""
        if training:
            self.detector.leave_passes()
            self.detector.end_evaluation()
        elif not self._eval_intervals.are_training and any(
            p.requires_grad for p in module.parameters()
        ):
            self.detector.begin_evaluation()

    def begin_save(self) -> None:
        self.detector.interrupt_evaluation()
        self._save_ns = self._begin()

    def end_save(self) -> None:
        if self.recording:
            self._add(self.recording, CHECKPOINT, self._save_ns, time.perf_counter_ns())

    def add_validations(
        self, recording: LoopRecording, verdict: LoopVerdict, *, has_ended: bool
    ) -> None:
        """Record a verdict's validations. `has_ended` says that the open epoch's pass is over."""
        for span in verdict.validations:
            self._add(recording, VALIDATION, *span)
        if not verdict.eval_only:
            return
        if recording.loop is None:  # Before training, evaluation mode may have covered any set-up.
            self.ready_ns = max(self.ready_ns, verdict.eval_only[-1][1])
            return
        # In an epoch's first step, the pass before it still counts as the main one.
        if not has_ended or any(use.start_ns < verdict.eval_only[-1][0] for use in verdict.feeders):
            epoch = recording.epochs + 1 if has_ended else recording.epochs
            if note := self._eval_intervals.add(epoch, recording.steps):
                recording.note(note)
            if self._eval_intervals.are_training:
                return
        for span in verdict.eval_only:
            self._add(recording, VALIDATION, *span)

    def _begin(self) -> int:
        """Close the profiler window, and return the time with the device idle."""
        if self.recording is None:
            return time.perf_counter_ns()
        self.recording.stopwatch.step_aside()
        return self.recording.stopwatch.settle()

    def _when_settled(self, report: Callable[[int], None]) -> None:
        if self.recording is None:
            report(time.perf_counter_ns())
        else:
            self.recording.stopwatch.when_settled(report)

    def _add(self, recording: LoopRecording, name: str, start_ns: int, end_ns: int) -> None:
        recording.stopwatch.add_pause(name, schema.PAUSE_SECTION, start_ns, end_ns)
        self.ready_ns = max(self.ready_ns, end_ns)
