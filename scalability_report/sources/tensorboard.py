"""Read TensorBoard's event files, with the options that other MLflow runs have."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from scalability_profiling.errors import InputError
from scalability_profiling.shared.schema import FINISHED
from scalability_profiling.shared.store.base import StoredRun, history_of
from scalability_report.model import Exclusion, Run
from scalability_report.sources.logs.facts import Facts, common_keys
from scalability_report.sources.metrics import MetricKeys, check_keys, read_metric_runs

#: An event file's first record, which follows 12 bytes of framing, names the format's version.
_VERSION, _VERSION_WITHIN_BYTES = b"brain.Event:", 64
#: The size and the strategy, where `--set` or `--name-pattern` give them.
_STATED_SIZE, _STATED_STRATEGY = "stated size", "stated strategy"
_MAX_TEXT_BYTES = 200


@dataclass
class _Events:
    """What the event files of one folder hold."""

    #: The values of the metrics that are wanted.
    points: dict[str | None, list[tuple[int, int, float | None]]]
    metrics: set[str] = field(default_factory=set)
    params: dict[str, str] = field(default_factory=dict)


def is_event_file(head: bytes) -> bool:
    return _VERSION in head[:_VERSION_WITHIN_BYTES]


def read_event_files(
    folders: Mapping[str, Sequence[Path]], stated: Mapping[str, Mapping[str, str]], keys: MetricKeys
) -> list[Run | Exclusion]:
    """Return a run for each folder's files. Both mappings are keyed by the run's name.

    Raises InputError, with the candidates, unless `keys` say where the speed and the size are.
    """
    runs, histories, qualities, given = [], {}, {}, {}
    for name, paths in folders.items():
        events, facts = _read(paths, keys), Facts({}, common_keys(stated[name]))
        params = dict(events.params)
        if facts.count("world_size") or facts.count("nodes"):
            params[_STATED_SIZE] = str(facts.size()[0])
        if "strategy" in facts.texts:
            params[_STATED_STRATEGY] = facts.texts["strategy"]
        runs.append(StoredRun(name, name, FINISHED, 0, "", {}, params, frozenset(events.metrics)))
        histories[name], given[name] = history_of(events.points[keys.metric]), facts
        qualities[name] = history_of(events.points[keys.quality_metric])
    present = {key for run in runs for key in run.params}
    size_key = next((key for key in (_STATED_SIZE, "world_size") if key in present), None)
    strategy_key = _STATED_STRATEGY if _STATED_STRATEGY in present else None
    keys = replace(
        keys, size_key=keys.size_key or size_key, strategy_key=keys.strategy_key or strategy_key
    )
    try:
        check_keys(keys, runs)
    except InputError as error:
        hint = "" if keys.size_key else "\n  or --set gpus=N, or --name-pattern '{gpus}gpu'"
        raise InputError(f"TensorBoard's files need options. {error}{hint}") from None
    usable = [run for run in runs if keys.metric in run.metric_keys]
    found = read_metric_runs(
        usable, {r.run_id: histories[r.run_id] for r in usable}, {}, keys, qualities
    )
    return [
        *(_with_stated(one, given[one.name]) if isinstance(one, Run) else one for one in found),
        *(
            Exclusion(run.name, f"it lacks the metric {keys.metric}", run.name)
            for run in runs
            if keys.metric not in run.metric_keys
        ),
    ]


def _with_stated(run: Run, facts: Facts) -> Run:
    """Return the run with the batch, model and hardware that the user or its arguments state."""
    arguments = {"seq_length": "sequence_length", "global_batch_size": "global_batch_size"}
    for argument, name in arguments.items():
        if argument in run.params:
            facts.texts[name] = run.params[argument]
    in_nodes = _STATED_SIZE in run.params and facts.size() == (run.world_size, True)
    of_job = facts.of_job(run.world_size, in_nodes, run.facts.global_batch_size)
    shape = [
        f"{key} {run.params[key]}" for key in ("num_layers", "hidden_size") if key in run.params
    ]
    return replace(
        run,
        in_nodes=in_nodes,
        workload=facts.texts.get("workload") or ", ".join(shape),
        facts=replace(of_job, batch_size=of_job.batch_size or run.facts.batch_size),
        training=facts.of_training(of_job.global_batch_size),
        params={k: v for k, v in run.params.items() if k not in (_STATED_SIZE, _STATED_STRATEGY)},
    )


def _read(paths: Sequence[Path], keys: MetricKeys) -> _Events:
    """Return the names of the files' scalars, the values of those in `keys`, and the params."""
    events = _Events({keys.metric: [], keys.quality_metric: []})
    for event, value in _values(paths):
        kind = value.WhichOneof("value")
        if value.metadata.plugin_data.plugin_name == "hparams":
            events.params.update(_hyperparameters(value.metadata.plugin_data.content))
        elif kind == "tensor" and len(value.tensor.string_val) == 1:
            text = value.tensor.string_val[0][:_MAX_TEXT_BYTES].decode(errors="replace")
            events.params[value.tag.removesuffix("/text_summary")] = text
        elif kind == "simple_value" or (kind == "tensor" and not value.tensor.tensor_shape.dim):
            events.metrics.add(value.tag)
            if value.tag in events.points:
                point = (event.step, int(event.wall_time * 1e3), _scalar(value))
                events.points[value.tag].append(point)
    return events


def _values(paths: Sequence[Path]) -> Iterator[tuple[Any, Any]]:
    try:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    except ImportError:
        raise InputError(
            "TensorBoard's files need its reader: pip install 'scalability-report[tensorboard]'."
        ) from None
    for path in paths:  # The reader stops at a torn or damaged record.
        for event in LegacyEventFileLoader(str(path.resolve())).Load():
            yield from ((event, value) for value in event.summary.value)


def _scalar(value: Any) -> float:
    from tensorboard.util.tensor_util import make_ndarray

    return float(make_ndarray(value.tensor) if value.HasField("tensor") else value.simple_value)


def _hyperparameters(content: bytes) -> dict[str, str]:
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    stated = HParamsPluginData.FromString(content).session_start_info.hparams
    values = {name: getattr(one, one.WhichOneof("kind")) for name, one in stated.items()}
    return {name: f"{v:.15g}" if isinstance(v, float) else str(v) for name, v in values.items()}
