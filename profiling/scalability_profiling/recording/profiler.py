"""Run torch.profiler over a few steps."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scalability_profiling.collectives.calls import Call
from scalability_profiling.device import cuda, cupti
from scalability_profiling.device.timeline import DeviceTimeline
from scalability_profiling.recording.collective_log import CollectiveLog
from scalability_profiling.recording.guard import guarded
from scalability_profiling.shared.spool import unreduced
from scalability_profiling.shared.spool.writer import SpoolWriter
from scalability_profiling.shared.trace import CALL_MARK, LEAD_MARK, SECTION_MARK, STEP_MARK
from scalability_profiling.shared.trace.window import TracedWindow

#: Further collectives of a window are not timed by their kernels, to bound the spool's size.
MAX_MARKED_CALLS = 20_000
_REDUCED_LATER = "its trace is reduced once the job has ended"


def foreign_profiler_running() -> bool:
    """Return whether the script is running a profiler of its own.

    Only one profiler can be active in a process, and starting another cancels it.
    """
    torch = sys.modules["torch"]
    if torch.autograd._profiler_enabled():
        return True
    # A scheduled profiler in its warm-up phase is prepared but not enabled.
    return any(
        getattr(profiler, "entered", False) and profiler.kineto_results is None
        for profiler in cupti.instances(torch.autograd.profiler.profile)
    )


class Capture:
    """One running profiler. It calls `on_foreign_start` just before the user starts another."""

    def __init__(
        self,
        *,
        first_step: int,
        lead: int,
        steps: int,
        timeline: DeviceTimeline | None,
        collectives: CollectiveLog | None,
        keep: bool,
        on_foreign_start: Callable[[], None],
    ) -> None:
        self._torch = torch = sys.modules["torch"]
        self._first_step = first_step + lead
        self._wanted_steps = steps
        self._collectives = collectives
        self._keep = keep
        #: The timeline of the device that is profiled. None on a CPU.
        self.timeline = timeline
        #: Complete steps after the lead.
        self.steps = -lead
        #: The trace may lack the kernels of its last steps.
        self._cut_short = False
        #: CUPTI was not torn down, since that makes the next CUDA call wait for the device.
        self._left_attached = False
        #: Each marked call, with the `perf_counter_ns` reading at its mark.
        self._calls: list[tuple[Call, int]] = []
        self._open_step: Any = None
        self._undo = contextlib.ExitStack()
        kinds = torch.profiler.ProfilerActivity
        self._profiler = torch.profiler.profile(
            activities=[kinds.CPU, kinds.CUDA] if timeline else [kinds.CPU],
            record_shapes=keep,  # They give the sizes of collectives.
        )
        # Level 6 keeps Kineto from printing two lines on every rank.
        level = os.environ.get("KINETO_LOG_LEVEL", "6")
        with cupti.variable_set("KINETO_LOG_LEVEL", level), self._on_own_device():
            self._profiler.start()
        module = torch.autograd.profiler
        for owner, method in (
            (module.profile, "_prepare_trace"),
            (module.emit_nvtx, "__enter__"),
            (module.emit_itt, "__enter__"),
        ):
            self._call_before(owner, method, on_foreign_start)
        if timeline and collectives:
            collectives.on_call = self._mark_call
            self._undo.callback(setattr, collectives, "on_call", None)

    @property
    def is_full(self) -> bool:
        """Whether the wanted steps are done, or the profiler has no room for more GPU events."""
        return self.steps >= self._wanted_steps or (
            self.timeline is not None and self.steps > 0 and cupti.ran_out_of_buffers()
        )

    def begin_step(self) -> None:
        name = LEAD_MARK if self.steps < 0 else f"{STEP_MARK}#{self._first_step + self.steps}"
        self._open_step = self._torch.profiler.record_function(name)
        self._open_step.__enter__()

    def end_step(self, *, complete: bool) -> None:
        if complete:
            self.steps += 1
        mark, self._open_step = self._open_step, None
        if mark is not None:
            mark.__exit__(None, None, None)

    def section(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context that marks a section in the trace."""
        mark: contextlib.AbstractContextManager[Any] = self._torch.profiler.record_function(
            SECTION_MARK
        )
        return mark

    def stop(self, *, another_follows: bool = False) -> None:
        """Stop profiling. If `another_follows`, CUPTI stays attached: a teardown would race it."""
        self._undo.close()
        self.end_step(complete=False)
        if self.timeline is None:
            self._profiler.stop()
            return
        may_wait = self.timeline.may_wait
        self._cut_short = cupti.ran_out_of_buffers() or not may_wait
        if not may_wait:
            self._profiler.profiler.use_device = None  # Or torch would synchronise the device.
        with cupti.stopping(tear_down=may_wait and not another_follows), self._on_own_device():
            self._profiler.stop()
        self._left_attached = not may_wait

    def detach(self) -> None:
        """Tear CUPTI down if `stop` could not. Only the end of a profile does, so take one."""
        if self._left_attached and self.timeline and self.timeline.may_wait:
            self._left_attached = False
            if not foreign_profiler_running():
                kinds = self._torch.profiler.ProfilerActivity
                empty = self._torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA])
                with cupti.stopping(tear_down=True), self._on_own_device(), empty:
                    pass

    def reduce(self, spool: SpoolWriter, *, window: int) -> None:
        """Write what the trace shows to the spool, or else the reason why it shows nothing."""
        calls = self._collectives.describe_marked(self._calls) if self._collectives else []
        traced = TracedWindow(
            window, self._first_step, self.steps, self.timeline is not None, self._cut_short, calls
        )
        with tempfile.TemporaryDirectory(prefix="scalability-") as folder:
            path = Path(folder, "trace.json")
            self._profiler.export_chrome_trace(str(path))
            if unreduced.can_reduce_here():
                _reduce(path, traced, spool)
            elif spool.path:
                unreduced.leave_for_later(spool.path, path, traced)
                spool.describe(has_unreduced_trace=True, profile_reason=_REDUCED_LATER)
            if self._keep:
                with guarded(spool, "Keeping the trace"):
                    spool.keep_trace(path)

    def _mark_call(self, call: Call) -> None:
        """Leave a mark in the trace, by which the call's kernel is found."""
        if call.group.on_device and len(self._calls) < MAX_MARKED_CALLS:
            with self._torch.profiler.record_function(f"{CALL_MARK}#{len(self._calls)}"):
                self._calls.append((call, time.perf_counter_ns()))

    def _on_own_device(self) -> contextlib.AbstractContextManager[Any]:
        if self.timeline is None:
            return contextlib.nullcontext()
        return cuda.made_current(self.timeline.devices[0])

    def _call_before(self, owner: type, method: str, callback: Callable[[], None]) -> None:
        """Patch a method to call `callback` first, until the capture stops."""
        original = getattr(owner, method, None)
        if original is None:
            return

        @functools.wraps(original)
        def preceded(*arguments: Any, **keywords: Any) -> Any:
            callback()
            return original(*arguments, **keywords)

        setattr(owner, method, preceded)
        self._undo.callback(setattr, owner, method, original)


def _reduce(trace: Path, window: TracedWindow, spool: SpoolWriter) -> None:
    from scalability_profiling.shared.trace.events import read_trace
    from scalability_profiling.shared.trace.reduction import reduce_window

    reduced = reduce_window(read_trace(trace), window)
    for row in reduced.rows:
        spool.add(row)
    for note, is_printed in reduced.notes.items():
        spool.note(note, log=is_printed)
    spool.describe(**reduced.facts)
