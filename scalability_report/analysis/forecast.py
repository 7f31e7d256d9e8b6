"""The time of a series at sizes that were not run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from scalability_profiling.shared.wording import counted, listing, percent
from scalability_report.analysis.extrapolation import backtest, extrapolate, interpolate
from scalability_report.analysis.scaling import Series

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
        f"no forecast for {_workers(some)}: {reason}."
        for reason, some in refused.items()
        if wanted is not None
    ]
    return tuple(forecasts), warnings + _forecast_warnings(measured, forecasts)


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
    estimate = (interpolate if inside else extrapolate)(costs, size, min(noise, 1))
    more_workers = size / base.world_size
    ideal_s = base.time_s if series.law.scaling == "weak" else base.time_s / more_workers
    trials = [] if inside else backtest(costs)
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
    )


def _forecast_warnings(measured: list[int], forecasts: list[Forecast]) -> list[str]:
    beyond = [forecast for forecast in forecasts if not forecast.interpolated]
    if not beyond:
        return []
    doubts = []
    if len(measured) <= 2:
        doubts.append("the forecast rests on only two sizes, too few for a back-test. Add a third.")
    if far := [f.world_size for f in beyond if f.world_size > FAR * measured[-1]]:
        doubts.append(
            f"the forecast for {_workers(far)} is far beyond the {measured[-1]:,} measured (over "
            f"{FAR} times), and even its interval is a guess. Measure a size nearer to it."
        )
    if (error := beyond[0].backtest_error or 0) > POOR_BACKTEST:
        doubts.append(
            f"the curve is irregular: its back-test missed by {percent(error, 0)} %, so the "
            "forecast is uncertain."
        )
    return doubts


def _workers(sizes: list[int]) -> str:
    if len(sizes) == 1:
        return counted(sizes[0], "worker")
    return f"{listing(f'{size:,}' for size in sizes)} workers"
