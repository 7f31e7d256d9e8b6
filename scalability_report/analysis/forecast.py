"""The time of a series at sizes that were not run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from scalability_profiling.shared.wording import listing, percent
from scalability_report.analysis.extrapolation import MANY_GPUS, Method, extrapolate, interpolate
from scalability_report.analysis.scaling import Series
from scalability_report.analysis.step_model import find_step_model

#: Multiples of the largest measured size. A forecast beyond the first gets a warning, and one
#: beyond the second is refused.
FAR, TOO_FAR = 4, 32
#: A back-test that misses by more than this is pointed out.
POOR_BACKTEST = 0.15


@dataclass(frozen=True)
class Forecast:
    """The predicted time at one size, per epoch, step or sample.

    The interval from `low_s` to `high_s` is meant to hold the truth 9 times in 10.
    """

    world_size: int
    time_s: float
    low_s: float
    high_s: float
    ideal_time_s: float
    speedup: float
    interpolated: bool
    #: The mean relative error with which smaller sizes predicted the largest measured ones.
    backtest_error: float | None
    backtested_sizes: tuple[int, ...]
    method: Method = "curves"
    #: The measured sizes that were left out, since they were far too slow beside their neighbours.
    discounted_sizes: tuple[int, ...] = ()
    #: Whether the largest measured size was far slower than the smaller ones foretold.
    ends_abruptly: bool = False

    @property
    def efficiency(self) -> float:
        return self.ideal_time_s / self.time_s


def forecast_series(
    series: Series, wanted: Sequence[int] | None
) -> tuple[tuple[Forecast, ...], list[str]]:
    """Return the forecasts for the `wanted` sizes, and warnings about them.

    If `wanted` is None, forecast twice the largest measured size, where that can be done.
    """
    measured = [point.world_size for point in series.curve]
    sizes = [2 * measured[-1]] if wanted is None else wanted
    refused: dict[str, list[int]] = {}
    forecasts = []
    for size in sizes:
        if reason := _refusal(series, measured, size):
            refused.setdefault(reason, []).append(size)
        else:
            forecasts.append(_forecast(series, size))
    warnings = [
        f"no forecast for {_sizes(series, some)}: {reason}."
        for reason, some in refused.items()
        if wanted is not None
    ]
    return tuple(forecasts), [*warnings, *_forecast_warnings(series, forecasts)]


def _refusal(series: Series, measured: list[int], size: int) -> str | None:
    """Return the reason why `size` cannot be forecast, or None if it can."""
    if series.no_speedup:
        return "its sizes cannot be compared"
    if size in measured:
        return "that was measured"
    if len(measured) < 2:
        return "one size shows no trend. Measure at least three"
    if not series.law.regular:
        return "the work follows no rule, so it is not known at other sizes"
    if size < measured[0]:
        return f"that is below the smallest size measured, {measured[0]:,}"
    if size > TOO_FAR * measured[-1]:
        return f"that is over {TOO_FAR} times the largest size measured, {measured[-1]:,}"
    return None


def _forecast(series: Series, size: int) -> Forecast:
    base, points = series.baseline, series.curve
    costs = [(point.world_size, 1 / point.efficiency) for point in points]
    inside = size < points[-1].world_size
    near = [p for p in points if p.world_size < size][-(1 if inside else 2) :]
    near += [p for p in points if p.world_size > size][:1]
    noise = max((point.time_std_s or 0) / point.time_s for point in near)
    noise = min(noise, 1)
    if inside:
        estimate = interpolate(costs, size, noise)
    else:
        model = find_step_model(points)
        estimate = extrapolate(
            costs, size, noise, model=model, gpus_per_worker=_gpus_per_worker(series)
        )
    more_workers = size / base.world_size
    ideal_s = base.time_s if series.law.scaling == "weak" else base.time_s / more_workers
    trials = estimate.trials
    return Forecast(
        world_size=size,
        time_s=ideal_s * estimate.cost,
        low_s=ideal_s * estimate.low,
        high_s=ideal_s * estimate.high,
        ideal_time_s=ideal_s,
        speedup=more_workers / estimate.cost,
        interpolated=inside,
        backtest_error=fmean(abs(trial.error) for trial in trials) if trials else None,
        backtested_sizes=tuple(trial.size for trial in trials),
        method=estimate.method,
        discounted_sizes=estimate.discounted,
        ends_abruptly=estimate.ends_abruptly,
    )


def _gpus_per_worker(series: Series) -> float:
    """Return the GPUs of one worker. A worker whose GPUs are not known counts as one."""
    last = series.points[-1]
    return (last.gpu_hours or last.worker_hours) / last.worker_hours


def _forecast_warnings(series: Series, forecasts: list[Forecast]) -> Iterator[str]:
    if lone := sorted({size for forecast in forecasts for size in forecast.discounted_sizes}):
        yield (
            f"the forecast leaves out the time on {_sizes(series, lone)}, which is far too "
            "slow beside the neighbouring sizes. Repeat that measurement."
        )
    if beyond := [forecast for forecast in forecasts if not forecast.interpolated]:
        yield from _evidence_warnings(series, beyond)
        yield from _size_warnings(series, beyond)


def _evidence_warnings(series: Series, beyond: list[Forecast]) -> Iterator[str]:
    """Yield warnings about the measured sizes, which all forecasts beyond them share."""
    first = beyond[0]
    if first.backtest_error is None:
        yield "the forecast rests on only two sizes, too few for a back-test. Add a third."
    elif first.backtest_error > POOR_BACKTEST:
        yield (
            f"the curve is irregular: its back-test missed by {percent(first.backtest_error, 0)} "
            "%, so the forecast is uncertain."
        )
    if first.ends_abruptly:
        largest = series.points[-1].world_size
        yield (
            f"the time on {series.size_words(largest)} is far worse than the smaller "
            "sizes foretold. The forecast takes that for a real limit, and its interval allows for "
            "bad luck. Repeat that measurement to tell which it is."
        )


def _size_warnings(series: Series, beyond: list[Forecast]) -> Iterator[str]:
    """Yield warnings about the sizes that are forecast."""
    largest, sizes = series.points[-1].world_size, [forecast.world_size for forecast in beyond]
    if far := [size for size in sizes if size > FAR * largest]:
        yield (
            f"the forecast for {_sizes(series, far)} is far beyond the {largest:,} measured "
            f"(over {FAR} times), and even its interval is a guess. Measure a size nearer to it."
        )
    model = find_step_model(series.curve)
    if model and (starved := [size for size in sizes if not model.can_run(size)]):
        yield (
            f"on {_sizes(series, starved)} this layout has more replicas than its global batch "
            "has samples. That takes a larger batch or another layout, which the forecast does not "
            "allow for."
        )
    if max(sizes) * _gpus_per_worker(series) > MANY_GPUS:
        yield (
            f"beyond {MANY_GPUS} GPUs, a larger run is sometimes slower than a smaller one, even "
            "many times slower. Nothing foretells that, and the interval does not cover it. Try a "
            "short job at the larger size first."
        )


def _sizes(series: Series, sizes: list[int]) -> str:
    if len(sizes) == 1:
        return series.size_words(sizes[0])
    return f"{listing(f'{size:,}' for size in sizes)} {series.size_noun}s"
