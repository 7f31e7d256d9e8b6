"""What a rank saw of the model that it trains."""

from __future__ import annotations

from typing import Literal

import msgspec

Precision = Literal["fp64", "fp32", "tf32", "bf16", "fp16", "fp8"]


class CountedStep(msgspec.Struct, frozen=True):
    """The model FLOPs of one step on one rank."""

    #: The work that is this rank's alone, and that which every tensor-parallel peer repeats.
    own_flops: float = 0
    repeated_flops: float = 0
    tokens: int = 0


class SeenModel(msgspec.Struct, frozen=True):
    """The rank's part of the model: all of it, or its pipeline stages."""

    arguments: list[str] = []
    #: Parameters whose whole size is known. None if no model was found.
    parameters: int | None = None
    #: Those of which the rank knows only its own tensor-parallel shard, or only its own experts.
    shard_parameters: int = 0
    expert_parameters: int = 0
    #: Whether any parameter says that it is split by tensor parallelism, or is a DTensor.
    tensor_parallel: bool = False
    dtensors: bool = False
    #: The shapes of the parameters of its largest layers, each kind of layer once.
    layers: list[list[list[int]]] = []
    precision: Precision | None = None
    #: The tokens of each step that was watched, and the lengths of their sequences.
    tokens: list[int] = []
    lengths: list[int] = []
    #: For each of `tokens`, the steps that it stands for: those since the one watched before.
    weights: list[int] = []
    counts: list[CountedStep] = []
    #: Completes "FLOPs were not counted: ...".
    flops_reason: str | None = None

    @property
    def mean_tokens(self) -> float:
        """The tokens of an average step. Later steps are watched more rarely, and so weigh more."""
        weights = self.weights or [1] * len(self.tokens)
        return sum(n * weight for n, weight in zip(self.tokens, weights, strict=True)) / sum(
            weights
        )
