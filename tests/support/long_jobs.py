"""Synthetic long jobs whose every step is known, written by the real spool writer."""

from dataclasses import dataclass
from unittest import mock

import numpy as np

from scalability_profiling.shared import schema
from scalability_profiling.shared.spool import rank_file, writer

MS = 10**6
TRANSFER_NS, CHECKPOINT_NS, STALL_NS = MS, 400 * MS, 5000 * MS


@dataclass
class LongJob:
    """Ranks that fetch, work and all-reduce. Matrices are (ranks, steps), in nanoseconds.

    Rank 2 is slow in the last third. Rank 0 writes a checkpoint after every 7,000th step, and
    rank 1's loader once stalls for seconds.
    """

    steps: int = 48_000
    epoch_steps: int | None = None
    ranks: int = 4

    def __post_init__(self):
        random, shape = np.random.default_rng(0), (self.ranks, self.steps)
        self.stalled_step = self.steps * 5 // 8 + 3
        self.fetch = np.where(random.random(shape) < 0.05, 4 * MS, MS // 10)
        self.fetch[1, self.stalled_step] = STALL_NS
        self.work = random.normal(10 * MS, MS // 10, shape).astype(int)
        self.work[2, self.steps * 2 // 3 :] += 4 * MS
        self.paused = np.zeros(shape, dtype=int)
        self.paused[0, 7000::7000] = CHECKPOINT_NS
        self.issued = self.paused + self.fetch + self.work
        self.length = self.issued.max(axis=0) + TRANSFER_NS
        self.start = np.cumsum(self.length) - self.length

    def write(self, folder, whole_steps, *, until=None, no_epochs=(), **header):
        """Ranks in `no_epochs` see only steps. With `until`, the job is killed after that step."""
        folder.mkdir(parents=True)
        with mock.patch.object(writer, "whole_steps", lambda _: whole_steps):
            for rank in range(self.ranks):
                per_epoch = None if rank in no_epochs else self.epoch_steps
                self._write_rank(folder, rank, per_epoch, until, header)
        return folder

    def _write_rank(self, folder, rank, per_epoch, until, header):
        spool, end = writer.SpoolWriter(0), self.start + self.length
        spool._closed.set()  # So that no thread flushes.
        now_ns = 0
        spool.now_ns = lambda: now_ns
        job = {"job_id": "long", "experiment": "long", "run_name": "long", "strategy": "ddp"}
        job |= {"format_version": 1, "world_size": self.ranks, "samples_per_step": 8, **header}
        process = {"machine": "elsewhere", "pid": 1, "started": 1}
        spool.open(rank_file(folder, rank), {**job, "rank": rank, "process": process, "host": "n"})
        group = {"name": "0", "members": f"0:{self.ranks}:1", "size": self.ranks}
        spool.describe(groups=[group], backend="gloo", time_devices=False)
        columns = (self.start, self.length, self.fetch[rank], self.issued[rank], self.paused[rank])
        rows = zip(*(column[:until].tolist() for column in columns), strict=True)
        for step, (start, length, fetch, issued, paused) in enumerate(rows):
            epoch, within = divmod(step, per_epoch) if per_epoch else (schema.NO_EPOCH, step)
            spool.add_step((epoch, start, length, fetch, fetch, int(within == 0)))
            if paused:
                spool.add(("pauses", "checkpoint", schema.PAUSE_SECTION, start, start + paused))
            if schema.weight_of_call(step + 1):
                spool.add(
                    ("collectives", 0, 0, step + 1, -1, 2**20, start + issued, length - issued)
                )
            now_ns = start + length
            if per_epoch and within == per_epoch - 1:
                began = int(self.start[step - within])
                spool.add(("epochs", epoch, epoch, began, now_ns, per_epoch, 2 * per_epoch, 0))
            if step % 97 == rank:
                spool.flush()
        held = int((end - self.start - self.issued[rank]).sum())
        totals = [0, 0, 2**20, self.steps, self.steps * 2**20, self.steps, held]
        spool.describe(collective_totals=[totals], status="KILLED" if until else "FINISHED")
        spool.close()
