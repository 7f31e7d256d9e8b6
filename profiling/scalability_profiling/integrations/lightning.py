"""A callback for PyTorch Lightning, under either of its import names."""

from __future__ import annotations

import contextlib
import importlib
from typing import TYPE_CHECKING, Any

from scalability_profiling.integrations.driver import Driver
from scalability_profiling.integrations.loop_recording import VALIDATION
from scalability_profiling.recording import supervision
from scalability_profiling.recording.work import LoaderWork, inspect_loader

__all__ = ["ScalabilityCallback"]


def _callback_classes() -> tuple[type, ...]:
    """Return the `Callback` class of each Lightning package that is installed.

    Each package accepts only its own, so ours derives from all of them.
    """
    found = []
    for package in ("lightning.pytorch", "pytorch_lightning"):
        with contextlib.suppress(Exception):  # The one that is not used may be broken.
            found.append(importlib.import_module(package).Callback)
    if not found:
        raise ImportError("Install Lightning: pip install 'scalability-report[lightning]'")
    return tuple(found)


_Callback = object if TYPE_CHECKING else type("_Callback", _callback_classes(), {})


class ScalabilityCallback(_Callback):  # type: ignore[valid-type, misc]
    """Records each `Trainer.fit` as one job. The arguments are those of `Recorder`."""

    def __init__(self, experiment: str | None = None, **options: Any) -> None:
        self._driver = Driver(supervision.settings_for(experiment, **options))
        self._global_step = 0
        self._stepped = False
        self._handles: list[Any] = []
        #: The latest object that Lightning held for each figure, and the step of the latest look.
        self._seen: dict[str, object] = {}
        self._looked_at = 0

    def __getstate__(self) -> dict[str, Any]:
        # The handles lead to all of an optimizer's hooks, and Lightning's `log` to the whole model.
        own = {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}
        return {**own, "_handles": [], "_seen": {}}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._driver.prepare()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._driver.begin()
        self._driver.number_steps_from(_updates(trainer, pl_module))
        self._seen, self._looked_at = dict(_figures(trainer)), trainer.global_step
        if not pl_module.automatic_optimization:  # `global_step` misses bare optimizers.
            self._handles = [
                optimizer.register_step_post_hook(self._after_step)
                for optimizer in trainer.optimizers
                if hasattr(optimizer, "_optimizer_step_post_hooks")
            ]

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._log_new_figures(trainer)
        loaders = _flatten(trainer.train_dataloader)
        resumed = trainer.fit_loop.epoch_loop.batch_progress.current.ready > 0
        work = _work(trainer, loaders)
        self._driver.begin_epoch(work, loaders, trainer.current_epoch, resumed=resumed)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any) -> None:
        recording = self._driver.recording
        if recording and not recording.in_epoch and not recording.ended:  # Resumed within an epoch.
            self.on_train_epoch_start(trainer, pl_module)
        self._global_step, self._stepped = trainer.global_step, False
        if self._global_step - self._looked_at >= max(trainer.log_every_n_steps, 1):
            self._log_new_figures(trainer, only_losses=True)
        self._driver.begin_batch(batch)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._driver.end_batch(updated=self._stepped or trainer.global_step != self._global_step)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._driver.begin_section(VALIDATION)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._log_new_figures(trainer)
        self._driver.end_section(lingering=True)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._driver.end_epoch()
        self._driver.end_section()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._log_new_figures(trainer)
        self._end(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # Lightning turns SIGTERM into a SystemExit without a status.
        killed = getattr(trainer, "received_sigterm", False)
        self._end(KeyboardInterrupt("SIGTERM") if killed else exception)

    def _log_new_figures(self, trainer: Any, *, only_losses: bool = False) -> None:
        """Record the figures that the module has logged since the last look."""
        if self._driver.recording is None:
            return
        new = {
            name: value
            for name, value in _figures(trainer).items()
            if value is not self._seen.get(name)
            and (not only_losses or "loss" in str(name).lower())
        }
        self._seen.update(new)
        self._looked_at = trainer.global_step
        self._driver.log(new)

    def _after_step(self, *_: Any) -> None:
        self._stepped = True

    def _end(self, error: BaseException | None) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._driver.end(error)


def attach(trainer: Any) -> None:
    """Give a trainer our callback, unless it has one that works."""
    ours = [c for c in trainer.callbacks if isinstance(c, ScalabilityCallback)]
    if all(callback._driver.is_inert for callback in ours):
        trainer.callbacks.insert(0, ScalabilityCallback())


def _figures(trainer: Any) -> dict[str, object]:
    """Return what Lightning has already worked out of the figures that the module logs.

    The public `callback_metrics` would work out more, which can issue collectives.
    """
    return getattr(getattr(trainer, "_logger_connector", None), "_callback_metrics", {})


def _updates(trainer: Any, module: Any) -> int:
    """Return the steps so far. Unlike `global_step`, it counts several optimizers' step once."""
    if module.automatic_optimization:
        return int(trainer.global_step)
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


def _flatten(loaders: Any) -> list[Any]:
    """Return the loaders in a nest of lists and dicts, or in a combined loader."""
    parts = list(loaders.values()) if isinstance(loaders, dict) else loaders
    if isinstance(parts, list | tuple) and parts and all(_holds_loaders(p) for p in parts):
        return [loader for part in parts for loader in _flatten(part)]
    return list(getattr(loaders, "flattened", [loaders]))


def _holds_loaders(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_holds_loaders, value.values() if isinstance(value, dict) else value))
    return hasattr(value, "dataset")


def _work(trainer: Any, loaders: list[Any]) -> LoaderWork:
    """Return an epoch's work: that of the longest loader, at the combined loader's length."""
    work = max(map(inspect_loader, loaders), key=lambda work: work.steps or 0)
    if len(loaders) > 1:  # How they are combined decides the length.
        combined = inspect_loader(getattr(trainer.fit_loop, "_combined_loader", None))
        work.steps = combined.steps or work.steps
    return work
