"""Each rank's part in a period: its own work, its batches, transfers and waiting."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from scalability_profiling.shared.attribution import window as windows
from scalability_profiling.shared.attribution import work as works
from scalability_profiling.shared.attribution.arrays import Floats, Integers, Mask, columns_of
from scalability_profiling.shared.attribution.calls import spread_evenly
from scalability_profiling.shared.attribution.delays import Delays, Work, separate_work
from scalability_profiling.shared.attribution.stages import usual_by_stage
from scalability_profiling.shared.attribution.stragglers import Straggler
from scalability_profiling.shared.attribution.window import Window
from scalability_profiling.shared.job.calls import groups_on_device
from scalability_profiling.shared.job.holding import Holding, Lateness, find_holding
from scalability_profiling.shared.job.merged_steps import STEP_MERGED, UNSAMPLED
from scalability_profiling.shared.job.periods import Period
from scalability_profiling.shared.job.pipeline import Pipeline
from scalability_profiling.shared.job.profiled import make_window, profiled_span
from scalability_profiling.shared.job.stand_ins import UNUSABLE
from scalability_profiling.shared.job.timeline import Timeline
from scalability_profiling.shared.job.traffic import Traffic, is_pipeline, list_traffic
from scalability_profiling.shared.schema import STEP_FIRST

#: Steps that are longer than the profiled ones by more than this hold other work.
_MOST_SLOWER = 1.5


@dataclass(frozen=True, eq=False)
class RankTimes:
    """How each rank spent a period, as (ranks,) arrays in seconds.

    The greatest `own_s` is the period's time.
    """

    ranks: Integers
    own_s: Floats
    data_loading_s: Floats
    #: With any collective under way, and of that the waiting for peers; hidden or not.
    held_s: Floats | None
    waiting_s: Floats | None
    #: What no computation hid of communication with its waiting, and of the transfers alone.
    exposed_s: Floats | None
    exposed_transfer_s: Floats | None
    #: Where those four come from. A single rank has none to measure.
    exposed_from: Literal["collectives", "profile"] | None
    #: The time spent computing, going by the profile.
    compute_s: Floats | None
    between_steps_s: Floats
    steps: float
    delays: Delays | None

    def waits_for_jitter(self, *, on_gpus: bool) -> bool:
        """Whether its unexplained waiting is jitter.

        On CPUs, ranks leave a timed collective at different times and so wait in the next, which
        is part of communication.
        """
        return on_gpus or self.exposed_from == "profile"

    def unexplained_waiting_s(self, delays: Delays) -> float:
        """Return the time that neither the steps' longest work nor their transfers account for.

        Ranks spend it waiting for each other at several places within a step or, where only the
        profile shows their work, for a different rank in each step. In a pipeline it is the
        bubble: even the busiest stage idles while the others fill and drain it.
        """
        if self.exposed_transfer_s is None:
            return 0.0
        return float(self.own_s.max() - delays.critical_s - self.exposed_transfer_s.mean())


@dataclass(frozen=True, eq=False)
class Split:
    """A period's times before its delays are costed, which takes the whole job's stragglers."""

    times: RankTimes
    columns: Integers
    work: Work | None
    #: Per rank, the exposed time in a step, where it is only the profile's and was not timed.
    assumed_s: Floats | None


class _Cells(NamedTuple):
    """The usable columns of a period. Matrices are ranks × columns, in seconds."""

    columns: Integers
    is_step: Mask
    #: How many times each column counts.
    weight: Floats
    net_s: Floats
    stall_s: Floats

    @property
    def steps(self) -> float:
        return float(self.weight @ self.is_step)


class _Exposure(NamedTuple):
    """A period's communication times as in `RankTimes`, and each rank's work in each column."""

    source: Literal["collectives", "profile"] | None = None
    work_s: Floats | None = None
    exposed_s: Floats | None = None
    transfer_s: Floats | None = None
    held_s: Floats | None = None
    waiting_s: Floats | None = None
    assumed_s: Floats | None = None


def measure_ranks(
    timeline: Timeline, profiled_parts_s: Floats | None, pipeline: Pipeline | None
) -> Measured:
    """Match the job's collectives and profiles, once for all its periods."""
    holding, span = find_holding(timeline), profiled_span(timeline)
    profiled = find_holding(timeline, span) if span else None
    return Measured(
        timeline,
        holding,
        None if profiled_parts_s is None else make_window(timeline, profiled_parts_s, profiled),
        list_traffic(timeline, holding.transfers + (profiled.transfers if profiled else [])),
        holding.lateness or (profiled.lateness if profiled else None),
        pipeline,
    )


