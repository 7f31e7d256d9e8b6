"""Read a running job in bounded memory: all its ranks while they fit, and then ever fewer."""

from __future__ import annotations

from pathlib import Path

from scalability_profiling.shared import schema
from scalability_profiling.shared.job.data import Job, count_rows
from scalability_profiling.shared.spool.reader import JobReader, read_header

#: The most ranks that are followed, and the most rows that their tables may hold together.
MOST_RANKS, MOST_ROWS = 64, 300_000


class SampledReader:
    """Reads evenly spaced ranks of a job, from rank 0. Once one of them has ended, it reads all."""

    def __init__(self, job_folder: Path) -> None:
        self._reader = JobReader(job_folder)
        header = read_header(job_folder)
        self._world_size = header.world_size
        #: Every so many ranks, one is read. A node without rank 0 is published only once it ends.
        self._stride = 1 << ((self._world_size - 1) // MOST_RANKS).bit_length()
        self._reads_all = header.rank != 0

    @property
    def is_sample(self) -> bool:
        """Whether the last `read` left ranks out."""
        return self._stride > 1 and not self._reads_all

    def read(self) -> Job:
        was_sample = self.is_sample
        job = self._reader.read(self._chosen())
        if any(rank.status != schema.RUNNING for rank in job.ranks.values()):
            self._reads_all = True
            return self._reader.read() if was_sample else job
        self._reads_all = 0 not in job.ranks
        if self.is_sample and not was_sample:  # A rank that looked dead has gone on.
            job = self._reader.read(self._chosen())
        while _rows(job) > MOST_ROWS and len(job.ranks) > 1 and not self._reads_all:
            self._stride *= 2
            job = self._reader.read(self._chosen())
        return job

    def _chosen(self) -> range | None:
        return range(0, self._world_size, self._stride) if self.is_sample else None


def _rows(job: Job) -> int:
    return sum(count_rows(table) for rank in job.ranks.values() for table in rank.tables.values())
