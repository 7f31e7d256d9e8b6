"""Turn the jobs of a log into the runs of a study."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from scalability_profiling.errors import DamagedRunError
from scalability_profiling.shared.job.memory import Memory
from scalability_profiling.shared.job.quality import Quality
from scalability_profiling.shared.schema import FAILED, FINISHED, KILLED
from scalability_report.model import Exclusion, Measurement, Run
from scalability_report.sources.logs.deepspeed import DEEPSPEED, DEEPSPEED_PIPELINE
from scalability_report.sources.logs.description import Format, Logged
from scalability_report.sources.logs.facts import Facts, common_keys
from scalability_report.sources.logs.megatron import MEGATRON
from scalability_report.sources.logs.mlperf import MLPERF
from scalability_report.sources.logs.nemo import NEMO
from scalability_report.sources.logs.scanner import Ending, ScannedJob
from scalability_report.sources.logs.speed import Speed, find_speed, has_speed
from scalability_report.sources.logs.torchtitan import TORCHTITAN
from scalability_report.sources.logs.trainer import TRAINER

#: Where a job prints several formats, the first that gives its speed counts. The others add facts.
FORMATS = (MLPERF, MEGATRON, NEMO, TORCHTITAN, DEEPSPEED_PIPELINE, TRAINER, DEEPSPEED)

_ENDED: dict[Ending, tuple[str, str]] = {
    "out_of_memory": (FAILED, "ran out of memory"),
    "time_limit": (KILLED, "was cancelled at its time limit"),
    "cancelled": (KILLED, "was cancelled"),
    "failed": (FAILED, "failed"),
    "traceback": (FAILED, "failed"),
}
#: A step's lines are said to disagree from this share of all lines.
_NOTABLE_DISAGREEMENT = 0.1


def read_job(
    job: ScannedJob, name: str, stated: Mapping[str, str]
) -> tuple[Format, Run | Exclusion]:
    """Return a job's format, and the job as a run or as the reason why it is none."""
    parts = [(one, job.by_format[one]) for one in FORMATS if one in job.by_format]
    for one, logged in parts:
        logged.steps = logged.table.joined()
        one.finish(logged)
    main, logged = min(
        parts, key=lambda pair: (not (has_speed(pair[1]) or pair[1].whole), not pair[1].trained)
    )
    known = {key: text for _, other in parts[::-1] for key, text in other.facts.items() if text}
    facts = Facts({**known, **{k: v for k, v in logged.facts.items() if v}}, common_keys(stated))
    words = next((other.model for _, other in [(main, logged), *parts] if other.model), [])
    workload = facts.texts.get("workload") or ", ".join(words)
    strategy = facts.texts.get("strategy") or main.name.lower()
    try:
        size, in_nodes = facts.size()
    except DamagedRunError as error:
        return main, Exclusion(name, str(error), name)
    run = Run(
        name=name,
        run_id=name,
        strategy=strategy,
        world_size=size,
        source="log",
        in_nodes=in_nodes,
        workload=workload,
        facts=facts.of_job(size, in_nodes, None),
        params=logged.params,
        energy_reason="the log does not give it",
        profile_reason="the log does not give it",
    )
    is_complete = any(other.completed for _, other in parts) or (
        logged.steps["step"].max(initial=0) == facts.count("planned_steps")
    )
    ending = None if is_complete else _ending(job.endings)
    speed = find_speed(logged, size) if has_speed(logged) else logged.fault or "it logs no step"
    if isinstance(speed, Speed) and speed.basis == "token" and in_nodes:
        speed = "its tokens a second are one GPU's. Add --set gpus_per_node=N"
    if ending == "out_of_memory":
        return main, Exclusion.of(run, "it ran out of memory", "out_of_memory")
    if isinstance(speed, Speed):
        run = _with_steps(run, main, speed, facts)
    elif logged.whole:
        training = facts.of_training(run.facts.global_batch_size)
        run = replace(run, basis=logged.whole[0], settled=logged.whole[1], training=training)
    elif logged.completed and logged.quality and logged.quality.has_target:
        run = replace(run, basis="run")  # It ended before its target, and counts as a miss.
    elif ending:
        return main, Exclusion.of(run, f"it {_ENDED[ending][1]}; {speed}", "failed")
    else:
        return main, Exclusion.of(run, speed)
    warnings = [*dict.fromkeys(facts.warnings), *logged.warnings]
    status, how = _ENDED[ending] if ending else (FINISHED, "")
    if status == KILLED:
        warnings.append(f"The job {how}. The steps that it had done are counted.")
    if logged.table.disagreeing > _NOTABLE_DISAGREEMENT * logged.table.lines:
        warnings.append(
            "Several lines give very different speeds for one step, and are averaged. If the file "
            "holds several jobs without their opening lines, split it."
        )
    return main, replace(
        run,
        status=status,
        memory=_memory(logged),
        wall=run.wall or logged.wall,
        quality=logged.quality or run.quality,
        warnings=tuple(warnings),
    )


def _ending(endings: list[Ending]) -> Ending | None:
    """Return how a job ended. A crash cancels the rest of it, and a cancellation raises errors."""
    decisive: tuple[Ending, ...] = ("out_of_memory", "time_limit")
    return next((kind for kind in decisive if kind in endings), next(iter(endings), None))


def _with_steps(run: Run, main: Format, speed: Speed, facts: Facts) -> Run:
    """Return the run with all that its steady step lines say."""
    logged_batch, size = speed.mean("batch"), run.world_size
    of_job = facts.of_job(size, run.in_nodes, round(logged_batch) if logged_batch else None)
    batch = of_job.global_batch_size
    if length := speed.mean("sequence_length"):
        facts.texts.setdefault("sequence_length", f"{length:.0f}")
    training = facts.of_training(batch)
    if (rate := speed.mean("tokens_per_gpu_s")) and speed.basis == "step" and not run.in_nodes:
        tokens = training.tokens_per_step or rate * size * speed.time_s
        training = replace(training, tokens_per_step=tokens)
    if work := {"sample": batch, "token": training.tokens_per_step}.get(speed.basis):
        speed = speed.per_step(work)
    gpus = None if run.in_nodes else size
    tflops, joules, mfu_pct = map(speed.mean, ("tflops", "joules", "mfu_pct"))
    if tflops and gpus:
        training = replace(
            training,
            flops_per_token=None,
            flops_per_s=tflops * 1e12 * gpus,
            flops_source=main.flops_source,
        )
    has_numbers = any(one.column == "step" for one in main.fields)
    logged_wall = speed.logged.wall
    return replace(
        run,
        basis=speed.basis,
        settled=Measurement(speed.time_s, energy_wh=joules and gpus and joules * gpus / 3600),
        warmup_steps=speed.warmup_steps if has_numbers else None,
        facts=of_job,
        training=replace(training, stated_mfu=mfu_pct and mfu_pct / 100),
        wall=speed.wall(logged_wall.startup if logged_wall else None) if has_numbers else None,
        quality=speed.quality(batch) if has_numbers else Quality(),
    )


def _memory(logged: Logged) -> Memory:
    in_lines = np.nanmax(logged.steps.get("memory_gib", np.zeros(1)), initial=0)
    peak_gib = max(float(in_lines), logged.number("memory_gib") or 0)
    capacity_gib = logged.number("capacity_gib")
    return Memory(peak_gib * 2**30 or None, capacity_gib and capacity_gib * 2**30)
