"""How the job splits its work, as far as this rank's objects state it."""

from __future__ import annotations

import math
import re
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from scalability_profiling.launcher import initialised_distributed
from scalability_profiling.recording import supervision
from scalability_profiling.recording.guard import guarded
from scalability_profiling.recording.survey import LiveObjects
from scalability_profiling.shared.spool.writer import SpoolWriter

#: The names that torchtitan, Accelerate, Lightning and torch's tutorials give a mesh's dimensions.
_MESH_NAMES = {
    "dp": r"(dp|ddp|e?fsdp|hsdp|data|batch|replica|replicate|shard)(_.*)?",
    "tp": r"tp|mp|(tensor|model)(_parallel)?",
    "pp": r"pp|(pipe|pipeline|stage)(_parallel)?",
    "cp": r"cp|ulysses|ring|context(_parallel)?",
    "ep": r"ep|experts?(_parallel)?",
}
#: The functions of Megatron's `parallel_state`, between `get_` and `_parallel_world_size`.
_MEGATRON_SIZES = {
    "dp": "data",
    "tp": "tensor_model",
    "pp": "pipeline_model",
    "cp": "context",
    "ep": "expert_model",
}
_FSDP1_ZERO_STAGES = {"NO_SHARD": 0, "SHARD_GRAD_OP": 2, "_HYBRID_SHARD_ZERO2": 2}
#: Libraries through which ranks can communicate unseen.
_OTHER_CHANNELS = (
    *("horovod", "mpi4py.MPI", "byteps", "bagua", "hivemind", "smdistributed", "torchcomms"),
    *("torchft", "torch_xla", "cupy.cuda.nccl", "ray.util.collective"),
)


#: The data-parallel wrappers whose parameters a recording of this process has seen trained.
_surveyed_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()


def describe_layout(spool: SpoolWriter, objects: LiveObjects) -> None:
    """Record what this rank's meshes, groups and frameworks say of the layout."""
    supervisor, has_group = supervision.current, bool(initialised_distributed())
    seen: dict[str, Any] = {
        "has_process_group": has_group,
        "has_other_channel": not supervision.has_used_torch() or _imports_other_channel(),
    }
    stated: dict[str, int] = {}
    if has_group:
        # Of two sources that state a value, the earlier one counts.
        for source in (_megatron, _deepspeed, _accelerate, _pipeline, _wrappers, _tensors, _meshes):
            with guarded(spool, f"Reading the layout from {source.__name__[1:]}"):
                stated = {**{key: int(value) for key, value in source(objects).items()}, **stated}
        for key in ("gradient_ranks", "micro_batches"):
            seen[key] = stated.pop(key, None)
        seen["gradient_bytes"] = sum(p.numel() * p.element_size() for p in _trained(objects))
    supervisor.seen_layout = stated
    spool.describe(layout={**seen, "stated": stated})


def _imports_other_channel() -> bool:
    rpc = sys.modules.get("torch.distributed.rpc")
    has_rpc = getattr(rpc, "_is_current_rpc_agent_set", bool)()
    return has_rpc or any(name in sys.modules for name in _OTHER_CHANNELS)


def _trained(objects: LiveObjects) -> list[Any]:
    """Return the parameters that optimizers hold or, without an optimizer, all trainable ones."""
    groups = (
        group
        for optimizer in objects.of("torch.optim", "Optimizer")
        for group in vars(optimizer).get("param_groups", ())
    )
    held = {id(p): p for group in groups for p in group["params"]}
    parameters = held.values() or objects.of("torch.nn", "Parameter")
    return [p for p in parameters if p.requires_grad]


def _megatron(objects: LiveObjects) -> dict[str, int]:
    state = sys.modules.get("megatron.core.parallel_state")
    if state is None or not state.model_parallel_is_initialized():
        return {}
    getters = {
        key: getattr(state, f"get_{name}_parallel_world_size", None)
        for key, name in _MEGATRON_SIZES.items()
    }
    return {key: size for key, get in getters.items() if get and (size := get())}


