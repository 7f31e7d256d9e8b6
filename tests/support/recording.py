"""Synthetic jobs: the real recorder on a fake clock, one rank after the other."""

import contextlib
import os
from pathlib import Path
from unittest import mock

from scalability_profiling import Recorder
from scalability_profiling.shared.job.summary import summarise_job
from scalability_profiling.shared.spool.reader import JobReader, find_jobs

SPOOL = Path("scalability-spool")


@contextlib.contextmanager
def as_rank(rank=0, world_size=1, experiment="synthetic", **keywords):
    with (
        mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(world_size)),
        Recorder(experiment, **{"profile": False, **keywords}) as recorder,
    ):
        yield recorder


def record_job(clock, world_size=1, epoch_s=8.0, fail=False, **keywords):
    """Three epochs of four steps. The first takes twice as long."""
    for rank in range(world_size):
        with (
            contextlib.suppress(ZeroDivisionError),
            as_rank(rank, world_size, **{"strategy": "ddp", **keywords}) as recorder,
        ):
            for epoch in recorder.epochs(3):
                for _ in recorder.steps(range(4)):
                    clock.sleep(epoch_s / 4 * (2 if epoch == 0 else 1))
            if fail:
                raise ZeroDivisionError


def only_job(spool=SPOOL):
    (folder,) = find_jobs(spool)
    return JobReader(folder).read()


def only_summary(spool=SPOOL):
    return summarise_job(only_job(spool))
