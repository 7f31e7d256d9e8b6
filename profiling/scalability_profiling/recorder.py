"""`Recorder`: the three lines that a training script adds."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any, Literal, TypeVar, overload

from scalability_profiling.errors import InputError
from scalability_profiling.recording import supervision
from scalability_profiling.recording.loops import Timed, timed_epochs, timed_steps
from scalability_profiling.recording.session import Session
from scalability_profiling.recording.settings import check_count, check_name

__all__ = ["Recorder"]

T = TypeVar("T")


class Recorder:
    """Records one job's times, GPU readings and profile to MLflow. Make one on every rank.

    Bad arguments raise at once. After that a fault in the recording is a warning, never an error.
    Under `scalability record`, arguments that are left out come from the command's options.

    Args:
        experiment: The MLflow experiment, shared by all the jobs of a study. By default
            MLFLOW_EXPERIMENT_NAME, else the script's name.
        strategy: The series that the job belongs to, such as "ddp". By default "distributed", or
            "non-distributed" for one rank, which then serves as the baseline of other strategies.
        tracking_uri: By default MLFLOW_TRACKING_URI, else mlflow.db in the working directory.
        run_name: By default the strategy, the size and a short id.
        params: Further MLflow params, such as hyperparameters.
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
    ) -> None:
        self._settings = supervision.settings_for(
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
        )
        self._session: Session | None = None
        self._closed = False
        self._supervisor = supervision.current
        self._supervisor.attaches = False
        self._supervisor.claim()

    def __enter__(self) -> Recorder:
        if self._closed:
            self._session, self._closed = None, False  # Entering again records another job.
        self._started()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end(error)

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
        return Timed(epochs, functools.partial(timed_epochs, self._started().stopwatch))

    def steps(self, loader: Iterable[T]) -> Timed[T]:
        """Time each fetch from `loader`, and the step that follows it."""
        return Timed(loader, functools.partial(timed_steps, self._started().stopwatch))

    def section(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Time a block apart from epochs and steps. It need not run on every rank."""
        return self._started().stopwatch.section(check_name("A section's name", name))

    def close(self) -> None:
        """End the run, and wait a few seconds for it to be published.

        In a `finally` or `except` block, the exception at hand sets the run's status.
        """
        self._end(sys.exc_info()[1])

    def _started(self) -> Session:
        if self._session is None:
            self._session = Session(self._settings)
            atexit.register(self._end_at_exit)
            self._supervisor.endings.append(self._end)
            self._session.begin()
        return self._session

    def _end(self, error: BaseException | None) -> None:
        if self._session is not None and not self._closed:
            self._closed = True
            atexit.unregister(self._end_at_exit)
            if self._end in self._supervisor.endings:
                self._supervisor.endings.remove(self._end)
            self._session.end(error)

    def _end_at_exit(self) -> None:
        # Python leaves an uncaught exception here. At a prompt it may be an old, harmless one.
        self._end(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
