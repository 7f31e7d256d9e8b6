"""Describe a job in a few sentences, for its run's description in MLflow."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Mapping

from scalability_profiling.shared import schema
from scalability_profiling.shared.job.data import Job
from scalability_profiling.shared.job.steady import steady_figures
from scalability_profiling.shared.job.summary import JobSummary
from scalability_profiling.shared.wording import counted, named, number

NOTE_TAG = "mlflow.note.content"
#: Holds a digest of the description that we last wrote. One that differs from it is the user's.
NOTE_DIGEST_TAG = "scalability.note_digest"
LONGEST_NAME = 80

# Anything but letters, digits and the marks that start nothing in the middle of a line.
_MARKUP = re.compile(r"[^\w ,.()/+'-]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.|(?<=-)-", re.IGNORECASE)


def note_tags(note: str, present: Mapping[str, str]) -> dict[str, str]:
    """Return the tags that make `note` the description of a run with the `present` tags.

    There are none if the run has this description, or one that its user changed.
    """
    current = present.get(NOTE_TAG)
    ours = present.get(NOTE_DIGEST_TAG) == (None if current is None else _digest(current))
    return {NOTE_TAG: note, NOTE_DIGEST_TAG: _digest(note)} if ours and current != note else {}


def one_line(text: str, longest: int = LONGEST_NAME) -> str:
    """Return a user's text on one line, without control characters, and cut to this length."""
    text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    return text if len(text) <= longest else text[: longest - 1] + "…"


def as_text(text: str) -> str:
    """Escape a name so that Markdown shows it as it is.

    It uses character references, which every dialect reads.
    """
    return _MARKUP.sub(lambda m: f"&#{ord(m[0])};" if m[0].isascii() else m[0], one_line(text))


def describe_job(job: Job, summary: JobSummary, escape: Callable[[str], str] = as_text) -> str:
    """Return plain sentences, with the user's names escaped: by default for Markdown.

    They have no markup of their own, because MLflow's run table shows a description unrendered.
    """
    facts = summary.facts
    setup = [f"{counted(job.world_size, 'worker')} with {escape(job.info.strategy)}"]
    if not job.has_ended:
        return f"{setup[0]}."
    if facts.gpu_model:
        setup.append(f"on {escape(facts.gpu_model)}")
    if facts.nodes and facts.nodes > 1:
        setup.append(counted(facts.nodes, "node"))
    if facts.global_batch_size:
        setup.append(f"global batch {facts.global_batch_size:,}")
    sentences = [", ".join(setup) + ".", _describe_time(summary)]
    if job.status != schema.FINISHED:
        ending = "failed" if job.status == schema.FAILED else "was killed"
        sentences.append(f"The job {ending}, so reports leave it out.")
    if job.absent_ranks:
        sentences.append(f"{named(job.absent_ranks).capitalize()} left no times.")
    return " ".join(filter(None, sentences))


def _describe_time(summary: JobSummary) -> str:
    """Return a sentence on the time per epoch or step that a report gives by default."""
    steady = steady_figures(summary)
    if steady is None:
        return ""
    if steady.counted[0] is summary.settled:
        basis = "once steps had settled"
    elif steady.counted[0] is summary.periods[0]:
        basis = "warm-up included"
    else:
        basis = f"over {counted(len(steady.counted), 'epoch')} after warm-up"
    if any(period.full_steps > period.steps for period in steady.counted):
        basis += ", scaled up to whole epochs"
    unit = "epoch" if summary.has_epochs else "step"
    return f"{number(steady.time_s)} s per {unit}, {basis}."


def _digest(note: str) -> str:
    return hashlib.sha256(note.encode(errors="replace")).hexdigest()[:12]
