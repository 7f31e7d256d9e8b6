"""Join the recorded attempts that continue one another into one run. See docs/wall-time.md."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Any

import numpy as np

from scalability_profiling.shared.attribution.arrays import Floats
from scalability_profiling.shared.job.attempt import AttemptAccount
from scalability_profiling.shared.job.course import Course
from scalability_profiling.shared.job.info import RankInfo
from scalability_profiling.shared.job.quality import Quality, Score
from scalability_profiling.shared.job.summary import Section
from scalability_profiling.shared.job.wall import WallTime
from scalability_profiling.shared.schema import FINISHED, KILLED, RUNNING
from scalability_profiling.shared.spool import write_interval_s
from scalability_profiling.shared.wording import listing
from scalability_report.model import Exclusion, Measurement, Run

#: A killed rank may have trained unrecorded for so many of the intervals at which it writes.
_UNWRITTEN_INTERVALS = 2
#: The clocks of two hosts may differ by this much.
CLOCK_SKEW_S = 5.0
#: Places in an epoch are fractions, which may be rounded differently.
_ROUNDING = 1e-9
#: Params that say where a job resumes, or which job it is, differ between attempts.
_OF_ONE_ATTEMPT = re.compile(
    r"resum|restor|restart|attempt|(ckpt|checkpoint)(.?(path|file|dir))?$"
    r"|(start|first|initial).?(epoch|step|iter)|(job|run).?id$",
    re.IGNORECASE,
)
#: The fields of a `Measurement` that are averaged over the attempts' settled steps.
_MEANS = (
    *("time_s", "step_time_s", "fetch_s", "data_loading_s"),
    *("energy_wh", "cpu_energy_wh", "utilization_pct"),
)


@dataclass(frozen=True)
class JobAttempt:
    """One recording as a run by itself, with what tells whether it continues another."""

    run: Run
    info: RankInfo
    account: AttemptAccount


def join_attempts(found: Iterable[JobAttempt | Exclusion]) -> list[Run | Exclusion]:
    """Return the runs in their order. A joined run has its last attempt's place, name and id."""
    found = list(found)
    attempts = [one for one in found if isinstance(one, JobAttempt)]
    chains: list[list[JobAttempt]] = []
    for attempt in sorted(attempts, key=lambda one: one.info.started_ms):
        if chain := _find_chain(chains, attempt):
            chain.append(attempt)
        else:
            chains.append([attempt])
    runs = {id(chain[-1]): _join(chain) for chain in chains}
    return [
        one if isinstance(one, Exclusion) else runs[id(one)]
        for one in found
        if isinstance(one, Exclusion) or id(one) in runs
    ]


def _find_chain(chains: list[list[JobAttempt]], attempt: JobAttempt) -> list[JobAttempt] | None:
    """Return the attempts that this one continues, or None if it is a run of its own.

    Of several, a launcher's word counts first, then the run's name, and then the latest.
    """
    candidates = []
    for chain in chains:
        last = chain[-1]
        is_relaunch = _is_relaunch(last, attempt)
        if last.run.status == FINISHED:
            # A script may save and exit cleanly when it is told that it will be requeued.
            continues = is_relaunch and _resumes(chain, attempt)
        else:
            continues = is_relaunch or _resumes(chain, attempt)
        if continues and all(_is_same_job(one, attempt) for one in chain):
            candidates.append(
                ((is_relaunch, last.run.name == attempt.run.name, last.info.started_ms), chain)
            )
    return max(candidates, key=lambda one: one[0])[1] if candidates else None


def _is_same_job(one: JobAttempt, other: JobAttempt) -> bool:
    """Return whether all that was stated is alike, and all that both attempts got to see."""

    def stated(info: RankInfo) -> tuple[object, ...]:
        params = {k: v for k, v in info.params.items() if not _OF_ONE_ATTEMPT.search(k)}
        work = (info.samples_per_epoch, info.samples_per_step, info.tokens_per_step)
        return info.experiment, info.strategy, info.world_size, info.stated_layout, params, work

    def seen(run: Run) -> tuple[object, ...]:
        return run.facts.global_batch_size, run.facts.gpu_model, run.training.parameters

    pairs = zip(seen(one.run), seen(other.run), strict=True)
    return stated(one.info) == stated(other.info) and all(a == b for a, b in pairs if a and b)


