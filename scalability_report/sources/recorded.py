"""Turn a job that `Recorder` measured into a run of a study."""

from __future__ import annotations

from collections.abc import Callable

from scalability_profiling.errors import DamagedRunError
from scalability_profiling.shared.job.data import Job
from scalability_profiling.shared.job.periods import Period
from scalability_profiling.shared.job.summary import JobSummary, summarise_job
from scalability_report.model import Exclusion, Measurement, Run
from scalability_report.sources.attempts import JobAttempt


def read_attempt(
    load: Callable[[], Job],
    name: str,
    run_id: str,
    status: str | None = None,
    *,
    brief: bool = False,
) -> JobAttempt | Exclusion:
    """Load a job and return it for `join_attempts`, or as an exclusion if its data cannot be used.

    `status` overrides the job's own.
    """
    try:
        job = load()
        summary = summarise_job(job, brief=brief)
        return JobAttempt(_to_run(job, summary, name, run_id, status), job.info, summary.account)
    except DamagedRunError as error:
        return Exclusion(name, str(error), run_id)
    except (KeyError, IndexError, TypeError, ValueError, ArithmeticError) as error:
        reason = f"its recorded data is inconsistent ({type(error).__name__}: {error})"
        return Exclusion(name, reason[:300], run_id)


def _to_run(job: Job, summary: JobSummary, name: str, run_id: str, status: str | None) -> Run:
    profile = summary.profile
    return Run(
        name=name,
        run_id=run_id,
        strategy=job.info.strategy,
        world_size=job.world_size,
        status=status or job.status,
        source="traces" if job.is_from_traces else "recorder",
        workload="from traces" if job.is_from_traces else "",
        basis="epoch" if summary.has_epochs else "step",
        epochs=tuple(_to_measurement(p, summary) for p in summary.periods if summary.has_epochs),
        settled=_to_measurement(summary.settled, summary) if summary.settled else None,
        warmup_steps=None if job.is_from_traces else summary.warmup_steps,
        facts=summary.facts,
        training=summary.training,
        memory=summary.memory,
        pipeline=summary.pipeline,
        params=job.info.params,
        sections=tuple(summary.sections),
        computation_fraction=profile.computation_fraction if profile else None,
        computation_vs_other=profile.computation_vs_other if profile else None,
        energy_reason=summary.energy_reason,
        profile_reason=summary.profile_reason,
        warnings=tuple(summary.warnings),
        traffic=tuple(summary.traffic),
        lateness=summary.lateness,
        collectives_reason=summary.collectives_reason,
        machines=summary.machines,
        doubts=tuple(summary.doubts),
        wall=summary.account.wall,
        quality=summary.account.quality,
    )


def _to_measurement(period: Period, summary: JobSummary) -> Measurement:
    readings = period.readings
    cpu_w = readings.get("cpu_power_w")
    return Measurement(
        time_s=period.full_time_s,
        number=period.number,
        step_time_s=period.step_time_s,
        fetch_s=period.fetch_s,
        data_loading_s=period.data_loading_s,
        energy_wh=period.full_energy_wh,
        utilization_pct=readings.get("utilization_pct"),
        completed=period.steps / period.full_steps if period.full_steps else 1.0,
        steps=period.steps,
        replaced_steps=period.replaced_steps,
        measured_gpus=int(readings.get("measured_gpus", 0)),
        counter_gpus=int(readings.get("counter_gpus", 0)),
        foreign_dies=int(readings.get("foreign_dies", 0)),
        energy_coverage=readings.get("coverage", 1.0),
        cpu_energy_wh=None if cpu_w is None else cpu_w * period.full_time_s / 3600,
        ranks=summary.times_in(period),
    )
