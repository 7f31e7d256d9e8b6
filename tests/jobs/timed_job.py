"""A job with a slow import, a slow first step, validation, checkpoints and work after its loop.

With an argument, its last rank is killed in epoch 3 of the first attempt.
"""

import os
import signal
import sys
import time
from pathlib import Path

from scalability_profiling import Recorder

time.sleep(1.5)
rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
checkpoint = Path("checkpoint")
start = int(checkpoint.read_text()) if checkpoint.exists() else 0
is_doomed = len(sys.argv) > 1 and not start and rank == size - 1

with Recorder("timed", profile=False, samples_per_step=4) as recorder:
    for epoch in recorder.epochs(5, start=start):
        for step in recorder.steps(range(10)):
            time.sleep(1.05 if (epoch, step) == (start, 0) else 0.05)
        with recorder.section("eval"):
            time.sleep(0.2)
        recorder.log("val_loss", 5 - epoch)
        if is_doomed and epoch == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        with recorder.section("save"):
            time.sleep(0.1)
            if rank == 0 and epoch == 1:
                checkpoint.write_text("2")
time.sleep(2)
