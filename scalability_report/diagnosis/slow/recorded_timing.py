"""The speed of a recorded job's ranks: the report's verdict on it, costed over the whole run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from scalability_profiling.shared.attribution import delays
from scalability_profiling.shared.attribution.arrays import Floats, Integers, lower_median
from scalability_profiling.shared.attribution.arrivals import SlowRank, Windows
from scalability_profiling.shared.job.calls import groups_on_device
from scalability_profiling.shared.job.pace import Pace, StepWindows
from scalability_profiling.shared.job.pipeline import LEAST_IMBALANCE, LEAST_IMBALANCE_ON_CPUS
from scalability_profiling.shared.job.timeline import Timeline
from scalability_profiling.shared.schema import STEP_LONG
from scalability_profiling.shared.wording import named, number
from scalability_report.diagnosis.layout.topology import Topology
from scalability_report.diagnosis.slow import statistics
from scalability_report.diagnosis.slow.arrivals import Arrivals, find_arrivals
from scalability_report.diagnosis.slow.patterns import Patterns, RepeatingCall, find_patterns
from scalability_report.diagnosis.slow.timing import Timing

#: Waiting that is no slow rank's fault is mentioned from this share of the time.
_NOTABLE_SHARE = 0.1


def timing_of_recording(topology: Topology, pace: Pace) -> Timing | None:
    """Return the timing of a recorded job, or None if no step shows the ranks' own work."""
    timeline, judged = pace.measured.timeline, pace.windows
    if judged is None:
        return None
    steps = np.flatnonzero(timeline.step_row[0] >= 0)
    first_call_ns = (
        timeline.ranks[0].tables["collectives"]["start_ns"].min(initial=timeline.end_ns.max())
    )
    begin_ns = timeline.begin_ns(0)
    origin_ns = min(begin_ns[0], first_call_ns)

    def bounds_s(columns: Integers, last: int) -> Floats:
        edges_ns = np.append(begin_ns[columns], timeline.end_ns[0, last])
        return np.asarray((edges_ns - origin_ns) / 1e9)

    windows = Windows(bounds_s(judged.columns[judged.firsts], judged.columns[-1]), judged.steps)
    healthy_s = np.delete(judged.work_s, list(pace.slowness), axis=0)
    excess_s = judged.work_s - lower_median(healthy_s)
    own_s = np.full((topology.world_size, len(judged.firsts)), np.nan)
    own_s[[rank.number for rank in timeline.ranks]] = excess_s.clip(0)
    arrivals = find_arrivals(topology)
    arrivals = arrivals if arrivals and arrivals.grids else None
    patterns = None
    if len(steps):
        # A step that was long on one rank is merged on the others.
        is_long = (timeline.flags & STEP_LONG != 0) & (timeline.steps == 1)
        is_known = np.isin(steps, judged.columns) | is_long[steps]
        step_s = np.where(is_known, timeline.net_ns.max(0)[steps], np.nan) / 1e9
        patterns = Patterns(bounds_s(steps, steps[-1]), step_s, ())
        if timeline.is_merged.any():
            counts = timeline.steps_in(steps)[0]
            patterns = replace(
                patterns, numbers=np.cumsum(counts) - counts, weights=timeline.stands_for[steps]
            )
        if arrivals:
            shift_s = (first_call_ns - origin_ns) / 1e9
            patterns = replace(patterns, periods=_periods(arrivals, patterns, shift_s, timeline))
    joint_s, each_s = _costs_s(pace)
    timed = bool((topology.evidence.operations.duration_ns >= 0).any())
    twins = np.zeros(topology.world_size, dtype=np.int64)
    from_s = float(windows.bounds_s[0])
    return Timing(
        topology,
        patterns,
        windows,
        own_s,
        sorted(_slow_ranks(pace, windows, excess_s, each_s), key=lambda slow: -slow.lost_s),
        statistics.call_rates(arrivals, from_s, twins) if arrivals else [],
        statistics.last_arrivals(arrivals, from_s) if arrivals and timed else None,
        joint_cost_s=joint_s,
        at_most=bool(pace.limits),
        remarks=[*_remarks(pace, judged), *pace.limits],
        origin="the start",
        judged_s=judged.length_s,
    )


def _periods(
    arrivals: Arrivals, patterns: Patterns, shift_s: float, timeline: Timeline
) -> list[RepeatingCall]:
    """Return the calls that repeat, with the steps that lack one numbered as the recorded steps."""
    if (by_calls := find_patterns(arrivals)) is None:
        return []
    # Neither a host that runs ahead nor a merged row shows a step's edges.
    if groups_on_device(timeline.ranks[0]).any() or timeline.is_merged.any():
        return [replace(period, missing_in=()) for period in by_calls.periods]
    middles_s = (by_calls.bounds_s[1:] + by_calls.bounds_s[:-1]) / 2 + shift_s
    step = patterns.bounds_s.searchsorted(middles_s) - 1
    return [replace(p, missing_in=step[list(p.missing_in)].tolist()) for p in by_calls.periods]


