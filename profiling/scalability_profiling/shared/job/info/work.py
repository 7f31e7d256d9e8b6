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


class SeenLayout(msgspec.Struct, frozen=True):
    """What the rank's own objects state of the job's layout."""
