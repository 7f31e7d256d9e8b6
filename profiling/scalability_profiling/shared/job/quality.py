"""How good a run's model became, and when."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Score:
    """One value of a quality figure, such as a validation loss."""

    value: float
    #: Since the first training step, with evaluation and without start-up. None if not known.
    time_s: float | None = None
    #: The samples that had been trained on.
    samples: float | None = None


@dataclass(frozen=True)
class Quality:
    """A run's quality figures, and its source's own verdict where that has a target."""

    #: By the figure's name, in the order of time.
    scores: dict[str, tuple[Score, ...]] = field(default_factory=dict)
    #: Whether the source has a target of its own, and so says whether the run reached it.
    has_target: bool = False
    #: What reaching that target took. None if the run never did, or if the source does not say.
    time_to_target_s: float | None = None
    samples_to_target: float | None = None
