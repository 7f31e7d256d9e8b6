"""Jobs on simulated GPUs with a known cause, and how far the answers are from the truth."""

import functools
import os
import tempfile
from dataclasses import dataclass, field, replace
from unittest import mock

from scalability_report import Study, diagnose
from tests.support.gpu.jobs import Scenario, run


@dataclass(frozen=True)
class Case:
    program: str = "blocking"
    #: What the Scenario has that a healthy one lacks.
    fault: dict = field(default_factory=dict)
    #: The finding that it should give, and the ranks that this should name.
    kind: str | None = None
    ranks: tuple = ()
    #: What the Scenario has with and without the fault.
    setting: dict = field(default_factory=dict)
    #: The findings that it has with and without the fault.
    beside: tuple = ()


def _slow(program, *ranks):
    return Case(program, {"slow": dict.fromkeys(ranks, 4 / 3)}, "straggler", ranks)


CASES = {
    "healthy": Case(),
    "slow GPU": _slow("blocking", 2),
    "slow node": _slow("blocking", 2, 3),
    "slow link": Case(fault={"busbw_gb_s": 4}, kind="communication"),
    "starved loader": Case(fault={"fetch_s": 0.15}, kind="data_loading"),
    "one starved loader": Case("blocking", {"slow_fetch_s": {1: 0.15}}, "straggler", (1,)),
    "DDP with overlap": Case("ddp"),
    "DDP with overlap, slow GPU": _slow("ddp", 1),
    "DDP with overlap, slow link": Case("ddp", {"busbw_gb_s": 8}, "communication"),
    "DDP with overlap, slow GPU behind a slow link": replace(
        _slow("ddp", 1), setting={"busbw_gb_s": 8}, beside=("communication",)
    ),
    "sharded": Case("sharded"),
    "sharded, slow GPU": _slow("sharded", 3),
    "sharded by asynchronous calls": Case("sharded_async"),
    "sharded by asynchronous calls, slow GPU": _slow("sharded_async", 0),
    "pipeline": Case("pipeline"),
    "pipeline, slow GPU": _slow("pipeline", 2),
    "touches GPU 0 first": Case(setting={"touches_gpu_0": True}),
    "touches GPU 0 first, slow GPU": replace(_slow("blocking", 1), setting={"touches_gpu_0": True}),
}


@dataclass(frozen=True)
class Outcome:
    """Errors are shares of the true value. None where there is nothing to measure."""

    #: The larger of those of the step time and the epoch time.
    step_error: float
    exposed_error: float
    busbw_error: float | None
    cost_errors: list
    #: Whether `report` and `diagnose` both name exactly the case's ranks.
    ranks_right: bool
    kinds: list
    verdict: str


def record(scenario, spool, **recording):
    """Run a job, and return its truth. Its recording is in `spool`, as the experiment "truth"."""
    with mock.patch.dict(os.environ, SCALABILITY_SPOOL=str(spool)):
        return run(scenario, "truth", strategy=scenario.program, **recording)


@functools.cache
def _mended(setting, collectives):
    with tempfile.TemporaryDirectory() as spool:
        return record(Scenario(**dict(setting)), spool, collectives=collectives)


def examine(case, *, ahead, collectives, seed=0):
    """The true cost of a fault is what an epoch, or for `diagnose` the run, gains without it."""
    setting = {"program": case.program, "ahead": ahead, "seed": seed, **case.setting}
    scenario = Scenario(**setting, **case.fault)
    with tempfile.TemporaryDirectory() as spool:
        truth = record(scenario, spool, collectives=collectives)
        study, diagnosis = Study.from_spool(spool, experiment="truth"), diagnose(spool).to_dict()
    parts, findings = study.breakdown().iloc[0], study.findings().to_dict("records")
    point = study.summary().iloc[0]
    traffic = [row for row in study.collectives().to_dict("records") if row["size_bytes"] > 2**20]
    rates = [row["busbw_gb_s"] for row in traffic if row["operation"] not in ("send", "recv")]
    cost_errors = []
    if case.kind:
        # Mending communication means that none of it is exposed.
        mended = {**setting, "busbw_gb_s": 1e6} if case.kind == "communication" else setting
        without = _mended(tuple(mended.items()), collectives)
        costs_s = [one["cost_s"] for one in findings if one["kind"] == case.kind] or [0]
        ratios = [cost_s / (truth.epoch_s - without.epoch_s) for cost_s in costs_s]
        ratios += [s["lost_s"] / (truth.run_s - without.run_s) for s in diagnosis["slow_ranks"]]
        cost_errors = [abs(ratio - 1) for ratio in ratios]
    named = [
        sorted({rank for one in findings for rank in one["ranks"]}),
        sorted(slow["rank"] for slow in diagnosis["slow_ranks"]),
    ]
    return Outcome(
        max(abs(point.step_time_s / truth.step_s - 1), abs(point.epoch_time_s / truth.epoch_s - 1)),
        abs((parts.communication_s + parts.waiting_s) / truth.exposed_s - 1),
        max((abs((rate or 0) / scenario.busbw_gb_s - 1) for rate in rates), default=None),
        cost_errors,
        named == [list(case.ranks)] * 2,
        [one["kind"] for one in findings],
        diagnosis["verdict"],
    )
