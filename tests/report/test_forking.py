import subprocess
import sys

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
