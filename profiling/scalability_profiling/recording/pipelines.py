"""This rank's part in a pipeline."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace

from scalability_profiling.launcher import initialised_distributed
from scalability_profiling.recording.survey import LiveObjects
from scalability_profiling.shared.layout import SeenPipeline
from scalability_profiling.shared.spool.writer import SpoolWriter


def describe_pipeline(spool: SpoolWriter, objects: LiveObjects) -> None:
    """Record the rank's pipeline schedule, if it has one."""
    if not initialised_distributed():
        return
    found = list(_torch_schedules(objects)) or list(_deepspeed_engines(objects))
    if not found:
        return
    seen = found[0]
    # Of several schedules that train, nothing says which the steps use.
    if any(other.schedule != seen.schedule for other in found):
        seen = replace(seen, schedule="")
    if any(other.micro_batches != seen.micro_batches for other in found):
        seen = replace(seen, micro_batches=None)
    spool.describe(pipeline=asdict(seen))


def _torch_schedules(objects: LiveObjects) -> Iterator[SeenPipeline]:
    schedules = objects.of("torch.distributed.pipelining.schedules", "_PipelineSchedule")
    # A script may keep a second schedule, without a loss, for validation.
    training = [one for one in schedules if vars(one).get("_loss_fn") is not None]
    for schedule in training or schedules:
        state = vars(schedule)
        if stages := state.get("_stages") or ([state["_stage"]] if "_stage" in state else []):
            yield SeenPipeline(
                schedule=type(schedule).__name__.lstrip("_").removeprefix("Schedule"),
                depth=int(stages[0].group_size),
                position=int(stages[0].group_rank),
                stages=sorted(int(stage.stage_index) for stage in stages),
                micro_batches=int(state["_n_microbatches"]),
            )


def _deepspeed_engines(objects: LiveObjects) -> Iterator[SeenPipeline]:
    for engine in objects.of("deepspeed.runtime.pipe.engine", "PipelineEngine"):
        stage = int(engine.stage_id)
        yield SeenPipeline(
            "DeepSpeed", int(engine.num_stages), stage, [stage], int(engine.micro_batches)
        )