def _deepspeed(objects: LiveObjects) -> dict[str, int]:
    engines = objects.of("deepspeed.runtime.engine", "DeepSpeedEngine")
    # An engine without an optimizer holds a reference or a reward model.
    engine = next((one for one in engines if vars(one).get("optimizer") is not None), None)
    if engine is None:
        return {}
    own = vars(engine)
    pp, cp = own.get("num_stages") or 1, own.get("sequence_parallel_size") or 1
    dp = min(own["dp_world_size"], initialised_distributed().get_world_size() // (pp * cp))
    return {
        "dp": dp,
        "tp": initialised_distributed().get_world_size() // (dp * pp * cp),
        "pp": pp,
        "cp": cp,
        "ep": max((layer.ep_size for layer in objects.of("deepspeed.moe.layer", "MoE")), default=1),
        "zero": engine.zero_optimization_stage(),
        "micro_batch": engine.train_micro_batch_size_per_gpu(),
        "accumulation": engine.gradient_accumulation_steps(),
    }


def _accelerate(objects: LiveObjects) -> dict[str, int]:
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    config = state and state._shared_state.get("parallelism_config")
    if not config:
        return {}
    return {
        "dp": config.dp_replicate_size * config.dp_shard_size,
        "tp": config.tp_size,
        "cp": config.cp_size * getattr(config, "sp_size", 1),
    }


def _pipeline(objects: LiveObjects) -> dict[str, int]:
    stages = objects.of("torch.distributed.pipelining.stage", "_PipelineStageBase")
    # A rank may hold several stages, so the degree is the size of their group.
    stated = {"pp": stages[0].group_size} if stages else {}
    schedules = objects.of("torch.distributed.pipelining.schedules", "_PipelineSchedule")
    # A schedule for validation may cut its batches differently.
    counts = {one._n_microbatches for one in schedules if one._has_backward}
    return {**stated, "micro_batches": counts.pop()} if len(counts) == 1 else stated


def _wrappers(objects: LiveObjects) -> dict[str, int]:
    """Return over how many ranks gradients are averaged, and what those ranks shard."""
    found = list(_gradient_groups(objects))
    if not found:
        return {}
    sizes, stages = zip(*found, strict=True)
    return {"gradient_ranks": max(sizes), "zero": max(stages)}


def _gradient_groups(objects: LiveObjects) -> Iterator[tuple[int, int]]:
    """Yield the number of ranks and the ZeRO stage of each data-parallel wrapper."""
    for module in _in_use(objects, "torch.nn.parallel", "DistributedDataParallel"):
        yield module.process_group.size(), 0
    for optimizer in objects.of("torch.distributed.optim", "ZeroRedundancyOptimizer"):
        yield optimizer.world_size, 1
    for module in _in_use(objects, "torch.distributed.fsdp", "FullyShardedDataParallel"):
        across_nodes = vars(module).get("_inter_node_pg")  # Hybrid sharding's replicas.
        size = module.world_size * (across_nodes.size() if across_nodes else 1)
        yield size, _FSDP1_ZERO_STAGES.get(module.sharding_strategy.name, 3)
    for state, group in _fsdp2_groups(objects):
        # By default FSDP2 frees all gathered parameters after the forward pass but the root's.
        frees = group.post_forward_mesh_info or getattr(state, "_auto_reshard_after_forward", None)
        shards = group.mesh_info.shard_mesh_dim is not None
        yield group.mesh_info.mesh.size(), (3 if frees else 2) if shards else 0


def _in_use(objects: LiveObjects, module: str, name: str) -> list[Any]:
    """Return a class's wrappers, but for an earlier recording's that are no longer trained.

    torch's hooks can keep a wrapper alive for good.
    """
    wrappers, trained = objects.of(module, name), set(map(id, _trained(objects)))
    current = {one for one in wrappers if not trained.isdisjoint(map(id, one.parameters()))}
    _surveyed_wrappers.update(current)
    return [one for one in wrappers if one in current or one not in _surveyed_wrappers]


def _fsdp2_groups(objects: LiveObjects) -> Iterator[tuple[Any, Any]]:
    """Yield each of FSDP2's groups of parameters, after its module's state."""
    for package in ("fsdp._fully_shard", "_composable.fsdp"):  # The second is torch 2.5's.
        for state in objects.of(f"torch.distributed.{package}._fsdp_state", "FSDPState"):
            groups = vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]
            yield from ((state, group) for group in groups if group)


def _tensors(objects: LiveObjects) -> dict[str, int]:
    """Return the tensor-parallel size: over how many ranks, FSDP's apart, parameters are cut."""
    fsdp_meshes = {id(m := group.mesh_info.mesh): m for _, group in _fsdp2_groups(objects)}
    fsdp_groups = [group for mesh in fsdp_meshes.values() for group in mesh.get_all_groups()]
    # Frozen parameters count too, since adapters may be all that is trained.
    tensors = objects.of("torch.distributed.tensor", "DTensor")
    cuts = {(t.device_mesh, t.placements) for t in tensors if getattr(t, "_is_param", False)}
    sizes = [
        math.prod(
            mesh.size(dim)
            for dim, placement in enumerate(placements)
            if not placement.is_replicate()
            and _degree_of(mesh, dim) in ("tp", None)
            and mesh.get_group(dim) not in fsdp_groups
        )
        for mesh, placements in cuts
    ]
    return {"tp": max(sizes)} if max(sizes, default=1) > 1 else {}


def _meshes(objects: LiveObjects) -> dict[str, int]:
    """Return the degrees that the dimensions of device meshes are named after."""
    stated: dict[str, int] = {}
    meshes = objects.of("torch.distributed.device_mesh", "DeviceMesh")
    for mesh in sorted(meshes, key=lambda mesh: mesh.size()):  # A whole mesh overrules its slices.
        sizes: dict[str | None, int] = {}
        for dim in range(mesh.ndim):
            degree = _degree_of(mesh, dim)
            sizes[degree] = sizes.get(degree, 1) * mesh.size(dim)
        # Slices, flattened meshes and those of experts hold only some of the replicas, or more.
        is_whole = mesh.size() == initialised_distributed().get_world_size()
        if not is_whole or None in sizes or "ep" in sizes or "cp" in stated:
            sizes.pop("dp", None)
        stated.update({degree: size for degree, size in sizes.items() if degree})
    return stated


def _degree_of(mesh: Any, dim: int) -> str | None:
    """Return the degree that a mesh's dimension is named after, or None."""
    name = str(mesh.mesh_dim_names[dim]).lower() if mesh.mesh_dim_names else ""
    return next((key for key, names in _MESH_NAMES.items() if re.fullmatch(names, name)), None)
