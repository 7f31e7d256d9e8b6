"""Work is counted once, in real jobs on gloo. Their data has 64 samples, in batches of 8."""

import os
import sys
from pathlib import Path

import pytest

from scalability_profiling import Recorder
from scalability_profiling.errors import InputError
from scalability_profiling.outside.publisher.entries import job_params
from scalability_profiling.shared.job.summary import summarise_job
from scalability_profiling.shared.layout import Layout
from scalability_profiling.shared.spool.reader import JobReader, find_jobs
from tests.support.processes import run, torchrun, write_script
from tests.support.recording import SPOOL, only_summary

CASES = Path(__file__).with_name("layout_cases.py")
WHOLE = {"micro_batch": 8, "accumulation": 1}
QUARTERS = {"micro_batch": 2, "accumulation": 4}
DEEPSPEED = {"micro_batch": 4, "accumulation": 2}
#: Each case's layout, global batch, samples in an epoch, and words of its warning about the work.
TWO_RANKS = {
    "hand_dp": (Layout(2, **WHOLE), 16, 128, None),
    "hand_dp_same_data": (None, None, None, "work is not known: pass --layout"),
    "hand_dp_same_data:dp=2": (Layout(2, **WHOLE), 16, 128, "read the same batches"),
    "hand_tp": (Layout(1, tp=2, **WHOLE), 8, 64, "TP 2 is inferred"),
    "hand_tp:tp=2": (Layout(1, tp=2, **WHOLE), 8, 64, None),
    "silent": (None, 8, 64, "never communicated"),
    "ddp_same_data": (Layout(2, zero=0, **WHOLE), 16, 128, "read the same batches"),
    "ddp_chunks": (Layout(2, zero=0, **QUARTERS), 16, 64, "micro-batch of 2 is inferred"),
    "zero1:tp=2": (Layout(2, zero=1, **WHOLE), 16, 64, "gives tp=2, but the job has tp=1"),
    "pp": (Layout(1, pp=2, **QUARTERS), 8, 64, None),
    "pp_first_reads": (Layout(1, pp=2, **QUARTERS), 8, 64, None),
    "pp_last_reads": (Layout(1, pp=2, **QUARTERS), 8, 64, None),
    "fsdp2": (Layout(2, zero=3, **WHOLE), 16, 128, None),
    "tp": (Layout(1, tp=2, **WHOLE), 8, 64, None),
    "accelerate": (Layout(2, zero=0, micro_batch=8, accumulation=2), 32, 64, None),
    "deepspeed_zero2": (Layout(2, zero=2, **DEEPSPEED), 16, 64, None),
    "deepspeed_zero3_no_loader": (Layout(2, zero=3, **DEEPSPEED), 16, None, None),
}
FOUR_RANKS = {
    "hsdp": (Layout(4, zero=3, **WHOLE), 32, 64, None),
    "dp_tp": (Layout(2, tp=2, zero=3, **WHOLE), 16, 128, None),
    # Last, since torch keeps a sharded stage alive for good.
    "dp_pp": (Layout(2, pp=2, zero=3, **QUARTERS), 16, 64, None),
}


@pytest.fixture(autouse=True)
def unpublished(monkeypatch):
    monkeypatch.setenv("SCALABILITY_PUBLISH", "0")


@pytest.mark.integration
@pytest.mark.parametrize(("size", "cases"), [(2, TWO_RANKS), (4, FOUR_RANKS)], ids=["2", "4"])
def test_each_layout_has_its_work_counted_once(size, cases):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # For ninja.
    torchrun(size, CASES, *cases, PATH=path, DS_ACCELERATOR="cpu")
    jobs = {job.info.run_name: job for job in (JobReader(f).read() for f in find_jobs(SPOOL))}
    for case, (layout, batch, samples, words) in cases.items():
        summary = summarise_job(jobs[case])
        facts, params = summary.facts, job_params(jobs[case], summary)
        assert (facts.layout, facts.global_batch_size) == (layout, batch), case
        assert facts.dataset_size == facts.samples_per_epoch == samples, case
        assert facts.independent == (case == "silent"), case
        warnings = [w for w in summary.warnings if "layout" in w or "replica" in w]
        assert [words in w for w in warnings] == [True] if words else not warnings, (case, warnings)
        assert params.get("layout.tp") == (layout and str(layout.tp)), case
        if samples:
            assert [p.steps for p in summary.periods] == [samples // batch] * 2, case
    if size == 2:  # Twelve batches make six updates, though there are two groups of parameters.
        assert len(jobs["deepspeed_zero3_no_loader"].ranks[0].tables["steps"]["epoch"]) == 6


@pytest.mark.integration
def test_copies_without_a_process_group_are_independent():
    script = write_script("""
        import torch
        model = torch.nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x in torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=8):
            model(x).sum().backward()
            optimizer.step()
    """)
    torchrun(2, "-m", "scalability_profiling.record", "--no-profile", "--", script)
    facts = only_summary().facts
    assert (facts.independent, facts.global_batch_size, facts.dataset_size) == (True, 8, 64)


@pytest.mark.integration
def test_record_refuses_a_layout_that_does_not_fit_before_the_script_runs():
    command = ("-m", "scalability_profiling.record", "--layout", "tp=3", "--")
    done = run(*command, write_script("print('ran')"), check=False, RANK=0, WORLD_SIZE=4)
    assert (done.returncode, done.stdout) == (2, "")
    assert "does not divide the job's size of 4" in done.stderr


def test_a_recorder_refuses_a_layout_only_once_the_size_is_known(monkeypatch):
    Recorder("x", layout="tp=3")  # It may yet start its own ranks.
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(InputError, match="does not divide"):
        Recorder("x", layout="tp=3")
