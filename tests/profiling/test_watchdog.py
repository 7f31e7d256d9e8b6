import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from scalability_profiling import Recorder
from scalability_profiling.errors import InputError
from scalability_profiling.recording import watchdog
from scalability_profiling.shared.spool.stacks import own_line
from tests.support.processes import run, wait_for, write_script
from tests.support.recording import SPOOL, as_rank, only_job


@pytest.fixture
def look(clock, monkeypatch):
    """Lets time pass, then returns once the watchdog has looked at the rank."""
    looks, original = [], watchdog.Watchdog._look
    monkeypatch.setattr(watchdog, "MAX_INTERVAL_S", 0.001)
    monkeypatch.setattr(watchdog.Watchdog, "_look", lambda self: looks.append(1) or original(self))

    def settle():
        count = len(looks)
        while len(looks) < count + 2:
            time.sleep(0.001)

    def look(after_s):
        settle()
        clock.sleep(after_s)
        settle()

    return look


@pytest.fixture
def written(monkeypatch):
    """Every value that `stuck` is given."""
    values, describe = [], watchdog.SpoolWriter.describe

    def spy(self, **facts):
        values.extend([facts["stuck"]] if "stuck" in facts else [])
        describe(self, **facts)

    monkeypatch.setattr(watchdog.SpoolWriter, "describe", spy)
    return values


def stuck():
    return any(SPOOL.glob("*/*.stacks")) and only_job().info.stuck


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), 10**400, True, "60"])
def test_a_bad_timeout_is_refused(value):
    with pytest.raises(InputError, match="hang_timeout_s must be"):
        Recorder("x", hang_timeout_s=value)


def test_a_stall_warns_once_is_renewed_ever_less_often_and_is_withdrawn(look, written, caplog):
    with as_rank(hang_timeout_s=60) as recorder:
        for step in recorder.steps(range(2)):
            for _ in range(16 if step == 0 else 0):
                look(60)
            look(1)
            assert (written[-1] is None) == (step == 1)
    minutes = [(record["time_ns"] - record["since_ns"]) / 60e9 for record in written[:-1]]
    assert minutes == [1, 2, 4, 8, 16]
    (warning,) = [message for message in caplog.messages if "no progress for 60 s" in message]
    assert f"scalability diagnose {only_job().folder.resolve()}" in warning
    assert __file__ in warning
    assert not any(SPOOL.glob("*/*.stacks"))


def test_steps_sections_and_the_steps_within_them_are_progress(look, written):
    with as_rank(hang_timeout_s=60) as recorder:
        for _ in recorder.epochs(2):
            for _ in recorder.steps(range(2)):
                look(50)
            with recorder.section("validation"):
                look(50)
                for _ in recorder.steps(range(2)):
                    look(50)
            look(50)
    assert written == []


def test_a_rank_that_is_interrupted_in_a_stall_keeps_its_stack(look):
    with pytest.raises(KeyboardInterrupt), as_rank(hang_timeout_s=60) as recorder:
        recorder.steps(range(1)).__next__()
        look(61)
        raise KeyboardInterrupt
    assert "look" in [function for _, _, function in only_job().info.stuck.stack]


def test_a_fault_in_the_watchdog_is_a_note(clock, monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "_stacks", lambda thread: 1 / 0)
    with as_rank(hang_timeout_s=0.1) as recorder:
        for _ in recorder.steps(range(1)):
            wait_for(lambda: clock.sleep(1) or "Watching for a hang failed" in caplog.text)
    assert only_job().status == "FINISHED"


def test_a_frozen_interpreter_leaves_its_stack_until_it_thaws(monkeypatch):
    monkeypatch.setenv("SCALABILITY_PUBLISH", "0")
    source = """
        import ctypes, time
        from scalability_profiling import Recorder

        with Recorder("x", profile=False, hang_timeout_s=0.5) as recorder:
            for step in recorder.steps(range(10**6)):
                ctypes.PyDLL(None).getchar() if step == 1 else time.sleep(0.01)
    """
    script = write_script(source, "größe.py")
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE) as job:
        try:
            record = wait_for(lambda: (r := stuck()) and r.cause == "frozen interpreter" and r)
            assert record.stack == [(str(script), 7, "<module>")]
            job.stdin.close()
            wait_for(lambda: not stuck())
        finally:
            job.kill()


def test_a_forked_child_can_exit_and_other_uses_of_faulthandler_go_on():
    script = write_script("""
        import faulthandler, os, signal, sys
        from scalability_profiling import Recorder

        faulthandler.register(signal.SIGUSR1)
        with Recorder("x", profile=False, hang_timeout_s=60) as recorder:
            for step in recorder.steps(range(2)):
                if os.fork() == 0:
                    signal.alarm(60)
                    sys.exit(7)
                print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
                signal.raise_signal(signal.SIGUSR1)
    """)
    done = run(script, SCALABILITY_PUBLISH=0)
    assert done.stdout.split() == ["7", "7"]
    assert done.stderr.count("line 12 in <module>") == 2


def test_the_line_is_the_innermost_outside_all_libraries():
    stack = [
        ("/home/me/train.py", 9, "<module>"),
        ("/venv/lib/python3.11/site-packages/lightning/loop.py", 1, "run"),
        ("/home/me/torch-model/net.py", 5, "forward"),
        ("/home/me/torch/distributed/c10d.py", 2, "all_reduce"),
        (json.__file__, 3, "loads"),
        ("<frozen os>", 4, "read"),
    ]
    libraries = ["/home/me/torch", str(Path(json.__file__).parents[1])]
    assert own_line(stack, libraries) == "/home/me/torch-model/net.py:5 in forward"
    assert own_line(stack[3:], libraries) is None
