"""Whatever a script does to its own process, it ends as it would without a recorder."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from scalability_profiling.integrations.script import supervised
from scalability_profiling.recording.supervision import RecordOptions
from scalability_profiling.shared.spool.reader import JobReader, find_jobs
from tests.support import frameworks
from tests.support.processes import run, write_script
from tests.support.recording import SPOOL, only_job

pytestmark = pytest.mark.faults

RECORD = ["-m", "scalability_profiling.record"]
LAUNCHES = pytest.mark.parametrize("launch", [[], RECORD], ids=["python", "record"])
TRAINING = """
with Recorder("x", profile=False) as recorder:
    for _ in recorder.epochs(2):
        for _ in recorder.steps(range(3)):
            pass
print("trained")
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Every job then ends with a warning, which says how to publish it."""
    monkeypatch.setenv("SCALABILITY_PUBLISH", "0")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)


def script(*parts):
    head = "import os, shutil, subprocess, sys\nfrom scalability_profiling import Recorder\n"
    return write_script(head + "\n".join(map(textwrap.dedent, parts)))


def in_shell(code, *command):
    words = ["sh", "-c", code, "sh", sys.executable, *command]
    return subprocess.run(words, capture_output=True, text=True, timeout=120)


@LAUNCHES
@pytest.mark.parametrize(
    "closing",
    [
        "sys.stderr.close()",
        "os.close(2)",
        "reader, writer = os.pipe(); os.dup2(writer, 2); os.close(reader)",
        "import logging; logging.basicConfig(); sys.stderr.close()",
    ],
)
def test_a_closed_stderr_changes_nothing(launch, closing):
    assert run(*launch, script(closing, TRAINING)).stdout == "trained\n"
    assert only_job().status == "FINISHED"


@pytest.mark.parametrize("launch", [[], [*RECORD, "--", "python", "-u"]], ids=["python", "record"])
def test_a_script_that_starts_without_stderr_keeps_its_stdout_and_its_spool_clean(launch):
    stray = """
        with Recorder("x", profile=False) as recorder:
            for _ in recorder.epochs(1):
                try:
                    os.write(2, b"a library's warning")
                except OSError:
                    print("closed")
    """
    done = in_shell('"$@" 2>&-', *launch, script(stray))
    assert (done.returncode, done.stdout, only_job().status) == (0, "closed\n", "FINISHED")


def test_warnings_go_to_the_scripts_log_and_not_to_a_file_that_took_stderrs_place():
    opening = """
        import logging
        logging.basicConfig(handlers=[logging.FileHandler("log"), logging.StreamHandler()])
        os.close(2)
        results = open("results", "w")
    """
    run(script(opening, TRAINING))
    assert Path("results").read_text() == ""
    assert "scalability sync" in Path("log").read_text()


@LAUNCHES
@pytest.mark.parametrize("when", ["before the script", "in the script"])
def test_without_a_working_directory_the_job_is_recorded_elsewhere(launch, when, monkeypatch):
    monkeypatch.delenv("SCALABILITY_PUBLISH")
    removal = "os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')" * (when == "in the script")
    child = "subprocess.run([sys.executable, '-c', ''], env={**os.environ, 'RANK': '0'})"
    code = '"$@"' if removal else 'mkdir gone; cd gone; rmdir ../gone; "$@"'
    done = in_shell(code, *launch, script(removal, child, TRAINING))
    assert (done.returncode, done.stdout) == (0, "trained\n"), done.stderr
    job = only_job(Path(f"scalability-spool-{os.getuid()}").resolve())
    assert job.status == "FINISHED"
    assert f"scalability sync {job.folder} --tracking-uri mlflow.db" in done.stderr


def test_a_spool_that_is_removed_with_the_working_directory_is_not_called_safe():
    removal = """
        os.mkdir("gone"); os.chdir("gone")
        with Recorder("x", profile=False) as recorder:
            for _ in recorder.epochs(1):
                shutil.rmtree(os.getcwd())
    """
    errors = run(script(removal)).stderr
    assert ("was removed while the job ran" in errors, "safe" in errors) == (True, False)


@LAUNCHES
@pytest.mark.parametrize("caught", [True, False])
def test_an_exception_that_cannot_be_printed_stays_the_scripts_own(launch, caught):
    odd = """
        class Odd(Exception):
            def __str__(self):
                raise TypeError("no text")
            def __len__(self):
                return 0
    """
    handled = """
        try:
            with Recorder("x", params={"odd": Odd()}) as recorder:
                raise Odd
        except Odd:
            sys.exit(7)
    """
    unhandled = "for _ in Recorder('x').epochs(1):\n    raise Odd"
    done = run(*launch, script(odd, handled if caught else unhandled), check=False)
    assert (done.returncode, "no text" in done.stderr) == (7 if caught else 1, False)
    assert (only_job().status, only_job().info.error[:4]) == ("FAILED", "Odd:")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("framework", ["plain", "lightning"])
def test_found_loops_and_callbacks_bear_all_three_faults_at_once(clock, framework, monkeypatch):
    class Odd(Exception):
        def __str__(self):
            raise TypeError("no text")

    def fail_later(model, *arguments, **keywords):
        if next(calls) == 30:
            raise Odd
        return forward(model, *arguments, **keywords)

    calls, forward = iter(range(100)), frameworks.Model.forward
    monkeypatch.setattr(frameworks.Model, "forward", fail_later)
    spool = SPOOL.resolve()
    monkeypatch.setenv("SCALABILITY_SPOOL", str(spool))
    options = (
        {"default_root_dir": spool.parent, "enable_checkpointing": False}
        if framework == "lightning"
        else {}
    )
    if options:
        import scalability_profiling.integrations.lightning  # noqa: F401
    with Path("errors").open("w") as closed:
        monkeypatch.setattr(sys, "stderr", closed)
    monkeypatch.setattr("logging.raiseExceptions", framework == "plain")  # Lightning logs too.
    Path("gone").mkdir()
    monkeypatch.chdir("gone")
    Path.cwd().rmdir()
    with pytest.raises(Odd), supervised(RecordOptions("x", profile=False)):
        getattr(frameworks, framework)(clock, **options)
    assert only_job(spool).status == "FAILED"


TRIAL = """
    def train(recorder, number):
        for _ in recorder.epochs(2):
            for _ in recorder.steps(range(3)):
                1 / (number - 2)
            if number == 0:
                break

    def make(number):
        return Recorder("x", run_name=str(number), profile=False)
