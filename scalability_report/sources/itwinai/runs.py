"""Turn itwinai's jobs into the runs of a study."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from scalability_profiling.errors import DamagedRunError
from scalability_profiling.shared.attribution.arrays import Floats
from scalability_profiling.shared.job.facts import JobFacts
from scalability_profiling.shared.schema import FINISHED
from scalability_profiling.shared.store.base import History, last_per_step, whole_number
from scalability_profiling.shared.wording import counted
from scalability_report.model import Exclusion, Measurement, Run
from scalability_report.sources.itwinai.layout import EPOCH_TIME, POWER, UTILIZATION
from scalability_report.sources.itwinai.logged import LoggedJob
from scalability_report.sources.itwinai.operators import DeviceTime, device_time
from scalability_report.sources.itwinai.samples import integrate

SUMMED_TIMES = (
    "The computation fraction comes from itwinai's summed operator times, which count "
    "communication as exposed even where computation hides it."
)
#: A rank counts in a window only if its samples cover more of it than a timestamp's resolution.
_MIN_COVERED_S = 1e-3


def to_runs(jobs: Sequence[LoggedJob]) -> list[Run | Exclusion]:
    """Return a run or an exclusion for each job, in the same order."""
    found: list[Run | Exclusion] = []
    for job in jobs:
        try:
            found.append(_to_run(job))
        except DamagedRunError as error:
            left_out = Exclusion(job.family.name, str(error), job.family.run_id)
            if (status := job.family.status) != FINISHED:
                reason = f"its status is {status}; {error}"
                left_out = replace(left_out, reason=reason, kind="unfinished")
            found.append(
                left_out.at(job.params.get("strategy"), job.params.get("global_world_size"))
            )
    return _doubt_short_runs(found)


def probing_interval_s(text: object) -> float:
    """Parse itwinai's param probing_interval. Returns 1 s if it is missing or invalid."""
    try:
        interval_s = float(str(text))
    except ValueError:
        return 1.0
    return interval_s if 0 < interval_s < math.inf else 1.0


def _to_run(job: LoggedJob) -> Run:
    if job.family.is_orphan:
        raise DamagedRunError("its parent run was deleted")
    size = whole_number(job.params.get("global_world_size"))
    if size is None:
        raise DamagedRunError("its param global_world_size is missing, or not a whole number")
    if "strategy" not in job.params:
        raise DamagedRunError("it lacks the param strategy")
    epochs = _epochs(job)
    windows_ms = np.column_stack([epochs["time_ms"] - 1000 * epochs["value"], epochs["time_ms"]])
    power_w, gpus, covered_s = _mean_over_ranks(job, POWER, windows_ms)
    utilization_pct, _, _ = _mean_over_ranks(job, UTILIZATION, windows_ms)
    measurements = tuple(
        Measurement(
            time_s,
            step,
            energy_wh=float(power_w[i] * size * time_s / 3600) if power_w[i] > 0 else None,
            utilization_pct=None if np.isnan(utilization_pct[i]) else float(utilization_pct[i]),
            measured_gpus=int(gpus[i]) if power_w[i] > 0 else 0,
            energy_coverage=float(covered_s[i] / time_s) if time_s > 0 else 0,
        )
        for i, (step, _, time_s) in enumerate(epochs.tolist())
    )
    profiles = job.profiles()
    spent = sum(
        (
            device_time((row["name"], float(row["self_cuda_time_total"] or 0)) for row in rows)
            for rows in profiles
        ),
        DeviceTime(),
    )
    faults = [worker.profile_fault for worker in job.workers if worker.profile_fault]
    warnings = [SUMMED_TIMES] if spent.computation_fraction is not None else []
    if warnings and len(profiles) < size:
        warnings.append("Not every rank logged a profile, so the fraction is not the whole job's.")
    batch_size = whole_number(job.params.get("batch_size"))
    return Run(
        name=job.family.name,
        run_id=job.family.run_id,
        strategy=job.params["strategy"],
        world_size=size,
        status=job.family.status,
        source="itwinai",
        epochs=measurements,
        facts=JobFacts(batch_size=batch_size, global_batch_size=batch_size and batch_size * size),
        params={
            k: v for k, v in job.params.items() if k not in ("global_rank", "probing_interval")
        },
        computation_fraction=spent.computation_fraction,
        computation_vs_other=spent.computation_vs_other,
        energy_reason="no sample of GPU power falls into the counted epochs"
        if any(POWER in worker.metrics for worker in job.workers)
        else "the job logged no GPU power",
        profile_reason="the profile holds no device time, as on a CPU"
        if profiles
        else (faults or ["no profiler averages of the job are among its artifacts"])[0],
        warnings=tuple(warnings),
    )


def _epochs(job: LoggedJob) -> History:
    """Return a point for each epoch. Where several ranks logged one, the slowest counts."""
    logged = [last_per_step(w.metrics[EPOCH_TIME]) for w in job.workers if EPOCH_TIME in w.metrics]
    if not sum(map(len, logged)):
        raise DamagedRunError(f"it logged no {EPOCH_TIME}")
    return last_per_step(np.concatenate(logged), by="value")


def _mean_over_ranks(job: LoggedJob, key: str, windows_ms: Floats) -> tuple[Floats, Floats, Floats]:
    """Return a metric's mean over the ranks, their number, and the mean seconds that they cover.

    `windows_ms` has the shape (windows, 2), and each result the shape (windows,).
    """
    totals, ranks, covered_s = (np.zeros(len(windows_ms)) for _ in range(3))
    for worker in job.workers:
        if key in worker.metrics:
            interval_s = probing_interval_s(worker.run.params.get("probing_interval"))
            areas, seconds = integrate(worker.metrics[key], interval_s, windows_ms)
            known = seconds > _MIN_COVERED_S
            totals[known] += areas[known] / seconds[known]
            covered_s[known] += seconds[known]
            ranks += known
    divisor = np.where(ranks > 0, ranks, np.nan)
    return totals / divisor, ranks, covered_s / np.maximum(ranks, 1)


def _doubt_short_runs(found: list[Run | Exclusion]) -> list[Run | Exclusion]:
    """Add a warning to runs with fewer epochs than the others, or exclude them if they have one.

    itwinai marks a crashed job FINISHED, so this is the only sign of a crash.
    """
    runs = [run for run in found if isinstance(run, Run) and run.status == FINISHED]
    lengths = sorted(len(run.epochs) for run in runs)
    longest: dict[tuple[object, ...], int] = {}
    for run in runs:
        point = (run.strategy, run.world_size, run.facts.batch_size)
        longest[point] = max(longest.get(point, 0), len(run.epochs))

    def judge(run: Run) -> Run | Exclusion:
        sibling = longest[run.strategy, run.world_size, run.facts.batch_size]
        usual = max(sibling, lengths[len(lengths) // 2])
        if len(run.epochs) >= usual:
            return run
        doubt = (
            f"{counted(len(run.epochs), 'epoch')} where others have {usual}, so it may have crashed"
        )
        if len(run.epochs) == 1:
            return Exclusion.of(run, f"it has {doubt} after its warm-up")
        return replace(run, warnings=(*run.warnings, f"It has {doubt}; those it finished count."))

    return [judge(r) if isinstance(r, Run) and r.status == FINISHED else r for r in found]
