"""Find the model that this rank trains, and its whole size however it is sharded."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from scalability_profiling.recording.survey import LiveObjects

Shape = tuple[int, ...]

#: The names of attributes and classes that hold an averaged copy of the weights.
_AVERAGED = re.compile(r"(^|_)(ema|swa)(_|$)|EMA|Ema(?![a-z])|^AveragedModel$")
#: The names of tables of tokens, and of tables that hold something else.
_TOKENS = re.compile(r"tok|wte|word|vocab|embed_in")
_NO_TOKENS = re.compile(
    r"pos|wpe|(^|[._])pe$|type|segment|class(es)?(_|$)|label|rel_|relative|time|user|item|codebook"
    r"|per_layer"
)
#: The names of mesh dimensions over which replicas shard their parameters.
_DATA_DIMENSION = re.compile(r"dp|data|replica|shard|cp")
#: So many kinds of layer are stored. A tied layer is among the largest.
_MAX_LAYERS = 16


@dataclass
class Model:
    """What is needed of the model to watch its steps. It keeps none of the model alive."""

    #: The fields of `SeenModel` that tell its size.
    sizes: dict[str, object] = field(default_factory=dict)
    has_dtensors: bool = False
    #: By the `id` of each module that may embed tokens: its rows, and whether its name says so.
    tables: dict[int, tuple[int, bool]] = field(default_factory=dict)
    #: The sorted shapes of matrices as a rank multiplies by them: tensor-parallel shards, and rest.
    split_shapes: set[Shape] = field(default_factory=set)
    whole_shapes: set[Shape] = field(default_factory=set)
    #: The addresses of both, to tell apart those of one shape.
    split_addresses: set[int] = field(default_factory=set)
    whole_addresses: set[int] = field(default_factory=set)
    has_frozen: bool = False
    #: Whether it has attention or recurrence, and whether that takes time as the first dimension.
    has_sequences: bool = False
    time_first: bool = False
    device_type: str = "cpu"


def find_model(objects: LiveObjects) -> Model | None:
    """Return the modules that are being trained, as one model. None if there are none."""
    roots, trained, loose = _find_roots(objects)
    modules = {id(m): (name, m) for root in roots for name, m in _walk(root, "", trained, set())}
    layers = [layer for _, module in modules.values() for layer in _layers(module)]
    layers += [[(id(parameter), parameter, _whole_shape(parameter))] for parameter in loose]
    weights = {key: (parameter, shape) for layer in layers for key, parameter, shape in layer}
    if not weights:
        return None
    model = Model()
    whole = shards = experts = 0
    uses_fsdp = any(hasattr(type(module), "_get_fsdp_state") for _, module in modules.values())
    for parameter, shape in weights.values():
        is_shard = getattr(parameter, "tensor_model_parallel", False) and not _is_dtensor(parameter)
        if getattr(parameter, "allreduce", True) is False and not is_shard:
            experts += math.prod(shape)  # So DeepSpeed and Megatron mark their experts.
        elif is_shard:
            shards += math.prod(shape)
        else:
            whole += math.prod(shape)
        address = getattr(parameter, "_local_tensor", parameter).data_ptr()
        split = shape if is_shard else _tensor_parallel_shape(parameter)
        # On a mesh of one dimension, FSDP's shards look like those of tensor parallelism.
        if split and not (uses_fsdp and not is_shard and parameter.device_mesh.ndim == 1):
            model.split_shapes.add(tuple(sorted(split)))
            model.split_addresses.add(address)
        else:
            model.whole_shapes.add(tuple(sorted(shape)))
            model.whole_addresses.add(address)
        model.has_frozen |= not parameter.requires_grad
        if parameter.device.type != "cpu":
            model.device_type = parameter.device.type
    kinds = {tuple(shape for _, _, shape in layer) for layer in layers if layer}
    largest = sorted(kinds, key=lambda kind: (-sum(map(math.prod, kind)), kind))[:_MAX_LAYERS]
    model.has_dtensors = any(_is_dtensor(parameter) for parameter, _ in weights.values())
    model.sizes = {
        "parameters": whole,
        "shard_parameters": shards,
        "expert_parameters": experts,
        "tensor_parallel": bool(model.split_shapes),
        "dtensors": model.has_dtensors,
        "layers": [[list(shape) for shape in kind[:_MAX_LAYERS]] for kind in largest],
    }
    for name, module in modules.values():
        _note_role(model, name.lower(), module)
    return model


def _note_role(model: Model, name: str, module: Any) -> None:
    """Note whether a module may embed tokens, and whether it works along sequences."""
    kind, attributes = type(module).__name__, vars(module)
    rows = attributes.get("num_embeddings")
    own_name = re.sub(r"(\.\d+)+$", "", name).rpartition(".")[2]  # In a list, the list's name.
    if isinstance(rows, int) and "Bag" not in kind and not _NO_TOKENS.search(own_name):
        model.tables[id(module)] = (rows, bool(_TOKENS.search(own_name)))
    if "batch_first" in attributes or re.search("attention|attn|mamba", f"{name} {kind}".lower()):
        model.has_sequences = True
    model.time_first |= attributes.get("batch_first") is False


def _find_roots(objects: LiveObjects) -> tuple[list[Any], set[int], list[Any]]:
    """Return the outermost trained modules, trained parameters' ids, and those in no module."""
    optimized = {
        id(parameter): parameter
        for optimizer in objects.of("torch.optim.optimizer", "Optimizer")
        for group in vars(optimizer).get("param_groups", ())
        for parameter in group["params"]
    }
    # A stage's process may still hold the whole model, and DeepSpeed optimizes flat copies.
    stages = objects.of("torch.distributed.pipelining.stage", "_PipelineStageBase")
    engines = objects.of("deepspeed.runtime.engine", "DeepSpeedEngine")
    stated = [stage.submod for stage in stages] or [e.module for e in engines if e.optimizer]
    if stated:
        return stated, set(optimized), []
    modules = [m for m in objects.of("torch.nn.modules.module", "Module") if _is_built(m)]
    owned = {id(p): p for module in modules for p in _own_parameters(module)}
    trained = optimized.keys() & owned.keys()
    loose = [parameter for key, parameter in optimized.items() if key not in owned]
    if not trained:  # The optimizer has master copies, or the script updates by hand.
        trained = {key for key, parameter in owned.items() if _has_gradient(parameter)}
    if trained:
        loose = [p for p in loose if isinstance(p, sys.modules["torch"].nn.Parameter)]
    children = {id(child) for module in modules for child in module._modules.values()}
    outermost = [module for module in modules if id(module) not in children]
    return [module for module in outermost if _holds(module, trained)], trained, loose


