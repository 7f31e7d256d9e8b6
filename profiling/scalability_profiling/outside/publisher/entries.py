"""The params and metrics that stand for a job in MLflow's own pages."""

from __future__ import annotations

import re
from dataclasses import asdict, fields
from statistics import fmean

import numpy as np

from scalability_profiling.shared.job.data import Job
from scalability_profiling.shared.job.facts import JobFacts
from scalability_profiling.shared.job.replicas import is_settled
from scalability_profiling.shared.job.scores import logged_scores
from scalability_profiling.shared.job.steady import steady_figures
from scalability_profiling.shared.job.summary import JobSummary
from scalability_profiling.shared.job.tables import select
from scalability_profiling.shared.layout import LAYOUT_KEYS
from scalability_profiling.shared.store.writing import MetricValue

_GPU_METRICS = (
    "power_w",
    "utilization_pct",
    "temperature_c",
    "clock_mhz",
    "memory_bytes",
    "throttled_fraction",
)
#: The longest key that MLflow takes, and how many sections get a metric of their own.
_LONGEST_KEY, _MOST_SECTIONS = 250, 100
#: A chart gets so many points in a row, and half as many for each doubling after them.
_ALL_CHARTED = 512
#: The params that we set. A user's param with such a name is logged as `user.NAME`.
_RESERVED = {"strategy", "world_size", *(field.name for field in fields(JobFacts))}
_RESERVED -= {"layout", "replicas_unknown"}
_RESERVED |= {f"layout.{key}" for key in LAYOUT_KEYS}
#: The facts that depend on which ranks share a batch.
_WORK = ("batch_size", "global_batch_size", "dataset_size", "samples_per_epoch", "layout")
#: What was trained. Many scripts have params of these names, which then keep them.
_TRAINING = ("parameters", "precision", "sequence_length")
#: The metrics that we set. A quality figure with such a name is logged as `user.NAME`.
_OWN_METRICS = re.compile(
    r"((full_)?epoch|step|fetch)_time_s|data_loading_s|samples_per_s|(cpu_)?energy_wh|world_size"
    r"|(gpu|collective|computation|steady|peak)_.*|(section_s|straggler)(/.*)?"
)


def is_revisable(point: MetricValue) -> bool:
    """Return whether a later, different value should supersede this one.

    A later profile changes the fractions. The steady figures and the peak change when another node
    publishes its ranks, or when a job that looked dead goes on.
    """
    return point.key.startswith(("computation_", "steady_", "peak_"))


def job_params(job: Job, summary: JobSummary, *, is_sample: bool = False) -> dict[str, str]:
    """Return the job's MLflow params.

    A param cannot change, so facts are held back until the first period has fixed them. Those
    that rest on evidence from all steps wait for the job's end. So does the amount of work, if
    the job `is_sample` of its ranks.
    """
    params: dict[str, object] = {"strategy": job.info.strategy, "world_size": job.world_size}
    for key, value in job.info.params.items():
        clashes = key in _RESERVED and not (
            key == "batch_size" and value == str(summary.facts.batch_size)
        )
        params[_key(f"user.{key}" if clashes else key)] = value
    if summary.periods or job.has_ended:
        facts = asdict(summary.facts)
        if job.absent_ranks:  # The count is an estimate, and other nodes may yet publish.
            del facts["gpus"]
        params.update({f"version.{name}": text for name, text in facts.pop("versions").items()})
        del facts["replicas_unknown"]
        facts["independent"] = facts["independent"] or None
        if is_sample or not is_settled(job):
            facts.update(dict.fromkeys(_WORK))
        facts.update({f"layout.{key}": n for key, n in (facts.pop("layout") or {}).items()})
        if job.has_ended:
            for name in _TRAINING:
                facts[f"training.{name}" if name in params else name] = getattr(
                    summary.training, name
                )
        params.update({key: value for key, value in facts.items() if value is not None})
    return {key: str(value) for key, value in params.items()}


