"""Patch the functions that write checkpoints, once the script imports their libraries."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from scalability_profiling.integrations.imports import when_imported

Timer = Callable[[], contextlib.AbstractContextManager[None]]

_LIGHTNING = {
    "trainer.trainer": ["Trainer.save_checkpoint"],
    # These also delete the checkpoint that the new one replaces.
    "callbacks.model_checkpoint": [
        "ModelCheckpoint._update_best_and_save",
        "ModelCheckpoint._save_none_monitor_checkpoint",
    ],
}
#: The writers in each module. One that the installed version lacks is passed over.
#: `_save_state_dict` and `serialize_file` catch callers that held on to the unpatched function.
_WRITERS = {
    "torch.serialization": ["save"],
    "torch.distributed.checkpoint.state_dict_saver": ["save", "async_save", "_save_state_dict"],
    "safetensors.torch": ["save_file", "save_model", "serialize_file"],
    "safetensors.numpy": ["save_file"],
    "transformers.modeling_utils": ["PreTrainedModel.save_pretrained"],
    "transformers.trainer": ["Trainer._save_checkpoint", "Trainer.save_model"],
    "accelerate.accelerator": ["Accelerator.save_state", "Accelerator.save_model"],
    "deepspeed.runtime.engine": [
        "DeepSpeedEngine.save_checkpoint",
        "DeepSpeedEngine.save_16bit_model",
    ],
    "lightning.fabric.fabric": ["Fabric.save"],
    **{
        f"{package}.{module}": names
        for package in ("lightning.pytorch", "pytorch_lightning")
        for module, names in _LIGHTNING.items()
    },
}


def watch_writers(timer: Timer) -> None:
    """Have every known writer run inside `timer()`. Writers call one another, so it must nest."""
    for module, names in _WRITERS.items():
        when_imported(module, functools.partial(_patch, timer, names))


def _patch(timer: Timer, names: list[str], module: Any) -> None:
    functions = {}
    for path in names:
        kind, _, name = path.rpartition(".")
        owner = getattr(module, kind, None) if kind else module
        if (original := getattr(owner, name, None)) is None:
            continue
        timed = _timed(original, timer, may_use_buffer=module.__name__ == "torch.serialization")
        setattr(owner, name, timed)
        if not kind:
            functions[id(original)] = timed
    if functions:
        _rebind(functions)


def _timed(write: Callable[..., Any], timer: Timer, *, may_use_buffer: bool) -> Callable[..., Any]:
    @functools.wraps(write)
    def timed(*arguments: Any, **keywords: Any) -> Any:
        if may_use_buffer:
            target = arguments[1] if len(arguments) > 1 else keywords.get("f")
            # Pickling a tensor saves it to a buffer, which is no checkpoint.
            if not isinstance(target, str | os.PathLike) and not hasattr(target, "name"):
                return write(*arguments, **keywords)
        with timer():
            return write(*arguments, **keywords)

    return timed


def _rebind(replacements: dict[int, Callable[..., Any]]) -> None:
    """Replace functions, given by their ids, in the modules that have imported them by name."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module.
            for name, value in names.copy().items():
                if id(value) in replacements:
                    names[name] = replacements[id(value)]
