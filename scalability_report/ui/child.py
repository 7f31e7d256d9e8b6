"""Run MLflow's command line, and end it with all its workers when standard input closes.

The pipe closes even if the parent is killed outright, which no signal handler could cover.
"""

from __future__ import annotations

import os
import runpy
import signal
import threading
import time

GRACE_S = 3.0


def _end_with_parent() -> None:
    while os.read(0, 1024):
        pass
    os.killpg(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_S)  # An open browser tab can keep a worker waiting.
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    runpy.run_module("mlflow", run_name="__main__")
