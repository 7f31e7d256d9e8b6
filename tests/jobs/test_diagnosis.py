"""Real gloo jobs with a fault, recorded and then diagnosed."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from scalability_profiling.shared.spool.handover import read_state
from tests.support.processes import scalability, wait_for
from tests.support.recording import SPOOL, only_job

SCRIPT = Path(__file__).with_name("faults.py")
RANKS = [0, 1, 2, 3]


@contextlib.contextmanager
def job_with(case, steps=200, publish=False):
    """All of its ranks are killed on the way out, as a scheduler would."""
    environment = {**os.environ, "SCALABILITY_PUBLISH": str(int(publish)), "OMP_NUM_THREADS": "1"}
    with Path("output.txt").open("w") as output:
        job = subprocess.Popen(
            [sys.executable, SCRIPT, case, str(steps)],
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield job
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.pid, signal.SIGKILL)
        job.wait()
    wait_for(lambda: only_job().has_ended)


def run_to_end(case, steps=200):
    with job_with(case, steps) as job:
        return job.wait(timeout=200)


def hang_and_kill(case, **options):
    def all_stuck():
        with contextlib.suppress(ValueError):
            job = only_job()
            stuck = [rank for rank in job.ranks.values() if rank.info.stuck]
            # A busy machine can make a rank look stuck before the fault.
            at_fault = any(len(rank.tables["steps"]["epoch"]) >= 5 for rank in stuck)
            return len(stuck) == len(RANKS) and at_fault

    with job_with(case, **options):
        wait_for(all_stuck)


def diagnose(*source):
    return json.loads(scalability("diagnose", *source or [SPOOL], "--json", check=True).stdout)


def line_marked(mark):
    (number,) = [n for n, line in enumerate(SCRIPT.read_text().splitlines(), 1) if mark in line]
    return f"faults.py:{number} in"


def test_a_healthy_job_raises_no_alarm():
    assert run_to_end("healthy", 100) == 0
    found = diagnose()
    assert (found["hang"], found["slow_ranks"]) == (None, [])


def test_a_rank_that_sleeps_for_a_third_of_the_run_is_named():
    assert run_to_end("sleep", 150) == 0
    found = diagnose()
    assert (found["hang"], [slow["rank"] for slow in found["slow_ranks"]]) == (None, [2])


@pytest.mark.integration
def test_a_rank_that_writes_checkpoints_in_a_section_is_not_slow():
    assert run_to_end("checkpoints", 150) == 0
    assert diagnose()["slow_ranks"] == []


@pytest.mark.parametrize(
    "case", ["skipped", pytest.param("mismatch", marks=pytest.mark.integration)]
)
def test_a_rank_that_calls_another_collective_is_named(case):
    hang_and_kill(case)
    assert diagnose()["hang"]["culprits"] == [2]


@pytest.mark.integration
def test_a_killed_rank_is_named_and_not_those_that_raised():
    assert run_to_end("killed") != 0
    assert diagnose()["hang"]["culprits"] == [2]


@pytest.mark.integration
def test_a_timeout_is_diagnosed_without_the_watchdog():
    with job_with("timeout"):
        wait_for(lambda: Path("output.txt").read_text().count("Traceback") >= 3)
    assert diagnose()["hang"]["culprits"] == [2]


@pytest.mark.integration
def test_a_call_that_stays_pending_is_reported_while_steps_go_on():
    with job_with("unanswered", 10**6):
        wait_for(lambda: "rank 2 has had a collective pending" in Path("output.txt").read_text())
    assert only_job().ranks[2].info.stuck.cause == "pending collective"


@pytest.mark.parametrize(("case", "mark"), [("subgroups", "# stuck"), ("gil", "# gil")])
@pytest.mark.integration
def test_a_stuck_rank_and_its_line_are_named_after_the_job_is_killed(case, mark):
    hang_and_kill(case)
    assert diagnose()["hang"]["culprits"] == [2]
    assert line_marked(mark) in scalability("diagnose", SPOOL, check=True).stdout
    assert f"scalability diagnose {only_job().folder.resolve()}" in Path("output.txt").read_text()


@pytest.mark.integration
@pytest.mark.parametrize("case", ["stuck", "gil"])
def test_a_hang_is_diagnosed_from_mlflow_alone(case, store):
    hang_and_kill(case, publish=True)
    wait_for(lambda: read_state(only_job().folder).get("complete"))
    SPOOL.rename("elsewhere")
    source = ["--run", case, "--experiment", "faults", "--tracking-uri", store]
    assert diagnose(*source)["hang"]["culprits"] == [2]
    assert line_marked(f"# {case}") in scalability("diagnose", *source, check=True).stdout


@pytest.mark.integration
def test_a_healthy_job_that_is_killed_has_not_hung():
    def under_way():
        with contextlib.suppress(ValueError, KeyError):  # No spool yet, or not rank 0's file.
            return len(only_job().ranks[0].tables["steps"]["epoch"]) > 80

    with job_with("healthy", 10**6):
        wait_for(under_way)
    assert diagnose()["hang"] is None
