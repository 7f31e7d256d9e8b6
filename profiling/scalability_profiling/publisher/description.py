"""A job in two sentences, for its run's description in MLflow."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from statistics import fmean

from scalability_profiling import schema
from scalability_profiling.job.data import Job, format_numbers
from scalability_profiling.job.summary import JobSummary

NOTE_TAG = "mlflow.note.content"
#: Of the description that we last wrote. One that differs from it is the user's.
NOTE_DIGEST_TAG = "scalability.note_digest"

_LONGEST_NAME = 80
# Anything but letters, digits and the marks that start nothing in the middle of a line.
_MARKUP = re.compile(r"[^\w ,.()/+'-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.|(?<=-)-", re.IGNORECASE)


def note_tags(note: str, present: Mapping[str, str]) -> dict[str, str]:
    """The tags to set: none if the run has this description, or one that its user changed."""
    current = present.get(NOTE_TAG)
    ours = present.get(NOTE_DIGEST_TAG) == (None if current is None else _digest(current))
    return {NOTE_TAG: note, NOTE_DIGEST_TAG: _digest(note)} if ours and current != note else {}


def describe_job(job: Job, summary: JobSummary) -> str:
    """Markdown. MLflow's run table shows it unrendered, so it reads as plain text too."""
    facts = summary.facts
    setup = [f"{_counted(job.world_size, 'worker')} with {as_text(job.info['strategy'])}"]
    if not job.has_ended:
        return f"{setup[0]}."
    if facts.gpu_model:
        setup.append(f"on {as_text(facts.gpu_model)}")
    if facts.nodes and facts.nodes > 1:
        setup.append(_counted(facts.nodes, "node"))
    if facts.global_batch_size:
        setup.append(f"global batch {facts.global_batch_size:,}")
    sentences = [", ".join(setup) + ".", _pace(summary)]
    if job.status != schema.FINISHED:
        ending = "failed" if job.status == schema.FAILED else "was killed"
        sentences.append(f"The job {ending}, so reports leave it out.")
    if job.absent_ranks:
        sentences.append(f"Rank {format_numbers(job.absent_ranks)} left no times.")
    return " ".join(filter(None, sentences))


def as_text(text: str) -> str:
    """A name that Markdown shows as it is. Every dialect reads character references."""
    text = "".join(c if c.isprintable() else " " for c in text)
    text = " ".join(text.split())
    short = text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 1] + "…"
    return _MARKUP.sub(lambda m: f"&#{ord(m[0])};" if m[0].isascii() else m[0], short)


def _pace(summary: JobSummary) -> str:
    """The time that a report gives this run by default."""
    if summary.has_epochs and len(summary.periods) > 1:
        later = summary.periods[1:]
        counted = [period for period in later if period.replaced_steps <= period.steps / 2] or later
        basis = f"over {_counted(len(counted), 'epoch')} after warm-up"
    elif summary.settled:
        counted, basis = [summary.settled], "once steps had settled"
    else:
        return ""
    if any(period.full_steps > period.steps for period in counted):
        basis += ", scaled up to whole epochs"
    time_s = fmean(period.full_time_s for period in counted)
    shown = f"{time_s:,.0f}" if time_s >= 99.95 else f"{time_s:#.3g}"
    return f"{shown} s per {'epoch' if summary.has_epochs else 'step'}, {basis}."


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _digest(note: str) -> str:
    return hashlib.sha256(note.encode(errors="replace")).hexdigest()[:12]
