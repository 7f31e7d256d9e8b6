"""Divide a recorded job's wall time into its parts, on the clock of its lowest rank."""

from __future__ import annotations

import re
from typing import Literal

import numpy as np

from scalability_profiling.shared import schema
from scalability_profiling.shared.job.course import Course
from scalability_profiling.shared.job.data import Job, Rank
from scalability_profiling.shared.job.timeline import pauses_of
from scalability_profiling.shared.job.wall import WallTime
from scalability_profiling.shared.trace.intervals import covered_before, length, subtract, union

Purpose = Literal["validation", "checkpoint"]

_VALIDATING = re.compile(r"val|valid|validat(e|ion|ing)s?|evals?|evaluat(e|ion|ing)s?|test(ing)?")
_CHECKPOINTING = re.compile(r"checkpoint(s|ing)?|ckpts?|snapshots?")
#: "save" is a checkpoint by itself or with one of the other words, but not in "save images".
_SAVING, _SAVED = {"save", "saving"}, {"model", "state", "weights", "best", "last", "final"}
_LOADING = {"load", "loading", "restore", "resume"}


def purpose_of(section: str) -> Purpose | None:
    """Return what a section of this name is for. The first word that tells decides."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", section)]
    for word in words:
        if _VALIDATING.fullmatch(word):
            return "validation"
        if _CHECKPOINTING.fullmatch(word) and _LOADING.isdisjoint(words):
            return "checkpoint"
    is_save = not _SAVING.isdisjoint(words) and set(words) <= _SAVING | _SAVED
    return "checkpoint" if is_save else None


def account_for_wall_time(job: Job, lead: Rank, course: Course | None) -> WallTime | None:
    """Return the parts of the job's wall time, or None if records of the `lead` rank were lost."""
    if lead.info.gaps:
        return None
    launch, (start_ns, end_ns) = lead.info.launch, span_ns(job, lead, course)
    first_ns = end_ns if course is None else int(course.begin_ns[0])
    startup_ns = first_ns - start_ns if launch and launch.start_ns is not None else None
    training_ns = 0.0 if course is None else float(course.training_ns.sum())
    warmup_ns = None if course is None else course.warmup_ns
    sections = _sections_ns(lead, first_ns)
    spent_ns = (startup_ns or 0) + training_ns + (warmup_ns or 0) + sum(sections.values())
    other_ns = max(end_ns - start_ns - spent_ns, 0)
    # The lead rank waited for a section that only its peers ran.
    for purpose, peer_ns in _longest_sections_ns(job).items():
        if purpose not in sections:
            sections[purpose] = min(peer_ns, other_ns)
            other_ns -= sections[purpose]
    is_first_attempt = launch is not None and not (launch.restarts or launch.requeues)
    return WallTime(
        startup=_seconds(startup_ns),
        warmup=_seconds(warmup_ns),
        training=_seconds(training_ns),
        validation=_seconds(sections.get("validation")),
        checkpoint=_seconds(sections.get("checkpoint")),
        lost=0.0 if is_first_attempt and not (course and course.is_resumed) else None,
        other=_seconds(other_ns) if launch else None,
    )


def span_ns(job: Job, lead: Rank, course: Course | None) -> tuple[int, int]:
    """Return when the job began and ended on the `lead` rank's clock, as far as that is known."""
    start_ns, end_ns = _start_ns(lead), lead.info.last_record_ns
    exit_ns = job.exit_ns if lead.number == 0 else None
    if exit_ns is not None and exit_ns < end_ns:  # The script went on to its next recording.
        end_ns = exit_ns
    else:
        longest_ns = max(r.info.last_record_ns - _start_ns(r) for r in job.ranks.values())
        end_ns = max(exit_ns or 0, start_ns + longest_ns)
    busy_until_ns = 0 if course is None else int(course.end_ns[-1])
    return start_ns, max(end_ns, busy_until_ns, int(pauses_of(lead).max(initial=0)))


def _start_ns(rank: Rank) -> int:
    return (rank.info.launch and rank.info.launch.start_ns) or 0


def _sections_ns(rank: Rank, from_ns: int) -> dict[Purpose, float]:
    """Return the rank's time in validation and in checkpoints after `from_ns`, where it has any.

    A section beside training, as in another thread, costs nothing. A checkpoint within a
    validation counts as a checkpoint.
    """
    table = rank.tables["pauses"]
    spans = np.column_stack([table["start_ns"], table["end_ns"]]).clip(min=from_ns)
    is_own = table["kind"] == schema.PAUSE_RECORDER
    stopped = union(spans[table["kind"] == schema.PAUSE_SECTION])
    is_within = np.diff(covered_before(stopped, spans), axis=1)[:, 0] == spans[:, 1] - spans[:, 0]
    purposes = {name: purpose_of(name) for name in set(table["name"][~is_own])}
    taken = union(spans[is_own])
    totals: dict[Purpose, float] = {}
    order: tuple[Purpose, ...] = ("checkpoint", "validation")
    for purpose in order:
        names = [name for name, own in purposes.items() if own == purpose]
        if len(own_spans := union(spans[np.isin(table["name"], names) & is_within & ~is_own])):
            totals[purpose] = length(subtract(own_spans, taken))
            taken = union(taken, own_spans)
    return totals


def _longest_sections_ns(job: Job) -> dict[Purpose, float]:
    """Return the longest time that a peer of the lowest rank spent on each purpose."""
    ranks = list(job.ranks.values())
    seen = set(ranks[0].tables["pauses"]["name"])
    longest: dict[Purpose, float] = {}
    for rank in ranks[1:]:
        starts_ns = rank.tables["steps"]["start_ns"]
        if len(starts_ns) and not seen.issuperset(rank.tables["pauses"]["name"]):
            for purpose, own_ns in _sections_ns(rank, int(starts_ns[0])).items():
                longest[purpose] = max(longest.get(purpose, 0), own_ns)
    return longest


def _seconds(time_ns: float | None) -> float | None:
    return None if time_ns is None else time_ns / 1e9