def _costs_s(pace: Pace) -> tuple[float, Floats]:
    """Return what the stragglers cost together, and what each would cost alone."""
    joint_s, (each_s, seen) = 0.0, np.zeros((2, len(pace.slowness)))
    if not pace.slowness:
        return joint_s, each_s
    for split, work in pace.works():
        slow = pace.slowness_in(split)
        joint_s += delays.cost_of_stragglers_s(work, slow)
        each_s += delays.extra_work_s(work, slow) @ work.weight
        seen += [one.columns @ work.weight for one in slow.values()]
    # The steps that were judged stand in for the profiled ones, and for the warm-up.
    steps = np.maximum(pace.measured.timeline.steps, 1)
    scale = np.array([one.columns @ steps for one in pace.slowness.values()]) / np.maximum(seen, 1)
    return float(joint_s * scale[each_s.argmax()]), np.minimum(each_s, joint_s) * scale


def _slow_ranks(
    pace: Pace, windows: Windows, excess_s: Floats, costs_s: Floats
) -> Iterator[SlowRank]:
    """Yield each straggler with its cost. `excess_s` is each rank's extra work in each window."""
    healthy_s = np.delete(excess_s, list(pace.slowness), axis=0)
    before_s = np.cumsum(np.pad(healthy_s, ((0, 0), (1, 0))), axis=1)
    for one, cost_s in zip(pace.stragglers, costs_s.tolist(), strict=True):
        start, stop = one.during.start, one.during.stop
        yield SlowRank(
            pace.measured.timeline.ranks[one.rank].number,
            float(windows.bounds_s[start]),
            float(windows.bounds_s[stop]),
            cost_s,
            from_step_times=False,
            late_s=float(excess_s[one.rank, one.during].sum()),
            others_late_s=float((before_s[:, stop] - before_s[:, start]).max(initial=0)),
            hits=one.hits,
            windows=one.windows,
            p_value=one.p_value,
            delayed=[],
            by_pipeline=False,
        )


def _remarks(pace: Pace, judged: StepWindows) -> Iterator[str]:
    """Yield sentences on waiting that is no slow rank's fault, and on what the verdict rests on."""
    ranks, least_s = pace.measured.timeline.ranks, _NOTABLE_SHARE * judged.length_s.sum()
    found = [
        delays.find_delays(work, pace.measured.stall_s(split.columns), pace.slowness_in(split))
        for split, work in pace.works()
    ]
    if (serial_s := sum(one.serial_s for one in found)) > least_s:
        alone = named({ranks[rank].number for one in found for rank in one.serial_ranks})
        yield (
            f"Occasional work on {alone}, such as a checkpoint, cost {number(serial_s)} s. Inside "
            "recorder.section() it is reported apart."
        )
    uneven_s = pace.jitter_share() * judged.length_s.sum() if pace.measured.ranks_meet else 0
    if uneven_s > least_s:
        lost = f"Steps lost {number(uneven_s)} s to jitter: each waited for whichever rank was"
        if pace.stragglers:
            lost = (
                f"Without the slow ranks, steps would still lose {number(uneven_s)} s: each waits "
                "for whichever of the others is"
            )
        yield (
            f"{lost} slowest in it. Give ranks equal work in each step, and collect garbage at "
            "the same step on all."
        )
    imbalance_s, pipeline = sum(one.imbalance_s for one in found), pace.measured.pipeline
    least = LEAST_IMBALANCE if ranks[0].info.cuda_gpus else LEAST_IMBALANCE_ON_CPUS
    if pipeline and imbalance_s > least * judged.length_s.sum():
        busiest = int(np.sum([one.stage_work_s for one in found], axis=0).argmax())
        yield (
            f"{pipeline.describe_place(busiest)} has the most work, and even stages would "
            f"save {number(imbalance_s)} s. Move layers to the other stages. If they do hold equal "
            "work, then that stage's devices are slow."
        )
    if (timeline := pace.measured.timeline).is_merged.any():
        yield (
            f"The job ran {timeline.steps.sum():,} steps. It is judged by the first ones, the long "
            "ones and a sample of the rest, and costs are scaled up to all. The counts and sums "
            "under “Steps” and “Ranks” are not."
        )
    if pace.rests_on_profile:
        yield (
            "Not all collectives were timed, so each rank's work comes from the profiled steps, "
            "and the lengths of the other steps."
        )
