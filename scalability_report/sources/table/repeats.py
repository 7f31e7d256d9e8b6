"""Relate a table's rows to one another: the epochs of one run, and the repeats of one job."""

from __future__ import annotations

from dataclasses import replace
from statistics import median_low

from scalability_profiling.shared.wording import number
from scalability_report.model import Exclusion, Run

#: A repeat that takes this many times as long as the typical one was disturbed. In the Ultra-Scale
#: Playbook's sweep, such runs are 4.7 to 30 times too slow, while layouts win by a few percent.
DISTURBED = 3


def join_epochs(found: list[Run | Exclusion]) -> list[Run | Exclusion]:
    """Join rows that each hold one epoch into runs.

    Rows with the same settings belong to one run until an epoch number repeats.
    """
    joined: list[Run | Exclusion] = []
    latest: dict[str, tuple[int, Run]] = {}
    for row in found:
        if isinstance(row, Exclusion) or row.basis != "epoch" or row.settled is None:
            joined.append(row)
            continue
        setting = job_of(row) + row.run_id
        index, run = latest.get(setting, (0, None))
        if run is None or row.settled.number in {epoch.number for epoch in run.epochs}:
            index, run = len(joined), replace(row, name=f"the run from {row.name}", settled=None)
            joined.append(run)
        epochs = sorted((*run.epochs, row.settled), key=lambda epoch: epoch.number)
        joined[index] = run = replace(run, epochs=tuple(epochs))
        latest[setting] = (index, run)
    return joined


def exclude_disturbed(found: list[Run | Exclusion]) -> list[Run | Exclusion]:
    """Exclude each repeat of a layout that is far slower than the others.

    Averaged in, one such run would take the fastest layout out of the contest unnoticed.
    """
    repeats: dict[str, list[tuple[int, Run, float]]] = {}
    for index, run in enumerate(found):
        if isinstance(run, Run) and run.facts.layout and run.settled:
            repeats.setdefault(job_of(run), []).append((index, run, run.settled.time_s))
    kept = list(found)
    for same in repeats.values():
        typical_s = median_low(time_s for _, _, time_s in same)
        typical = next(run.name for _, run, time_s in same if time_s == typical_s)
        for index, run, time_s in same:
            if time_s > DISTURBED * typical_s:
                ratio = number(time_s / typical_s, 2)
                kept[index] = Exclusion.of(run, f"it repeats {typical} and is {ratio} times slower")
    return kept


def series_of(run: Run) -> str:
    """Return a text that is the same for rows that may lie on one curve."""
    model = (run.training.parameters, run.training.precision, run.training.sequence_length)
    return repr((run.strategy, run.workload, run.basis, run.facts.gpu_model, model))


def job_of(run: Run) -> str:
    """Return a text that is the same for rows of one job."""
    return series_of(run) + repr((run.world_size, run.facts))
