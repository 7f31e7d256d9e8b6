"""A synthetic month of 50 ms steps on 64 ranks: its spool, its live publisher and its report.

The real spool writer records two ranks on a simulated clock, and the others are copies of those.
The publisher's own code then follows the files as they grow, and each of its tasks is timed.
"""

from __future__ import annotations

import json
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import SCALABILITY, WORK, judge, kept, measure
from synthetic import GRADIENT_BYTES, SECOND, SyntheticJob, as_line, gpu_uuid, header

from scalability_profiling.shared import schema
from scalability_profiling.shared.forking import forked_map
from scalability_profiling.shared.spool import rank_file, write_interval_s
from scalability_profiling.shared.spool.writer import SpoolWriter
from scalability_profiling.shared.store.settings import configure_process

RANKS, DAYS, DAY_S, STEP_S, EPOCH_S = 64, 30, 86_400, 0.05, 3600
JOB = SyntheticJob(RANKS, round(DAYS * DAY_S / STEP_S), epochs=DAYS * DAY_S // EPOCH_S)


class SimulatedRank(SpoolWriter):
    """Writes what a rank with one GPU would, with an all-reduce in each step."""

    def __init__(self, path: Path, rank: int, step_s: float) -> None:
        super().__init__(0)
        self._closed.set()  # So that no thread flushes by the real clock.
        self.rank, self.step_ns, self.steps, self.time_ns = rank, step_s * SECOND, 0, 0
        self.open(path, header(JOB, "month", rank))
        self._closed.clear()
        gpus = [{"uuid": gpu_uuid(rank), "model": "Synthetic GPU"}]
        group = {"name": "0", "members": f"0:{RANKS}:1", "size": RANKS}
        self.describe(gpus=gpus, cuda_gpus=gpus, groups=[group], backend="nccl")

    def now_ns(self) -> int:
        return self.time_ns

    def train(self, seconds: float) -> None:
        """Run whole epochs of about an hour, and write a record whenever one is due."""
        shared, own = np.random.default_rng(0), np.random.default_rng([1, self.rank])
        per_epoch = round(EPOCH_S * SECOND / self.step_ns)
        for epoch in range(round(seconds / EPOCH_S)):
            began_ns, left = self.time_ns, per_epoch
            while left:
                interval_ns = write_interval_s(self.time_ns / SECOND, RANKS) * SECOND
                count = min(round(interval_ns / self.step_ns), left)
                lengths_ns = (self.step_ns * shared.normal(1, 0.01, count)).astype(int)
                self._step(epoch, lengths_ns, own.integers(2e4, 6e4, count), left == per_epoch)
                left -= count
                if not left:
                    self.add(("epochs", epoch, epoch, began_ns, self.time_ns, per_epoch, 1e6, 0))
                self.flush()

    def _step(self, epoch: int, lengths_ns: np.ndarray, stalls: np.ndarray, is_first: bool) -> None:
        starts_ns = self.time_ns + np.cumsum(lengths_ns) - lengths_ns
        rows = np.column_stack(
            [0 * stalls + epoch, starts_ns, lengths_ns, stalls, stalls, 0 * stalls]
        )
        rows[0, -1] = schema.STEP_FIRST if is_first else 0
        self.add_step(rows.ravel().tolist())
        numbers = self.steps + 1 + np.arange(len(rows))
        stride = 1 << np.maximum(np.frexp(numbers)[1] - schema.ALL_CALLS_BITS, 0)
        for at in np.flatnonzero((numbers >> schema.BURST_BITS) % stride == 0).tolist():
            call = (0, 0, int(numbers[at]), -1, GRADIENT_BYTES, int(starts_ns[at]) + 1000)
            self.add(("collectives", *call, None))
        first_s, self.steps = self.time_ns // SECOND, self.steps + len(rows)
        self.time_ns += int(lengths_ns.sum())
        uuid = gpu_uuid(self.rank)
        for second in range(first_s + 1, self.time_ns // SECOND + 1):
            self.add(
                (
                    "gpu_samples",
                    uuid,
                    second * SECOND,
                    300.0 * second,
                    300.0,
                    80,
                    60,
                    1980,
                    2**35,
                    0,
                )
            )
        last = [0, 0, self.steps, -1, GRADIENT_BYTES, int(starts_ns[-1])]
        self.describe(
            collective_state={"last": [last], "unfinished": []},
            collective_totals=[
                [0, 0, GRADIENT_BYTES, self.steps, self.steps * GRADIENT_BYTES, 0, 0]
            ],
        )


def record(folder: Path, rank: int, step_s: float = STEP_S, seconds: float = DAYS * DAY_S) -> None:
    writer = SimulatedRank(rank_file(folder, rank), rank, step_s)
    writer.train(seconds)
    writer.describe(status=schema.FINISHED)
    writer.close()


def grow(originals: Path, folder: Path) -> Iterator[float]:
    """Write all ranks' files a piece at a time, and yield the day reached before the end."""
    files = [rank_file(originals, rank).open("rb") for rank in range(2)]
    for rank in range(RANKS):
        facts = {**header(JOB, "month", rank), "whole_steps": 2**14}
        body = json.dumps({"sequence": 0, "time_ns": 0, "info": facts}, separators=(",", ":"))
        rank_file(folder, rank).write_bytes(as_line(body.encode()))
    for file in files:
        file.readline()
    until_s, has_ended = 60.0, False
    while not has_ended:
        pieces = [[] for _ in files]
        for piece, file in zip(pieces, files, strict=True):
            for line in file:
                if b'"status"' in line:
                    has_ended = True
                    file.seek(-len(line), 1)
                    break
                piece.append(line)
                if int(line.split(b'"time_ns":', 1)[1].split(b",", 1)[0]) >= until_s * SECOND:
                    break
        _append(folder, pieces)
        yield min(until_s / DAY_S, DAYS)
        until_s += min(until_s / 4, DAY_S)
    _append(folder, [list(file) for file in files])


def _append(folder: Path, pieces: list[list[bytes]]) -> None:
    for rank in range(RANKS):
        theirs, own = gpu_uuid(rank % 2).encode(), gpu_uuid(rank).encode()
        lines = pieces[rank % 2]
        with rank_file(folder, rank).open("ab") as file:
            file.writelines(
                as_line(line[9:-1].replace(theirs, own)) if theirs in line else line
                for line in lines
            )


def follow_main(originals: Path, folder: Path, uri: str) -> None:
    """Print, for each piece of the month, what the publisher's tasks cost."""
    configure_process()
    from scalability_profiling.outside.publisher import follow

    def cpu_s(task) -> float:
        start_s = time.process_time()
        task()
        return time.process_time() - start_s

    follow.ARTIFACT_INTERVAL_S, follower, pieces = np.inf, None, []
    for day in grow(originals, folder):
        follower = follower or follow._Follower(folder, uri)
        costs = {"day": day, "new_s": cpu_s(follower._reader.read)}
        costs["poll_s"] = cpu_s(follower._reader.read)
        costs["update_s"] = cpu_s(lambda f=follower: f._publish(f._reader.read(), final=False))
        assert not follower._failures, follower._state
        if day == DAYS:
            follow.ARTIFACT_INTERVAL_S, follower._uploaded_s = 0, follower._started_s
            costs["upload_s"] = cpu_s(lambda f=follower: f._publish(f._reader.read(), final=False))
        costs["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
        pieces.append(costs)
    print(json.dumps(pieces))


def day_mb(step_s: float, hours: int) -> float:
    """Return a day's spool from so many recorded hours, of which the last stands for the rest."""
    sizes = []
    for seconds in ((hours - 1) * 3600, hours * 3600):
        with tempfile.TemporaryDirectory() as folder:
            record(Path(folder), 0, step_s, seconds)
            sizes.append(rank_file(Path(folder), 0).stat().st_size / 1e6)
    return sizes[1] + (24 - hours) * (sizes[1] - sizes[0])


def main() -> bool:
    from mlflow import MlflowClient

    originals = kept("month", lambda to: list(forked_map(lambda r: record(to, r), range(2), 2)))
    rank_mb = rank_file(originals, 0).stat().st_size / 1e6
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        folder, uri = Path(scratch, "job"), f"sqlite:///{scratch}/mlflow.db"
        folder.mkdir()
        pieces = json.loads(measure([sys.executable, __file__, originals, folder, uri]).output)
        floor = measure(["wc", "-l", *sorted(folder.glob("*.spool"))])
        sync = measure([*SCALABILITY, "sync", folder, "--tracking-uri", uri])
        out = WORK / "month-report"
        report = measure(
            [*SCALABILITY, "report", "--experiment=month", "--out", out, "--tracking-uri", uri]
        )
        client = MlflowClient(uri)
        (run,) = client.search_runs([client.get_experiment_by_name("month").experiment_id])
        points = max(len(client.get_metric_history(run.info.run_id, k)) for k in run.data.metrics)
    for day in (0.1, 1, 7, DAYS):
        one = next(one for one in pieces if one["day"] >= day)
        print(
            f"Day {one['day']:4.1f}: peak {one['peak_mb']:.0f} MB, "
            f"a poll {one['poll_s'] * 1e3:.1f} ms, an update {one['update_s']:.2f} s"
        )
    last = pieces[-1]
    print(f"The tables, uploaded on the last day: {last['upload_s']:.0f} s of CPU")
    print(f"Counting the spool's lines {floor}\nsync at the end {sync}\nreport {report}")
    (point,) = json.loads((out / "report.json").read_text())["points"]
    assert abs(point["epoch_time_s"] / EPOCH_S - 1) < 1e-4, point
    # Polls come at most every 2 s, an hour brings at most 7 updates, and uploads are 10 days apart.
    share = last["poll_s"] / 2 + 7 * last["update_s"] / 3600
    share += pieces[-2]["new_s"] / DAY_S + last["upload_s"] / (10 * DAY_S)
    return all(
        [
            judge("The publisher's MB", last["peak_mb"], most=300),
            judge("Its % of a core on the last day, from these costs", 100 * share, most=2),
            judge("Points of the longest chart", points, most=2000),
            judge("Seconds to report", report.wall_s, most=30),
            judge("Spool MB a rank and day, over the month", rank_mb / DAYS, most=100),
            judge("The same on the first day, at 1 ms steps", day_mb(1e-3, 3), most=100),
        ]
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        follow_main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
    else:
        sys.exit(not main())
