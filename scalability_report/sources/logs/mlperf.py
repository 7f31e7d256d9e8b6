"""MLPerf Training's event log."""

from __future__ import annotations

import re
from collections.abc import Sequence

import msgspec

from scalability_profiling.shared.job.quality import Quality, Score
from scalability_profiling.shared.job.wall import WallTime
from scalability_report.model import Measurement
from scalability_report.sources.logs.description import NUMBER, Field, Format, Line, Logged

_FACTS = {
    "global_batch_size": "global_batch_size",
    "max_sequence_length": "sequence_length",
    "number_of_nodes": "nodes",
    "accelerators_per_node": "gpus_per_node",
}
_EVENTS = r"(?:init|run|block|epoch)_(?:start|stop)|(?:eval|target)_accuracy"


class _Metadata(msgspec.Struct):
    status: str = ""
    samples_count: float | None = None


class _Event(msgspec.Struct):
    key: str
    time_ms: float
    value: object = None
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


def _finish(logged: Logged) -> None:
    facts = logged.facts
    if nodes := re.match(r"(\d+) ?x", facts.get("submission_platform", "")):
        facts.setdefault("number_of_nodes", nodes[1])
    logged.take(_FACTS)
    logged.model += [facts["submission_benchmark"]] if "submission_benchmark" in facts else []
    events = sorted(filter(None, map(_parse, logged.lists["events"])), key=lambda e: e.time_ms)
    first = {event.key: event for event in reversed(events)}
    start, stop = first.get("run_start"), first.get("run_stop")
    if start is None:
        return
    scores = tuple(
        Score(float(e.value), (e.time_ms - start.time_ms) / 1e3, e.metadata.samples_count)
        for e in events
        if e.key == "eval_accuracy" and isinstance(e.value, int | float)
    )
    logged.quality = Quality({"eval_accuracy": scores} if scores else {}, has_target=True)
    began = first.get("init_start")
    startup_s = (first.get("init_stop", start).time_ms - began.time_ms) / 1e3 if began else None
    logged.wall = WallTime(startup=startup_s)
    if stop is None:
        return
    logged.completed, run_s = True, (stop.time_ms - start.time_ms) / 1e3
    if training_s := min(_spans_s(events, "block") or _spans_s(events, "epoch"), run_s):
        logged.wall = WallTime(startup_s, training=training_s, validation=run_s - training_s)
    if stop.metadata.status == "success":
        logged.quality = Quality(logged.quality.scores, True, run_s, stop.metadata.samples_count)
        # The logged "throughput" is no substitute: it may be evaluation's, or a running sum.
        samples = stop.metadata.samples_count
        by_sample = Measurement(training_s / samples) if training_s and samples else None
        logged.whole = ("sample", by_sample) if by_sample else ("run", Measurement(run_s))
        _note_target(logged, first.get("target_accuracy"), scores)


def _note_target(logged: Logged, stated: _Event | None, scores: Sequence[Score]) -> None:
    """Keep a successful run's target. The log gives no direction, but the last score met it."""
    if stated and isinstance(stated.value, int | float) and scores:
        relation = (
            "<=" if (scores[-1].value, stated.value) < (stated.value, scores[0].value) else ">="
        )
        # The analysis reads this param, as `targets.TARGET_PARAM`.
        logged.params["quality_target"] = f"eval_accuracy{relation}{stated.value}"


def _parse(groups: tuple[str, ...]) -> _Event | None:
    try:
        return msgspec.json.decode(groups[0], type=_Event, strict=False)
    except msgspec.DecodeError:  # A line that another rank's broke into.
        return None


def _spans_s(events: Sequence[_Event], name: str) -> float:
    """Return the time between each start of this name and the stop that follows it."""
    total_ms, since_ms = 0.0, None
    for event in events:
        if event.key == f"{name}_start" and since_ms is None:
            since_ms = event.time_ms
        elif event.key == f"{name}_stop" and since_ms is not None:
            total_ms, since_ms = total_ms + event.time_ms - since_ms, None
    return total_ms / 1e3


MLPERF = Format(
    "MLPerf",
    signs=(":::MLLOG ",),
    lines=(
        Line('"key": "', r'"key": "(?:init_start|submission_benchmark)"', opens=True),
        Line(
            '"key": "',
            rf'"key": "(?P<key>submission_benchmark|submission_platform|{"|".join(_FACTS)})", '
            r'"value": "?(?P<value>[^",\n]{1,100})[",]',
        ),
        Line(
            '"key": "',
            rf':::MLLOG (\{{[^\n{{]{{0,200}}"key": "(?:{_EVENTS})"[^\n]*)',
            listed="events",
        ),
        Line('"run_st', r'"key": "run_st(?:art|op)"', trains=True),
    ),
    fields=(Field("seconds", rf'"train_step_time": {NUMBER}'),),
    finish=_finish,
)
