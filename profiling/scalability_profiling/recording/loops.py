"""The iterables that `Recorder.epochs` and `Recorder.steps` return."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Generic, TypeVar

from scalability_profiling.recording import supervision
from scalability_profiling.recording.stopwatch import Loop, Stopwatch
from scalability_profiling.recording.work import inspect_loader

T = TypeVar("T")


class Timed(Generic[T]):
    """Yields what its source yields, and has its length.

    Each `for` gets a generator of its own, which Python closes the moment the loop is left. That
    is how a `break` is seen.
    """

    def __init__(self, source: Iterable[T], make: Callable[[Iterable[T]], Iterator[T]]) -> None:
        self._source = source
        self._make = make
        self._stepped: Iterator[T] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Timed, (self._source, iter)  # A copy yields the same, and times nothing.

    def __iter__(self) -> Iterator[T]:
        return self._stepped or self._make(self._source)

    def __next__(self) -> T:
        self._stepped = iter(self)
        return next(self._stepped)

    def __len__(self) -> int:
        if not isinstance(self._source, Sized):
            raise TypeError(f"object of type {type(self._source).__name__!r} has no len()")
        return len(self._source)

    def __bool__(self) -> bool:
        return True


def timed_epochs(watch: Stopwatch, source: Iterable[T]) -> Iterator[T]:
    """Yield the source's items, timing each turn as an epoch. Stops at the command's limits."""
    supervisor = supervision.current
    watch.number_by_epochs()
    for item in source:
        if supervisor.stops or (watch.is_idle and _at_limit(watch)):
            supervisor.stop()
        steps, updates = watch.steps, supervisor.updates
        epoch = watch.epoch if watch.begin_epoch(_number(item)) else None
        cut = True
        try:
            yield item
            cut = False
        finally:
            watch.loop_ran_out = False
            if epoch is not None and watch.epoch is epoch:
                watch.end_epoch(cut=cut)
                # An epoch that a resumed job passes over does not count against the limit.
                worked = watch.steps > steps or supervisor.updates > updates
                if worked or not supervisor.has_optimizer:
                    supervisor.epochs += 1
    watch.loop_ran_out = True


def timed_steps(watch: Stopwatch, source: Iterable[T]) -> Iterator[T]:
    """Yield the loader's batches, timing each fetch and step. Stops at the command's limits."""
    loop = Loop(inspect_loader(source), id(source))
    begin, fetched, end = watch.begin_step, watch.fetched, watch.end_step
    supervisor = supervision.current
    limit = supervisor.options.max_steps or sys.maxsize
    if supervisor.stops or (watch.is_idle and _at_limit(watch)):
        supervisor.stop()
    watch.loop_ran_out = False
    if isinstance(source, range) and source.step == 1 and _number(source.start) is not None:
        watch.number_steps_from(source.start)
    try:
        timed = begin(loop)
        for batch in source:
            if timed:
                fetched(batch)
            yield batch
            del batch  # Or it would stay in memory while the next one loads.
            end(loop)
            is_due = watch.steps >= limit or watch.steps >= watch.last_step
            if is_due and timed and loop.steps != loop.work.steps:
                watch.end_loop(loop)
                watch.end_epoch(cut=True, short=True)
                supervisor.stop()
            timed = begin(loop)
        watch.loop_ran_out = True
    finally:
        watch.end_loop(loop)
        if loop.steps and watch.is_idle:  # Without epochs, each pass over a loader counts as one.
            supervisor.epochs += 1


def _at_limit(watch: Stopwatch) -> bool:
    supervisor = supervision.current
    steps = watch.steps or supervisor.updates
    if watch.steps >= watch.last_step:
        return True
    return supervisor.out_of_steps(steps) or supervisor.out_of_epochs(supervisor.epochs)


def _number(item: object) -> int | None:
    """Return the item as an epoch's number, or None if it is no integer that can be stored."""
    try:
        number = operator.index(item)  # type: ignore[arg-type]
    except Exception:
        return None
    return number if abs(number) < 2**62 else None
