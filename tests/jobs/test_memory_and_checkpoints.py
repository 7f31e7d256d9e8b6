"""Real processes: resident memory, a rank that runs out, and DeepSpeed's and Accelerate's saves."""

import os
import sys
from pathlib import Path

import pytest
from pytest import approx

from tests.support.processes import run, torchrun, write_script
from tests.support.recording import only_job, only_summary

pytestmark = pytest.mark.integration

MIB = 2**20
RECORD = ("-m", "scalability_profiling.record", "--experiment", "real", "--")

LEAK = """
    import os, signal, time, torch
    model, kept = torch.nn.Linear(8, 8), []
    optimizer = torch.optim.SGD(model.parameters())
    status = open("/proc/self/status").read()
    print(int(status.split("VmRSS:")[1].split()[0]) * 1024, flush=True)
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(400, 8))):
        model(batch).sum().backward()
        optimizer.step()
        kept.append(torch.ones(2**19))
        time.sleep(0.02)
        if step == 99:
            time.sleep(2.5)
            os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_job_leaves_its_peak_and_its_leak():
    before = int(run(*RECORD, write_script(LEAK), check=False, SCALABILITY_PUBLISH=0).stdout)
    memory = only_summary().memory
    assert (only_job().status, memory.on_gpu, memory.ran_out) == ("KILLED", False, False)
    assert memory.peak_bytes - before == approx(200 * MIB, abs=25 * MIB)
    (growth,) = memory.growth
    assert (growth.on_gpu, growth.bytes_per_step) == (False, approx(2 * MIB, rel=0.1))


def test_one_rank_that_runs_out_before_training_marks_the_job():
    script = """
        import time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            torch.empty(2**60, dtype=torch.uint8)
        time.sleep(100)
    """
    done = torchrun(2, *RECORD, write_script(script), check=False, SCALABILITY_PUBLISH=0)
    assert done.returncode and "can't allocate memory" in done.stderr
    assert (list(only_job().ranks), only_summary().memory.ran_out) == ([1], True)


TRAIN = """
    import time, torch
    class Slow(torch.nn.Linear):
        def state_dict(self, *arguments, **keywords):
            time.sleep(0.5)
            return super().state_dict(*arguments, **keywords)
    model = Slow(8, 8)
    optimizer = torch.optim.Adam(model.parameters())
    loader = torch.utils.data.DataLoader(torch.ones(80, 8), 4)
"""
DEEPSPEED = """
    import deepspeed
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1}}
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, config=config, dist_init_required=False
    )
    for step, batch in enumerate(loader):
        engine.backward(engine(batch).sum())
        engine.step()
        if step in (4, 9, 14):
            engine.save_checkpoint("saved")
"""
ACCELERATE = """
    from accelerate import Accelerator
    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for step, batch in enumerate(loader):
        accelerator.backward(model(batch).sum())
        optimizer.step()
        if step in (4, 9):
            accelerator.save_state("saved")
        if step == 14:
            accelerator.save_model(model, "model")
"""


@pytest.mark.parametrize("loop", [DEEPSPEED, ACCELERATE], ids=["deepspeed", "accelerate"])
def test_a_frameworks_files_are_one_checkpoint_apart_from_the_steps(loop):
    # With a group of its own, DeepSpeed does not compile its shared-memory backend.
    script = write_script(f'{TRAIN}    torch.distributed.init_process_group("gloo"){loop}')
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    torchrun(1, *RECORD, script, SCALABILITY_PUBLISH=0, DS_ACCELERATOR="cpu", PATH=path)
    summary = only_summary()
    (section,) = summary.sections
    assert (section.name, section.calls) == ("checkpoint", 3)
    assert section.total_s >= 1.5
    assert summary.periods[0].steps == 20
    assert summary.settled.step_time_s < 0.075  # The checkpoints alone would add this much.
