"""Read any MLflow run, given the metric that holds its speed and the key that holds its size."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from scalability_profiling.errors import DamagedRunError, InputError
from scalability_profiling.shared.job.facts import JobFacts
from scalability_profiling.shared.job.quality import Quality, Score
from scalability_profiling.shared.store.base import (
    History,
    StoredRun,
    ancestors_of,
    last_per_step,
    whole_number,
)
from scalability_profiling.shared.wording import listing, suggest
from scalability_report.model import UNNAMED, Basis, Exclusion, Measurement, Run
from scalability_report.sources.units import (
    SECONDS,
    counts_steps,
    counts_tokens,
    flops_in,
    is_per_node,
    is_per_worker,
    unit_in_name,
)
from scalability_report.sources.warmup import first_steady

#: As a size key: the number in the run's name, as in bert-4gpu.
RUN_NAME = "name"

_TIME = re.compile(r"time|duration|elapsed|latency|sec(ond)?s?$|_m?s$", re.IGNORECASE)
_RATE = re.compile(r"per[_ ]s|/s|throughput|speed|[fi]ps\b", re.IGNORECASE)
_SIZE = re.compile(r"world|gpu|device|node|rank|proc|worker|replica|tasks", re.IGNORECASE)
_STRATEGY = re.compile(r"strateg|backend|parallel|fsdp|deepspeed|ddp|zero|framework", re.IGNORECASE)
#: torchtitan's rates are one device's.
_UNITS = {
    **dict.fromkeys(("throughput(tps)", "wps"), "tokens/s per GPU"),
    "tflops": "TFLOP/s per GPU",
}
_LENGTHS = ("num_train_epochs", "max_epochs", "epochs", "max_steps")
#: A value from here up is treated like infinity, and left out.
_MAX_VALUE = 1e300
#: A run is excluded if a larger share of its values, from the first valid one on, is invalid.
_MAX_INVALID_SHARE = 0.2
#: A metric that always rises is a running total if it ends above this multiple of its first value.
_MIN_TOTAL_GROWTH = 1.5


@dataclass(frozen=True)
class MetricKeys:
    """The metric, params and tags that the user named, for runs of neither Recorder nor itwinai."""

    time_metric: str | None = None
    step_time_metric: str | None = None
    throughput_metric: str | None = None
    size_key: str | None = None
    strategy_key: str | None = None
    #: The quality figure to read as well. It comes with a target, and is no option of these runs.
    quality_metric: str | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if sum(map(bool, (self.time_metric, self.step_time_metric, self.throughput_metric))) > 1:
            raise InputError("Give one of --time-metric, --step-time-metric, --throughput-metric.")

    @property
    def metric(self) -> str | None:
        return self.time_metric or self.step_time_metric or self.throughput_metric

    @property
    def basis(self) -> Basis:
        if self.time_metric:
            return "epoch"
        if self.step_time_metric or counts_steps(self.rate):
            return "step"
        return "flop" if flops_in(self.rate) else "token" if counts_tokens(self.rate) else "sample"

    @property
    def rate(self) -> str:
        """The name of the throughput metric, with any unit that it is known to leave out."""
        return _UNITS.get(self.throughput_metric or "", self.throughput_metric or "")


def describe_candidates(runs: Sequence[StoredRun]) -> str:
    """Return a line for each option that these runs need, with the keys that might suit it."""
    metrics = sorted({key for run in runs for key in run.metric_keys})
    values: dict[str, set[str]] = {}
    for run in runs:
        for key, value in (*run.params.items(), *run.tags.items()):
            if not key.startswith("mlflow."):
                values.setdefault(key, set()).add(value)
    rates = [key for key in metrics if _RATE.search(key)]
    times = [key for key in metrics if _TIME.search(key) and key not in rates]
    counts = [key for key, seen in values.items() if all(map(whole_number, seen))]
    sizes = [
        key
        for key in counts
        if (_SIZE.search(key) or len(values[key]) > 1) and not re.search("batch|loader", key)
    ]
    words = [key for key in values if key not in counts]
    strategies = [key for key in words if _STRATEGY.search(key) or 1 < len(values[key]) < len(runs)]

    def likeliest(keys: list[str], pattern: re.Pattern[str]) -> list[str]:
        return sorted(keys, key=lambda k: (not pattern.search(k), len(values[k]) == 1, k))

    offers = {
        "--time-metric (per epoch) or --step-time-metric": times or ([] if rates else metrics),
        "or --throughput-metric": rates,
        "--size-key (a param or tag; a*b multiplies)": [
            *likeliest(sizes, _SIZE),
            f"{RUN_NAME} (as in bert-4gpu)",
        ],
        "--strategy-key (optional)": likeliest(strategies, _STRATEGY),
    }
    return "\n".join(
        f"  {flag}: {listing(keys, 12) or 'none found'}" for flag, keys in offers.items()
    )


def check_keys(keys: MetricKeys, runs: Sequence[StoredRun]) -> None:
    """Raise an InputError, with suggestions, if a key is not given or no run has it."""
    if not (keys.metric and keys.size_key):
        raise InputError(
            "Say which metric holds these runs' speed, and which param or tag holds their number "
            f"of workers. The candidates are:\n{describe_candidates(runs)}"
        )
    metrics = sorted({key for run in runs for key in run.metric_keys})
    if keys.metric not in metrics:
        offer = suggest(keys.metric, metrics, "metrics")
        raise InputError(f"No run has the metric “{keys.metric}”. {offer}")
    known = sorted({key for run in runs for key in (*run.params, *run.tags)})
    for key in (*_factors(keys.size_key), *filter(None, [keys.strategy_key])):
        if key not in known and not key.isdecimal() and key != RUN_NAME:
            offer = suggest(key, known, "params and tags")
            raise InputError(f"No run has the param or tag “{key}”. {offer}")


def read_metric_runs(
    runs: Sequence[StoredRun],
    histories: Mapping[str, History],
    by_id: Mapping[str, StoredRun],
    keys: MetricKeys,
    qualities: Mapping[str, History],
) -> list[Run | Exclusion]:
    """Return a run or an exclusion for each of `runs`, given its speed's and quality's values."""
    rising = [
        _rises(points["value"]) for points in map(_points, histories.values()) if len(points) > 2
    ]
    is_total = not keys.throughput_metric and sum(rising) > len(rising) / 2
    found: list[Run | Exclusion] = []
    for run in runs:
        try:
            speeds = histories[run.run_id]
            one = _to_run(run, ancestors_of(run, by_id), speeds, keys, is_total)
            if keys.quality_metric and len(scores := qualities.get(run.run_id, speeds[:0])):
                timed = _timed_scores(one, _points(speeds), _points(scores))
                one = replace(one, quality=Quality({keys.quality_metric: timed}))
            found.append(one)
        except DamagedRunError as error:
            found.append(Exclusion(run.name, str(error), run.run_id))
    return _doubt_totals(found)


def _size(run: StoredRun, known: Mapping[str, str], size_key: str) -> int:
    """Return a run's world size: the product of the factors that `size_key` names."""
    size = 1
    for key in _factors(size_key):
        text = known.get(key, key if key.isdecimal() else None)
        if text is None and key == RUN_NAME:
            marked = re.findall(
                r"(?i)(\d+)[-_ ]?gpus?|(?:gpus?|world_?size|ws)[-_= ]?(\d+)", run.name
            )
            numbers = ["".join(pair) for pair in marked] or re.findall(r"\d+", run.name)
            text = numbers[0] if len(numbers) == 1 else run.name
        if text is None:
            raise DamagedRunError(f"it lacks the param or tag {key}")
        if (factor := _count(text)) is None:
            raise DamagedRunError(f"its {key} is “{text:.40}”, which is not a number of workers")
        size *= factor
    return size


