"""Read a running job in bounded memory: all its ranks while they fit, and then ever fewer."""

from __future__ import annotations

from pathlib import Path

from scalability_profiling.shared import schema
from scalability_profiling.shared.job.data import Job
from scalability_profiling.shared.job.summary import DETAIL_TABLES
from scalability_profiling.shared.job.tables import count_rows
from scalability_profiling.shared.spool.reader import JobReader, read_header

#: The most ranks that are followed, and the most rows that their tables may hold together.
#: MLflow's client takes 260 MB, and the publisher is to stay under 300.
MOST_RANKS, MOST_ROWS = 64, 100_000


class SampledReader:
    """Reads evenly spaced ranks of a job, from rank 0. Once one of them ends, it reads all."""

    def __init__(self, job_folder: Path) -> None:
        self._folder = job_folder
        self._reader = JobReader(job_folder)
        header = read_header(job_folder)
        self._world_size = header.world_size
        #: Every so many ranks, one is in the sample.
        self._stride = 1 << ((self._world_size - 1) // MOST_RANKS).bit_length()
        #: Whether the last `read` may have left out ranks, and did leave out their collectives.
        self.is_sample = False
        self._switch(to_sample=self._stride > 1 and header.rank == 0)

    def read(self) -> Job:
        job = self._read()
        # A node without rank 0 is published only once its ranks have ended.
        runs = 0 in job.ranks and all(r.status == schema.RUNNING for r in job.ranks.values())
        is_large = self.is_sample or self._stride > 1 or _rows(job) > MOST_ROWS
        if self._switch(to_sample=runs and is_large):
            job = self._read()
        while self.is_sample and _rows(job) > MOST_ROWS and len(job.ranks) > 1:
            self._stride *= 2
            job = self._read()
        return job

    def _read(self) -> Job:
        chosen = range(0, self._world_size, self._stride) if self.is_sample else None
        return self._reader.read(chosen)

    def _switch(self, *, to_sample: bool) -> bool:
        """Read a sample or the whole job from now on, and return whether that is a change."""
        if to_sample == self.is_sample:
            return False
        self.is_sample = to_sample
        self._reader = JobReader(self._folder, DETAIL_TABLES if to_sample else ())
        return True


def _rows(job: Job) -> int:
    return sum(count_rows(table) for rank in job.ranks.values() for table in rank.tables.values())
