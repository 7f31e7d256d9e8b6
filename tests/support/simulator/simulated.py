"""A finished simulation: the truth about it, and the synthetic logs that it left."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from scalability_report.diagnosis.evidence import MEGATRACE, Evidence, Operations, RankState, Stream
from tests.support.simulator import clocks, logger
from tests.support.simulator.program import GROUPS, Call, program
from tests.support.simulator.scenario import Scenario


def simulate(scenario: Scenario) -> Simulated:
    programs = [program(scenario, stage) for stage in range(scenario.pp)]
    return Simulated(scenario, programs, clocks.run(scenario, programs))


@dataclass(frozen=True, eq=False)
class Simulated:
    """Times are on the true clock, from the job's first log line."""

    scenario: Scenario
    programs: Sequence[Sequence[Call]] = field(repr=False)
    timeline: clocks.Timeline = field(repr=False)

    @property
    def culprit(self) -> int | None:
        return None if self.scenario.fault == "none" else self.scenario.rank

    @property
    def slow_from_s(self) -> float | None:
        return self._culprit_enqueued_s(self.timeline.struck.start - 1)

    @property
    def slow_until_s(self) -> float | None:
        return self._culprit_enqueued_s(self.timeline.struck.stop - 1)

    @cached_property
    def step_bounds_s(self) -> clocks.Times:
        """The end of start-up, then of each step that every rank finished."""
        ends = []
        for calls, times in zip(self.programs, self.timeline.enqueued_s, strict=True):
            steps = np.array([call.step for call in calls])
            ends.append(times[np.flatnonzero(np.diff(steps, append=-2))].max(axis=1))
        bounds = np.max(ends, axis=0) - self._first_line_s
        return bounds[np.isfinite(bounds)]

    @property
    def step_times_s(self) -> clocks.Times:
        """The first is seconds longer, as kernels are compiled in it."""
        return np.diff(self.step_bounds_s)

    @cached_property
    def lost_s(self) -> float:
        """Against the same job without the fault. Infinite if it never ends."""
        if self.scenario.fault != "slow":
            return 0.0 if self.scenario.fault == "none" else np.inf
        healthy = simulate(replace(self.scenario, fault="none"))
        return float(self.step_bounds_s[-1] - healthy.step_bounds_s[-1])

    def logs(self) -> Iterator[logger.RankLog]:
        return logger.rank_logs(self.scenario, self.programs, self.timeline)

    def evidence(self) -> Evidence:
        """What a reader makes of the files. A stream has a key only from a whole group hash."""
        logs = list(self.logs())
        streams: list[Stream] = []
        positions = []
        keyed = self.scenario.group_hash and not self.scenario.line_limit
        for log in logs:
            position = np.zeros(len(GROUPS), dtype=np.int32)
            groups, first_rows = np.unique(log.group, return_index=True)
            for group in groups[np.argsort(first_rows)]:
                position[group] = len(streams)
                key = str(log.hashes[group]) if keyed else None
                streams.append(Stream(log.rank, log.addresses[group], key))
            positions.append(position[log.group])
        columns = {
            name: np.concatenate([getattr(log, name) for log in logs])
            for name in ("sequence", "operation", "size", "time_ns")
        }
        operations = Operations.of(stream=np.concatenate(positions), **columns)
        ranks = {log.rank: RankState() for log in logs}
        return Evidence(MEGATRACE, operations, streams, ranks, files=len(logs))

    def write(self, folder: Path | str, config: bool = False) -> Path:
        job, folder = self.scenario, Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        for log in self.logs():
            (folder / f"rank_{log.rank}.log").write_text(logger.text(job, log))
        if config:
            (folder / "config.yaml").write_text(
                f"# A synthetic job.\nTP: {job.tp}\nPP: {job.pp}\nworld_size: {job.ranks}\n"
            )
        return folder

    @property
    def _first_line_s(self) -> float:
        return float(min(times[0].min() for times in self.timeline.enqueued_s))

    def _culprit_enqueued_s(self, call: int) -> float | None:
        if self.scenario.fault != "slow":
            return None
        stage, column = divmod(self.scenario.rank, self.scenario.stage_size)
        return float(self.timeline.enqueued_s[stage][call, column]) - self._first_line_s
