"""Publish traces as a run, so that a scaling study can be made of them."""

from __future__ import annotations

import hashlib
import time
from dataclasses import asdict, dataclass
from statistics import median

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.outside.publisher.publication import Publication
from scalability_profiling.shared import schema
from scalability_profiling.shared.error_text import describe_error, redact
from scalability_profiling.shared.job.data import Job, Rank, concatenate, make_table
from scalability_profiling.shared.store.writing import Writer
from scalability_report.traces.analysis import Findings, group_by_rank, why_not_one_job
from scalability_report.traces.ranks import RankTrace


@dataclass(frozen=True)
class Labels:
    """What the user says about the traces that are published. `batch_size` is per rank."""

    experiment: str
    strategy: str
    run_name: str | None
    batch_size: int | None
    world_size: int | None


def publish(findings: Findings, labels: Labels, tracking_uri: str) -> list[str]:
    """Store a run for each job size among the traces, and return the runs' ids.

    Doing it again changes nothing.
    """
    by_size: dict[int | None, list[RankTrace]] = {}
    for trace in findings.traces:
        by_size.setdefault(trace.origin.world_size, []).append(trace)
    jobs = [_job(traces, labels) for traces in by_size.values()]
    try:
        writer, run_ids = Writer(tracking_uri), []
        for job in jobs:
            publication = Publication(writer, job)
            if publication.run.deleted:
                raise InputError(
                    f"These traces were published before, and that run is deleted. Restore it with "
                    f"`mlflow runs restore --run-id {publication.run.run_id}`, or name another run."
                )
            publication.update(job, with_artifacts=True)
            run_ids.append(publication.run.run_id)
    except ScalabilityError:
        raise
    except Exception as error:
        raise ScalabilityError(
            f"The traces could not be published to {redact(tracking_uri)}: "
            f"{describe_error(error)}. Check the address, and run this again."
        ) from None
    return run_ids


def _job(traces: list[RankTrace], labels: Labels) -> Job:
    """Turn the traces of one job size into a job, as if it had been recorded."""
    if doubt := why_not_one_job(traces):
        raise InputError(f"The traces are not of one job: {doubt}. Publish each job by itself.")
    ranks = group_by_rank(traces)
    stated = traces[0].origin.world_size
    world_size = stated or labels.world_size or max(ranks) + 1
    if labels.world_size not in (None, world_size) or world_size <= max(ranks):
        raise InputError(
            f"--world-size is {labels.world_size}, but the traces are of a job of "
            f"{stated or max(ranks) + 1} ranks. Leave the option out."
        )
    # By its lowest rank alone, so that further ranks join the run and are not taken for a repeat.
    identity = (
        labels.strategy,
        labels.run_name,
        world_size,
        traces[0].start_ns,
        traces[0].breakdown,
    )
    job_id = f"traces-{hashlib.sha256(repr(identity).encode()).hexdigest()[:20]}"
    written_ms = min(
        int(min(t.path.stat().st_mtime for t in traces) * 1000), int(time.time() * 1000)
    )
    shared = {
        "format_version": schema.WHOLE_FORMAT,
        "source": schema.FROM_TRACES,
        "job_id": job_id,
        "experiment": labels.experiment,
        "strategy": labels.strategy,
        "run_name": labels.run_name or f"{labels.strategy[:200]}-{world_size}-{job_id[-6:]}",
        "params": {},
        "samples_per_epoch": None,
        # Without steps, nothing says how many batches the time is that of.
        "work": {"batch_size": labels.batch_size if all(t.steps for t in traces) else None},
        "launcher": None,
        "host": None,
        "world_size": world_size,
        "started_ms": written_ms,
        "status": schema.FINISHED,
        "energy_reason": "profiler traces hold no readings of power",
    }
    return Job({number: _rank(number, some, shared) for number, some in sorted(ranks.items())})


def _rank(number: int, traces: list[RankTrace], shared: dict[str, object]) -> Rank:
    """Turn one rank's traces into a rank with one step, the median of those that were profiled."""
    steps = [step for trace in traces for step in trace.steps]
    # The host may run ahead of its GPU, or the GPU wait for its host.
    lengths_ns = [max(s.host_ns[1] - s.host_ns[0], s.breakdown.span_ns) for s in steps]
    step_ns = round(median(lengths_ns or [traces[0].breakdown.span_ns]))
    counted = [[s.breakdown for s in t.steps if t.has_lead] or [t.breakdown] for t in traces]
    parts = [asdict(part) for some in counted for part in some]
    origin = traces[0].origin
    note = "The step time comes from profiler traces, so it includes the profiler's own cost."
    info = {
        **shared,
        "rank": number,
        "backend": origin.backend,
        "last_record_ns": step_ns,
        "cuda_gpus": [
            {"uuid": f"{number}/{index}", "model": origin.gpu_model}
            for index in range(origin.devices)
        ],
        "notes": [note if steps else f"{note} They mark no steps, so a whole trace counts as one."],
        "profile": {
            "window": 1,
            "first_step": 0,
            "steps": len(steps) or 1,
            "on_device": traces[0].on_device,
            **{name: sum(part[name] for part in parts) for name in parts[0]},
        },
    }
    tables = {name: concatenate(name, []) for name in schema.TABLES}
    row = {"epoch": schema.NO_EPOCH, "duration_ns": step_ns}
    tables["steps"] = make_table("steps", {c: [row.get(c, 0)] for c in schema.TABLES["steps"]})
    return Rank(info, tables)
