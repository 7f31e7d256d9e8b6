"""What a trace says of the rank that wrote it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from scalability_profiling.shared.trace.decoding import TraceHeader, whole_number

#: A larger world size or rank in a trace is taken as not stated.
MAX_RANKS = 1_000_000


@dataclass(frozen=True)
class Origin:
    """The rank, job and GPU that a trace came from. None means that the trace does not say."""

    rank: int | None
    world_size: int | None
    backend: str | None
    #: The size of every group that communicates, where the job can have only one.
    sole_group_size: int | None
    gpu_model: str | None
    #: How many GPUs ran kernels.
    devices: int
    #: What to add to a time to count from 1970, on the rank's own clock.
    base_ns: int


def read_origin(header: TraceHeader, devices: Collection[object]) -> Origin:
    """Read a trace's origin from its header. `devices` are the ids of the GPUs that ran kernels."""
    info = header.distributedInfo if isinstance(header.distributedInfo, dict) else {}
    world_size = whole_number(info.get("world_size"), MAX_RANKS + 1) or None
    groups = info.get("pg_config")
    sizes = {whole_number(g.get("pg_size"), MAX_RANKS + 1) for g in _dicts(groups)} - {1}
    gpus = _dicts(header.deviceProperties)
    used = [gpu for gpu in gpus if str(gpu.get("id")) in map(str, devices)] or gpus
    return Origin(
        rank=whole_number(info.get("rank"), world_size or MAX_RANKS),
        world_size=world_size,
        backend=str(info["backend"]) if "backend" in info else None,
        sole_group_size=world_size if world_size == 2 or sizes == {world_size} else None,
        gpu_model=str(used[0]["name"]) if devices and used and "name" in used[0] else None,
        devices=len(devices),
        base_ns=whole_number(header.baseTimeNanoseconds, 2**62) or 0,
    )


def _dicts(value: object) -> list[dict[str, object]]:
    values = list(value.values()) if isinstance(value, dict) else value
    return [item for item in values if isinstance(item, dict)] if isinstance(values, list) else []