"""
SWEEPS = {
    "in turn": "for n in range(3):\n    train(make(n), n)",
    "made first": "for n, one in enumerate([make(n) for n in range(3)]):\n    train(one, n)",
    "kept iterator": """
        for n in range(3):
            batches = make(n).steps(range(9))
            next(batches), next(batches), 1 / (n - 2)
    """,
    "closed together": """
        recorders = []
        try:
            for n in range(3):
                recorders.append(make(n))
                train(recorders[-1], n)
        finally:
            for recorder in recorders:
                recorder.close()
    """,
}


def statuses():
    jobs = [JobReader(folder).read() for folder in find_jobs(SPOOL)]
    return [job.status for job in sorted(jobs, key=lambda job: job.info.run_name)]


@LAUNCHES
@pytest.mark.parametrize("sweep", SWEEPS)
def test_only_the_trial_that_raises_fails(launch, sweep):
    assert run(*launch, script(TRIAL, SWEEPS[sweep]), check=False).returncode == 1
    assert statuses() == ["FINISHED", "FINISHED", "FAILED"]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("train(make(1), 1); 1 / 0", ["FINISHED"]),
        ("train(first := make(0), 0); make(1); 1 / 0", ["FINISHED"]),
        ("train(own := make(1), 1); 1 / 0", ["FAILED"]),
        ("for n in (1, 0):\n    model = 1 / n\n    train(own := make(n), n)", ["FINISHED"]),
        ("for n in (0, 1):\n    own = make(n)\n    1 / (1 - n)\n    train(own, n)", ["FINISHED"]),
        ("for n in (1, 0):\n    train(own := make(n), n)\n    saved = 1 / 0", ["FAILED"]),
        ("for _ in make(0).epochs(1):\n    train(make(2), 2)", ["FAILED", "FAILED"]),
    ],
)
def test_an_error_between_trials_belongs_to_the_recorders_at_work(code, expected):
    assert run(script(TRIAL, code), check=False).returncode == 1
    assert statuses() == expected
