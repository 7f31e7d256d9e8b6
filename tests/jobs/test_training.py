"""What real models train: parameters, tokens and FLOPs, against values worked out on paper."""

import json
import os
import sys
from pathlib import Path

import pytest
from pytest import approx

from scalability_profiling.shared.job.summary import summarise_job
from scalability_profiling.shared.spool.reader import JobReader, find_jobs
from tests.support.processes import run, torchrun
from tests.support.recording import SPOOL

pytestmark = pytest.mark.integration

CASES = Path(__file__).with_name("model_cases.py")
BATCH, LENGTH, HIDDEN, LAYERS, VOCABULARY = 4, 16, 64, 2, 1024
TOKENS = BATCH * LENGTH
IN_PRODUCTS = 12 * LAYERS * HIDDEN**2 + HIDDEN * VOCABULARY
PARAMETERS = IN_PRODUCTS + (VOCABULARY + LENGTH + 4 * LAYERS + 2) * HIDDEN
FLOPS = TOKENS * (6 * IN_PRODUCTS + 12 * LAYERS * HIDDEN * LENGTH)


@pytest.fixture(autouse=True)
def unpublished(monkeypatch):
    monkeypatch.setenv("SCALABILITY_PUBLISH", "0")


def trained():
    jobs = (JobReader(folder).read() for folder in find_jobs(SPOOL))
    return {job.info.experiment: summarise_job(job).training for job in jobs}


def losses(done):
    lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    return {name: values for line in lines for name, values in line.items()}


def test_a_step_is_counted_without_recomputation_and_without_changing_the_losses():
    names = ("plain", "uncounted", "frozen", "stated", "recomputed", "reentrant", "gpt2")
    done = run(CASES, *names, "--token=hf_abcdefghijklmnopqrstuvwxyz0123456789")
    found = trained()
    for name in names:
        assert (found[name].tokens_per_step, found[name].sequence_length) == (TOKENS, LENGTH), name
    for name in names[:-1]:
        assert found[name].parameters == PARAMETERS, name
    for name in ("plain", "recomputed", "reentrant", "gpt2"):
        assert (found[name].flops_per_step, found[name].precision) == (approx(FLOPS), "fp32"), name
    assert (found["stated"].flops_per_step, found["stated"].precision) == (5e9, "bf16")
    assert found["uncounted"].flops_per_step is None
    assert losses(done)["plain"] == losses(done)["uncounted"]
    assert found["plain"].arguments[:2] == ("plain", "uncounted")
    assert "abcdefgh" not in str(found["plain"].arguments)


def test_other_models_get_their_own_count_or_say_what_it_would_lack():
    run(CASES, "convolutions", "muon", "recommender", "varying", "lstm", "extension")
    found = trained()
    # The first layer's input needs no gradient.
    forward = (4 * 256 * 2 * 27, 16 * 64 * 9, 16 * 64 * 2 * 4)
    assert found["convolutions"].flops_per_step == 2 * (2 * forward[0] + 3 * sum(forward[1:]))
    assert found["muon"].flops_per_step == 2 * 2 * (2 * 8 * 8)  # Its own products are no model's.
    assert found["recommender"].tokens_per_step is found["convolutions"].tokens_per_step is None
    varying = found["varying"]
    assert varying.sequence_length is None
    assert varying.flops_per_step / varying.tokens_per_step == approx(6 * HIDDEN * VOCABULARY)
    assert "estimate" in varying.flops_source
    for name, lacking in (("lstm", "rnn"), ("extension", "Kernel")):
        assert found[name].flops_per_step is None
        assert lacking in found[name].flops_reason


def test_a_compiled_model_is_counted_and_stays_compiled():
    done = run(CASES, "compiled", "compiled_uncounted", "inductor")
    found = trained()
    for name in ("compiled", "inductor"):
        assert (found[name].flops_per_step, found[name].tokens_per_step) == (approx(FLOPS), TOKENS)
    assert losses(done)["compiled"] == losses(done)["compiled_uncounted"]


def test_a_split_model_is_whole_and_its_work_is_counted_once():
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # For ninja.
    cases = ("ddp", "fsdp1", "fsdp2", "tp", "tp_compiled", "pp", "megatron", "by_hand", "zero3")
    torchrun(2, CASES, *cases, PATH=path, DS_ACCELERATOR="cpu")
    found = trained()
    replicas = dict.fromkeys(("ddp", "fsdp1", "fsdp1_original", "fsdp2", "zero3"), 2)
    for name, count in (replicas | dict.fromkeys(("tp", "tp_compiled", "pp"), 1)).items():
        figures = (found[name].parameters, found[name].tokens_per_step, found[name].flops_per_step)
        assert figures == (PARAMETERS, count * TOKENS, approx(count * FLOPS)), name
    assert found["megatron"].parameters == 72 + 2 * 256
    assert found["megatron"].flops_per_step == 2 * 2 * (2 * 64 + 3 * 2 * 256)
    assert found["by_hand"].parameters is found["by_hand"].flops_per_step is None