def _is_relaunch(earlier: JobAttempt, later: JobAttempt) -> bool:
    """Return whether SLURM or torchrun says that it started the earlier attempt's job again."""
    before, after = earlier.info.launch, later.info.launch
    if before is None or after is None or before.slurm_job != after.slurm_job:
        return False
    if after.requeues != before.requeues:
        return after.slurm_job is not None and after.requeues > before.requeues
    if after.torchrun_id is None or after.torchrun_id != before.torchrun_id:
        return False
    # Users reuse run ids. On one machine, the launcher's process tells two launches apart.
    if before.agent and after.agent and before.agent[0] == after.agent[0]:
        return after.restarts > before.restarts and before.agent == after.agent
    return after.restarts > before.restarts


def _resumes(chain: list[JobAttempt], attempt: JobAttempt) -> bool:
    """Return whether the attempt begins after the chain's beginning, at a place that it reached."""
    trained = [one for one in chain if one.account.course]
    if not trained or chain[-1].account.ended_s > attempt.info.started_ms / 1e3 + CLOCK_SKEW_S:
        return False
    first, course = trained[0].account.course, attempt.account.course
    if not (first and course and _are_comparable(first, course)):
        return False
    return course.places[0] > first.places[0] + _ROUNDING and not _leaves_hole(trained[-1], attempt)


def _are_comparable(earlier: Course, later: Course) -> bool:
    """Return whether the later attempt says where it began, in the earlier one's unit.

    One that passes over its first batches counts steps, as one that says nothing does.
    """
    if earlier.counting is None:
        return later.counting == "step" and later.skipped > 0
    return earlier.counting == later.counting


def _leaves_hole(earlier: JobAttempt, later: JobAttempt) -> bool:
    """Return whether the later attempt begins beyond all that was recorded of the earlier one."""
    before, after = earlier.account.course, later.account.course
    if not (before and after and _are_comparable(before, after)):
        return False
    reached, training_s = before.places[-1], before.training_ns.sum() / 1e9
    if earlier.run.status in (KILLED, RUNNING) and training_s > 0:
        interval_s = write_interval_s(earlier.info.last_record_ns / 1e9, earlier.info.world_size)
        reached += (reached - before.places[0]) / training_s * _UNWRITTEN_INTERVALS * interval_s
    return bool(after.places[0] > reached + _ROUNDING)


def _join(chain: list[JobAttempt]) -> Run:
    """Return the attempts as one run. What cannot be added up is the last measured attempt's."""
    last, trained = chain[-1].run, [one for one in chain if one.account.course]
    quality, cautions = _join_quality(chain)
    if len(chain) == 1:
        return replace(last, quality=quality, warnings=(*last.warnings, *cautions))
    runs = [one.run for one in chain]
    base = next((run for run in reversed(runs) if run.epochs or run.settled), last)
    alike = [run for run in runs if run.basis == base.basis]
    wall = _join_wall(chain, trained)
    joined = (
        f"It joins {len(chain)} attempts that continue one another: "
        f"{listing(f'{run.name} ({run.status})' for run in runs)}."
    )
    if wall and wall.lost is None:
        cautions.append(
            "The attempts do not show how much training was done again, so all counts as training."
        )
    return replace(
        base,
        name=last.name,
        run_id=last.run_id,
        status=last.status,
        memory=replace(base.memory, ran_out=last.memory.ran_out),
        epochs=tuple(
            replace(epoch, index_in_attempt=index)
            for run in alike
            for index, epoch in enumerate(run.epochs)
        ),
        settled=_join_settled([run.settled for run in alike if run.settled]),
        sections=_join_sections(runs),
        wall=wall,
        quality=quality,
        attempts=len(chain),
        warnings=(joined, *cautions, *dict.fromkeys(w for run in runs for w in run.warnings)),
    )


def _join_settled(parts: Sequence[Measurement]) -> Measurement | None:
    """Return the mean of the attempts' settled periods, weighted by their steps."""
    if not parts:
        return None
    means: dict[str, Any] = {}
    for name in _MEANS:
        known = [(getattr(p, name), p.steps or 1) for p in parts if getattr(p, name) is not None]
        if known:
            means[name] = sum(value * n for value, n in known) / sum(n for _, n in known)
    return replace(max(parts, key=lambda part: part.steps), **means)


def _join_sections(runs: Sequence[Run]) -> tuple[Section, ...]:
    totals: dict[str, Section] = {}
    for one in (section for run in runs for section in run.sections):
        known = totals.get(one.name, Section(one.name, 0, 0.0))
        totals[one.name] = Section(one.name, known.calls + one.calls, known.total_s + one.total_s)
    return tuple(sorted(totals.values(), key=lambda section: -section.total_s))


