"""What a pipeline costs a point: its bubble, beside the one that its schedule implies."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import fmean

from scalability_profiling.shared.job.pipeline import Pipeline
from scalability_profiling.shared.job.shares import RankTimes
from scalability_profiling.shared.job.traffic import is_pipeline
from scalability_profiling.shared.wording import percent
from scalability_report.analysis.scaling import Point

#: A bubble this many times the implied one has another cause too. Stages that only sleep came
#: within a tenth of it.
_FAR_ABOVE_IMPLIED = 1.5


@dataclass(frozen=True)
class Bubble:
    """The time that even a pipeline's busiest stage idles, while the others fill and drain it."""

    #: Per epoch or step, as the point's time is.
    measured_s: float
    #: What filling and draining once a step takes, with the stages' measured work. None if the
    #: micro-batches are not known.
    implied_s: float | None


def has_pipeline(point: Point) -> bool:
    """Return whether any of the point's runs states a pipeline, or passes data on like one."""
    return any(steady.run.pipeline or is_pipeline(steady.run.traffic) for steady in point.runs)


def pipeline_of(point: Point) -> Pipeline | None:
    """Return the schedule and stages of the point's runs, if they are known."""
    return next((steady.run.pipeline for steady in point.runs if steady.run.pipeline), None)


def bubble_of(point: Point) -> Bubble | None:
    """Return the point's bubble. None without a pipeline, or if waiting was not measured."""
    if not has_pipeline(point):
        return None
    pipeline = pipeline_of(point)
    runs = [
        [one for m in steady.counted if m.ranks and (one := _bubble(m.ranks, pipeline))]
        for steady in point.runs
    ]
    return _mean([_mean(run) for run in runs if run]) if any(runs) else None


def describe_bubble(point: Point, bubble: Bubble) -> str:
    """Return sentences that compare the bubble with its schedule's, and say what shortens it."""
    pipeline, share = pipeline_of(point), percent(bubble.measured_s / point.time_s, 0)
    text = f"Stages idle for {share}\u00a0% of the time while the pipeline fills and drains."
    if pipeline is None or pipeline.micro_batches is None or bubble.implied_s is None:
        return f"{text} More micro-batches in a step, or an interleaved schedule, shorten that."
    schedule = pipeline.schedule_name if pipeline.is_plain else "filling and draining once a step"
    count = pipeline.micro_batches
    batches = "one micro-batch" if count == 1 else f"{count:,} micro-batches"
    text += (
        f" With {pipeline.depth:,} ranks in a row and {batches}, {schedule} implies "
        f"{percent(bubble.implied_s / point.time_s, 0)}\u00a0%."
    )
    if bubble.measured_s > _FAR_ABOVE_IMPLIED * bubble.implied_s:
        return (
            f"{text} Look for what else holds a stage up: slow hand-overs, micro-batches of "
            "unequal length, or work that only one stage does between steps."
        )
    other = "" if pipeline.fills_bubble else ", or a zero-bubble schedule"
    if pipeline.stages_per_rank == 1 and other:
        other = ", or an interleaved schedule"
    return f"{text} To shorten it, use more micro-batches in a step or a shorter pipeline{other}."


def _bubble(times: RankTimes, pipeline: Pipeline | None) -> Bubble | None:
    delays = times.delays
    if delays is None or times.exposed_transfer_s is None:
        return None
    implied_s = None
    if pipeline and pipeline.micro_batches:
        stages_s = delays.stage_work_s or (delays.usual_work_s,) * pipeline.depth
        passes = pipeline.micro_batches * pipeline.stages_per_rank
        implied_s = (sum(stages_s) - max(stages_s)) / passes
    return Bubble(max(times.unexplained_waiting_s(delays), 0), implied_s)


def _mean(bubbles: list[Bubble]) -> Bubble:
    implied_s = [one.implied_s for one in bubbles if one.implied_s is not None]
    return Bubble(fmean(one.measured_s for one in bubbles), fmean(implied_s) if implied_s else None)
