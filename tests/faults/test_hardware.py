"""Disks that fill up or turn read-only, damaged files, a GPU that disappears, and forks."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

from scalability_report import Study
from tests.faults.jobs import (
    RANK_SCRIPT,
    assert_whole,
    ending,
    logged_epochs,
    only_run,
    printed_spool,
    sync,
    undisturbed_weight,
)
from tests.support.processes import run, write_script

pytestmark = pytest.mark.faults

MOUNT = "mkdir disk && mount -t tmpfs -o size=64k tmpfs disk"
FILL = "{ cat /dev/zero >disk/filler 2>/dev/null || true; }"
# The rank waits for `go` before its second epoch.
FILL_MIDWAY = f"""GATE_EPOCH=1 "$@" &
    until grep -qs gate 0.log; do sleep 0.05; done
    {FILL}; touch go
"""


@pytest.fixture
def on_small_disk(with_own_mounts):
    """Runs a shell script in which "$@" is a rank with its spool on a file system of 64 kB."""

    def start(script):
        # Many steps, so that the records outgrow the page that the file already has.
        variables = {"SCALABILITY_SPOOL": "disk/spool", "SCALABILITY_PUBLISH": "0", "STEPS": "100"}
        variables.update(EXPERIMENT="disk", TMPDIR=str(Path.cwd()), STEP_S="0.002")
        script = f"set -e; {MOUNT}; {script}\ncp -r disk kept"
        done = subprocess.run(
            [*with_own_mounts, "sh", "-c", script, "sh", sys.executable, RANK_SCRIPT],
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr
        last = json.loads(Path("0.log").read_text().splitlines()[-1])
        assert last["weight"] == undisturbed_weight(0, 400)
        return done.stderr

    return start


@pytest.mark.parametrize("damage", [FILL, "mount -o remount,ro disk"], ids=["full", "read-only"])
def test_a_spool_that_cannot_be_written_is_replaced(store, on_small_disk, damage):
    errors = on_small_disk(f'{damage}; "$@"')
    assert "The spool could not be written" in errors
    sync(printed_spool(errors), store)
    assert_whole(store, "disk", printed_spool(errors))


def test_a_disk_that_stays_full_loses_nothing(store, on_small_disk):
    errors = on_small_disk(FILL_MIDWAY + "wait $!")
    assert "No space left" in errors
    sync(Path("kept/spool"), store)
    sync(printed_spool(errors), store)
    sync(Path("kept/spool"), store)
    assert_whole(store, "disk", printed_spool(errors))


def test_a_disk_that_is_full_for_a_while_loses_nothing(store, on_small_disk):
    script = f"""
        GATE_EPOCH=3 STEP_S=0.005 "$@" 2>errors &
        until grep -qs step 0.log; do sleep 0.02; done; {FILL}
        until grep -qs gate 0.log; do sleep 0.05; done; sleep 1.5
        rm disk/filler; touch go; wait $!; cat errors >&2
    """
    assert "disk is full" not in on_small_disk(script.strip())
    sync(Path("kept/spool"), store)
    assert_whole(store, "disk", "kept/spool")


def test_a_read_only_spool_can_be_published(store, node, with_own_mounts):
    job = node("job", "archive").finish()
    script = 'mount --bind -o ro job job && exec "$@"'
    command = [sys.executable, "-m", "scalability_report", "sync", job.spool]
    subprocess.run(
        [*with_own_mounts, "sh", "-c", script, "sh", *command, f"--tracking-uri={store}"],
        check=True,
    )
    assert_whole(store, "archive", job.spool)


def test_torn_and_corrupt_records_cost_only_what_they_hold(store, node):
    jobs = {name: node(name, name, size=2, EPOCHS=40) for name in ("torn", "corrupt", "header")}
    for name, job in jobs.items():
        file = next(job.finish().spool.glob("*/rank-00001.spool"))
        lines = file.read_bytes().splitlines(keepends=True)
        with_epochs = [number for number, line in enumerate(lines) if b'"epochs"' in line]
        number = {"torn": -1, "corrupt": with_epochs[1], "header": 0}[name]
        at = random.Random(name).randrange(len(lines[number]) - 1)
        lines[number] = lines[number][:at] + (
            b"" if name == "torn" else b"\0" + lines[number][at + 1 :]
        )
        file.write_bytes(b"".join(lines))
        sync(job.spool, store)
    # Without its last record, nothing shows that the rank ended well.
    assert ending(only_run(store, "torn")) == ("KILLED", "1")
    assert logged_epochs(store, only_run(store, "torn"))
    assert ending(only_run(store, "corrupt")) == ("FINISHED", "")
    assert 0 < len(logged_epochs(store, only_run(store, "corrupt"))) < 40
    assert "rank 1 are damaged" in " ".join(Study.from_mlflow("corrupt").warnings)
    assert ending(only_run(store, "header")) == ("FINISHED", "1")
    assert "Rank 1 of 2 left no times" in " ".join(Study.from_mlflow("header").warnings)


@pytest.mark.parametrize("gpus", [[0, 1], [1]])
def test_a_gpu_that_disappears_is_reported_and_never_counted_as_zero(
    store, node, nvml_folder, gpus
):
    lost = Path("lost").resolve()
    variables = {"LD_LIBRARY_PATH": nvml_folder, "STANDIN_LOST_FILE": lost, "STEP_S": 0.06}
    job = node("job", "gpu", GATE_EPOCH=2, KEYWORDS=json.dumps({"gpus": gpus}), **variables)
    job.reach("gate")
    lost.touch()
    sync(job.go().finish().spool, store)
    assert_whole(store, "gpu", job.spool)
    study = Study.from_mlflow("gpu")
    point = study.summary().iloc[0]
    watts = point.energy_wh_per_epoch * 3600 / point.epoch_time_s
    # 100 and 200 W. After the loss, the first GPU stands for both.
    assert 190 < watts < 310 if len(gpus) == 2 else watts == approx(200, rel=0.1)
    assert "GPU-11111111-0000-0000-0000-000000000000 stopped answering" in " ".join(study.warnings)


def test_forked_children_neither_write_nor_end_the_run(store):
    script = write_script("""
        import os, signal, sys, time
        from scalability_profiling import Recorder

        endings = [sys.exit, lambda: 1 / 0, lambda: os.kill(os.getpid(), signal.SIGTERM)]
        with Recorder("forks") as recorder:
            for epoch in recorder.epochs(4):
                for end in recorder.steps(endings):
                    if (child := os.fork()) == 0:
                        with recorder.section("in the child"):
                            time.sleep(0.05)
                        end()
                    os.waitpid(child, 0)
    """)
    run(script, SCALABILITY_PUBLISH=0)
    sync(Path("scalability-spool"), store)
    assert_whole(store, "forks", "scalability-spool")
    assert not [key for key in only_run(store, "forks").data.metrics if "child" in key]
