"""Predict the cost of a unit of work from what a step consists of, where the layout is known.

A layout grows by adding replicas. Beside the work on its own samples, each replica then pays for
two things in a step, and both weigh more as its share of the batch shrinks:

- The pipeline's bubble, which lasts (stages − 1) / micro-batches of that work.
- The exchange of gradients. A rank's gradients have the same size in every job of the layout, and
  a ring passes on (replicas − 1) / replicas of them. That is quicker within one node, and slows
  down as the job spreads over the network.

The runs do not state how fast their network is, or how much of the bubble shows. So a grid of
values is tried, and the predictions are averaged by how well each fits the measured sizes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from scalability_report.analysis.cost_curves import Costs
from scalability_report.analysis.pipelines import pipeline_of
from scalability_report.analysis.scaling import Point
from scalability_report.analysis.series import WORK_TOLERANCE

# These settings were chosen on the Ultra-Scale Playbook's 1B model, and on nothing else.
# `benchmarks/forecasts.py` judges them on its 8B model.

#: The exchange slows down as size^k. These values of k are tried.
_SLOWDOWNS = np.linspace(0, 1, 5)
#: The prior of k, as a mean and a deviation. Means from 0.15 to 0.35 did about equally well.
_USUAL_SLOWDOWN, _SLOWDOWN_SPREAD = 0.35, 0.2
#: The shares of the plain bubble that are tried. Interleaved and zero-bubble schedules hide some,
#: and so do stages that wait for their host anyway.
_BUBBLE_SHARES = np.array([0, 0.5, 1])
#: The exchange's times that are tried at the largest measured size, as multiples of the work's.
_EXCHANGE_SHARES = np.geomspace(0.002, 4, 32)
#: The exchange within one node takes this share of its time across nodes. A quarter did as well.
_WITHIN_NODE = 0.5
#: The noise levels that are tried: how far a run may be off the model, as a share of its cost.
_NOISES = np.array([0.01, 0.02, 0.04, 0.08])
#: The noise follows Student's t with so many degrees of freedom, so one odd run counts for less.
_DEGREES_OF_FREEDOM = 4


@dataclass(frozen=True)
class Step:
    """What one replica does in a step, at one size."""

    replicas: float
    samples: float
    micro_batches: float
    on_one_node: bool


@dataclass(frozen=True)
class StepModel:
    """The steps of one layout at its measured sizes, and the rule that carries them further."""

    stages: int
    steps: Mapping[int, Step]
    #: Whether added replicas share one global batch. If not, each brings a batch of its own.
    shares_batch: bool

    def can_run(self, size: int) -> bool:
        """Return whether every replica would still get a sample at a larger size."""
        return self._grown(max(self.steps), size).samples >= 1

    def predict(self, costs: Costs, size: int) -> tuple[float, float]:
        """Return the predicted cost at `size`, and the standard deviation of its logarithm.

        `costs` may leave out some of the measured sizes.
        """
        last_size, last_cost = costs[-1]
        sizes = [measured for measured, _ in costs]
        steps = [*(self.steps[measured] for measured in sizes), self._grown(last_size, size)]
        modelled = self._log_costs(np.array([*sizes, size]) / last_size, steps)
        weights = _weigh(np.log([cost for _, cost in costs]) - modelled[..., :-1])
        growths = modelled[..., -1] - modelled[..., -2]
        growth = float((weights * growths).sum())
        variance = float((weights * (growths - growth) ** 2).sum())
        return last_cost * math.exp(growth), math.sqrt(variance)

    def _grown(self, measured: int, size: int) -> Step:
        """Return the step at `size`, from that at a smaller measured size."""
        step, more = self.steps[measured], size / measured
        split = more if self.shares_batch else 1
        # Once a single micro-batch is left, it is the micro-batch that shrinks.
        micro_batches = max(step.micro_batches / split, 1)
        return Step(step.replicas * more, step.samples / split, micro_batches, step.on_one_node)

    def _log_costs(self, sizes: np.ndarray, steps: Sequence[Step]) -> np.ndarray:
        """Return the log of each step's time over its work's, for every candidate.

        The shape is (slowdowns, bubble shares, exchange shares, steps). The last step but one is
        the largest measured, and `sizes` are relative to it.
        """
        bubbles = np.array([(self.stages - 1) / step.micro_batches for step in steps])
        exchanges = np.array([_exchange_per_sample(step) for step in steps])
        exchanges = exchanges / exchanges[-2] * sizes ** _SLOWDOWNS[:, None, None, None]
        overheads = _BUBBLE_SHARES[:, None, None] * bubbles + _EXCHANGE_SHARES[:, None] * exchanges
        return np.asarray(np.log1p(overheads))


def find_step_model(points: Sequence[Point]) -> StepModel | None:
    """Return the model of two or more points, by rising size, or None if it does not apply.

    It applies to GPUs that split the model in one way at every size, and whose two largest sizes
    keep either the global batch or the batch of a replica.
    """
    layouts = [point.layout for point in points if point.layout]
    steps = {point.world_size: step for point in points if (step := _step_of(point))}
    if len(steps) < len(points) or len({layout.split for layout in layouts}) > 1:
        return None
    before, last = list(steps.values())[-2:]
    if math.isclose(before.samples, last.samples, rel_tol=WORK_TOLERANCE):
        return StepModel(layouts[0].pp, steps, shares_batch=False)
    batches = (before.samples * before.replicas, last.samples * last.replicas)
    if math.isclose(*batches, rel_tol=WORK_TOLERANCE):
        return StepModel(layouts[0].pp, steps, shares_batch=True)
    return None


def _step_of(point: Point) -> Step | None:
    """Return the point's step, or None if its runs do not state it or used no GPU."""
    run, layout = point.runs[0].run, point.layout
    if layout is None or layout.world_size != point.world_size or point.gpu_hours is None:
        return None
    if run.basis == "run":  # The time to a target also depends on how many steps that takes.
        return None
    pipeline = pipeline_of(point)
    micro_batches = (pipeline.micro_batches if pipeline else None) or layout.accumulation
    if layout.pp > 1 and not micro_batches:
        return None
    if layout.micro_batch and layout.accumulation:
        samples = float(layout.micro_batch * layout.accumulation)
    elif run.facts.global_batch_size:
        samples = run.facts.global_batch_size / layout.dp
    else:
        return None
    return Step(layout.dp, samples, micro_batches or 1, on_one_node=run.facts.nodes == 1)


def _exchange_per_sample(step: Step) -> float:
    """Return the time of the gradients' exchange for each sample, in an arbitrary unit."""
    passed_on = (step.replicas - 1) / step.replicas
    return passed_on * (_WITHIN_NODE if step.on_one_node else 1) / step.samples


def _weigh(residuals: np.ndarray) -> np.ndarray:
    """Return each candidate's probability, from the logs of measured over modelled costs.

    `residuals` has the shape of `StepModel._log_costs`, and the result lacks its last axis.
    """
    squares = (residuals - residuals.mean(axis=-1, keepdims=True)) ** 2
    noises = _NOISES[:, None, None, None]
    misfits = np.log1p(squares / (noises[..., None] ** 2 * _DEGREES_OF_FREEDOM)).sum(axis=-1)
    scores = -(_DEGREES_OF_FREEDOM + 1) / 2 * misfits - (residuals.shape[-1] - 1) * np.log(noises)
    scores -= ((_SLOWDOWNS[:, None, None] - _USUAL_SLOWDOWN) / _SLOWDOWN_SPREAD) ** 2 / 2
    weights = np.exp(scores - scores.max()).sum(axis=0)
    return np.asarray(weights / weights.sum())
