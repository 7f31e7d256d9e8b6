"""Decide when the profiler window opens and closes."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Callable, Iterator
from statistics import median
from time import perf_counter_ns

from scalability_profiling.device import cupti
from scalability_profiling.recording.collective_log import CollectiveLog
from scalability_profiling.recording.device_clock import DeviceClock
from scalability_profiling.recording.guard import guarded
from scalability_profiling.recording.profiler import Capture, foreign_profiler_running
from scalability_profiling.recording.work import LoaderWork
from scalability_profiling.shared import schema
from scalability_profiling.shared.spool.writer import SpoolWriter

#: The step before which no window opens, and the step at which one is usually first tried.
EARLIEST_STEP, USUAL_STEP = 4, 8
#: The steps in a window, and the most in a loop that is under four times that long.
MAX_STEPS, _FEWER_STEPS = 8, 4
#: In a short loop the window comes last, as far from the warm-up as it can be. A tiny loop has no
#: step to spare, so there the window may include a short last batch.
SHORT_LOOP_STEPS, _TINY_LOOP_STEPS = 64, 4
#: A window of slow steps is shortened to last about this long, unless the user set its length.
MAX_WINDOW_NS = 10 * 10**9
#: A section that has taken longer ends the window. The times of so many names are remembered.
MAX_SECTION_NS, _MAX_SECTION_NAMES = 10**9, 100
MAX_ATTEMPTS = 3
#: The steps after the window that are watched for a slowdown, and the fewest that can show one.
STEPS_WATCHED_AFTER, _LEAST_STEPS_AFTER = 50, 5
#: After this many idle steps in a row, a resumed job is passing over batches.
IDLE_RUN_STEPS = 4
#: Step time has settled when, of the last so many steps, the median and the latest are within
#: these factors of the fastest.
SETTLING_STEPS, _SETTLED_MEDIAN, _SETTLED_LATEST = 3, 1.2, 1.5
#: Steps that vary by nature have settled when the median of so many, over that of as many before
#: them, is between these ratios.
_TREND_STEPS, _LEAST_TREND, _MOST_TREND = 8, 0.8, 1.25
#: Steps after the window, over those before it: below the first ratio the warm-up was not over,
#: and above the second the profiler has slowed the job.
_FASTER_AFTER, _SLOWER_AFTER = 0.67, 1.08
#: Differences this small are jitter: between consecutive steps, and across the window.
_STEP_JITTER_NS, _WINDOW_JITTER_NS = 100_000, 200_000

_NEVER = sys.maxsize
_TOO_SHORT = "the job ended before step time had settled and a window of steps was profiled"


def has_settled(durations_ns: list[int]) -> bool:
    """Return whether step time has stopped falling, and the last step was no spike."""
    if len(durations_ns) < SETTLING_STEPS:
        return False
    last = durations_ns[-SETTLING_STEPS:]
    fastest = min(last) + _STEP_JITTER_NS
    if median(last) <= _SETTLED_MEDIAN * fastest and last[-1] <= _SETTLED_LATEST * fastest:
        return True
    earlier, later = durations_ns[-2 * _TREND_STEPS : -_TREND_STEPS], durations_ns[-_TREND_STEPS:]
    return (
        len(earlier) == _TREND_STEPS
        and _LEAST_TREND <= median(later) / max(median(earlier), 1) <= _MOST_TREND
    )


class ProfilerWindow:
    """Chooses a few consecutive steps after the warm-up, and profiles them.

    Each rank decides alone. They look at the same steps, so they nearly always agree.
    """

    def __init__(
        self,
        spool: SpoolWriter,
        profile: bool | int,
        keep_traces: bool,
        pause: Callable[[], contextlib.AbstractContextManager[None]],
        device: DeviceClock,
    ) -> None:
        self._spool = spool
        self._pause = pause
        self._keep_traces = keep_traces
        self._fixed_steps = None if isinstance(profile, bool) else profile
        #: The stopwatch calls `begin_step` from this step on.
        self.next_step = USUAL_STEP if profile else _NEVER
        #: Whether the stopwatch should still pass step times to `observe`.
        self.watching = bool(profile)
        self._device = device
        self.collectives: CollectiveLog | None = None
        #: A profile that was stopped with the device still at work, and is yet to be reduced.
        self.unreduced: Capture | None = None
        self._capture: Capture | None = None
        self._attempts = 0
        self._planned = False
        self._lead = 1  # The first profiled step pays for the profiler's start, and is not used.
        self._steps = MAX_STEPS
        self._steps_seen = 0
        self._idle_steps = 0
        self._recent: deque[int] = deque(maxlen=2 * _TREND_STEPS)
        self._before_ns: float | None = None
        self._after: list[int] = []
        self._section_ns: dict[str, int] = {}
        self._give_reason(_TOO_SHORT if profile else "profile=False turned the profiler off")

    @property
    def is_open(self) -> bool:
        return self._capture is not None

    @property
    def is_due(self) -> bool:
        """Whether a window is open, or one is still to be tried."""
        return self.next_step != _NEVER

    def begin_loop(self, step: int, work: LoaderWork) -> None:
        """Fit the window's length to a new loop and, if the first loop is short, its start."""
        if self.next_step == _NEVER:
            return
        if work.steps is not None:
            quarter = work.steps // 4
            self._steps = MAX_STEPS if quarter >= MAX_STEPS else max(1, min(_FEWER_STEPS, quarter))
        self._steps = self._fixed_steps or self._steps
        self._lead = 0 if work.steps == 1 else 1
        if not self._planned and work.steps is not None and work.steps <= SHORT_LOOP_STEPS:
            self.next_step = max(EARLIEST_STEP, step + self._last_start(work))
        self._planned = True

    def begin_step(self, step: int, position: int, work: LoaderWork) -> bool:
        """Open the window if the time is right. Returns whether this step is profiled.

        `step` counts over the whole job, and `position` within the loop.
        """
        self._steps_seen = step
        if self._capture is None and self._idle_steps >= IDLE_RUN_STEPS:
            self.next_step = step + USUAL_STEP
        elif self._capture is None and self._fits(position, work):
            with self._pause(), guarded(self._spool, "Profiling"):
                self._try_to_open(step)
        if self._capture is None:
            return False
        with guarded(self._spool, "Profiling"):
            self._capture.begin_step()
        return True

    def end_step(self, *, cut: bool) -> None:
        """End a profiled step, and close the window once it is full."""
        if self._capture is None:
            return
        with guarded(self._spool, "Profiling"):
            self._capture.end_step(complete=not cut)
        if self._capture.is_full:
            self._finish()

    def end_loop(self, step: int) -> None:
        """Close the window, and allow one that is still due to open from this step on."""
        self._finish()  # What follows a loop may be long, and would fill the profiler's memory.
        if self.next_step != _NEVER:
            self.next_step = min(self.next_step, max(step, EARLIEST_STEP))

    def before_section(self, name: str) -> None:
        """End the window if the section may be long enough to fill the profiler's memory."""
        if self._section_ns.get(name, _NEVER) > MAX_SECTION_NS:
            self._finish()

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Cut a section out of the window. The device must be idle on entry."""
        start_ns = perf_counter_ns()
        with self._capture.section() if self._capture else contextlib.nullcontext():
            yield
        if self.next_step != _NEVER and len(self._section_ns) < _MAX_SECTION_NAMES:
            spent_ns = perf_counter_ns() - start_ns
            self._section_ns[name] = max(spent_ns, self._section_ns.get(name, 0))

    def observe(self, duration_ns: int, fetch_ns: int, flags: int) -> None:
        """Note a finished step's time, to judge the warm-up and any slowdown after the window."""
        # Before any window, a flagged step is one whose FLOPs were counted. A short loop needs it.
        if flags & schema.STEP_CUT or (flags & schema.STEP_PROFILED and self._attempts):
            return
        if self._before_ns is None and duration_ns - fetch_ns < schema.IDLE_STEP_NS:
            self._idle_steps += 1
            if self._idle_steps == IDLE_RUN_STEPS:
                self._recent.clear()
            return
        self._idle_steps = 0
        if not (flags & schema.STEP_FIRST and self._steps > 1):
            self._recent.append(duration_ns)
        if self._before_ns is None or flags & schema.STEP_FIRST:
            return
        self._after.append(duration_ns)
        if len(self._after) == _TREND_STEPS and self._opened_too_early(self._before_ns):
            self._before_ns, self._after = None, []
            self._give_reason("step time fell after the profiled window, and no later one fitted")
            self.next_step = self._steps_seen + 1
        elif len(self._after) == STEPS_WATCHED_AFTER:
            self._judge_aftermath()

    def give_up(self) -> None:
        """Drop the profile under way. The script has failed, and its traceback should not wait."""
        if self._capture or self.unreduced:
            self._give_reason("the job failed before its profile was complete")
        capture, self._capture, self.unreduced = self._capture, None, None
        if capture is not None:
            with guarded(self._spool, "Profiling"):
                capture.stop()

    def reduce_left_over(self) -> None:
        """Reduce a profile that ended when the device could not be waited for."""
        capture, self.unreduced = self.unreduced, None
        if capture is not None:
            with self._pause(), guarded(self._spool, "Profiling"):
                if capture.steps > 0:
                    capture.reduce(self._spool, window=self._attempts)
                capture.detach()

    def close(self) -> None:
        self._finish()
        self.reduce_left_over()
        self._judge_aftermath()
        self.next_step = _NEVER

    def _last_start(self, work: LoaderWork) -> int:
        """Return the last position in the loop at which the window fits.

        A short last batch is kept out of the window, since it may cause a recompilation.
        """
        assert work.steps is not None
        spare = 1 if work.ends_with_short_batch and work.steps > _TINY_LOOP_STEPS else 0
        return work.steps - spare - self._lead - self._steps

    def _fits(self, position: int, work: LoaderWork) -> bool:
        if work.steps is None:
            return position > 0
        last = self._last_start(work)
        # A loop's first step starts the loader, which no other step could stand in for.
        return 0 < position <= last or (last <= 0 and position == 0)

    def _try_to_open(self, step: int) -> None:
        # Far enough apart that the windows of ranks that disagree do not touch.
        retry_step = step + self._lead + self._steps + 2
        self.next_step = _NEVER
        if "torch" not in sys.modules:
            self._stop_watching("the job did not import torch")
        elif self._device.timeline and (reason := cupti.why_unavailable()):
            self._stop_watching(reason)
        elif not has_settled(list(self._recent)) or cupti.is_tearing_down():
            self.next_step = retry_step
        elif foreign_profiler_running():
            self._yield_to_user()
        else:
            self._give_reason("the profiler failed to start")
            self._attempts += 1
            affordable = int(MAX_WINDOW_NS // max(median(self._recent), 1))
            self._capture = Capture(
                first_step=step,
                lead=self._lead,
                steps=self._fixed_steps or max(1, min(self._steps, affordable)),
                timeline=self._device.timeline,
                collectives=self.collectives,
                keep=self._keep_traces,
                on_foreign_start=self._yield_to_user,
            )
            self.next_step = step

    def _finish(self) -> None:
        capture, self._capture = self._capture, None
        if capture is None:
            return
        self.next_step = _NEVER
        with self._pause(), guarded(self._spool, "Profiling"):
            self._give_reason("the profile could not be reduced")
            capture.stop()
            if capture.timeline and not capture.timeline.may_wait:
                self.unreduced = capture  # That takes seconds, and an exception may be unwinding.
            if capture.steps > 0:
                self._before_ns = median(list(self._recent)[-SETTLING_STEPS:])
                if self.unreduced is None:
                    capture.reduce(self._spool, window=self._attempts)
            elif self._attempts < MAX_ATTEMPTS:
                self._give_reason(_TOO_SHORT)
                self.next_step = self._steps_seen + 2
            else:
                self._stop_watching("a section or the end of a loop interrupted every window")

    def _yield_to_user(self) -> None:
        capture, self._capture = self._capture, None
        self._stop_watching("the job ran a profiler of its own")
        self._spool.note(
            "The job ran a profiler of its own, so the recorder took no profile. Steps under that "
            "profiler are counted, and may be slower than others."
        )
        if capture is not None:
            with self._pause(), guarded(self._spool, "Profiling"):
                capture.stop(another_follows=True)

    def _opened_too_early(self, before_ns: float) -> bool:
        """Return whether the window fell in the warm-up, and another may be taken.

        A warm-up can be flat for a while. Only the faster steps after it give it away.
        """
        faster = median(self._after) + _WINDOW_JITTER_NS < _FASTER_AFTER * before_ns
        allowed = self._device.timeline is None or cupti.why_unavailable() is None
        return faster and self._attempts < MAX_ATTEMPTS and allowed

    def _judge_aftermath(self) -> None:
        """Stop watching step times, and warn if steps stayed slower after the window."""
        before_ns, after = self._before_ns, sorted(self._after)
        self._before_ns, self.watching = None, False
        if before_ns is None or len(after) < _LEAST_STEPS_AFTER:
            return
        # Nine in ten of them must be slower, so that noise raises no alarm.
        if after[len(after) // 10] > _SLOWER_AFTER * before_ns + _WINDOW_JITTER_NS:
            self._spool.note(
                f"Steps stayed {median(after) / before_ns - 1:.0%} slower after the profiler "
                f"window ({before_ns / 1e6:.1f} ms before, {median(after) / 1e6:.1f} ms after). "
                "Compare with a run that has profile=False."
            )

    def _stop_watching(self, reason: str) -> None:
        self.next_step, self.watching = _NEVER, False
        self._give_reason(reason)

    def _give_reason(self, reason: str) -> None:
        """Drop any earlier profile, and record why there is none unless a later one is written."""
        self._spool.describe(profile=None, profile_reason=reason, has_unreduced_trace=False)