@dataclass(frozen=True, eq=False)
class Measured:
    """All that a job's recording shows of its communication."""

    timeline: Timeline
    holding: Holding
    window: Window | None
    traffic: list[Traffic]
    lateness: Lateness | None
    pipeline: Pipeline | None

    @property
    def has_pipeline(self) -> bool:
        """Whether the job states a pipeline, or passes data on from rank to rank like one."""
        return self.pipeline is not None or is_pipeline(self.traffic)

    @property
    def ranks_meet(self) -> bool:
        """Whether a collective was recorded or profiled, in which ranks can wait for others."""
        window = self.window
        return bool(self.traffic or (window and (window.exposed_s + window.overlap_s).any()))

    @cached_property
    def places(self) -> Integers | None:
        """Each rank's place in the pipeline, if there is one and that is known."""
        places = self.pipeline.places_of(self.timeline.ranks) if self.pipeline else None
        return None if places is None else np.array(places)

    @cached_property
    def comparable_window(self) -> Window | None:
        """The window without the differences in waiting between a pipeline's stages."""
        if self.window is None or self.places is None:
            return self.window
        exposed_s = self.window.step_exposed_s
        less_s = usual_by_stage(-exposed_s.mean(axis=1), self.places)[self.places]
        return replace(self.window, step_exposed_s=exposed_s + less_s[:, None])

    @cached_property
    def _sends_on_host(self) -> bool:
        """Whether it is a pipeline on CPUs, whose calls count only while a rank waits for them."""
        return self.has_pipeline and not groups_on_device(self.timeline.ranks[0]).any()

    @cached_property
    def in_background(self) -> bool:
        """Whether a GPU ran timed calls beside its computation, which may have hidden them."""
        return any(r.tables["device_starts"]["in_background"].any() for r in self.timeline.ranks)

    @cached_property
    def _ordinary_steps_s(self) -> Floats:
        """The lengths of the steps outside the profile, less the wait for their batches."""
        timeline = self.timeline
        is_ordinary = timeline.lacks(UNUSABLE | UNSAMPLED | STEP_MERGED)
        return np.asarray(timeline.busy_range_ns[1, is_ordinary] / 1e9)

    @cached_property
    def inflation_s(self) -> float:
        """How much longer a profiled step was than the job's usual one."""
        return windows.inflation_s(self.window, self._ordinary_steps_s) if self.window else 0.0

    @cached_property
    def window_stragglers(self) -> list[Straggler]:
        if self.comparable_window is None:
            return []
        scatter_s = windows.scatter_s(self._ordinary_steps_s)
        return windows.stragglers_in(self.comparable_window, self.inflation_s, scatter_s)

    def split(self, period: Period) -> Split | None:
        """Split each rank's time in a period into work, batches and communication.

        Returns None if the period has no usable column.
        """
        timeline, cells = self.timeline, self._cells(period)
        if cells is None:
            return None
        columns, is_step, weight, net_s, stall_s = cells
        window = self.window if cells.steps else None
        if timeline.ranks[0].info.world_size == 1:
            found = _Exposure(None, net_s, np.zeros(1), np.zeros(1))
        elif self.holding.is_timed(columns):
            found = self._by_calls(cells, window)
        else:
            found = self._by_profile(cells, window) if window else _Exposure()
        between_s = (net_s if found.work_s is None else found.work_s) @ (weight * ~is_step)
        times = RankTimes(
            ranks=timeline.numbers,
            own_s=net_s @ weight,
            data_loading_s=stall_s @ weight,
            held_s=found.held_s,
            waiting_s=found.waiting_s,
            exposed_s=found.exposed_s,
            exposed_transfer_s=found.transfer_s,
            exposed_from=found.source,
            compute_s=self._compute_s(cells, window, found.work_s) if window else None,
            between_steps_s=between_s if cells.steps else np.zeros(len(between_s)),
            steps=cells.steps,
            delays=None,
        )
        del cells, net_s  # Room for the work of a large job.
        work = None
        if found.work_s is not None:
            apart, first = self.holding.apart[columns], timeline.ranks[0].number == 0
            work = separate_work(found.work_s, stall_s, weight, is_step, apart, first=first)
        return Split(times, columns, work, found.assumed_s)

    def stall_s(self, columns: Integers) -> Floats:
        """Return each rank's wait for its batch, as a (ranks, columns) array in seconds."""
        stall_ns, net_ns = self.timeline.stall_ns, self.timeline.net_ns
        stall_s = np.minimum(
            columns_of(stall_ns, columns), columns_of(net_ns, columns), dtype=float
        )
        stall_s /= 1e9
        return np.asarray(stall_s)

    def _cells(self, period: Period) -> _Cells | None:
        """Return the period's usable columns, weighted so that they add up to its full time."""
        timeline = self.timeline
        columns = np.arange(*period.columns.indices(timeline.columns))
        has_merged = timeline.is_merged[columns].any()
        columns = columns[(timeline.flags[columns] & (UNUSABLE | STEP_MERGED)) == 0]
        is_step, stands_for = timeline.steps[columns] > 0, timeline.stands_for[columns]
        # Ordinary steps stand in for those profiled, merged or not run. The rest counts once.
        singled_out = UNSAMPLED if has_merged else STEP_FIRST
        ordinary = is_step & ((timeline.flags[columns] & singled_out) == 0)
        if has_merged and not ordinary.any():
            return None
        net_s = columns_of(timeline.net_ns, columns) / 1e9
        if not net_s.any():
            return None
        if not has_merged:
            stands_for = np.ones(len(columns))
        once_s, ordinary_s = net_s @ ~ordinary, net_s @ (stands_for * ordinary)
        if timeline.epochs and ordinary_s.any() and once_s.max() < period.full_time_s:
            room = (period.full_time_s - once_s)[ordinary_s > 0] / ordinary_s[ordinary_s > 0]
            weight = np.where(ordinary, room.min() * stands_for, 1.0)
        else:
            weight = stands_for * period.full_time_s / (net_s @ stands_for).max()
        return _Cells(columns, is_step, weight, net_s, self.stall_s(columns))

    def _by_calls(self, cells: _Cells, window: Window | None) -> _Exposure:
        """Work out the exposed communication from timed collectives."""
        holding, (columns, is_step, weight, net_s, stall_s) = self.holding, cells
        assert holding.held_ns is not None and holding.waiting_ns is not None
        held = columns_of(holding.held_ns, columns) / 1e9
        held_s, waiting_s = held @ weight, columns_of(holding.waiting_ns, columns) @ weight / 1e9
        hidden = works.hidden_share(None if self._sends_on_host else window, held_s, cells.steps)
        exposed_s = np.minimum(held_s * (1 - hidden), (net_s - stall_s) @ weight)
        # The rank that comes last waits for no one, so all that it hides is transfer.
        transfer_s = np.clip((held_s - waiting_s) * (1 - hidden[held_s.argmin()]), 0, exposed_s)
        if columns[-1] < holding.whole_until or not cells.steps:
            work_s = np.maximum(net_s - works.exposed_by_calls(held, weight, exposed_s), stall_s)
        else:
            # Steps that a rank lacks, as after it was killed, would dilute its mean.
            shared = self.timeline.on_all_ranks[columns] | ~is_step
            early = columns < holding.even_from
            for uneven in filter(np.any, (early & shared, early & ~shared)):
                kept = holding.amounts[0, columns[uneven]] / len(held)
                held[:, uneven] = spread_evenly(held[:, uneven], kept, is_step[uneven])
            work_s = self._work_s(cells, works.exposed_by_calls(held, weight, exposed_s))
        if self.in_background and window is None:
            return _Exposure("collectives", work_s, None, None, held_s, waiting_s)
        return _Exposure("collectives", work_s, exposed_s, transfer_s, held_s, waiting_s)

    def _by_profile(self, cells: _Cells, window: Window) -> _Exposure:
        """Work out the exposed communication by laying the profile's over all steps."""
        _, is_step, weight, net_s, stall_s = cells
        busy_s = columns_of(net_s - stall_s, is_step)
        window = windows.deflated(window, busy_s, has_stragglers=bool(self.window_stragglers))
        laid_s = works.exposed_as_profiled(window, net_s, is_step)
        assumed_s = laid_s @ is_step / is_step.sum()
        work_s = self._work_s(cells, laid_s)
        exposed_s = (net_s - work_s) @ weight
        transfer_s = np.minimum(exposed_s.min(), window.transfer_s * cells.steps)
        held_s, waiting_s = (
            None if step_s is None else step_s * cells.steps
            for step_s in (window.held_s, window.waiting_s)
        )
        return _Exposure("profile", work_s, exposed_s, transfer_s, held_s, waiting_s, assumed_s)

    def _work_s(self, cells: _Cells, exposed_s: Floats) -> Floats:
        """Return each rank's work in each column, in seconds. Overwrites `exposed_s`."""
        columns, is_step, _, net_s, stall_s = cells
        if not self.ranks_meet:
            return net_s.copy()
        return works.work_from_lengths(
            self.timeline.net_ns, columns, net_s, exposed_s, stall_s, is_step
        )

    def _compute_s(self, cells: _Cells, window: Window, work_s: Floats | None) -> Floats:
        """Return each rank's seconds of computation in the period, scaled up from the profile."""
        if work_s is None or self.timeline.ranks[0].info.cuda_gpus:
            return window.compute_s * cells.steps
        # A CPU's speed varies with its load, so a few steps give its share better than its time.
        rest_s = np.maximum(window.rest_s - cells.stall_s @ cells.weight / cells.steps, 0)
        share = window.compute_s / np.maximum(window.compute_s + rest_s, 1e-12)
        usual_s = share * ((work_s - cells.stall_s) @ (cells.weight * cells.is_step))
        return np.asarray(np.minimum(usual_s, _MOST_SLOWER * window.compute_s * cells.steps))
