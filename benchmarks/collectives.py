"""What capturing costs a collective and a DDP step, and what a disabled section costs.

Runs with and without the capture alternate in one job on gloo, and each figure is the median of
the pairs' differences. The capture is the one that Recorder uses, with its writing of the spool.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median, quantiles

from common import judge, measure, torchrun

PAIRS = 40


@contextlib.contextmanager
def captured() -> Iterator[None]:
    from scalability_profiling.recording.collective_log import CollectiveLog
    from scalability_profiling.shared.spool.writer import SpoolWriter

    with tempfile.TemporaryDirectory() as folder:
        spool = SpoolWriter(0)
        spool.open(Path(folder, "spool"), {})
        log = CollectiveLog(spool, 0, time_devices=False)
        flushes.append(spool.flush)
        yield
        flushes.clear()
        log.close(failed=False)
        spool.close()


flushes: list[Callable[[], None]] = []


def pairs_s(work: Callable[[], object], calls: int) -> list[list[float]]:
    """The time of one call, without and with the capture."""
    import torch.distributed as dist

    results = []
    for pair in range(PAIRS):
        times_s = [0.0, 0.0]
        for on in (pair % 2, 1 - pair % 2):
            with captured() if on else contextlib.nullcontext():
                work()
                dist.barrier()
                start_s = time.perf_counter()
                for _ in range(calls):
                    work()
                for flush in flushes:
                    flush()
                times_s[on] = (time.perf_counter() - start_s) / calls
        results.append(times_s)
    return results


def rank_main() -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    tensor = torch.ones(16)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))

    def step() -> None:
        time.sleep(0.049)  # The host waits for its device.
        model(torch.ones(8, 256)).sum().backward()

    results = (
        {"% added to a DDP step": pairs_s(step, 15)}
        if dist.get_world_size() > 1
        else {
            "µs added to a collective": pairs_s(lambda: dist.all_reduce(tensor), 1000),
            "µs added with async_op": pairs_s(
                lambda: dist.all_reduce(tensor, async_op=True).wait(), 1000
            ),
        }
    )
    if dist.get_rank() == 0:
        print(json.dumps(results))
    dist.destroy_process_group()


def main() -> int:
    from scalability_profiling import StragglerDetector

    met = []
    for size, most in ((1, 50), (2, 1)):
        for what, pairs in json.loads(measure([*torchrun(size), __file__]).output).items():
            added = [(on - off) * (1e6 if size == 1 else 100 / off) for off, on in pairs]
            low, _, high = quantiles(added)
            met.append(judge(what, median(added), most=most))
            plain_ms = median(off for off, _ in pairs) * 1000
            print(f"  quartiles {low:.2f} and {high:.2f}; without the capture {plain_ms:.3f} ms")
    names = {"detector": StragglerDetector()}
    rounds_s = timeit.repeat("with detector(bdata=True): pass", number=10**6, globals=names)
    met.append(judge("µs for a disabled section", median(rounds_s), most=1))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(rank_main() if "RANK" in os.environ else main())