def _is_built(module: Any) -> bool:
    return "_modules" in vars(module) and "_parameters" in vars(module)


def _has_gradient(parameter: Any) -> bool:
    return hasattr(parameter, "main_grad") or (parameter.is_leaf and parameter.grad is not None)


def _own_parameters(module: Any) -> list[Any]:
    return [parameter for _, parameter in module._parameters.items() if parameter is not None]


def _holds(module: Any, trained: set[int]) -> bool:
    return any(id(p) in trained for inner in module.modules() for p in _own_parameters(inner))


def _walk(module: Any, name: str, trained: set[int], met: set[int]) -> Iterator[tuple[str, Any]]:
    """Yield a module and those in it with their dotted names, but for averaged copies."""
    met.add(id(module))
    yield name, module
    for key, child in module._modules.items():
        if child is None or id(child) in met:
            continue
        is_averaged = _AVERAGED.search(key) or _AVERAGED.search(type(child).__name__)
        if not is_averaged or _holds(child, trained):
            yield from _walk(child, f"{name}.{key}", trained, met)


def _layers(module: Any) -> list[list[tuple[object, Any, Shape]]]:
    """Return a module's own parameters, each with a key and its whole shape, grouped by layer.

    FSDP1 flattens several layers into one parameter, which remembers what went into it.
    """
    own = [
        (id(parameter), parameter, _whole_shape(parameter))
        for parameter in _own_parameters(module)
        if not getattr(parameter, "_fsdp_flattened", False)
        and not hasattr(parameter, "_param_infos")
        and not type(parameter).__name__.startswith("Uninitialized")
    ]
    layers: dict[str, list[tuple[object, Any, Shape]]] = {".": [*own]}
    if (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is not None:
        parts = zip(flat._param_infos, flat._shapes, flat._param_extensions, strict=True)
        for index, (info, shape, dtensor_spec) in enumerate(parts):
            whole = tuple(getattr(dtensor_spec, "shape", shape))
            layers.setdefault(info.module_name, []).append(((id(flat), index), flat, whole))
    return list(layers.values())


def _whole_shape(parameter: Any) -> Shape:
    """Return the shape before ZeRO-3 or 4-bit packing changed it. A DTensor's own is whole."""
    packed = getattr(getattr(parameter, "quant_state", None), "shape", None)
    return tuple(getattr(parameter, "ds_shape", None) or packed or parameter.shape)


def _is_dtensor(parameter: Any) -> bool:
    return hasattr(parameter, "device_mesh") and hasattr(parameter, "placements")


def _tensor_parallel_shape(parameter: Any) -> Shape | None:
    """Return the shape of a DTensor's tensor-parallel shard, or None if it has none."""
    if not _is_dtensor(parameter):
        return None
    mesh, placement = parameter.device_mesh, parameter.placements[-1]  # FSDP's dimensions lead.
    name = (mesh.mesh_dim_names or [""])[-1].lower()
    if not hasattr(placement, "dim") or _DATA_DIMENSION.search(name) or mesh.shape[-1] == 1:
        return None
    shape = list(parameter.shape)
    local = parameter._local_tensor.shape[placement.dim]
    also_fsdp = any(getattr(p, "dim", None) == placement.dim for p in parameter.placements[:-1])
    shape[placement.dim] = -(-shape[placement.dim] // mesh.shape[-1]) if also_fsdp else local
    return tuple(shape)
