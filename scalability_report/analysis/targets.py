"""Time to target: how long a run takes until its model is good enough."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from scalability_profiling.errors import InputError
from scalability_profiling.shared.job.quality import Quality
from scalability_profiling.shared.wording import suggest
from scalability_report.analysis.steady import SteadyRun
from scalability_report.model import Measurement, Run

#: The param in which a log's reader leaves the log's own target, as `--target` would give it.
TARGET_PARAM = "quality_target"


@dataclass(frozen=True)
class Target:
    """A quality to reach, such as a validation loss of at most 3.3."""

    name: str
    #: One of <=, <, >= and >.
    relation: str
    value: float

    def is_met_by(self, value: float) -> bool:
        is_beyond = value < self.value if "<" in self.relation else value > self.value
        return is_beyond or (value == self.value and "=" in self.relation)

    def __str__(self) -> str:
        relation = {"<=": "≤", ">=": "≥"}.get(self.relation, self.relation)
        return f"{self.name} {relation} {self.value:.10g}"


def parse_target(text: str) -> Target:
    """Parse a text such as `val_loss<=3.3`. Raises InputError if it is none."""
    plain = str(text).replace("≤", "<=").replace("≥", ">=")
    if match := re.fullmatch(
        r"([^<>=]{1,250})([<>]=?)\s*([-+]?[\d.]+(?:e[-+]?\d+)?)\s*", plain, re.I
    ):
        try:
            if match[1].strip() and math.isfinite(value := float(match[3])):
                return Target(match[1].strip(), match[2], value)
        except ValueError:
            pass
    raise InputError(
        f"--target takes a figure's name, <= or >=, and a number, as in 'val_loss<=3.3', not "
        f"{text!r:.80}. Put it in quotes, or the shell reads < as a redirection."
    )


def aim_at(runs: Sequence[Run], target: Target) -> list[Run]:
    """Return the runs with this target in place of their sources' own.

    Raises InputError if no run has the target's figure.
    """
    names = sorted({name for run in runs for name in run.quality.scores})
    if runs and target.name not in names:
        offer = suggest(target.name, names, "figures") if names else "Record one with recorder.log."
        raise InputError(f"No run has the quality figure “{target.name}”. {offer}")
    return [replace(run, quality=_aimed(run.quality, target)) for run in runs]


def _aimed(quality: Quality, target: Target) -> Quality:
    scores = [one for one in quality.scores.get(target.name, ()) if one.time_s is not None]
    first = next((one for one in scores if target.is_met_by(one.value)), None)
    if first is None:
        return Quality(quality.scores, has_target=bool(scores))
    return Quality(quality.scores, True, first.time_s, first.samples)


def has_missed(steady: SteadyRun) -> bool:
    """Return whether the run had a target, and never reached it."""
    return steady.run.quality.has_target and steady.run.quality.time_to_target_s is None


def tried_for_s(run: Run) -> float:
    """Return for how long a run is known to have trained. That is 0 if its source does not say."""
    scored_s = [one.time_s or 0 for scores in run.quality.scores.values() for one in scores]
    return max(scored_s, default=run.wall.total_s - (run.wall.startup or 0) if run.wall else 0)


def holds_validation(run: Run) -> bool:
    """Return whether the run's time to target is known to include its validation.

    A sum of epochs or of logged steps may lack it.
    """
    if run.source == "table":
        return not run.epochs
    is_timed = run.wall is not None and bool(run.wall.validation)
    return run.source == "recorder" or is_timed or TARGET_PARAM in run.params or run.basis == "run"


def own_target(runs: Sequence[Run]) -> Target | None:
    """Return the target that the runs' logs state, if they agree on one."""
    texts = {run.params.get(TARGET_PARAM) for run in runs if run.source == "log"} - {None}
    return parse_target(str(*texts)) if len(texts) == 1 else None


def until_target(steady: SteadyRun) -> SteadyRun | None:
    """Return the run as one that is timed until its target, or None if it has no such time.

    Its energy is the steady power over that time.
    """
    time_s, energy_wh = steady.run.quality.time_to_target_s, steady.energy_wh
    if not time_s or time_s < 0:
        return None
    whole = Measurement(time_s, energy_wh=energy_wh and energy_wh * time_s / steady.time_s)
    run = replace(steady.run, basis="run", epochs=(), settled=whole, scaling=None, time_std_s=None)
    return replace(steady, run=run, counted=(whole,))
