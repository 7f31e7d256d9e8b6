"""What a rank saw of its data, and of how the job splits its work."""

from __future__ import annotations

import msgspec


class LoaderSizes(msgspec.Struct, frozen=True):
    """What the rank's first loader showed. None means that it could not be seen."""

    #: In samples: of one batch, of the data set, and of what this rank's sampler draws.
    batch_size: int | None = None
    dataset_size: int | None = None
    drawn: int | None = None
    #: The number of different shards. Ranks beyond that repeat a peer's samples.
    replicas: int | None = None
    #: The loader's batches in one update, which `batch_size` covers, and its backward passes.
    batches: int | None = None
    backward_passes: int | None = None
    #: A checksum of the first batch, which is the same on ranks that read the same data.
    fingerprint: int | None = None
    #: The steps of one pass over it.
    steps: int | None = None


class SeenLayout(msgspec.Struct, frozen=True):
    """What the rank's own objects state of the job's layout."""

    #: The fields of `Layout` that a framework, a pipeline, the parameters or a mesh state.
    stated: dict[str, int] = {}
    #: The number of ranks over which DDP, FSDP or a sharded optimizer averages gradients.
    gradient_ranks: int | None = None
    #: Into how many micro-batches a pipeline's schedule cuts a batch.
    micro_batches: int | None = None
    #: The size of the rank's trainable parameters, and so of its gradients.
    gradient_bytes: int = 0
    has_process_group: bool = False
    #: It may communicate by other means than torch.distributed, such as Horovod or MPI.
    has_other_channel: bool = False
