"""The operators through which all of torch.distributed passes, and how to read their arguments."""

from __future__ import annotations

from typing import Any, NamedTuple


class Operator(NamedTuple):
    """Where a `c10d` operator keeps its arguments, and its function in torch.distributed."""

    function: str
    #: Positions of the arguments: the tensors that give the size, the group, and the peer.
    payload: int
    group: int
    peer: int | None = None
    #: The payload is one rank's share of the full buffer.
    shard: bool = False


OPERATORS = {
    "allreduce_": Operator("all_reduce", 0, 1),
    "allreduce_coalesced_": Operator("all_reduce_coalesced", 0, 1),
    "allgather_": Operator("all_gather", 0, 2),
    "allgather_coalesced_": Operator("all_gather_coalesced", 0, 2),
    "_allgather_base_": Operator("all_gather_into_tensor", 0, 2),
    "allgather_into_tensor_coalesced_": Operator("all_gather_into_tensor", 0, 2),
    "reduce_scatter_": Operator("reduce_scatter", 1, 2),
    "_reduce_scatter_base_": Operator("reduce_scatter_tensor", 1, 2),
    "reduce_scatter_tensor_coalesced_": Operator("reduce_scatter_tensor", 1, 2),
    "alltoall_": Operator("all_to_all", 1, 2),
    "alltoall_base_": Operator("all_to_all_single", 1, 2),
    "broadcast_": Operator("broadcast", 0, 1),
    "reduce_": Operator("reduce", 0, 1),
    "gather_": Operator("gather", 1, 2, shard=True),
    "scatter_": Operator("scatter", 0, 2, shard=True),
    "barrier": Operator("barrier", 0, 1),
    "monitored_barrier_": Operator("monitored_barrier", 0, 1),
    "send": Operator("send", 0, 1, peer=2),
    "recv_": Operator("recv", 0, 1, peer=2),
    "recv_any_source_": Operator("recv", 0, 1),
}


def measure(payload: Any) -> tuple[int, Any]:
    """Return the bytes in a tensor or in lists of them, and one of the tensors if there is any."""
    if type(payload) is not list:
        dense = payload._values() if payload.is_sparse else payload
        return dense.nbytes, payload
    total, tensor = 0, None
    for item in payload:
        size_bytes, tensor = measure(item)
        total += size_bytes
    return total, tensor
