"""Tell the loaders that feed training from those that validate, by what follows their fetches."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from scalability_profiling.integrations import hooks
from scalability_profiling.integrations.hooks import LoaderPass
from scalability_profiling.recording.work import batch_length, fingerprint

#: A start and an end, in nanoseconds of `time.perf_counter_ns`.
Span = tuple[int, int]

#: Past this many passes between two updates, the one that was read longest ago is forgotten.
_MAX_PASSES = 1000
#: Evaluation mode that recurs within the first number of steps counts as training. Within the
#: second it still counts as validation, but the user is warned.
_TRAINING_GAP, _DOUBTFUL_GAP = 8, 32


@dataclass(eq=False)
class LoaderUse:
    """What a pass that is not known to feed training has done since the last update."""

    source: LoaderPass
    start_ns: int
    last_ns: int
    end_ns: int | None = None
    fetch_ns: int = 0
    batches: int = 0
    batch_size: int | None = None
    #: Of the pass's first batch.
    fingerprint: int | None = None
    no_grad: bool = False
    #: A backward pass followed one of its fetches.
    saw_backward: bool = False
    #: The script went on to something else, though it keeps the iterator.
    left: bool = False


@dataclass(frozen=True)
class LoopVerdict:
    """Which of the activity since the last update was training, and which was validation."""

    #: The passes whose batches went into the update.
    feeders: list[LoaderUse]
    validations: list[Span]
    #: Intervals in evaluation mode in which no loader was read.
    eval_only: list[Span]


class EvalIntervals:
    """Decides from their frequency whether intervals in evaluation mode are really training.

    It is given only the intervals in which no loader was read.
    """

    def __init__(self) -> None:
        self.are_training = False
        self._doubted = False
        self._latest: list[tuple[int, int]] = []

    def add(self, epoch: int, step: int) -> str | None:
        """Count an interval at this epoch and step, and return a warning if one is due."""
        self._latest = latest = [*self._latest[-2:], (epoch, step)]
        gaps = [after - before for (_, before), (_, after) in pairwise(latest)]
        # Two may be close by chance, and one in each epoch is validation however short epochs are.
        recurs = len(latest) == 3 and len({number for number, _ in latest}) < 3
        every_step = bool(gaps) and gaps[-1] <= 1
        if every_step or (recurs and max(gaps) <= _TRAINING_GAP):
            self.are_training = True
            return (
                f"The script switches to evaluation mode "
                f"{'in every step' if every_step else 'every few steps'}, so that time counts as "
                "training. If it is validation, put it into a Recorder's section."
            )
        if recurs and max(gaps) <= _DOUBTFUL_GAP and not self._doubted:
            self._doubted = True
            return (
                f"The script switches to evaluation mode every {max(gaps)} steps without reading a "
                "loader, and that time is left out as validation. If it is training, mark the "
                "steps with a Recorder."
            )
        return None


class ValidationDetector:
    """Collects the loader passes and evaluation-mode intervals between two updates.

    `settle` waits until the device is idle, and returns the time in nanoseconds. `when_settled`
    passes that time to a callback, perhaps only later.
    """

    def __init__(
        self, settle: Callable[[], int], when_settled: Callable[[Callable[[int], None]], None]
    ) -> None:
        self._settle = settle
        self._when_settled = when_settled
        self._uses: dict[LoaderPass, LoaderUse] = {}
        self._asked_ns = 0
        self._eval_from_ns: int | None = None
        self._eval_until_ns: int | None = None
        self._evaluations: list[Span] = []

    def __bool__(self) -> bool:
        """Return whether there is anything to classify."""
        return bool(self._uses or self._evaluations or self._eval_from_ns is not None)

    def begin_fetch(self, source: LoaderPass) -> None:
        use = self._uses.pop(source, None)
        if use is None:
            now_ns = self._settle()
            use = LoaderUse(source, now_ns, now_ns)
            if len(self._uses) >= _MAX_PASSES:
                del self._uses[next(iter(self._uses))]
        elif not source.batches:  # An iterator may be made long before it is read.
            use.start_ns = time.perf_counter_ns() - use.fetch_ns
        use.left, use.end_ns = False, None
        self._uses[source] = use  # The latest comes last.
        self._asked_ns = time.perf_counter_ns()

    def end_fetch(self, source: LoaderPass, batch: Any) -> None:
        use = self._uses.get(source)
        if use is None:
            return
        use.last_ns = time.perf_counter_ns()
        use.fetch_ns += use.last_ns - self._asked_ns
        if batch is hooks.EXHAUSTED:
            use.end_ns = self._settle()
        elif batch is not hooks.STARTED and batch is not hooks.FAILED:
            use.batches += 1
            use.no_grad = not hooks.grad_enabled()
            use.batch_size = use.batch_size or batch_length(batch)
            if source.batches == 1 and not use.no_grad:
                use.fingerprint = fingerprint(batch)

    def dropped(self, source: LoaderPass) -> None:
        use = self._uses.get(source)
        if use and use.end_ns is None and use is next(reversed(self._uses.values())):
            self._when_settled(functools.partial(setattr, use, "end_ns"))

    def training_fetch(self) -> None:
        """End evaluation and the passes that look like validation, as training fetches again."""
        self.interrupt_evaluation()
        for use in self._uses.values():
            if use.end_ns is None and (use.batches > 1 or use.no_grad):
                use.left, use.end_ns = True, self._settle()

    def interrupt_evaluation(self) -> None:
        """Note that evaluation is over, though the model is still in evaluation mode."""
        if self._eval_from_ns is not None and self._eval_until_ns is None:
            self._eval_until_ns = self._settle()

    def leave_passes(self) -> None:
        """Mark as left the passes that gave batches with no backward pass after them."""
        for use in self._uses.values():
            use.left = bool(use.batches) and not use.saw_backward

    def begin_evaluation(self) -> None:
        if self._eval_from_ns is None:
            self._eval_from_ns, self._eval_until_ns = self._settle(), None

    def end_evaluation(self) -> None:
        if self._eval_from_ns is not None:
            self._evaluations.append((self._eval_from_ns, self._eval_until_ns or self._settle()))
            self._eval_from_ns = None

    def backward(self) -> None:
        """Credit a backward pass to the loader that last gave a batch."""
        self._eval_from_ns = None  # The script trains in evaluation mode.
        for use in reversed(self._uses.values()):
            if use.batches:
                use.saw_backward |= use.source.alive
                break

    def classify(self, *, updated: bool, fed: bool) -> LoopVerdict:
        """Return what was training and what was validation since the last call, and start afresh.

        `updated` says that an update ends the interval, and `fed` that a known training loader gave
        the step a batch.
        """
        uses = [use for use in self._uses.values() if use.batches]
        feeders = _feeders(uses, fed) if updated else []
        others = [_span(use) for use in uses if use not in feeders and _is_loop(use)]
        if not updated and self._eval_until_ns is not None:
            self.end_evaluation()  # No `train()` follows the last validation.
        eval_only: list[Span] = []
        for start_ns, end_ns in self._evaluations:
            later = [use.start_ns for use in feeders if use.start_ns > start_ns]
            reads_loader = any(start_ns <= since < end_ns for since, _ in others)
            (others if reads_loader else eval_only).append((start_ns, min([end_ns, *later])))
        # An iterator that has not been read yet keeps the cost of starting its workers.
        self._uses = {
            source: use for source, use in self._uses.items() if source.alive and not source.batches
        }
        self._evaluations, self._eval_from_ns = [], None
        return LoopVerdict(feeders, _merged(others), eval_only)


def _feeders(uses: list[LoaderUse], fed: bool) -> list[LoaderUse]:
    """Return the passes whose batches went into the update."""
    newest = {id(use.source.loader): use for use in uses}.values()
    alive = [use for use in newest if use.source.alive and (use.saw_backward or not use.no_grad)]
    if fed:  # A further loader gives one batch at a time; a run of them is validation.
        alive = [use for use in alive if not use.no_grad and not (use.left and use.batches > 1)]
    if current := [use for use in alive if not use.left] or alive:
        return current
    # Gradients gathered over a whole pass, or `next(iter(loader))`.
    last = uses[-1:]
    return [
        use for use in last if not fed and (use.saw_backward or not (_is_loop(use) or use.left))
    ]


def _is_loop(use: LoaderUse) -> bool:
    """Return whether the pass was looped over.

    One batch taken with gradients on is only a look at the data, or part of a step.
    """
    return use.batches > 1 or use.no_grad or use.source.exhausted


def _span(use: LoaderUse) -> Span:
    # Where nothing marked the end, the last batch is taken to have cost what the others did.
    each_ns = (use.last_ns - use.start_ns - use.fetch_ns) // max(use.batches - 1, 1)
    return use.start_ns, use.end_ns or min(use.last_ns + each_ns, time.perf_counter_ns())


def _merged(spans: list[Span]) -> list[Span]:
    """Return the spans in order, with those that overlap or touch joined."""
    merged: list[Span] = []
    for start_ns, end_ns in sorted(spans):
        if merged and start_ns <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end_ns))
        else:
            merged.append((start_ns, end_ns))
    return merged
