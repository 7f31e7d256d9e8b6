"""Read what a row trained: its model, its tokens and its FLOPs."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from scalability_profiling.shared.job.facts import JobFacts
from scalability_profiling.shared.job.training import Precision, Training
from scalability_report.model import Run
from scalability_report.sources.table import cells
from scalability_report.sources.table.cells import CellError
from scalability_report.sources.table.files import Cell
from scalability_report.sources.table.row import Row
from scalability_report.sources.table.speeds import Speed, most_precise

#: The first that matches decides, since a mixed precision is that of its matrix products.
_PRECISIONS: dict[Precision, str] = {
    "fp8": r"(fp|float)8",
    "bf16": r"bf(loat)?16",
    "fp16": r"(fp|float)16|^16\b|half",
    "tf32": r"tf32",
    "fp32": r"(fp|float)32|^32\b|single",
    "fp64": r"(fp|float)64|^64\b|double",
}
#: Fixed sequence lengths are multiples of this. A ratio of two rates that is none is a mean length.
_LENGTH_STEP = 128
_CONVENTION = (
    "computed from the table as 6N + 12·L·h·s a token, the convention of LLM Foundry and the "
    "Ultra-Scale Playbook, which holds for a dense transformer with no frozen weights"
)


def precision_of(text: str) -> Precision | None:
    """Return the precision that a text such as `amp_bf16` or `16-mixed` names, if any."""
    return next((name for name, p in _PRECISIONS.items() if re.search(p, text.casefold())), None)


def dense_flops(training: Training, layers: int | None, hidden_size: int | None) -> int | None:
    """Return a dense transformer's FLOPs for a token, 6N + 12·L·h·s, if its shape is known."""
    if not (training.parameters and training.sequence_length and layers and hidden_size):
        return None
    return 6 * training.parameters + 12 * layers * hidden_size * training.sequence_length


def read_training(row: Row, facts: JobFacts, speeds: Sequence[Speed]) -> Training:
    """Return the row's model and tokens, with the lengths that follow from its other columns."""
    length, tokens = _length(row), _amount(row, "tokens_per_step")
    batch = facts.global_batch_size
    if not row.layout.is_summary:
        if not length and tokens and batch and tokens % batch == 0:
            length = tokens // batch
        length = length or _length_from_rates(row, speeds)
        tokens = tokens or (length * batch if length and batch else None)
    return Training(
        parameters=_amount(row, "parameters"),
        precision=precision_of(row.text("precision")),
        sequence_length=length,
        tokens_per_step=tokens,
        stated_mfu=_mfu(row),
    )


def add_rates(row: Row, run: Run, speeds: Sequence[Speed]) -> Run:
    """Return the run with its FLOPs, and with the tokens of a rate that it is not measured by."""
    training, layout = run.training, run.facts.layout
    token, flop = most_precise(speeds, "token"), most_precise(speeds, "flop")
    if token and run.settled and not training.tokens_per_step:
        run = _add_tokens(run, run.settled.time_s / token.time_s)
        training = run.training
    layers, hidden = row.count("layers"), _amount(row, "hidden_size")
    if flop:
        source = f"those of the table's column “{flop.header.text}”"
        training = replace(training, flops_per_s=1 / flop.time_s, flops_source=source)
    elif training.stated_mfu is not None:
        pass  # Our count might follow another convention than the table's own MFU.
    elif layout and layout.ep > 1:
        reason = "a token passes through only some of the experts. Add a column of TFLOP/s"
        training = replace(training, flops_reason=reason)
    elif flops := dense_flops(training, layers, hidden):
        training = replace(training, flops_per_token=flops, flops_source=_CONVENTION)
    return replace(run, training=training)


def _add_tokens(run: Run, tokens: float) -> Run:
    """Return the run with the tokens per step that give `tokens` in the time that is measured."""
    facts, measured = run.facts, run.settled
    samples = {"epoch": facts.dataset_size, "sample": 1}.get(run.basis)
    if run.basis == "step":
        steps = 1.0
    elif samples and facts.global_batch_size:
        steps = samples / facts.global_batch_size
    elif run.basis == "epoch" and measured and measured.step_time_s:
        steps = max(round(measured.time_s / measured.step_time_s), 1)
        run = replace(run, settled=replace(measured, steps=int(steps)))
    else:
        return run
    return replace(run, training=replace(run.training, tokens_per_step=tokens / steps))


def _amount(row: Row, meaning: str) -> int | None:
    return row.read(meaning, lambda cell: cells.amount(cell, row.mark, row.columns[meaning].factor))


def _length(row: Row) -> int | None:
    """Return the stated sequence length, in which `4k` is 4,096."""
    if short := re.fullmatch(r"([1-9]\d{0,3}) ?[kK]", row.text("sequence_length")):
        row.note("In a sequence length, k is read as 1,024.")
        return int(short[1]) * 1024
    return _amount(row, "sequence_length")


def _length_from_rates(row: Row, speeds: Sequence[Speed]) -> int | None:
    """Return tokens/s ÷ samples/s, if their digits allow exactly one usual sequence length."""
    token, sample = most_precise(speeds, "token"), most_precise(speeds, "sample")
    if not (token and sample):
        return None
    ratio = sample.time_s / token.time_s
    length = round(ratio / _LENGTH_STEP) * _LENGTH_STEP
    doubt = ratio * (token.rounding + sample.rounding)
    if not (length and abs(ratio - length) <= doubt < _LENGTH_STEP / 2):
        return None
    row.note(f"The sequence length is read as “{token.header.text}” ÷ “{sample.header.text}”.")
    return length


def _mfu(row: Row) -> float | None:
    def parse(cell: Cell) -> float:
        value = cells.measure(cell, row.mark, {"%": 0.01}, row.columns["mfu"].factor or 1)
        if value < 0:
            raise CellError("must be 0 or more")
        return value

    return row.read("mfu", parse)
