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
"""


def test_work_is_shared_a_dead_workers_is_redone_and_an_error_is_raised_once():
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True
    )
    assert (done.stdout, done.stderr) == ("(0, True) (1, True) (2, True)\n0 1 2\nraised\n", "")
