"""One rank of a job in plain Python. It reports on itself in `<rank>.log`, apart from the spool.

Before epoch GATE_EPOCH it waits for the file `go`, so a test decides what happens midway.
"""

import json
import os
import random
import time
from pathlib import Path

from scalability_profiling import Recorder

EPOCHS, STEPS = int(os.environ.get("EPOCHS", 4)), int(os.environ.get("STEPS", 5))
RANK = int(os.environ.get("RANK", 0))


def train(recorder, log):
    random.seed(RANK)
    weight = 0.0
    for epoch in recorder.epochs(EPOCHS):
        if str(epoch) == os.environ.get("GATE_EPOCH"):
            with recorder.section("gate"):
                log(gate=True)
                while not Path("go").exists():
                    time.sleep(0.02)
        for _ in recorder.steps(range(STEPS)):
            time.sleep(float(os.environ.get("STEP_S", 0.02)))
            weight = 0.9 * weight + random.random()
            log(step=time.monotonic())
    return weight


if __name__ == "__main__":
    with Path(f"{RANK}.log").open("w", buffering=1) as file:

        def log(**facts):
            file.write(json.dumps(facts) + "\n")

        keywords = json.loads(os.environ.get("KEYWORDS", "{}"))
        with Recorder(os.environ["EXPERIMENT"], strategy="ddp", **keywords) as recorder:
            weight = train(recorder, log)
            trained_s = time.monotonic()
        log(weight=weight, exit_delay_s=time.monotonic() - trained_s)
