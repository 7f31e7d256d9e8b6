"""What recording costs a step, beside one MLflow `log_metric` on SQLite.

The cost is the process's CPU time for empty steps, less that of the bare loop. It includes the
background thread that encodes and writes the spool. CUDA events are not part of it.
"""

import logging
import os
import statistics
import sys
import tempfile
import time

STEPS = 300_000
ROUNDS = 7
MOST_US = 4
LEAST_RATIO = 1000


def step_us() -> float:
    from scalability_profiling import Recorder

    start_s = time.process_time()
    for _ in range(STEPS):
        pass
    bare_s = time.process_time() - start_s
    start_s = time.process_time()
    with Recorder("benchmark") as recorder:
        for _ in recorder.epochs(1):
            for _ in recorder.steps(range(STEPS)):
                pass
    return (time.process_time() - start_s - bare_s) / STEPS * 1e6


def log_metric_us() -> float:
    import mlflow

    with mlflow.start_run():
        start_s = time.perf_counter()
        for step in range(100):
            mlflow.log_metric("step_time_s", 0.05, step=step)
        return (time.perf_counter() - start_s) / 100 * 1e6


def main() -> int:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            MLFLOW_DISABLE_TELEMETRY="true",
            MLFLOW_TRACKING_URI=f"sqlite:///{folder}/mlflow.db",
            SCALABILITY_SPOOL=folder,
            SCALABILITY_PUBLISH="0",
        )
        pairs = [(step_us(), log_metric_us()) for _ in range(ROUNDS)]
    ours, theirs = zip(*pairs, strict=True)
    cost_us, ratio = statistics.median(ours), statistics.median(b / a for a, b in pairs)
    print(f"a step:     {cost_us:.2f} µs ({min(ours):.2f} to {max(ours):.2f}); target {MOST_US}")
    print(f"log_metric: {statistics.median(theirs):,.0f} µs")
    print(f"ratio:      {ratio:,.0f}; target {LEAST_RATIO:,}")
    return 0 if cost_us <= MOST_US and ratio >= LEAST_RATIO else 1


if __name__ == "__main__":
    sys.exit(main())
