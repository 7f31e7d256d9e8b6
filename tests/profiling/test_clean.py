"""`scalability clean` removes only what MLflow holds whole."""

import json
import os
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from mlflow import MlflowClient

from scalability_profiling.shared import processes
from scalability_profiling.shared.spool.handover import write_exit
from scalability_report import Study
from scalability_report.cli import main
from tests.profiling.test_publication import runs_of, sync
from tests.support.long_jobs import LongJob
from tests.support.recording import SPOOL, as_rank, record_job


@pytest.fixture
def folder(clock, store):
    """A job of two ranks whose script has ended."""
    record_job(clock, 2, run_name="job")
    (folder,) = (path.parent for path in SPOOL.glob("*/rank-00000.spool"))
    write_exit(folder, 10**11)
    return folder


def clean(*arguments, exits_with=0):
    outcome = CliRunner().invoke(main, ["clean", *map(str, arguments)])
    assert outcome.exit_code == exits_with, outcome.output
    return outcome.output


def test_a_published_job_goes_and_its_report_stays_the_same(folder):
    sync()
    before = Study.from_spool(SPOOL).summary()
    assert "job: would be removed\n1 of 1 job would be removed" in clean("--dry-run")
    assert len(list(folder.glob("*.spool"))) == 2
    assert "job: removed" in clean()
    assert not folder.exists()
    assert Study.from_mlflow("synthetic").summary().equals(before)
    assert "nothing to remove" in clean()


def test_the_users_own_files_stay(folder):
    sync()
    (folder / "notes.txt").write_text("mine")
    (folder / "traces").mkdir()
    (folder / "traces" / "rank-00000.json").write_text("unpacked")
    clean()
    assert {path.name for path in folder.rglob("*")} == {"notes.txt", "traces", "rank-00000.json"}


def never_published(folder, store):
    MlflowClient(store).search_experiments()


def deleted(folder, store):
    sync()
    MlflowClient(store).delete_run(runs_of(store)[0].info.run_id)


def damaged(folder, store):
    sync()
    next(Path("mlartifacts").rglob("steps.parquet")).write_bytes(b"PAR1")


def published_without_a_rank(folder, store):
    hidden = (folder / "rank-00001.spool").rename("hidden")
    sync()
    hidden.rename(folder / "rank-00001.spool")


def trace_added(folder, store):
    sync()
    (folder / "traces").mkdir()
    (folder / "traces" / "rank-00000.json.gz").write_bytes(b"trace")


def unreadable_file(folder, store):
    sync()
    (folder / "rank-00002.spool").write_text("garbled\n")


def publisher_at_work(folder, store):
    sync()
    state = {"process": processes.identify(os.getpid())}
    (folder / "publisher.json").write_text(json.dumps(state))


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [
        (never_published, "it is not in sqlite"),
        (deleted, "this is the only copy"),
        (damaged, "missing or damaged"),
        (published_without_a_rank, "differs"),
        (trace_added, "differs"),
        (unreadable_file, "cannot be read"),
        (publisher_at_work, "another process"),
    ],
)
def test_a_job_that_mlflow_does_not_hold_whole_stays(folder, store, prepare, reason):
    prepare(folder, store)
    files = sorted(folder.rglob("*"))
    assert reason in clean()
    assert sorted(folder.rglob("*")) == files


def test_a_running_job_stays(clock, store):
    with as_rank() as recorder:
        for _ in recorder.epochs(1):
            clock.sleep(1)
        recorder._trial.session.spool.flush()
        sync()
        assert "it is still running" in clean()
    assert list(SPOOL.glob("*/*.spool"))


def test_a_job_that_fell_silent_on_another_host_stays_for_a_day(store):
    folder = LongJob(steps=100, ranks=3).write(SPOOL / "long", 2**14, until=50)
    sync()
    assert "may only be suspended" in clean()
    for path in folder.glob("*.spool"):
        os.utime(path, (time.time() - 2 * 86_400,) * 2)
    assert "long: removed" in clean()


def test_a_mistyped_store_is_not_made(folder):
    assert "there is no store" in clean("--tracking-uri", "sqlite:///other.db")
    assert not Path("other.db").exists()


def test_a_studys_spool_is_refused():
    attempt = Path("study/jobs/ddp-2/1")
    (attempt / "spool").mkdir(parents=True)
    (attempt / "rank.sh").touch()
    for place in ("study", attempt / "spool"):
        assert "would run its jobs again" in clean(place, exits_with=2)
