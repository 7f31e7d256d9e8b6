"""Tell which runs trained the same thing on the same kind of machine."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from scalability_profiling.shared.wording import abbreviated
from scalability_report.model import Run

T = TypeVar("T", bound=Hashable)

#: Tensor parallelism pads the vocabulary to a multiple of 128 × its size. At a size of 8, that adds
#: 0.7 % to GPT-2's 124 million parameters, and less to any larger model.
_PADDING = 0.01


@dataclass(frozen=True)
class Workload:
    """What runs must share to lie on one curve. None means that none of them says."""

    #: The source's own name for it, if any.
    name: str = ""
    gpu_model: str | None = None
    parameters: int | None = None
    precision: str | None = None
    sequence_length: int | None = None

    def model_words(self) -> dict[str, str]:
        """Return words for what is known of the model, each under the name of its field."""
        words = {
            "parameters": self.parameters and f"{abbreviated(self.parameters)} parameters",
            "sequence_length": self.sequence_length and f"sequence {self.sequence_length:,}",
            "precision": self.precision,
        }
        return {key: text for key, text in words.items() if text}

    def trains_as(self, other: Workload) -> bool:
        """Return whether the two are the same but for the hardware."""
        return replace(self, gpu_model=other.gpu_model) == other


def find_workloads(runs: Sequence[Run]) -> list[Workload]:
    """Return each run's workload.

    A run that does not state a value takes that of the runs of its name, if they all agree.
    """
    by_name: dict[str, list[int]] = {}
    for index, run in enumerate(runs):
        by_name.setdefault(run.workload, []).append(index)
    workloads: dict[int, Workload] = {}
    for name, indices in by_name.items():
        alike = [runs[index] for index in indices]
        columns = zip(
            [run.facts.gpu_model for run in alike],
            _filled(_model_sizes(alike)),
            _filled([run.training.precision for run in alike]),
            _filled([run.training.sequence_length for run in alike]),
            strict=True,
        )
        workloads.update(zip(indices, (Workload(name, *row) for row in columns), strict=True))
    return [workloads[index] for index in range(len(runs))]


def _model_sizes(runs: Sequence[Run]) -> list[int | None]:
    """Return each run's parameters, with one number for the counts that can be the same model's."""
    ranges = [_parameter_range(run) for run in runs]
    models: list[int] = []
    chosen: dict[tuple[int, int], int] = {}
    for most, least in sorted(set(filter(None, ranges))):
        if not models or models[-1] < least:
            models.append(most)
        chosen[most, least] = models[-1]
    return [chosen[bounds] if bounds else None for bounds in ranges]


def _parameter_range(run: Run) -> tuple[int, int] | None:
    """Return the most and the least parameters that the run's model can have, if it says."""
    count, layout = run.training.parameters, run.facts.layout
    if count is None:
        return None
    padding = round(_PADDING * count) if layout and layout.tp > 1 else 0
    return count, count - run.training.copied_parameters - padding


def _filled(values: Sequence[T | None]) -> list[T | None]:
    known = set(values) - {None}
    return [*known] * len(values) if len(known) == 1 else list(values)
