"""A pipeline stage that has more to do than the others."""

from __future__ import annotations

import numpy as np

from scalability_profiling.shared.wording import number
from scalability_report.analysis.findings.model import Cause, each_run, hosts_of, mean_s
from scalability_report.analysis.pipelines import pipeline_of
from scalability_report.analysis.scaling import Point


def unbalanced(point: Point) -> Cause | None:
    """Return what sharing the work out evenly would recover, or None if stages are not known."""
    pipeline = pipeline_of(point)
    works_s = [d.stage_work_s for run in each_run(point) for _, d in run if d.stage_work_s]
    if pipeline is None or not works_s:
        return None
    stage_s = np.mean(works_s, axis=0)
    busiest, others_s = int(stage_s.argmax()), float(np.sort(stage_s)[:-1].mean())
    ranks = pipeline.ranks[busiest]
    others = "the other stage" if pipeline.depth == 2 else "the average other stage"
    remedy = (
        "Move layers from it to the other stages. The first stage also has the embedding, and the "
        "last has the output layer and the loss."
    )
    if len(ranks) == 1:
        remedy += " If the stages do hold equal work, then this rank's device is slow."
    return Cause(
        "unbalanced_stage",
        mean_s(point, lambda _, delays: delays.imbalance_s),
        f"{pipeline.describe_place(busiest)} has the most work, and the others wait for it.",
        remedy,
        ranks,
        hosts_of(point, ranks),
        evidence=(
            f"It works for {number(float(stage_s[busiest]))} s per {point.runs[0].run.basis}, and "
            f"{others} for {number(others_s)} s.",
        ),
    )
