"""A callback for the `Trainer` of Hugging Face Transformers."""

from __future__ import annotations

import importlib
import numbers
from typing import TYPE_CHECKING, Any

from scalability_profiling.integrations.driver import Driver
from scalability_profiling.integrations.loop_recording import VALIDATION
from scalability_profiling.recording import supervision
from scalability_profiling.recording.work import inspect_loader

__all__ = ["ScalabilityCallback"]

#: How the names end under which the Trainer logs an evaluation's speed.
_TIMINGS = ("_runtime", "_per_second", "_time")


def _callback_class() -> Any:
    try:
        return importlib.import_module("transformers.trainer_callback").TrainerCallback
    except ModuleNotFoundError as error:
        raise ImportError(
            "Install Transformers: pip install 'scalability-report[transformers]'"
        ) from error


_Callback = object if TYPE_CHECKING else _callback_class()


class ScalabilityCallback(_Callback):  # type: ignore[valid-type, misc]
    """Records each `Trainer.train` as one job. The arguments are those of `Recorder`."""

    def __init__(self, experiment: str | None = None, **options: Any) -> None:
        self._driver = Driver(supervision.settings_for(experiment, **options))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._driver.begin()
        self._driver.number_steps_from(state.global_step)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        loader = objects.get("train_dataloader")
        work, epoch = inspect_loader(loader), state.epoch or 0
        if work.steps is None:  # `epoch` is then a share of `max_steps`.
            epoch = self._driver.recording.epochs if self._driver.recording else 0
        self._driver.begin_epoch(work, [loader], int(epoch), resumed=epoch != int(epoch))

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._driver.begin_batch()

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._driver.end_batch(updated=False)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._driver.end_batch(updated=True)
        self._begin_what_follows(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._driver.end_epoch()
        self._begin_what_follows(control)

    def on_prediction_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._driver.begin_section(VALIDATION)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._driver.end_section()
        self._begin_what_follows(control)

    def on_predict(self, args: Any, state: Any, control: Any, *_: Any, **__: Any) -> None:
        self._driver.end_section()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        figures = {
            name: value
            for name, value in (logs or {}).items()
            if isinstance(value, numbers.Real) and _is_quality(str(name))
        }
        self._driver.log(figures)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._driver.end(None)

    def _begin_what_follows(self, control: Any) -> None:
        """Begin the evaluation that the flags announce, since no hook comes before it."""
        if control.should_evaluate:
            self._driver.begin_section(VALIDATION)


def _is_quality(name: str) -> bool:
    """Return whether the Trainer logs its training loss or an evaluation's result by this name."""
    return name == "loss" or (name.startswith("eval_") and not name.endswith(_TIMINGS))


def attach(trainer: Any) -> None:
    """Give a trainer our callback, unless it has one that works."""
    ours = [c for c in trainer.callback_handler.callbacks if isinstance(c, ScalabilityCallback)]
    if all(callback._driver.is_inert for callback in ours):
        trainer.add_callback(ScalabilityCallback())
