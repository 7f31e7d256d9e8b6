"""A diagnosis as JSON data. None stands for what is not known."""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from scalability_report.diagnosis.examination import Examination, count_gaps
from scalability_report.diagnosis.hangs import last_operations
from scalability_report.diagnosis.layout.topology import DP, PP, TP, Topology
from scalability_report.diagnosis.output.steps import next_steps
from scalability_report.diagnosis.output.verdicts import headline, slow_hosts, slow_sentence
from scalability_report.diagnosis.slow.statistics import COLUMNS
from scalability_report.diagnosis.slow.timing import Timing
from scalability_report.endings import Failure

SCHEMA_VERSION = 1


def as_data(found: Examination) -> dict[str, Any]:
    """Return the whole diagnosis as data that `json.dumps` can write."""
    timing, layout = found.timing, found.layout
    with_positions = found.topologies and (found.hang is not None or found.test == "hang")
    positions = last_operations(found.topologies[0]) if with_positions else []
    return {
        "schema_version": SCHEMA_VERSION,
        "verdict": headline(found),
        "failure": found.ending.failure and _failure(found.ending.failure),
        "ended_well": found.ending.ended_well,
        "next_steps": next_steps(found),
        "hang": None if found.hang is None else _plain(asdict(found.hang)),
        "slow_ranks": _slow_ranks(timing) if timing else [],
        "slow_suspects": list(timing.inseparable) if timing else [],
        "slow_hosts": slow_hosts(timing) if timing else [],
        "not_measured": list(found.blind_spots),
        "remarks": list(timing.remarks) if timing else [],
        "layout": layout and asdict(layout),
        "layout_inferred": layout and not found.layout_given,
        "groups": layout and {r.lower(): [list(g) for g in layout.groups(r)] for r in (TP, PP, DP)},
        "warnings": list(found.warnings),
        "inputs": [_input(topology) for topology in found.topologies],
        "steps": timing and _steps(timing),
        "ranks": _ranks(timing) if timing else [],
        "last_operations": [vars(position) for position in positions],
    }


def _failure(failure: Failure) -> dict[str, Any]:
    return {
        "kind": failure.kind,
        "ranks": list(failure.ranks),
        "hosts": list(failure.hosts),
        "message": failure.message,
        "summary": failure.summary,
        "file": failure.file,
        "code_line": failure.code_line,
    }


def _plain(value: Any) -> Any:
    """Return the value with every tuple in it turned into a list, as JSON has them."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value


def _slow_ranks(timing: Timing) -> list[dict[str, Any]]:
    states = timing.topology.evidence.ranks
    return [
        {**asdict(slow), "host": states[slow.rank].host, "message": slow_sentence(slow, timing)}
        for slow in timing.slow_ranks
    ]


def _input(topology: Topology) -> dict[str, Any]:
    evidence = topology.evidence
    gaps, calls, _ = count_gaps(evidence)
    return {
        "format": evidence.format,
        "files": evidence.files,
        "operations": len(evidence.operations),
        "communicators": len(topology.communicators),
        "world_size": topology.world_size,
        "missing_ranks": topology.missing_ranks,
        "skipped_lines": evidence.skipped_lines,
        "gaps": gaps,
        "calls_in_gaps": calls,
    }


def _steps(timing: Timing) -> dict[str, Any] | None:
    if (patterns := timing.patterns) is None:
        return None
    return {
        "number": patterns.numbers_of(np.ones(len(patterns.step_s), dtype=bool)),
        "start_s": patterns.bounds_s[:-1].tolist(),
        "time_s": [None if math.isnan(time_s) else time_s for time_s in patterns.step_s.tolist()],
        "median_s": patterns.usual_s,
        "outliers": patterns.outliers,
        "drift": patterns.drift,
        "periods": [asdict(period) for period in patterns.periods],
    }


def _ranks(timing: Timing) -> list[dict[str, Any]]:
    last, rates = timing.last_arrivals, {rate.rank: vars(rate) for rate in timing.rates}
    above = {column: last.times_last_above_least(column) for column in COLUMNS} if last else {}

    def cell(column: str, rank: int) -> dict[str, Any] | None:
        if last is None or not last.participations[column][rank]:
            return None
        calls, times = int(last.participations[column][rank]), int(last.times_last[column][rank])
        return {
            "calls": calls,
            "times_last": times,
            "times_last_above_least": int(above[column][rank]),
            "share_last": times / calls,
            "slow_s": float(last.slow_s[column][rank]),
        }

    return [
        {"rank": rank, **rates.get(rank, {}), "groups": {c: cell(c, rank) for c in COLUMNS}}
        for rank in sorted(timing.topology.evidence.ranks)
    ]