def _points(history: History) -> History:
    """Return a metric's last point at each step, or all distinct points if they share one step."""
    # A logger that is given no step logs every value at step 0.
    stepless = len(history) > 1 and not np.ptp(history["step"])
    return np.unique(history) if stepless else last_per_step(history)


def _times_s(
    history: History, keys: MetricKeys, size: int, is_total: bool, warnings: list[str]
) -> History:
    """Return the seconds per epoch, step or sample, as a 1-D array. Appends to `warnings`."""
    metric, points = keys.metric or "", _points(history)
    if len(np.unique(history[["step", "value"]])) > len(points):
        warnings.append(f"{metric} has several values at one step, of which the last counts.")
    sound = (points["value"] > 0) & (points["value"] < _MAX_VALUE)
    # Some loggers write 0 at the start, which does not count against the run.
    if not sound.any() or (~sound[sound.argmax() :]).mean() > _MAX_INVALID_SHARE:
        raise DamagedRunError(f"its {metric} is often not a positive number")
    if not sound[sound.argmax() :].all():
        warnings.append(f"Values of {metric} that are not positive numbers are left out.")
    values, steps = points["value"][sound], points["step"][sound]
    if keys.throughput_metric:
        if is_per_node(metric):
            raise DamagedRunError(f"{metric} is per node, and only the whole job's can be used")
        amount = (flops_in(keys.rate) or 1) * (size if is_per_worker(keys.rate) else 1)
        return np.asarray(1 / (values * amount))
    if (unit_s := unit_in_name(metric, SECONDS) or 1) != 1:
        warnings.append(f"By its name, 1 of {metric} is read as {unit_s:g} s.")
    if is_total and keys.basis == "epoch":
        values = np.diff(values, prepend=0)
    elif is_total and len(values) > 1:
        values = np.diff(values) / np.maximum(np.diff(steps), 1)
    if is_total:
        warnings.append(f"{metric} only rises, so it is read as a running total.")
        values = values[values > 0]  # It starts anew when a job is resumed.
    if not len(values):
        raise DamagedRunError(f"its {metric} does not rise as that of the other runs does")
    return np.asarray(values * unit_s)