def job_metrics(job: Job, summary: JobSummary) -> list[MetricValue]:
    """Return the job's MLflow metrics: each period's, the user's own, and the whole job's."""
    facts, points = summary.facts, []
    for index in _charted(len(summary.periods), job):
        period, at_ms = summary.periods[index], summary.ended_ms[index]
        samples = facts.samples_per_epoch if summary.has_epochs else facts.global_batch_size
        power_w = period.readings.get("power_w")
        values = {
            "epoch_time_s": period.time_s if summary.has_epochs else None,
            "step_time_s": period.step_time_s,
            "fetch_time_s": period.fetch_s,
            "data_loading_s": period.data_loading_s,
            "samples_per_s": samples / period.full_time_s if samples and period.time_s else None,
            "energy_wh": None if power_w is None else power_w * period.time_s / 3600,
            **{f"gpu_{key}": period.readings.get(key) for key in _GPU_METRICS},
        }
        if cpu_w := period.readings.get("cpu_power_w"):
            values["cpu_energy_wh"] = cpu_w * period.time_s / 3600
        times = summary.times_in(period)
        timed = times and times.exposed_from == "collectives"
        if times and timed and times.held_s is not None and times.waiting_s is not None:
            values["collective_waiting_s"] = float(times.waiting_s.mean())
            values["collective_transfer_s"] = max(float((times.held_s - times.waiting_s).mean()), 0)
        if period.full_steps > period.steps:
            values["full_epoch_time_s"] = period.full_time_s
        points += [
            MetricValue(k, v, at_ms, period.number) for k, v in values.items() if v is not None
        ]
    added, started_ms = next(iter(job.ranks.values())).tables["metrics"], job.info.started_ms
    for name in dict.fromkeys(added["name"].tolist()):
        rows = np.flatnonzero(added["name"] == name)
        shown = select(added, rows[_charted(len(rows), job)])
        for _, step, time_ns, value in zip(*(shown[c].tolist() for c in shown), strict=True):
            points.append(MetricValue(_key(name), value, started_ms + time_ns // 10**6, step))
    points += _score_metrics(job)
    if summary.periods or job.has_ended:
        # Also a param, but MLflow sorts those as text.
        points.append(MetricValue("world_size", float(job.world_size), started_ms, 0))
    once: dict[str, float | None] = {}
    if summary.profile and (job.has_ended or all(r.info.profile for r in job.ranks.values())):
        once["computation_fraction"] = summary.profile.computation_fraction
        once["computation_vs_other"] = summary.profile.computation_vs_other
    if job.has_ended:
        once.update(_steady_metrics(summary))
        once["peak_memory_gib"] = summary.memory.peak_bytes and summary.memory.peak_bytes / 2**30
        once.update(
            {_key(f"section_s/{s.name}"): s.total_s for s in summary.sections[:_MOST_SECTIONS]}
        )
        for operation in dict.fromkeys(one.operation for one in summary.traffic):
            own = [one for one in summary.traffic if one.operation == operation]
            once[f"collective_calls/{operation}"] = sum(one.calls for one in own)
            if all(one.time_s is not None for one in own):
                once[f"collective_time_s/{operation}"] = sum(one.time_s or 0 for one in own)
            largest = max(own, key=lambda one: one.size_bytes)
            once[f"collective_busbw_gb_s/{operation}"] = largest.busbw_gb_s
    return points + [MetricValue(k, v, _ended_ms(job), 0) for k, v in once.items() if v is not None]


def _charted(count: int, job: Job) -> list[int]:
    """Return which of a series' points a chart gets. More points never change the earlier choice.

    It has the first ones, then equally many for each doubling of their number, and the job's last.
    """
    chosen, index = [], 0
    while index < count:
        chosen.append(index)
        index += 1 << (index // _ALL_CHARTED).bit_length()
    if job.has_ended and count and chosen[-1] < count - 1:
        chosen.append(count - 1)
    return chosen


def _score_metrics(job: Job) -> list[MetricValue]:
    """Return the quality figures by step. A value whose step is taken gets the next one."""
    points = []
    keys: list[str] = []
    for name, (rank, rows) in logged_scores(job).items():
        key = _key(name)
        # A store of files cannot hold both "val" and "val/loss".
        is_nested = any(key.startswith(f"{k}/") or k.startswith(f"{key}/") for k in keys)
        if is_nested or _OWN_METRICS.fullmatch(key):
            key = _key(f"user.{name.replace('/', '_')}")
        keys.append(key)
        step, first_step = -1, rank.info.first_step or 0
        columns = (rows[column].tolist() for column in ("step", "time_ns", "value"))
        for steps, time_ns, value in zip(*columns, strict=True):
            step = max(first_step + steps, step + 1)
            points.append(MetricValue(key, value, rank.info.started_ms + time_ns // 10**6, step))
    return points


def _steady_metrics(summary: JobSummary) -> dict[str, float | None]:
    """Return the report's figures, since MLflow's run table shows only a metric's last epoch."""
    steady = steady_figures(summary)
    if steady is None:
        return {}
    training, batch = summary.training, summary.facts.global_batch_size
    # As in the report, a short last batch counts as a part of a step.
    if steady.samples_per_s and batch:
        steps_per_s = steady.samples_per_s / batch
    else:
        steps = fmean(period.full_steps for period in steady.counted) if summary.has_epochs else 1
        steps_per_s = steps / steady.time_s
    return {
        "steady_tokens_per_s": training.tokens_per_step and training.tokens_per_step * steps_per_s,
        "steady_flops_per_s": training.flops_per_step and training.flops_per_step * steps_per_s,
        "steady_epoch_time_s": steady.time_s if summary.has_epochs else None,
        "steady_step_time_s": steady.step_time_s,
        "steady_samples_per_s": steady.samples_per_s,
        "steady_energy_wh": steady.energy_wh,
    }


def _ended_ms(job: Job) -> int:
    """Return the job's end in Unix milliseconds, by the lowest rank's clock: nodes can differ."""
    return int(job.info.started_ms + job.info.last_record_ns // 10**6)


def _key(text: str) -> str:
    """Return the text as a valid MLflow key.

    MLflow allows only some characters, and refuses a key that looks like a roundabout path.
    """
    parts = re.sub(r"[^\w .\-/]", "_", text)[:_LONGEST_KEY].split("/")
    return "/".join(re.sub(r"^\.", "_", part) or "_" for part in parts)[:_LONGEST_KEY]
