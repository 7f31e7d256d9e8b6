import subprocess
import sys

# In a process of its own, since a fork is unsafe beside other threads.
SCRIPT = """
import os
from pathlib import Path
from scalability_report.document.forking import run_all

run_all([lambda n=n: Path(f"{n}.pid").write_text(str(os.getpid())) for n in range(5)], 2)
try:
    run_all([lambda: None, lambda: 1 / 0], 2)
except ZeroDivisionError:
    print("raised")
"""


def test_tasks_are_shared_and_a_childs_error_is_raised_once(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert (done.stdout, done.stderr) == ("raised\n", "")
    pids = [path.read_text() for path in tmp_path.glob("*.pid")]
    assert (len(pids), len(set(pids))) == (5, 2)
