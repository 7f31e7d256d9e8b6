"""How much work a loader holds, as far as can be seen without touching its data."""

from __future__ import annotations

import contextlib
import itertools
import sys
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

#: How deep a batch is searched for a tensor, and how many items of each list or tuple.
_MAX_DEPTH, _MAX_ITEMS = 3, 8
#: A fingerprint reads about twice this many values of each tensor. A prime, so that its stride
#: seldom falls on one column, such as that of a start token.
_SAMPLED_VALUES = 127


@dataclass
class LoaderWork:
    """The size of one pass over a loader. A field is None where the loader does not show it."""

    steps: int | None = None
    batch_size: int | None = None
    dataset_size: int | None = None
    #: The number of samples that this rank's sampler draws.
    drawn: int | None = None
    #: The number of different shards. Ranks beyond that repeat a peer's samples.
    replicas: int | None = None
    #: The script holds the iterator, and may take further batches from it within a step.
    shared_iterator: bool = False
    #: Where updates are seen: the loader's batches in one, and its backward passes.
    batches: int | None = None
    backward_passes: int | None = None
    #: A checksum of the pass's first batch.
    fingerprint: int | None = None

    def see_first(self, batch: Any) -> None:
        """Take from the pass's first batch what the loader did not show."""
        self.batch_size = self.batch_size or batch_length(batch)
        self.fingerprint = fingerprint(batch)

    def ran_out_after(self, steps: int) -> None:
        """Correct the length: a dataset that shards itself often claims that of all shards."""
        if self.steps is not None and not self.shared_iterator:
            self.steps = steps

    def samples(self, steps_done: int) -> int | None:
        """Return this rank's samples in a whole pass. `steps_done` stands in for its length."""
        if self.batch_size is None:
            return self.drawn if self.steps is not None else None
        most = (steps_done if self.steps is None else self.steps) * self.batch_size
        if self.drawn is not None and most - self.batch_size < self.drawn <= most:
            return self.drawn
        return most

    @property
    def ends_with_short_batch(self) -> bool:
        if self.steps is None or self.batch_size is None:
            return False
        return self.samples(self.steps) != self.steps * self.batch_size


class Loaders:
    """Notices when the timed loops go through different data, such as training and validation."""

    def __init__(self) -> None:
        self._first_size: int | None = None
        self._noticed = False

    def add(self, work: LoaderWork) -> str | None:
        """Note a loop's loader. Returns a warning the first time that one differs in length."""
        size = work.dataset_size or work.steps
        self._first_size = self._first_size or size
        if self._noticed or size in (None, self._first_size):
            return None
        self._noticed = True
        return (
            f"recorder.steps() timed loaders of different lengths ({self._first_size:,} and "
            f"{size:,}), and all count as training. Put validation into recorder.section()."
        )


class BatchSizes:
    """Follows the batch size over epochs. A run is labelled with that of the first that counts."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._noticed = False
        #: True only for the epoch that follows the warm-up.
        self.changed_after_warm_up = False

    def add(self, size: int | None) -> str | None:
        """Note an epoch's batch size. Returns a warning at its first change after the warm-up."""
        self.changed_after_warm_up = False
        if size is None:
            return None
        if len(self._sizes) < 2:
            self._sizes.append(size)
            self.changed_after_warm_up = size != self._sizes[0]
        if self._noticed or size == self._sizes[-1]:
            return None
        self._noticed = True
        return (
            f"The batch size changed from {self._sizes[-1]:,} to {size:,} between counted epochs. "
            "Their times are averaged, and labelled with the first size."
        )


def inspect_loader(source: Any) -> LoaderWork:
    """Return what a loader's attributes show of its size. No batch is fetched."""
    loader = source
    if type(source).__module__.startswith("tqdm"):
        loader = _attribute(source, "iterable")
    batcher = _attribute(loader, "batch_sampler")
    sampler = _attribute(batcher, "sampler")
    if sampler is None:
        sampler = _attribute(loader, "sampler")
    if sampler is None:  # DeepSpeed's loader.
        sampler = _attribute(loader, "data_sampler")
    batch_size = _count(loader, "batch_size") or _count(batcher, "batch_size")
    # Accelerate can split each batch among the ranks, and only a batch then shows its size.
    if any(_attribute(part, "split_batches") is True for part in (loader, batcher)):
        batch_size = None
    sharders = (batcher, _attribute(loader, "dataset"))
    shards = next(
        (_count(part, "num_processes") for part in sharders if _is_accelerates(part)), None
    )
    return LoaderWork(
        steps=_length(source),
        batch_size=batch_size,
        dataset_size=_length(_attribute(loader, "dataset")),
        drawn=_length(sampler) if batcher is not None else None,
        replicas=_count(sampler, "num_replicas") or _count(batcher, "num_replicas") or shards,
        shared_iterator=isinstance(loader, Iterator),
    )


def batch_length(batch: Any) -> int | None:
    """Return the first dimension of the first tensor or array in a batch, or None."""
    shapes = (array.shape for array in _arrays(batch))
    return next((int(shape[0]) for shape in shapes if shape and shape[0] > 0), None)


def fingerprint(batch: Any) -> int | None:
    """Return a checksum of a few hundred values of each array in a batch, or None.

    A batch with a part on a device has none: reading it would wait for the device.
    """
    values = []
    with contextlib.suppress(Exception):  # Such as from a sparse tensor.
        for array in itertools.islice(_arrays(batch), _MAX_ITEMS):
            kind = type(array)
            is_plain_tensor = kind is getattr(sys.modules.get("torch"), "Tensor", None)
            if not (array.is_cpu if is_plain_tensor else kind.__module__ == "numpy"):
                return None
            flat = (array.detach() if is_plain_tensor else array).reshape(-1)
            size = flat.shape[0]
            spread, middle = flat[:: size // _SAMPLED_VALUES + 1], flat[size // 2 :]
            values += [spread.tolist(), middle[:_SAMPLED_VALUES].tolist()]
        return zlib.crc32(repr(values).encode()) if values else None
    return None


def _arrays(batch: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the tensors and arrays in a batch."""
    if isinstance(_attribute(batch, "shape"), tuple):
        yield batch
    elif depth < _MAX_DEPTH and isinstance(batch, Mapping | tuple | list):
        for part in batch.values() if isinstance(batch, Mapping) else batch[:_MAX_ITEMS]:
            yield from _arrays(part, depth + 1)


def _is_accelerates(value: Any) -> bool:
    return type(value).__module__.startswith("accelerate.")


def _attribute(value: Any, name: str) -> Any:
    try:
        return getattr(value, name, None)
    except Exception:
        return None


def _count(value: Any, name: str) -> int | None:
    count = _attribute(value, name)
    return count if isinstance(count, int) and count > 0 else None


def _length(value: Any) -> int | None:
    try:
        length = len(value)
    except Exception:
        return None
    return length if length < sys.maxsize else None  # Endless samplers claim the largest length.
