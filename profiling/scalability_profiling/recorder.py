"""`Recorder`: the three lines that a training script adds."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any, Literal, SupportsFloat, TypeVar, overload

from scalability_profiling.copies import Original
from scalability_profiling.errors import InputError
from scalability_profiling.recording import supervision
from scalability_profiling.recording.loops import Timed, timed_epochs, timed_steps
from scalability_profiling.recording.session import Session
from scalability_profiling.recording.settings import (
    Settings,
    check_count,
    check_layout_fits,
    check_name,
)
from scalability_profiling.recording.stopwatch import Stopwatch
from scalability_profiling.recording.trials import Trial, move_on

__all__ = ["Recorder"]

T = TypeVar("T")


class Recorder:
    """Records one job's times, GPU readings and profile to MLflow. Make one on every rank.

    Bad arguments raise at once. After that a fault in the recording is a warning, never an error.
    Under `scalability record`, arguments that are left out come from the command's options.
    A copy records nothing, unless it hands a recorder that is still unused to another process.

    Args:
        experiment: The MLflow experiment, shared by all the jobs of a study. By default
            MLFLOW_EXPERIMENT_NAME, else the script's name.
        strategy: The series that the job belongs to, such as "ddp". By default "distributed", or
            "non-distributed" for one rank, which then serves as the baseline of other strategies.
        tracking_uri: By default MLFLOW_TRACKING_URI, else mlflow.db in the working directory.
        run_name: By default the strategy, the size and a short id.
        params: Further MLflow params, such as hyperparameters. Secrets in them are masked.
        samples_per_epoch: Over all ranks, where the loader does not show it.
        samples_per_step: Over all ranks, where a step is not one batch whose first dimension
            counts the samples.
        profile: Whether to profile a few steps, or how many.
        keep_traces: Whether to store each rank's raw trace among the run's artifacts.
        collectives: Whether to record every collective. "timed" also times those of NCCL, with
            CUDA events.
        gpus: This rank's GPUs as indices or UUIDs. By default those that it uses.
        hang_timeout_s: After so long without progress, a rank writes its pending collectives and
            Python stacks for `scalability diagnose`. Nothing is interrupted. It takes over
            `faulthandler.dump_traceback_later`.
        tokens_per_step: Over all ranks, where the model's input does not show it.
        flops_per_step: Model FLOPs over all ranks, forward and backward. By default counted.
        layout: How the model is split, such as "tp=2,pp=2", where the job does not state it.
    """

    def __init__(
        self,
        experiment: str | None = None,
        *,
        strategy: str | None = None,
        tracking_uri: str | os.PathLike[str] | None = None,
        run_name: str | None = None,
        params: Mapping[str, object] | None = None,
        samples_per_epoch: int | None = None,
        samples_per_step: int | None = None,
        profile: bool | int = True,
        keep_traces: bool = False,
        collectives: bool | Literal["timed"] = True,
        gpus: Iterable[int | str] | int | str | None = None,
        hang_timeout_s: float | None = None,
        tokens_per_step: int | None = None,
        flops_per_step: float | None = None,
        layout: str | Mapping[str, int] | None = None,
    ) -> None:
        #: None in a copy that records nothing.
        self._settings: Settings | None = supervision.settings_for(
            experiment=experiment,
            strategy=strategy,
            tracking_uri=tracking_uri,
            run_name=run_name,
            params=params,
            samples_per_epoch=samples_per_epoch,
            samples_per_step=samples_per_step,
            profile=profile,
            keep_traces=keep_traces,
            collectives=collectives,
            gpus=gpus,
            hang_timeout_s=hang_timeout_s,
            tokens_per_step=tokens_per_step,
            flops_per_step=flops_per_step,
            layout=layout,
        )
        check_layout_fits(self._settings)
        self._trial: Trial | None = None
        _announce_recorder()

    def __getstate__(self) -> dict[str, Any]:
        used = self._trial is not None or self._settings is None
        settings = None if used else self._settings
        return {**vars(self), "_trial": None, "_settings": settings, "_original": Original(used)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        original = state.pop("_original", Original(was_used=True))  # Earlier releases wrote none.
        vars(self).update(state, _trial=None)
        if original.is_handed_over:
            _announce_recorder()
        else:
            self._settings = None

    def __enter__(self) -> Recorder:
        if self._trial and self._trial.ended:
            self._trial = None  # Entering again records another job.
        self._started()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._trial:
            self._trial.end(error)

    @overload
    def epochs(self, epochs: int, *, start: int = 0) -> Timed[int]: ...
    @overload
    def epochs(self, epochs: Iterable[T]) -> Timed[T]: ...
    def epochs(self, epochs: int | Iterable[Any], *, start: int = 0) -> Timed[Any]:
        """Time each turn of a loop over `range(start, epochs)`, or over any iterable."""
        if not isinstance(epochs, Iterable):
            first = check_count("start", start, least=0)
            epochs = range(first, check_count("The number of epochs", epochs, least=0))
        elif start:
            raise InputError("start goes with a number of epochs. Pass range(start, end) instead.")
        return self._timed(epochs, timed_epochs)

    def steps(self, loader: Iterable[T]) -> Timed[T]:
        """Time each fetch from `loader`, and the step that follows it."""
        return self._timed(loader, timed_steps)

    def section(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Time a block apart from epochs and steps. It need not run on every rank."""
        name, trial = check_name("A section's name", name), self._started()
        return trial.session.stopwatch.section(name) if trial else contextlib.nullcontext()

    def log(self, name: str, value: SupportsFloat) -> None:
        """Record a quality figure, such as a validation loss. It need not run on every rank.

        `value` is a number, or a NumPy or torch value that holds one. A tensor on the GPU that the
        rank trains on is read later, without waiting for it. One on another device is read at once,
        as by `.item()`. A value that cannot be read gives a warning.
        """
        name, trial = check_name("A figure's name", name), self._started()
        if trial:
            trial.session.stopwatch.log(name, value)

    def close(self) -> None:
        """End the run, and wait a few seconds for it to be published.

        In a `finally` or `except` block, the exception at hand sets the run's status.
        """
        if self._trial:
            self._trial.end_during(sys.exc_info()[1])

    def _started(self) -> Trial | None:
        """Return the running trial, and start it if need be. An inert copy has none."""
        if self._trial:
            self._trial.take_turn()
        elif self._settings:
            self._trial = Trial(Session(self._settings), self)
            self._trial.take_turn()
            self._trial.session.begin()
        return self._trial

    def _timed(
        self, source: Iterable[T], timing: Callable[[Stopwatch, Iterable[T]], Iterator[T]]
    ) -> Timed[T]:
        trial = self._started()

        def iterate(items: Iterable[T]) -> Iterator[T]:
            if trial is None:
                return iter(items)
            self._started()  # The loop may begin long after it was made.
            return timing(trial.session.stopwatch, items)

        return Timed(source, iterate)


def _announce_recorder() -> None:
    """Tell `scalability record` that the script records itself, and end earlier trials' turns."""
    supervision.current.attaches = False
    supervision.current.claim()
    move_on()
