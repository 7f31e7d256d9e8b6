"""Relate a table's rows to one another: the epochs of one run, and the repeats of one job."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from statistics import median_low

from scalability_profiling.shared.job.quality import Score
from scalability_profiling.shared.wording import number
from scalability_report.model import Exclusion, Run

#: A repeat that takes this many times as long as the typical one was disturbed. In the Ultra-Scale
#: Playbook's sweep, such runs are 4.7 to 30 times too slow, while layouts win by a few percent.
DISTURBED = 3

_Scores = dict[str, tuple[Score, ...]]


def join_epochs(found: list[Run | Exclusion]) -> list[Run | Exclusion]:
    """Join rows that each hold one epoch into runs.

    Rows with the same settings belong to one run until an epoch number repeats.
    """
    joined: list[Run | Exclusion] = []
    latest: dict[str, tuple[int, Run]] = {}
    scores: dict[int, dict[int, _Scores]] = {}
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
        scores.setdefault(index, {})[row.settled.number] = row.quality.scores
    for index, by_epoch in scores.items():
        whole = joined[index]
        assert isinstance(whole, Run)
        joined[index] = replace(
            whole, quality=replace(whole.quality, scores=_timed(whole, by_epoch))
        )
    return joined


def _timed(run: Run, by_epoch: Mapping[int, _Scores]) -> _Scores:
    """Return each epoch's figures at the sum of the epochs' times, if none is missing."""
    timed: dict[str, list[Score]] = {}
    first, time_s, size = run.epochs[0].number, 0.0, run.facts.dataset_size
    for count, epoch in enumerate(run.epochs if first <= 1 else (), 1):
        if epoch.number != first + count - 1:
            break
        time_s += epoch.time_s
        for name, (score,) in by_epoch[epoch.number].items():
            timed.setdefault(name, []).append(Score(score.value, time_s, size and size * count))
    return {name: tuple(own) for name, own in timed.items()}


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
