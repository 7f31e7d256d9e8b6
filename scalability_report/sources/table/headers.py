"""Recognise what a column holds from its header, which people write in many ways."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from scalability_report.sources.table.files import Cell
from scalability_report.sources.units import (
    BYTES,
    MULTIPLES,
    SECONDS,
    WATT_HOURS,
    WORKERS,
    is_per_worker,
    words_of,
)

#: In order of precedence.
SIZES = ("world_size", "gpus", "workers", "nodes")
SPEEDS = (
    "epoch_time",
    "step_time",
    "throughput",
    "step_rate",
    "sample_time",
    "time",
    "time_to_target",
)
#: Columns that tell rows apart without being understood: a "setting" is another way to train the
#: same thing, and a "label" another thing or machine. A table may have several of each.
SETTING, LABEL = "setting", "label"
#: A column that is known to have no bearing on the rows' speed or identity.
IGNORE = "ignore"

_FILLER = {"avg", "average", "mean", "median", "total", "number", "num", "no", "nr", "n", "of"}
_FILLER |= {"count", "in", "the", "train", "training", "wall", "clock", "measured", "used"}
_TIME = r"(time|duration|runtime|walltime|wallclock|elapsed|elapsed time|run time|latency)"
_STEP = r"(step|iter|iteration|it|batch)"
_WORKER = r"(gpu|device|worker|rank|node|process)"
_SPEED = r"(?:throughput |speed )?"
_STARTUP = r"(start ?up|init|initiali[sz]ation)"
_EVALUATION = r"(eval|evaluation|validation)"
_SECOND = r"(s|sec|second)"
_DEGREE = r"( parallel(ism)?)?( size| degree)?"
_PARALLEL = r" ((model )?parallel(ism)?|mp)"
_SCALE = rf"( (?P<scale>{'|'.join(MULTIPLES)}))?"
_BYTES = rf"( (?P<scale>{'|'.join(BYTES)}))?"
_EACH = rf"( per {_WORKER})?"
_FLOP_RATE = rf"(([gtpe]|giga ?|tera ?|peta ?|exa ?)?flops?{_EACH} (per )?{_SECOND}"
_FLOP_RATE += (
    r"|(t|p|tera ?|peta ?)flops|(?<=model )tflop)"  # A bare "GFLOPs" is a model's size, not a rate.
)
# Matched against the header's words, less filler and a closing unit. The first match decides.
_MEANINGS = {
    "world_size": r"(global )?world( )?size",
    "workers": r"n?(workers?|ranks|procs?|tasks|replicas)|processes|np|p",
    "gpus": r"n?gpus?|(device|accelerator|gcd|card)s?",
    "nodes": r"n?nodes?",
    "gpus_per_node": r"(gpu|device|worker|rank|task|nproc)s? per node",
    "strategy": r"((distributed|parallel|parallelism) )?(strategy|framework|method)",
    "other_strategy": r"backend|parallelism|series|config|configuration|variant|approach|setup"
    r"|techniques?|optimi[sz]ations?|implementation",
    "workload": r"workload|model( name)?|dataset|benchmark|application",
    "dp": rf"(dp|data{_PARALLEL}){_DEGREE}",
    "dp_replicate": rf"(dp|data parallel) replicate{_DEGREE}",
    "dp_shard": rf"((dp|data parallel) shard|fsdp){_DEGREE}",
    "tp": rf"(tp|tensor{_PARALLEL}){_DEGREE}",
    "pp": rf"(pp|pipe(line)?{_PARALLEL}|pipeline stages){_DEGREE}",
    "cp": rf"(cp|context{_PARALLEL}){_DEGREE}",
    "ep": rf"(ep|expert{_PARALLEL}){_DEGREE}",
    "zero": r"(deepspeed )?(zero|ze ro)( stage| level)?|(fsdp )?sharding( strategy| stage)?",
    "micro_batch": rf"(per {_WORKER} )?(micro ?batch( ?size)?|mbs|micro bs){_EACH}",
    "accumulation": r"(grad(ient)? ?acc(um(ulation)?)?|accum(ulation)?)( steps)?|gas?"
    r"|micro ?batches",
    "parameters": rf"(model )?(n?param(eter)?s?|model size){_SCALE}",
    "precision": r"(mixed )?precision|dtype|data type",
    "sequence_length": r"(max )?(seq(uence)?|context|ctx) ?(len(gth)?|size)( tokens| t)?|seq",
    "hidden_size": r"hidden( size| dim(ension)?)?|d model|embd",
    "layers": r"(hidden |transformer )?n?layers?",
    "tokens_per_step": rf"(global )?batch( size)? (tokens|t)|tokens per (global )?{_STEP}",
    "mfu": r"(mfu|model flops? utili[sz]ation( mfu)?)( pct| percent| %)?",
    "memory": r"((peak|max|gpu|reserved|allocated|active) )*(mem(ory)?|vram)"
    rf"( (peak|usage|use|reserved|allocated))*{_EACH}{_BYTES}{_EACH}",
    "headroom": rf"memory headroom{_BYTES}",
    SETTING: r"((activation|act|gradient|grad|selective) )?(checkpointing|recompute|recomputation)"
    r"|(activation|act|gradient|grad) (ckpt|checkpoint)|ac|(\w+ ){0,2}\w*offload(ing)?( \w+)?"
    r"|(torch )?compiled?|flash( attention| attn)?|mp mode|(pp |pipeline )?schedule"
    rf"|(mp|sp|vp|vpp|(model|sequence){_PARALLEL}|virtual pipeline){_DEGREE}",
    LABEL: r"cluster|system|machine|interconnect",
    "caption": r"table|caption",
    "cells": r"cells",
    "time_to_target": r"(time|(?P<unit>\w+)) to( target| solution| converge(nce)?| accuracy)?|ttt",
    "samples_to_target": r"(samples|sequences|images) to (target|converge(nce)?)",
    "startup_time": rf"{_STARTUP} {_TIME}",
    "eval_time": rf"{_EVALUATION} {_TIME}",
    "epoch_time_std": r"epoch time std",
    "step_time_std": r"step time std",
    "epoch_time": rf"epoch ?{_TIME}|{_TIME} (per )?epoch|{_SPEED}(?P<unit>\w+) per epoch",
    "step_time": rf"{_STEP} ?{_TIME}|{_TIME} (per )?{_STEP}|{_SPEED}(?P<unit>\w+) per {_STEP}",
    "sample_time": rf"({_TIME} |{_SPEED})(?P<unit>\w+) per (sample|image|token|example)",
    "step_rate": rf"(throughput |speed )?{_STEP}s? per {_SECOND}",
    "throughput": rf"(per {_WORKER} )?(throughput|speed)( per {_WORKER})?|fps"
    rf"|(per {_WORKER} )?{_SPEED}(per {_WORKER} )?(?P<times>k |m )?(\w+ )?(per {_WORKER} )?"
    rf"per (?P<per>{_SECOND}|min|minute|h|hour|day)"
    rf"( per {_WORKER})?|throughput (samples|images|tokens|fps)|{_SPEED}(tps|wps|tgs){_EACH}"
    rf"|(tokens|samples) {_SECOND}( gpu)?"
    rf"|((model|achieved|aggregate|throughput|per {_WORKER}) )*{_FLOP_RATE}( (per )?{_WORKER})?",
    "time": _TIME,
    "energy": r"(gpu |nodes |system )?energy( consumption| use| consumed)?( (?P<unit>\w+))?"
    r"( per epoch)?|epoch energy",
    "sample_energy": r"energy (?P<unit>wh) per million samples",
    "token_energy": r"energy (?P<unit>wh) per billion tokens",
    "flop_energy": r"energy (?P<unit>wh) per exaflop",
    "step_energy": rf"(gpu )?energy( (?P<unit>\w+))? per {_STEP}",
    "run_energy": r"(gpu )?energy( (?P<unit>\w+))? per run",
    "energy_estimated": r"energy estimated",
    "utilization": r"(gpu )?util(i[sz]ation)?( pct| percent| %)?",
    "epoch": r"epoch",
    "repeat": r"run|repeat|repetition|rep|trial|seed|run (id|name)",
    "batch_size": rf"(local |per {_WORKER} )?batch( size)?( per {_WORKER})?",
    "global_batch_size": r"(global|effective) ?batch( ?size)?|gbs",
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
    "basis": r"basis",
    "speedup": r"speedup",
    "baseline": r"baseline world size",
}
_PATTERNS = {meaning: re.compile(pattern) for meaning, pattern in _MEANINGS.items()}
#: Names that are a time only with a unit after them: “epoch” is a number, and “epoch (s)” a time.
_TIMES_BY_UNIT = {
    "epoch_time": re.compile("epoch"),
    "step_time": re.compile("step|iter|iteration"),
    "startup_time": re.compile(_STARTUP),
    "eval_time": re.compile(_EVALUATION),
}
#: Words of a figure that is worked out from a speed, or that covers only a part of the training.
_DERIVED = re.compile(
    r"\b(speed ?ups?|scal(ing|ability)|eff(iciency)?|ratio|gain|improvement|relative|normali[sz]ed"
    r"|ideal|linear|expected|theoretical|peak|est(imated)?|projected|std(ev|dev)?|dev(iation)?|sd"
    r"|variance|err(or)?|ci|p\d\d|percent(age|ile)?|max(imum)?|minimum|^min|overhead|diff|delta"
    r"|eval(uation)?|val(id(ation)?)?|test|inference|decode|prefill|load(ing|er)?|dataloader|io"
    r"|i per o|comm(s|unication)?|comp(ute|utation)?|all ?reduce|sync|wait|idle|forward"
    r"|backward|fwd|bwd|optimizer|init|start|end|queue|setup"
    r"|warm ?up|save|cpu|kernel|[gm]i?b|bytes|bandwidth)\b"
)
#: Further words of a result.
_RESULT = re.compile(
    r"\b(loss|acc(uracy)?|top ?\d|f1|em|m?ap|auc|bleu|wer|dice|m?iou|psnr|ppl|perplexity|score"
    r"|reward|mem(ory)?|power|watts?|energy|cost|price|hours|days|time|latency|duration|[hm]fu|ms"
    r"|throughput|per (s|sec|second)|\w*flops?|util\w*|temp(erature)?|norm|to target|s$)\b|%"
)
#: Words of what only names or describes a run.
_ID = re.compile(
    r"\b(ids?|jobid|uuid|^runs?|seeds?|trial|repeat|attempt|index|^unnamed|^job( name)?$"
    r"|files?|filename"
    r"|path|logs?|links?|url|date|timestamp|started|host(name)?s?|nodelist|notes?|comments?|remarks?)"
    r"\b"
)
_SURELY_A_SETTING = re.compile(
    r"\b(max (seq|len|tok|pred|batch)|loss scal|cpus?( per|$)|^scale$)"
    r"|\b(comm|all ?reduce) (backend|algo)"
    r"|\b(bucket|cap|limit|threads|cores|workers|version|mode|type|overlap)\b"
)
_SIZE = re.compile(
    r"(?i)(\d{1,7}) ?(?:[x×] ?|-)?(?:(gpu|node|worker|device)s?|[a-z]{1,2}\d{2,3}x?(?: gpus?)?)"
    r"|(gpu|node|worker|device)s? ?[=:x×] ?(\d{1,7})"
)
#: A longer text is given no meaning.
_MAX_HEADER_LENGTH = 200


@dataclass(frozen=True)
class ColumnHeader:
    """A column's header, and what it says about the column's meaning and unit."""

    index: int
    text: str
    meaning: str | None = None
    #: The factor from a bare number to seconds, Wh, bytes, a count or a rate per second, if stated.
    factor: float | None = None
    per_worker: bool = False
    #: The seconds in the last part of a time such as 1:30, if the header says.
    clock_s: float | None = None
    #: The words that give its meaning, where those are not the header's own.
    reading: str = ""
    #: The user gave the meaning, so the cells do not overrule it.
    is_stated: bool = False
    #: The value in every row, for a column that the table does not have.
    constant: str | None = None

    @property
    def says(self) -> str:
        """The words that tell the column's unit and scope."""
        return self.reading or self.text

    def cell_in(self, cells: Sequence[Cell]) -> Cell:
        """Return this column's cell in a row, which is empty if the row is too short."""
        if self.constant is not None:
            return self.constant
        return cells[self.index] if self.index < len(cells) else ""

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
    for meaning, pattern in _TIMES_BY_UNIT.items():
        if words and words[-1] in SECONDS and pattern.fullmatch(" ".join(words[:-1])):
            readings.append(([meaning.removesuffix("_time"), "time"], words[-1]))
    for some, unit in [*readings, (words, None)]:
        for meaning, pattern in _PATTERNS.items():
            if (match := pattern.fullmatch(" ".join(some))) is None:
                continue
            unit_found = match.groupdict().get("unit") or unit
            known = WATT_HOURS if meaning.endswith("energy") else SECONDS
            if unit_found and (unit_found not in known or not _has_unit(meaning)):
                continue
            per = match.groupdict().get("per")
            factor = 1 / SECONDS[per] if per else known[unit_found] if unit_found else None
            if times := match.groupdict().get("times"):
                factor = (factor or 1) * (1e3 if times == "k " else 1e6)
            if scale := match.groupdict().get("scale"):
                factor = {**MULTIPLES, **BYTES}[scale]
            each = is_per_worker(text) or "local" in words or "tgs" in words
            each = each or (meaning == "throughput" and words[-1] in WORKERS)
            clock_s = (1.0 if "s" in clock[0].lower() else 60.0) if clock else None
            return ColumnHeader(index, text, meaning, factor, each, clock_s)
    return ColumnHeader(index, text)


def size_in(text: str) -> tuple[str, str] | None:
    """Return the header and the value that a text such as “8 GPUs” stands for, or None."""
    match = _SIZE.fullmatch(text)
    if match is None:
        return None
    return f"{(match[2] or match[3] or 'gpu').casefold()}s", match[1] or match[4]


def is_derived(text: str) -> bool:
    """Return whether a name is that of a speedup, a spread or a part of the time."""
    return bool(_DERIVED.search(" ".join(words_of(text))))


@lru_cache(maxsize=4096)
def is_no_setting(text: str, holds_words: bool = False) -> bool:
    """Return whether a header names a result, such as a loss, or only a run, such as its seed.

    A result is a number, so “Kernel” or “Loss” over a cell that `holds_words` is a setting.
    """
    words = " ".join(words_of(text[:_MAX_HEADER_LENGTH]))
    if _SURELY_A_SETTING.search(words):
        return False
    is_result = not holds_words and bool(_DERIVED.search(words) or _RESULT.search(words))
    return not words or is_result or bool(_ID.search(words))


def _has_unit(meaning: str) -> bool:
    return "time" in meaning or meaning.endswith("energy")
