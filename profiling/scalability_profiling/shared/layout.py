"""How a job splits its model and its batch over its ranks."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral

from scalability_profiling.errors import InputError
from scalability_profiling.shared.wording import counted

#: The degrees whose product is the number of ranks. Experts are spread over the same ranks.
DEGREES = ("dp", "tp", "pp", "cp")
_LAST_ZERO_STAGE = 3
#: Far above any degree, micro-batch or accumulation in use.
_MAX_VALUE = 10**9


@dataclass(frozen=True)
class SeenPipeline:
    """What a rank saw of its pipeline: its stages and their schedule."""

    #: The schedule's class without the word "Schedule", such as "1F1B"; or "DeepSpeed".
    schedule: str = ""
    #: The number of ranks that a micro-batch passes through, and this rank's place among them.
    depth: int = 1
    position: int = 0
    #: The stages that this rank runs, from 0. An interleaved schedule gives it several.
    stages: list[int] = field(default_factory=list)
    micro_batches: int | None = None


@dataclass(frozen=True)
class Layout:
    """A job's degrees of parallelism. None means not known."""

    #: The replicas: groups of ranks that each read a batch of their own. FSDP's shards count.
    dp: int
    #: The tensor, pipeline, context and expert parallel sizes.
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    #: What the replicas shard: 0 nothing, 1 optimizer state, 2 also gradients, 3 also parameters.
    zero: int | None = None
    #: The samples in one forward pass, and the forward passes of a replica in one step.
    micro_batch: int | None = None
    accumulation: int | None = None

    @property
    def world_size(self) -> int:
        return self.dp * self.ranks_per_replica

    @property
    def ranks_per_replica(self) -> int:
        return self.tp * self.pp * self.cp

    @property
    def split(self) -> tuple[int, ...]:
        """How the model is split: all but the replicas and the batch."""
        return self.tp, self.pp, self.cp, self.ep, self.zero or 0

    def describe(self, *, with_dp: bool = True) -> str:
        """Return it in words, such as `DP 4 × TP 2, ZeRO-1, micro-batch 2`."""
        degrees = [
            f"{name.upper()} {getattr(self, name):,}"
            for name in DEGREES
            if getattr(self, name) > 1 and (with_dp or name != "dp")
        ]
        words = [" × ".join(degrees) or ("DP 1" if with_dp else "DP only")]
        if self.ep > 1:
            words.append(f"EP {self.ep:,}")
        if self.zero:
            words.append(f"ZeRO-{self.zero}")
        if self.micro_batch:
            words.append(f"micro-batch {self.micro_batch:,}")
        return ", ".join(words)

    def __str__(self) -> str:
        return self.describe()


LAYOUT_KEYS = tuple(field.name for field in fields(Layout))


def parse_layout(given: str | Mapping[str, object]) -> dict[str, int]:
    """Return the values of `tp=2,pp=2`, or of a dict of the same. Raises InputError if bad."""
    pairs: list[tuple[object, object]]
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        parts = re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", str(given)))
        pairs = [part.partition("=")[::2] for part in parts if part]
    stated: dict[str, int] = {}
    for name, value in pairs:
        key = str(name).lower().replace("-", "_")
        if key not in LAYOUT_KEYS:
            raise InputError(
                f"A layout has no “{name!s:.40}”. Write it as tp=2,pp=2, with any of "
                f"{', '.join(LAYOUT_KEYS)}."
            )
        if key in stated:
            raise InputError(f"The layout gives {key} twice. Give each value once.")
        stated[key] = _check_value(key, value)
    if not stated:
        raise InputError("The layout is empty. Write it as tp=2,pp=2, or leave it out.")
    return stated


def complete_layout(stated: Mapping[str, int], world_size: int) -> Layout:
    """Return the layout of a job, in which dp by default takes the ranks that are left.

    Raises InputError if the stated degrees do not multiply to `world_size`.
    """
    degrees = {name: stated[name] for name in DEGREES if name in stated}
    product = math.prod(degrees.values())
    dp, left_over = divmod(world_size, product)
    if left_over or ("dp" in stated and dp != 1):
        words = " × ".join(f"{name}={value}" for name, value in degrees.items())
        relation = "is not" if "dp" in stated else "does not divide"
        raise InputError(
            f"The layout {words} takes {counted(product, 'rank')}, which {relation} the job's "
            f"size of {world_size:,}. Change the layout or the size."
        )
    if world_size % stated.get("ep", 1):
        raise InputError(
            f"The layout's ep={stated['ep']} does not divide the job's size of {world_size:,}. "
            "Change the layout or the size."
        )
    return Layout(**{"dp": dp, **stated})


def _check_value(key: str, value: object) -> int:
    least, most = (0, _LAST_ZERO_STAGE) if key == "zero" else (1, _MAX_VALUE)
    is_whole = isinstance(value, Integral | str) and re.fullmatch(r"[0-9]{1,10}", str(value))
    if not (is_whole and least <= int(str(value)) <= most):
        limits = f"from 0 to {most}" if key == "zero" else "from 1 up"
        raise InputError(f"The layout's {key} must be a whole number {limits}, not {value!r:.40}.")
    return int(str(value))