def _redone(course: Course, later: Sequence[JobAttempt]) -> Floats | None:
    """Return the share of each row's steps that a later attempt began before.

    Returns None if one does not say where it began.
    """
    redone = np.zeros(len(course.training_ns))
    per_step = np.maximum(np.diff(course.places) / course.steps, _ROUNDING)
    for other in filter(None, (one.account.course for one in later)):
        if not _are_comparable(course, other):
            return None
        kept = np.ceil((other.places[0] - _ROUNDING - course.places[:-1]) / per_step)
        redone = np.maximum(redone, np.clip(1 - kept / course.steps, 0, 1))
    return redone


def _join_wall(chain: list[JobAttempt], trained: list[JobAttempt]) -> WallTime | None:
    """Add up the attempts' wall times, and move the training that was done again to `lost`."""
    walls = [one.account.wall for one in chain if one.account.wall]
    if len(walls) < len(chain):
        return None
    parts: dict[str, float] = {}
    for wall in walls:
        for name in (field.name for field in fields(WallTime)):
            if (seconds := getattr(wall, name)) is not None:
                parts[name] = parts.get(name, 0.0) + seconds
    for earlier, later in pairwise(chain):
        before, after = earlier.info.launch, later.info.launch
        if before and after and before.agent and before.agent == after.agent:
            # torchrun held its nodes between the attempts. If it restarted the ranks without
            # counting that, as when a node joins, both attempts count from its own start.
            gap_s = later.account.started_s - earlier.account.ended_s
            name = "other" if gap_s >= 0 else "startup"
            parts[name] = max(parts.get(name, 0.0) + gap_s, 0.0)
    if any(wall.startup is None for wall in walls) and "startup" in parts:
        parts["other"] = parts.get("other", 0.0) + parts.pop("startup")
    lost_s = 0.0
    for index, one in enumerate(trained):
        assert one.account.course is not None
        redone = _redone(one.account.course, trained[index + 1 :])
        if redone is None:
            return replace(WallTime(**parts), lost=None)
        lost_s += float(one.account.course.training_ns @ redone) / 1e9
    return replace(WallTime(**parts), training=max(parts["training"] - lost_s, 0.0), lost=lost_s)


def _join_quality(chain: list[JobAttempt]) -> tuple[Quality, list[str]]:
    """Return the scores, counted from the training's first step, and sentences on what they lack.

    Times include the training that was done again. Samples count it once.
    """
    scores: dict[str, tuple[Score, ...]] = {}
    cautions = []
    time_s: float | None = 0.0
    before: list[JobAttempt] = []
    for attempt in chain:
        course = attempt.account.course
        if course and before and _leaves_hole(before[-1], attempt):
            time_s = None
            cautions.append(
                f"Some training before the attempt {attempt.run.name} was not recorded, so the "
                "wall time is too short. `scalability sync` on the job's spool may add it."
            )
        elif course and not before and _began_earlier(attempt, is_first=attempt is chain[0]):
            time_s = None
            if any(one.account.quality.scores for one in chain):
                cautions.append(
                    "It continues training that is not among these runs, so its quality figures "
                    "have no time or samples."
                )
        samples = None if time_s is None else _samples_kept(before, attempt)
        for name, own in attempt.account.quality.scores.items():
            moved = (Score(s.value, _add(s.time_s, time_s), _add(s.samples, samples)) for s in own)
            scores[name] = (*scores.get(name, ()), *moved)
        time_s = None if attempt.info.gaps else _add(time_s, attempt.account.elapsed_s)
        if course:
            before.append(attempt)
    return Quality(scores), cautions


def _began_earlier(attempt: JobAttempt, *, is_first: bool) -> bool:
    """Return whether the first attempt that trained may have begun from a checkpoint."""
    course, launch = attempt.account.course, attempt.info.launch
    assert course is not None
    is_relaunched = is_first and launch is not None and bool(launch.restarts or launch.requeues)
    return course.is_resumed or (is_relaunched and (not course.counting or course.places[0] > 0))


def _samples_kept(before: list[JobAttempt], attempt: JobAttempt) -> float | None:
    """Return the samples that the attempt's model had been trained on as it began, if known."""
    total = 0.0
    for index, earlier in enumerate(before):
        course = earlier.account.course
        assert course is not None
        redone = _redone(course, [*before[index + 1 :], attempt])
        if redone is None or course.samples is None:
            return None
        total += float(course.samples @ (1 - redone))
    return total


def _add(one: float | None, other: float | None) -> float | None:
    return None if one is None or other is None else one + other
