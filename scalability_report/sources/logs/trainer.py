"""Transformers' Trainer: its output, and its `trainer_state.json`."""

from __future__ import annotations

import re

from scalability_profiling.shared.job.quality import Quality, Score
from scalability_report.model import Measurement
from scalability_report.sources.logs.description import NUMBER, Format, Line, Logged
from scalability_report.sources.logs.scanner import MAX_LISTED

_HEADER = {
    "Instantaneous batch size per device": "micro_batch",
    "Total train batch size (w. parallel, distributed & accumulation)": "global_batch_size",
    "Gradient Accumulation steps": "accumulation",
    "Total optimization steps": "planned_steps",
}
_TRAINABLE = "Number of trainable parameters"
_SHAPE = {
    **dict.fromkeys(("n_layer", "num_hidden_layers"), "layers"),
    **dict.fromkeys(("n_embd", "hidden_size", "d_model"), "hidden_size"),
}
#: A rate is rounded to three decimals, so below this it has fewer than three digits.
_COARSE_RATE = 0.1
_FIGURE = re.compile(rf"['\"](eval_\w+|loss|epoch)['\"]: ?'?{NUMBER}")
_NO_QUALITY = re.compile(r"runtime|_per_second|_time$")


def _finish(logged: Logged) -> None:
    facts = logged.facts
    facts.update(re.findall(r"(\w+)=(\d+)", facts.get("overrides", "")))
    logged.take({**_HEADER, **_SHAPE, "rate": "train_samples_per_second"})
    if "clock" in facts:
        facts.setdefault("train_runtime", f"{_seconds(facts['clock']):.2f}")
    logged.name_shape()
    if trainable := logged.number(_TRAINABLE):
        logged.model.append(f"{trainable:,.0f} trained parameters")
    each, total, passes = map(logged.number, ("micro_batch", "global_batch_size", "accumulation"))
    if total and each and passes:
        facts["dp"] = f"{total / each / passes:.0f}"
    runtime_s, rate = logged.number("train_runtime"), logged.number("train_samples_per_second")
    steps, batch = logged.number("planned_steps"), logged.number("global_batch_size")
    logged.completed = runtime_s is not None
    if runtime_s and rate is not None and "resumed" not in facts:
        if rate < _COARSE_RATE and steps and batch:
            rate = steps * batch / runtime_s
        if rate > 0:
            logged.whole = "sample", Measurement(1 / rate, step_time_s=steps and runtime_s / steps)
            logged.quality = _quality(logged, runtime_s, rate)
            logged.warnings.append(
                "The Trainer's throughput is that of the whole training, with its warm-up, "
                "evaluation and checkpoints."
            )
            return
    _time_by_progress_bar(logged, steps)


def _time_by_progress_bar(logged: Logged, steps: float | None) -> None:
    """Take the step time from the training's progress bar, which only its length tells apart."""
    clocks = {
        int(done): clock for done, total, clock in logged.lists["bars"] if int(total) == steps
    }
    marks = sorted((done, _seconds(clock)) for done, clock in clocks.items())
    # The first step is warm-up, and a resumed job's bar jumps to where it was.
    marks = [mark for mark in marks if mark[1]][1:]
    if len(marks) > 1 and (elapsed_s := marks[-1][1] - marks[0][1]) > 0:
        logged.whole = "step", Measurement(elapsed_s / (marks[-1][0] - marks[0][0]))
        logged.warnings.append(
            f"Step time comes from {elapsed_s:,.0f} s of the Trainer's progress bar, which counts "
            "whole seconds, and includes evaluation and checkpoints."
        )
    elif "resumed" in logged.facts:
        logged.fault = "it resumed from a checkpoint, and the Trainer's rate then counts all steps"
    else:
        logged.fault = "the Trainer gives its speed only when it ends, and this job did not"


def _seconds(clock: str) -> float:
    """Return a time such as 1:02:03.5 in seconds."""
    parts = re.findall(r"\d+(?:\.\d+)?", clock)
    return float(sum(float(part) * 60**n for n, part in enumerate(reversed(parts))))


def _quality(logged: Logged, runtime_s: float, rate: float) -> Quality:
    """Return the logged figures. They have no times, so each gets its epoch's share of the run."""
    if len(logged.lists["entries"]) >= MAX_LISTED:  # The last are missing, and so is the scale.
        return Quality()
    entries = [dict(_FIGURE.findall(f"{text}}}")) for (text,) in logged.lists["entries"]]
    entries = [entry for entry in entries if "epoch" in entry]
    last = max((float(entry["epoch"]) for entry in entries), default=0)
    scores: dict[str, dict[float, Score]] = {}
    for entry in entries if last > 0 else ():
        time_s = runtime_s * float(entry.pop("epoch")) / last
        for name, value in entry.items():
            if not _NO_QUALITY.search(name):
                scores.setdefault(name, {})[time_s] = Score(float(value), time_s, time_s * rate)
    return Quality({name: tuple(own[at] for at in sorted(own)) for name, own in scores.items()})


TRAINER = Format(
    "Transformers",
    signs=("[INFO|", "* Running training *", "{'loss': ", "train_runtime", '"log_history"'),
    lines=(
        Line("Overriding config: ", r"Overriding config: (?P<overrides>\S{1,500})", opens=True),
        Line('": ', rf'  "(?P<key>{"|".join(_SHAPE)})": (?P<value>\d+),?\n'),
        Line("Running training", r"\* Running training \*", opens=True),
        Line(
            " = ",
            rf"  (?P<key>{'|'.join(map(re.escape, [*_HEADER, _TRAINABLE]))}) = (?P<value>[\d,]+)\n",
        ),
        Line("training from checkpoint", r"ing training from (?P<resumed>checkpoint)"),
        Line("/it]", r"\| (\d{1,12})/(\d{1,12}) \[([\d:]{4,10})<[^\n]{1,30}s/it", listed="bars"),
        Line("it/s", r"\| (\d{1,12})/(\d{1,12}) \[([\d:]{4,10})<[^\n]{1,30}it/s", listed="bars"),
        Line("'epoch': ", r"\{('[^{}\n]{1,4000})\}", trains=True, listed="entries"),
        Line('"epoch":', r'\{\s{0,20}("epoch":[^{}]{1,4000})\}', listed="entries"),
        Line("log_history", '"log_history"', trains=True),
        Line("train_runtime  ", r"train_runtime += +(?P<clock>\d+:\d\d:[\d.]+)\n", trains=True),
        Line("train_samples_per_second =", r"train_samples_per_second += +(?P<rate>[\d.]+)\n"),
        Line(
            "train_runtime",
            r"(?P<key>train_runtime|train_samples_per_second)['\"]: ?'?"
            r"(?P<value>[\d.e+-]{1,30})[',\n}]",
            trains=True,
        ),
    ),
    finish=_finish,
)
