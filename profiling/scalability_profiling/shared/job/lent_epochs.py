"""Give the ranks that have no loader, such as a pipeline's later stages, their peers' epochs."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from scalability_profiling.shared import schema
from scalability_profiling.shared.job.data import Job, Rank
from scalability_profiling.shared.job.merged_steps import count_steps, recut, step_counts
from scalability_profiling.shared.job.tables import count_rows, select


def lend_epochs(job: Job) -> Job:
    """Return the job with epochs on the ranks that saw only steps, if a peer saw epochs.

    All ranks make the same updates, so a rank's n-th step is in the epoch of its peer's n-th step.
    """
    ranks = job.ranks.values()
    lender = next(
        (r for r in ranks if count_rows(r.tables["epochs"]) and not r.info.no_epochs), None
    )
    if lender is None or lender.info.gaps:
        return job
    lent = {rank.number: _borrow(rank, lender) for rank in ranks if _can_borrow(rank, lender)}
    return replace(job, ranks={**job.ranks, **lent}) if lent else job


def _can_borrow(rank: Rank, lender: Rank) -> bool:
    own = rank.tables["steps"]["epoch"]
    if not len(own) or (own != schema.NO_EPOCH).any() or rank.info.gaps:
        return False
    have_finished = rank.status == lender.status == schema.FINISHED
    return not have_finished or count_steps(rank) == count_steps(lender)


def _borrow(rank: Rank, lender: Rank) -> Rank:
    theirs, epochs = lender.tables["steps"]["epoch"], lender.tables["epochs"]
    stops = np.cumsum(step_counts(lender.tables["steps"]))
    count = int(stops.searchsorted(count_steps(rank), side="right"))
    steps = {**recut(rank.tables["steps"], stops[:count]), "epoch": theirs[:count]}
    # Only the epochs of which this rank has every step.
    is_whole = np.isin(epochs["epoch"], theirs[:count]) & ~np.isin(epochs["epoch"], theirs[count:])
    epochs = select(epochs, is_whole)
    order = np.argsort(steps["epoch"], kind="stable")
    first = order[steps["epoch"][order].searchsorted(epochs["epoch"])]
    last = order[steps["epoch"][order].searchsorted(epochs["epoch"], side="right") - 1]
    epochs = {
        **epochs,
        "start_ns": steps["start_ns"][first],
        "end_ns": steps["start_ns"][last] + steps["duration_ns"][last],
    }
    tables = {**rank.tables, "steps": steps, "epochs": epochs}
    return Rank({**rank.stored, "no_epochs": False}, tables)