def _to_run(
    run: StoredRun, ancestors: list[StoredRun], history: History, keys: MetricKeys, is_total: bool
) -> Run:
    known = {k: v for one in (*ancestors[::-1], run) for k, v in {**one.tags, **one.params}.items()}
    size, metric = _size(run, known, keys.size_key or ""), keys.metric
    if keys.strategy_key and keys.strategy_key not in known:
        raise DamagedRunError(f"it lacks the param or tag {keys.strategy_key}")
    if metric == "throughput" and "iteration-time" in run.metric_keys:
        raise DamagedRunError(
            "Megatron's throughput is one GPU's TFLOP/s; use --step-time-metric iteration-time"
        )
    warnings: list[str] = []
    times_s = _times_s(history, keys, size, is_total, warnings)
    if any(whole_number(known.get(key)) for key in ("rank", "global_rank")):
        warnings.append(
            "This is one rank's run, and counts as a repeat of the whole job. A throughput must be "
            "the whole job's."
        )
    device_batch = whole_number(known.get("per_device_train_batch_size"))
    accumulated = whole_number(known.get("gradient_accumulation_steps")) or 1
    described = Run(
        name=run.name,
        run_id=run.run_id,
        strategy=known[keys.strategy_key] if keys.strategy_key else UNNAMED,
        world_size=size,
        status=run.status,
        source="metrics",
        basis=keys.basis,
        facts=JobFacts(
            batch_size=device_batch or whole_number(known.get("batch_size")),
            global_batch_size=device_batch and device_batch * accumulated * size,
        ),
        params=run.params,
        energy_reason=f"only the metric {metric} is read",
        profile_reason=f"only the metric {metric} is read",
        warnings=tuple(warnings),
    )
    if keys.basis == "epoch":
        return replace(
            described, epochs=tuple(map(Measurement, times_s.tolist(), range(len(times_s))))
        )
    first = first_steady(times_s)
    return replace(
        described, settled=Measurement(float(times_s[first:].mean())), warmup_steps=first
    )


def _timed_scores(run: Run, speeds: History, scores: History) -> tuple[Score, ...]:
    """Return a quality's values with their times since the first training step.

    Time stamps give them, unless the values were logged afterwards. Then the steps do, without
    the time that evaluation took.
    """
    steps, first = scores["step"], speeds[0]
    if run.epochs and len(run.epochs) == len(speeds):
        ends_s = np.cumsum([epoch.time_s for epoch in run.epochs])
        by_steps_s, first_s = np.interp(steps, speeds["step"], ends_s), ends_s[0]
    elif run.settled and run.basis == "step":
        by_steps_s, first_s = (
            np.maximum(n, 1) * run.settled.time_s for n in (steps, first["step"])
        )
    else:  # A throughput does not say how long a step takes.
        step_s = np.ptp(speeds["time_ms"]) / 1e3 / max(np.ptp(speeds["step"]), 1)
        by_steps_s, first_s = np.zeros(len(steps)), max(first["step"], 1) * step_s
    by_stamps_s = (scores["time_ms"] - first["time_ms"]) / 1e3 + first_s
    times_s = np.maximum(by_stamps_s, by_steps_s)
    batch = run.facts.global_batch_size if run.basis == "step" else None
    return tuple(
        Score(value, time_s, batch and batch * step)
        for value, time_s, step in zip(
            *(a.tolist() for a in (scores["value"], times_s, steps)), strict=True
        )
    )


def _rises(values: History) -> bool:
    """Return whether the values look like a running total."""
    return bool((np.diff(values) > 0).all() and values[-1] > _MIN_TOTAL_GROWTH * values[0])


def _doubt_totals(found: list[Run | Exclusion]) -> list[Run | Exclusion]:
    """Add a warning to each run that has a single epoch time.

    Such a time, like Transformers' train_runtime, may be that of the whole training.
    """
    single = [run for run in found if isinstance(run, Run) and len(run.epochs) == 1]
    differing = [key for key in _LENGTHS if len({run.params.get(key) for run in single}) > 1]
    warning = "The metric has one value, which is reported as the time of an epoch."
    if differing:
        warning += (
            f" The runs differ in {listing(differing)}: if it is the time of the whole training, "
            "the speedup is wrong, so use --throughput-metric."
        )
    return [
        replace(run, warnings=(*run.warnings, warning))
        if isinstance(run, Run) and len(run.epochs) == 1
        else run
        for run in found
    ]


def _factors(size_key: str) -> list[str]:
    return [part.strip() for part in size_key.split("*")]


def _count(text: str) -> int | None:
    """Parse a number of workers, or count a list of devices such as Lightning's [0, 1]."""
    if re.fullmatch(r"\[\s*\d+(\s*,\s*\d+)*\s*\]|\d+(\s*,\s*\d+)+", text):
        return text.count(",") + 1
    return whole_number(text)
