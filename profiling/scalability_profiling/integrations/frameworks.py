"""Attach our callbacks to the frameworks that an unchanged script imports."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from typing import Any

import scalability_profiling
from scalability_profiling.integrations import hooks
from scalability_profiling.integrations.imports import when_imported
from scalability_profiling.recording import supervision
from scalability_profiling.shared.announce import get_logger
from scalability_profiling.shared.error_text import describe_error

#: For each module that defines a `Trainer`: our integration, and the method that trains.
_TRAINERS = {
    "lightning.pytorch.trainer.trainer": ("lightning", "fit"),
    "pytorch_lightning.trainer.trainer": ("lightning", "fit"),
    "transformers.trainer": ("transformers", "train"),
}
#: DeepSpeed's optimizers step a torch optimizer once for each group of parameters, or not at all
#: after an overflow. Their own `step` is the update.
_OUTER_OPTIMIZERS = {
    "deepspeed.runtime.zero.stage_1_and_2": "DeepSpeedZeroOptimizer",
    "deepspeed.runtime.zero.stage3": "DeepSpeedZeroOptimizer_Stage3",
    "deepspeed.runtime.fp16.fused_optimizer": "FP16_Optimizer",
    "deepspeed.runtime.fp16.unfused_optimizer": "FP16_UnfusedOptimizer",
}

_log = get_logger()


def imports_recorder() -> bool:
    """Return whether the script has imported `Recorder` or one of our callbacks."""
    return f"{scalability_profiling.__name__}.recorder" in sys.modules or any(
        f"{__package__}.{name}" in sys.modules for name, _ in _TRAINERS.values()
    )


@functools.cache
def watch_frameworks() -> None:
    """Patch the trainers, and DeepSpeed's optimizers, once the script imports them."""
    for module, (integration, method) in _TRAINERS.items():
        when_imported(module, functools.partial(_attach_before, integration, method))
    for module, name in _OUTER_OPTIMIZERS.items():
        when_imported(module, functools.partial(_watch_optimizer, name))


def _watch_optimizer(name: str, module: Any) -> None:
    if hasattr(module, name):
        hooks.patch_step(getattr(module, name), position=0)


def _attach_before(integration: str, method: str, module: Any) -> None:
    """Patch the `Trainer` of a module to attach our callback before `method` runs."""
    original = getattr(module.Trainer, method)

    @functools.wraps(original)
    def attached(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        supervisor = supervision.current
        if supervisor.stops:
            supervisor.stop()
        if supervisor.attaches:
            try:
                importlib.import_module(f"{__package__}.{integration}").attach(trainer)
            except Exception as error:
                _log.warning(
                    "scalability: no callback could be attached: %s", describe_error(error)
                )
        return original(trainer, *arguments, **keywords)

    setattr(module.Trainer, method, attached)
