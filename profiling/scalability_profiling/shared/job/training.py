"""What a job trained: its model, its tokens and its FLOPs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from scalability_profiling.shared.job.data import Job
from scalability_profiling.shared.job.facts import JobFacts

Precision = Literal["fp64", "fp32", "tf32", "bf16", "fp16", "fp8"]


@dataclass(frozen=True)
class Training:
    """The model and the work of one run. None means not known."""

    #: Of the whole model, however it is sharded.
    parameters: int | None = None
    #: How many of those may be counted twice, because pipeline stages hold copies of a tied layer.
    copied_parameters: int = 0
    #: That of the matrix products, which decides a GPU's peak.
    precision: Precision | None = None
    #: In tokens. None also where it varies from batch to batch.
    sequence_length: int | None = None
    #: Over all ranks, with work that several of them share counted once.
    tokens_per_step: float | None = None
    #: Model FLOPs, forward and backward, without recomputation. A source gives one of the three.
    flops_per_step: float | None = None
    flops_per_token: float | None = None
    flops_per_s: float | None = None
    #: The MFU that the source itself states, from 0 to 1.
    stated_mfu: float | None = None
    #: Completes "FLOPs are ...": where the count comes from, and by which convention.
    flops_source: str | None = None
    #: Completes "FLOPs were not counted: ...". It names the operators that a count lacks.
    flops_reason: str | None = None
    #: The script's arguments, with secrets masked.
    arguments: tuple[str, ...] = ()


def gather_training(job: Job, facts: JobFacts) -> Training:
    """Work out what a job trained, from what its ranks saw and what the user stated."""
    return Training(
        tokens_per_step=job.info.tokens_per_step, flops_per_step=job.info.flops_per_step
    )
