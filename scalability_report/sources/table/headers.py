"""Recognise what a column holds from its header, which people write in many ways."""

from __future__ import annotations

import re
from dataclasses import dataclass

from scalability_report.sources.units import SECONDS, WATT_HOURS, is_per_worker, words_of

#: In order of precedence.
SIZES = ("world_size", "gpus", "workers", "nodes")
SPEEDS = ("epoch_time", "step_time", "throughput", "step_rate", "sample_time", "time")

_FILLER = {"avg", "average", "mean", "median", "total", "number", "num", "no", "nr", "n", "of"}
_FILLER |= {"count", "in", "the", "train", "training", "wall", "clock", "measured", "used"}
_TIME = r"(time|duration|runtime|walltime|wallclock|elapsed|elapsed time|run time|latency)"
_STEP = r"(step|iter|iteration|it|batch)"
_WORKER = r"(gpu|device|worker|rank|node|process)"
_SPEED = r"(?:throughput |speed )?"
_SECOND = r"(s|sec|second)"
# Matched against the header's words, less filler and a closing unit. The first match decides.
_MEANINGS = {
    "world_size": r"(global )?world( )?size",
    "workers": r"n?(workers?|ranks|procs?|tasks|replicas)|processes|np|p",
    "gpus": r"n?gpus?|(device|accelerator|gcd|card)s?",
    "nodes": r"n?nodes?",
    "gpus_per_node": r"(gpu|device|worker|rank|task|nproc)s? per node",
    "strategy": r"((distributed|parallel|parallelism) )?(strategy|framework|method)",
    "other_strategy": r"backend|parallelism|series|config|configuration|variant|approach|setup",
    "workload": r"workload|model|dataset|benchmark|application",
    "epoch_time_std": r"epoch time std",
    "step_time_std": r"step time std",
    "epoch_time": rf"epoch ?{_TIME}|{_TIME} (per )?epoch|{_SPEED}(?P<unit>\w+) per epoch",
    "step_time": rf"{_STEP} ?{_TIME}|{_TIME} (per )?{_STEP}|{_SPEED}(?P<unit>\w+) per {_STEP}",
    "sample_time": rf"({_TIME} |{_SPEED})(?P<unit>\w+) per (sample|image|token|example)",
    "step_rate": rf"(throughput |speed )?{_STEP}s? per {_SECOND}",
    "throughput": rf"(per {_WORKER} )?(throughput|speed)( per {_WORKER})?|fps"
    rf"|(per {_WORKER} )?{_SPEED}(per {_WORKER} )?(?P<times>k |m )?(\w+ )?(per {_WORKER} )?"
    rf"per (?P<per>{_SECOND}|min|minute|h|hour|day)"
    rf"( per {_WORKER})?|throughput (samples|images|tokens|fps|tflops)",
    "time": _TIME,
    "energy": r"(gpu )?energy( consumption| use| consumed)?( (?P<unit>\w+))?( per epoch)?"
    r"|epoch energy",
    "sample_energy": r"energy (?P<unit>wh) per million samples",
    "step_energy": rf"(gpu )?energy( (?P<unit>\w+))? per {_STEP}",
    "energy_estimated": r"energy estimated",
    "utilization": r"(gpu )?util(i[sz]ation)?( pct| percent| %)?",
    "epoch": r"epoch",
    "repeat": r"run|repeat|repetition|rep|trial|seed|run (id|name)",
    "batch_size": rf"(local |micro |per {_WORKER} )?batch( size)?( per {_WORKER})?",
    "global_batch_size": r"(global|effective) batch( size)?",
    "dataset_size": r"dataset size|samples",
    "gpu_model": r"gpu (model|type|name)|hardware",
    "epochs": r"epochs",
    "status": r"status|state",
    "size_unit": r"size unit",
    "scaling": r"scaling",
    "runs": r"runs",
    "scaled_up": r"scaled up",
    "computation_fraction": r"computation fraction",
    "computation_vs_other": r"computation vs other",
    "baseline": r"baseline world size",
}
_PATTERNS = {meaning: re.compile(pattern) for meaning, pattern in _MEANINGS.items()}
#: A longer text is given no meaning.
_MAX_HEADER_LENGTH = 200


@dataclass(frozen=True)
class ColumnHeader:
    """A column's header, and what it says about the column's meaning and unit."""

    index: int
    text: str
    meaning: str | None = None
    #: The factor from a bare number to seconds, Wh or a rate per second, if the header says.
    factor: float | None = None
    per_worker: bool = False
    #: The seconds in the last part of a time such as 1:30, if the header says.
    clock_s: float | None = None

    @property
    def has_no_hours(self) -> bool:
        """Whether the header states a format of minutes and seconds, such as mm:ss."""
        return bool(re.search(r"(?i)(?<![:\w])m+(in)?:s", self.text))


def read_header(index: int, text: str) -> ColumnHeader:
    """Parse the header of the column at `index`. Its meaning is None if it is not recognised."""
    if len(text) > _MAX_HEADER_LENGTH:
        return ColumnHeader(index, text)
    clock = re.search(r"\b(h+:m+(:s+)?|m+(in)?:s+(ec)?)\b", text, re.IGNORECASE)
    name = text.replace(clock[0], "") if clock else text
    name = re.sub(r"(?i)\b(k?)wh\b|(?<=_)k?wh", lambda match: match[0].lower(), name)
    words = [word for word in words_of(name.replace("GPUs", "gpus")) if word not in _FILLER]
    if "total" in text.casefold() and words[:1] == ["batch"]:
        words.insert(0, "global")
    if words == ["samples", "per", "epoch"]:
        return ColumnHeader(index, text, "dataset_size")
    units = {**SECONDS, **WATT_HOURS}
    readings: list[tuple[list[str], str | None]] = []
    if words[-2:-1] == ["per"]:
        readings.append((words, None))
    if words and words[-1] in units:
        readings.append((words[:-1], words[-1]))
    if len(words) > 3 and words[-3] in units and words[-2] == "per":  # Time (s/epoch)
        readings.append(([*words[:-3], *words[-2:]], words[-3]))
        readings.append((words[:-3], words[-3]))
    for some, unit in [*readings, (words, None)]:
        for meaning, pattern in _PATTERNS.items():
            if (match := pattern.fullmatch(" ".join(some))) is None:
                continue
            unit_found = match.groupdict().get("unit") or unit
            known = WATT_HOURS if meaning.endswith("energy") else SECONDS
            if meaning == "epoch" and unit_found:
                meaning = "epoch_time"
            if unit_found and (unit_found not in known or not _has_unit(meaning)):
                continue
            per = match.groupdict().get("per")
            factor = 1 / SECONDS[per] if per else known[unit_found] if unit_found else None
            if times := match.groupdict().get("times"):
                factor = (factor or 1) * (1e3 if times == "k " else 1e6)
            clock_s = (1.0 if "s" in clock[0].lower() else 60.0) if clock else None
            return ColumnHeader(
                index, text, meaning, factor, is_per_worker(text) or "local" in words, clock_s
            )
    return ColumnHeader(index, text)


def _has_unit(meaning: str) -> bool:
    return "time" in meaning or meaning.endswith("energy")
