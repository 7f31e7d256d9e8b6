"""The jobs that a study's axes give, and which endings count as out of memory."""

import json
import re
from pathlib import Path

import pytest

from scalability_report.launch.attempts import Attempt
from scalability_report.launch.outcomes import Survey
from tests.report.test_study_settings import HEAD, VALID, preview, script, trainings  # noqa: F401


def options(done, name):
    return re.findall(rf"--{name}=([^'\\]+?)'? \\", done.stdout)


def test_combinations_that_do_not_divide_or_are_listed_are_skipped():
    done = preview(
        HEAD + "workers = [2, 4]\nglobal_batch = 12\nskip = [{ dp = 1, micro_batch = [3, 5] }]\n"
        'args = ["{dp}x{tp}", "{micro_batch}x{accumulation}"]\n'
        "[axes]\ntp = [1, 4]\nmicro_batch = [2, 3]\n"
    )
    expected = [["2x1", "2x3"], ["2x1", "3x2"], ["4x1", "3x1"], ["1x4", "2x6"]]
    assert trainings(done) == expected
    assert "at 2 workers, 2 of 4 combinations (not a divisor of the size: 2)" in done.stderr
    assert "(not a divisor of the global batch: 1; listed under skip: 1)" in done.stderr
    assert options(done, "layout")[-1] == "micro_batch=2,accumulation=6,tp=4"


def test_other_axes_name_the_series_and_a_flag_replaces_one_axis():
    text = VALID + 'env = { C = "{compile}{tp}" }\n[axes]\ncompile = [true, false]\ntp = [1]\n'
    done = preview(text, "--axis=tp=2")
    assert options(done, "strategy") == [f"distributed (compile={c})" for c in ("true", "false")]
    assert re.findall(r"export C=(\w+)", done.stdout) == ["true2", "false2"]
    assert "Warning" not in done.stderr
    assert "changes with lr" in preview(text, "--axis=lr=0.1,1e-3").stderr


def test_stated_work_and_layout_grow_with_the_size():
    text = VALID + 'tokens_per_step = "{dp * 512}"\nflops_per_step = "{1.5e9 * workers}"\n'
    done = preview(text, "--layout=tp={workers}", "--samples-per-step={workers*4}")
    assert options(done, "layout") == ["tp=1", "tp=2"]
    assert options(done, "samples-per-step") == ["4", "8"]
    assert options(done, "tokens-per-step") == ["512", "512"]
    assert options(done, "flops-per-step") == ["1500000000", "3000000000"]


def test_a_dry_run_of_a_search_shows_its_first_job():
    done = preview(VALID + 'args = ["{a}"]\nbudget = 0.25\n', "--axis=a=1,2,3,4,5,6,7,8")
    assert "at most 4 of 16 layouts" in done.stderr
    assert len(trainings(done)) == 1


@pytest.mark.parametrize(
    ("text", "flag", "expected"),
    [
        ("", "--layout=tp=2", "does not divide the job's size of 1"),
        ("layout = { dp = 1 }", "--repeats=1", "is not the job's size of 2"),
        ('layout = "tp=1"', "--axis=tp=1,2", "tp is also an axis"),
        ("", "--axis=tp=4", "nothing is left to run"),
        ("", "--axis=tp", "as in tp=1,2"),
        ("", "--axis=zero=4", "from 0 to 3"),
        ("", "--axis=workers=1", "placeholder already"),
        ("[axes]\ntp = []", "--repeats=1", "axes.tp: give numbers"),
        ("[axes]\ntp = [1]", "--skip=tq=1", "no axis 'tq'"),
        ("skip = 3", "--axis=tp=1", "list of tables"),
        ("", "--global-batch=3", "do not add up"),
        ("", "--budget=0.5", "no size has layouts to choose from"),
        ("budget = 25", "--axis=tp=1,2", "budget: give a share"),
        ("", "--flops-per-step=nan", "such as 3.2e15"),
        ("", "--tokens-per-step=0", "whole number"),
    ],
)
def test_a_mistake_is_refused_before_any_launch(text, flag, expected):
    done = preview(VALID + text, flag)
    assert (done.exit_code, done.stdout) == (2, "")
    assert expected in " ".join(done.stderr.split())


CUDA = "[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
PEER = "[rank0]: RuntimeError: [gloo/pair.cc:534] Connection closed by peer"
KILLED = "E0101 api.py:869] failed (exitcode: -9) local_rank: 0"


@pytest.mark.parametrize(
    ("log", "kernel_killed", "state"),
    [
        (f"{CUDA}\n{PEER}\ntorch.distributed.elastic.ChildFailedError:", False, "out_of_memory"),
        ("MemoryError", False, "out_of_memory"),
        ("RuntimeError: CUDA error: out of memory", False, "out_of_memory"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.", False, "out_of_memory"),
        (KILLED, True, "out_of_memory"),
        (KILLED, False, "failed"),
        ("KeyError: 'lr'", True, "failed"),
        (f"{CUDA}\nTrying a smaller batch\nKeyError: 'lr'", False, "failed"),
        ("Hint: lower the batch if you see CUDA out of memory", False, "failed"),
    ],
)
def test_the_end_of_the_output_tells_out_of_memory_from_other_failures(log, kernel_killed, state):
    attempt = Attempt(Path("out/jobs/a/1"))
    attempt.folder.mkdir(parents=True)
    attempt.facts_file.write_text(json.dumps({"name": "a", "launcher": "torchrun"}))
    attempt.ending_file.write_text("1 2.0")
    attempt.log.write_text(log)
    if kernel_killed:
        attempt.oom_kill_file.touch()
    assert Survey(Path("out")).look(["a"])["a"].state == state
