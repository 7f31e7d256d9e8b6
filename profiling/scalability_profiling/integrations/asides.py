"""Tell the loaders that feed training from those that validate, by what follows their fetches."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from scalability_profiling.integrations import hooks
from scalability_profiling.integrations.hooks import Pass
from scalability_profiling.recording.work import batch_length

Span = tuple[int, int]

_MAX_VISITS = 1000
#: Evaluation mode that recurs within so many steps is training, or is at least doubtful.
_TRAINING_GAP, _DOUBTFUL_GAP = 8, 32


@dataclass(eq=False)
class Visit:
    """What a pass that is not known to feed training has done since the last update."""

    source: Pass
    start_ns: int
    last_ns: int
    end_ns: int | None = None
    fetch_ns: int = 0
    batches: int = 0
    batch_size: int | None = None
    no_grad: bool = False
    #: A backward pass followed one of its fetches.
    learned: bool = False
    #: The script went on to something else, though it keeps the iterator.
    left: bool = False


@dataclass(frozen=True)
class LoopVerdict:
    feeders: list[Visit]
    validations: list[Span]
    #: Stretches in evaluation mode in which no loader was read.
    bare: list[Span]


class Spells:
    """Judges stretches in evaluation mode that read no loader by how often they come."""

    def __init__(self) -> None:
        self.are_training = False
        self._doubted = False
        self._latest: list[tuple[int, int]] = []

    def add(self, epoch: int, step: int) -> str | None:
        """Gives a warning, once for each verdict."""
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


class Asides:
    """Collects what happens between two updates.

    `settle` gives the time with the device idle. `when_settled` reports it, perhaps only later.
    """

    def __init__(
        self, settle: Callable[[], int], when_settled: Callable[[Callable[[int], None]], None]
    ) -> None:
        self._settle = settle
        self._when_settled = when_settled
        self._visits: dict[Pass, Visit] = {}
        self._asked_ns = 0
        self._eval_from_ns: int | None = None
        self._eval_until_ns: int | None = None
        self._evaluations: list[Span] = []

    def __bool__(self) -> bool:
        return bool(self._visits or self._evaluations or self._eval_from_ns is not None)

    def begin_fetch(self, source: Pass) -> None:
        visit = self._visits.pop(source, None)
        if visit is None:
            now_ns = self._settle()
            visit = Visit(source, now_ns, now_ns)
            if len(self._visits) >= _MAX_VISITS:
                del self._visits[next(iter(self._visits))]
        elif not source.batches:  # An iterator may be made long before it is read.
            visit.start_ns = time.perf_counter_ns() - visit.fetch_ns
        visit.left, visit.end_ns = False, None
        self._visits[source] = visit  # The latest comes last.
        self._asked_ns = time.perf_counter_ns()

    def end_fetch(self, source: Pass, batch: Any) -> None:
        visit = self._visits.get(source)
        if visit is None:
            return
        visit.last_ns = time.perf_counter_ns()
        visit.fetch_ns += visit.last_ns - self._asked_ns
        if batch is hooks.EXHAUSTED:
            visit.end_ns = self._settle()
        elif batch is not hooks.STARTED and batch is not hooks.FAILED:
            visit.batches += 1
            visit.no_grad = not hooks.grad_enabled()
            visit.batch_size = visit.batch_size or batch_length(batch)

    def dropped(self, source: Pass) -> None:
        visit = self._visits.get(source)
        if visit and visit.end_ns is None and visit is next(reversed(self._visits.values())):
            self._when_settled(functools.partial(setattr, visit, "end_ns"))

    def training_fetch(self) -> None:
        """Whatever was set aside has ended."""
        self.interrupt_evaluation()
        for visit in self._visits.values():
            if visit.end_ns is None and (visit.batches > 1 or visit.no_grad):
                visit.left, visit.end_ns = True, self._settle()

    def interrupt_evaluation(self) -> None:
        if self._eval_from_ns is not None and self._eval_until_ns is None:
            self._eval_until_ns = self._settle()

    def leave_visits(self) -> None:
        for visit in self._visits.values():
            visit.left = bool(visit.batches) and not visit.learned

    def begin_evaluation(self) -> None:
        if self._eval_from_ns is None:
            self._eval_from_ns, self._eval_until_ns = self._settle(), None

    def end_evaluation(self) -> None:
        if self._eval_from_ns is not None:
            self._evaluations.append((self._eval_from_ns, self._eval_until_ns or self._settle()))
            self._eval_from_ns = None

    def backward(self) -> None:
        self._eval_from_ns = None  # The script trains in evaluation mode.
        for visit in reversed(self._visits.values()):
            if visit.batches:
                visit.learned |= visit.source.alive
                break

    def judge(self, *, updated: bool, fed: bool) -> LoopVerdict:
        """Start afresh. `fed` says that a known training loader gave the step a batch."""
        visits = [visit for visit in self._visits.values() if visit.batches]
        feeders = _feeders(visits, fed) if updated else []
        others = [_span(visit) for visit in visits if visit not in feeders and _is_loop(visit)]
        if not updated and self._eval_until_ns is not None:
            self.end_evaluation()  # No `train()` follows the last validation.
        bare: list[Span] = []
        for start_ns, end_ns in self._evaluations:
            later = [visit.start_ns for visit in feeders if visit.start_ns > start_ns]
            reads = any(start_ns <= since < end_ns for since, _ in others)
            (others if reads else bare).append((start_ns, min([end_ns, *later])))
        # An iterator that has not been read yet keeps the cost of starting its workers.
        self._visits = {s: v for s, v in self._visits.items() if s.alive and not s.batches}
        self._evaluations, self._eval_from_ns = [], None
        return LoopVerdict(feeders, _merged(others), bare)


def _feeders(visits: list[Visit], fed: bool) -> list[Visit]:
    newest = {id(visit.source.loader): visit for visit in visits}.values()
    alive = [v for v in newest if v.source.alive and (v.learned or not v.no_grad)]
    if fed:  # A further loader gives one batch at a time; a run of them is validation.
        alive = [v for v in alive if not v.no_grad and not (v.left and v.batches > 1)]
    if current := [visit for visit in alive if not visit.left] or alive:
        return current
    # Gradients gathered over a whole pass, or `next(iter(loader))`.
    last = visits[-1:]
    return [v for v in last if not fed and (v.learned or not (_is_loop(v) or v.left))]


def _is_loop(visit: Visit) -> bool:
    """One batch taken with gradients on is a look at the data, or part of a step."""
    return visit.batches > 1 or visit.no_grad or visit.source.exhausted


def _span(visit: Visit) -> Span:
    # Where nothing marked the end, the last batch is taken to have cost what the others did.
    each_ns = (visit.last_ns - visit.start_ns - visit.fetch_ns) // max(visit.batches - 1, 1)
    return visit.start_ns, visit.end_ns or min(visit.last_ns + each_ns, time.perf_counter_ns())


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start_ns, end_ns in sorted(spans):
        if merged and start_ns <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end_ns))
        else:
            merged.append((start_ns, end_ns))
    return merged
