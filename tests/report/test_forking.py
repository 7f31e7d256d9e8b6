import subprocess
import sys

import pytest

# In a process of its own, since a fork is unsafe beside other threads.
SCRIPT = """
import os
from scalability_profiling.shared.forking import forked_map

parent = os.getpid()
print(*forked_map(lambda n: (n, os.getpid() != parent), range(3), 2))
print(*forked_map(lambda n: os._exit(1) if n == 1 and os.getpid() != parent else n, range(3), 2))
try:
    list(forked_map(lambda n: 1 / n, [1, 0], 2))
except ZeroDivisionError:
    print("raised")
for processes in (2, 1):
    imported = []
    (worker,) = forked_map(lambda _: os.getpid(), [0], processes, lambda: imported.append(1))
    print(worker != parent, imported)
"""
KILLED = """
import os, signal, time
from scalability_profiling.shared.forking import forked_map

kill = lambda: os.kill(os.getpid(), signal.SIGKILL)
list(forked_map(time.sleep, [100, 100], 2, meanwhile=kill))
"""
# A terminal sends Ctrl-C to the whole group. Here it comes within each fork, or from a worker.
INTERRUPTED = """
import os, signal, sys, time
from scalability_profiling.shared.forking import forked_map

def interrupt():
    os.killpg(0, signal.SIGINT)

if sys.argv[1] == "fork":
    os.register_at_fork(after_in_parent=interrupt)
try:
    list(forked_map(lambda n: (n and interrupt(), time.sleep(100)), [0, 1], 2))
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("when", ["fork", "work"])
def test_ctrl_c_ends_the_work_at_once_and_quietly(when):
    command = [sys.executable, "-c", INTERRUPTED, when]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=60, start_new_session=True
    )
    assert (done.stdout, done.stderr) == ("interrupted\n", "")


def test_work_is_shared_a_dead_workers_is_redone_and_an_error_is_raised_once():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True
    )
    lines = ["(0, True) (1, True) (2, True)", "0 1 2", "raised", "True [1]", "False []"]
    assert (done.stdout.splitlines(), done.stderr) == (lines, "")


def test_workers_end_with_a_parent_that_is_killed():
    # The output stays open for as long as a worker lives.
    done = subprocess.run([sys.executable, "-c", KILLED], capture_output=True, timeout=60)
    assert done.returncode == -9
