"""Run torch.profiler over a few steps, and reduce its trace on the rank."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from scalability_profiling.recording.guard import guarded
from scalability_profiling.spool.writer import SpoolWriter
from scalability_profiling.trace import LEAD_MARK, STEP_MARK

if TYPE_CHECKING:
    from scalability_profiling.trace.events import Trace

MAX_OPERATORS = 200

_SECTION = "scalability::section"


def foreign_profiler_running() -> bool:
    """Only one profiler can be active in a process, and starting another cancels it."""
    torch = sys.modules["torch"]
    if torch.autograd._profiler_enabled():
        return True
    # A scheduled profiler in its warm-up phase is prepared but not enabled.
    return any(
        getattr(profiler, "entered", False) and profiler.kineto_results is None
        for profiler in _instances(torch.autograd.profiler.profile)
    )


def cupti_teardown_is_safe() -> bool:
    """Before CUDA 12.6, tearing CUPTI down can crash a process that uses CUDA graphs."""
    torch = sys.modules["torch"]
    if not torch.version.cuda:
        return False
    version = tuple(int(part) for part in torch.version.cuda.split(".")[:2])
    return version >= (12, 6) or not _instances(torch.cuda.CUDAGraph)


class Capture:
    """One running profiler. It calls `on_foreign_start` just before the user starts another."""

    def __init__(
        self,
        *,
        first_step: int,
        lead: int,
        steps: int,
        on_cuda: bool,
        keep: bool,
        on_foreign_start: Callable[[], None],
    ) -> None:
        self._torch = torch = sys.modules["torch"]
        self._first_step = first_step
        self._lead = lead
        self._on_cuda = on_cuda
        self._keep = keep
        self.wanted_steps = steps
        #: Complete steps after the lead.
        self.steps = -lead
        self._open_step: Any = None
        self._undo = contextlib.ExitStack()
        kinds = torch.profiler.ProfilerActivity
        self._profiler = torch.profiler.profile(
            activities=[kinds.CPU, kinds.CUDA] if on_cuda else [kinds.CPU],
            record_shapes=keep,  # They give the sizes of collectives.
        )
        # Level 6 keeps Kineto from printing two lines on every rank.
        with _environment("KINETO_LOG_LEVEL", os.environ.get("KINETO_LOG_LEVEL", "6")):
            self._profiler.start()
        module = torch.autograd.profiler
        for owner, method in (
            (module.profile, "_prepare_trace"),
            (module.emit_nvtx, "__enter__"),
            (module.emit_itt, "__enter__"),
        ):
            self._call_before(owner, method, on_foreign_start)

    def begin_step(self) -> None:
        number = self._first_step + self._lead + self.steps
        name = LEAD_MARK if self.steps < 0 else f"{STEP_MARK}#{number}"
        self._open_step = self._torch.profiler.record_function(name)
        self._open_step.__enter__()

    def end_step(self, *, complete: bool) -> None:
        self.steps += complete
        mark, self._open_step = self._open_step, None
        if mark is not None:
            mark.__exit__(None, None, None)

    def section(self) -> contextlib.AbstractContextManager[Any]:
        mark: contextlib.AbstractContextManager[Any] = self._torch.profiler.record_function(
            _SECTION
        )
        return mark

    def stop(self, *, another_follows: bool = False) -> None:
        self._undo.close()
        self.end_step(complete=False)
        teardown = os.environ.get("TEARDOWN_CUPTI")
        if another_follows:
            teardown = "0"  # A teardown runs in the background, and would race the next start.
        elif teardown is None and self._on_cuda and cupti_teardown_is_safe():
            teardown = "1"
        with _environment("TEARDOWN_CUPTI", teardown):
            self._profiler.stop()

    def reduce(self, spool: SpoolWriter, *, window: int) -> None:
        from scalability_profiling.trace.events import read_trace

        with tempfile.TemporaryDirectory(prefix="scalability-") as folder:
            path = Path(folder, "trace.json")
            self._profiler.export_chrome_trace(str(path))
            trace = read_trace(path)
            if self._keep:
                with guarded(spool, "Keeping the trace"):
                    spool.keep_trace(path)
        if self._on_cuda and not trace.on_device:
            spool.describe(profile_reason="the profiler saw no GPU work; is CUPTI in other use?")
        elif not len(trace.spans):
            spool.describe(profile_reason="the profiled steps ran no torch operator")
        else:
            self._record(trace, spool, window)

    def _record(self, trace: Trace, spool: SpoolWriter, window: int) -> None:
        from scalability_profiling.trace.breakdown import break_down, operator_totals, step_edges
        from scalability_profiling.trace.intervals import subtract, union

        def marks(prefix: str) -> list[tuple[int, int]]:
            return [(a, b) for name, a, b in trace.annotations if name.startswith(prefix)]

        steps = marks(STEP_MARK)[: self.steps]
        updates = marks("Optimizer.step#")
        updating = [i for i, (a, b) in enumerate(steps) if any(a <= at < b for at, _ in updates)]
        if len(updating) > 1:  # Gradient accumulation: keep whole cycles only.
            steps = steps[: len(steps) - len(steps) % (updating[1] - updating[0])]
        elif len(steps) > 1 and updates:
            spool.note(
                f"The {len(steps)} profiled steps held {len(updating)} optimizer step(s), so they "
                "may not be a whole cycle of gradient accumulation, and the computation fraction "
                "may be off. Pass --profile-steps N or profile=N, with twice the cycle's length."
            )
        edges = step_edges(trace, steps)
        windows = subtract(union([edges[0], edges[-1]]), union(marks(_SECTION)))
        for row in operator_totals(trace, windows)[:MAX_OPERATORS]:
            spool.add(("operators", window, row.name[:300], row.kind, row.calls, row.total_ns))
        spool.describe(
            profile={
                "window": window,
                "first_step": self._first_step + self._lead,
                "steps": len(steps),
                "on_device": trace.on_device,
                **asdict(break_down(trace, windows)),
            }
        )

    def _call_before(self, owner: type, method: str, callback: Callable[[], None]) -> None:
        original = getattr(owner, method, None)
        if original is None:
            return

        @functools.wraps(original)
        def preceded(*arguments: Any, **keywords: Any) -> Any:
            callback()
            return original(*arguments, **keywords)

        setattr(owner, method, preceded)
        self._undo.callback(setattr, owner, method, original)


def _instances(kind: type) -> list[Any]:
    # Not isinstance, which would run the `__class__` property of lazy proxies.
    return [value for value in gc.get_objects() if issubclass(type(value), kind)]


@contextlib.contextmanager
def _environment(name: str, value: str | None) -> Iterator[None]:
    """Set a variable for a moment, so that it does not reach the user's own profiler."""
    previous = os.environ.get(name)
    if value is not None:
        os.environ[name] = value
    try:
        yield
    finally:
        if previous is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = previous
