"""itwinai's statistics, on the frames that `scalability_report.itwinai.data` gives.

They work on the rows that they are given. Only `reports` and `Study` leave out the warm-up and
keep batch sizes apart.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from scalability_profiling.errors import InputError
from scalability_profiling.shared.store.base import POINT
from scalability_profiling.shared.wording import listing
from scalability_report.sources.itwinai.layout import EPOCH_TIME, POWER, UTILIZATION
from scalability_report.sources.itwinai.operators import DeviceTime, device_time
from scalability_report.sources.itwinai.runs import probing_interval_s
from scalability_report.sources.itwinai.samples import integrate

__all__ = [
    "calculate_comp_and_comm_time",
    "calculate_comp_time",
    "calculate_epoch_statistics",
    "calculate_gpu_statistics",
    "check_contains_columns",
    "check_probing_interval_consistency",
    "get_computation_fraction_data",
    "get_computation_vs_other_data",
]

_POINT = ["strategy", "global_world_size"]
#: Timestamps are taken for milliseconds if their span is within this factor of what the probing
#: interval implies.
_MAX_SPAN_RATIO = 100


def check_contains_columns(df: pd.DataFrame, expected_columns: Iterable[str]) -> None:
    """Raise a ValueError that names the columns that `df` lacks."""
    if df is None:
        raise InputError("There is no frame: the reader gave None, since it found no data.")
    if missing := sorted(set(expected_columns) - set(df.columns)):
        raise InputError(
            f"Missing columns: {', '.join(missing)}. "
            f"The frame has {listing(df.columns, 30) or 'none'}."
        )


def check_probing_interval_consistency(gpu_data_df: pd.DataFrame) -> None:
    """Raise a ValueError if one strategy and size has several probing intervals."""
    check_contains_columns(gpu_data_df, [*_POINT, "probing_interval"])
    distinct = gpu_data_df[[*_POINT, "probing_interval"]].drop_duplicates()
    for (strategy, size), rows in _numeric(
        distinct, "global_world_size", "probing_interval"
    ).groupby(_POINT):
        if len(intervals := sorted(rows["probing_interval"].dropna().unique())) > 1:
            raise InputError(
                f"probing_interval differs for the strategy {strategy} at {size} GPUs "
                f"({listing(f'{interval:g}' for interval in intervals)}). Select runs with one "
                "interval, or use gpu_data_report, which goes by timestamps."
            )


def calculate_epoch_statistics(
    epoch_time_df: pd.DataFrame, expected_columns: Iterable[str]
) -> pd.DataFrame:
    """Return the mean epoch time of the given rows in seconds, for each strategy and size.

    The columns are `strategy, global_world_size, avg_epoch_time`.
    """
    check_contains_columns(epoch_time_df, [*expected_columns, *_POINT, "metric_name", "value"])
    if "probing_interval" in epoch_time_df:
        check_probing_interval_consistency(epoch_time_df)
    rows = epoch_time_df[epoch_time_df["metric_name"] == EPOCH_TIME]
    means = _numeric(rows, "global_world_size", "value").groupby(_POINT)["value"].mean()
    return means.rename("avg_epoch_time").reset_index()


def calculate_gpu_statistics(
    gpu_data_df: pd.DataFrame, expected_columns: Iterable[str]
) -> pd.DataFrame:
    """Return a frame of `strategy, global_world_size, total_energy_wh, utilization`.

    The energy is that of one whole job on all of its GPUs, as the mean over repeats: the
    rows' mean power, times `job_time_s` where the frame has it, else times the time sampled.
    """
    check_contains_columns(gpu_data_df, [*expected_columns, *_POINT, "metric_name", "value"])
    check_probing_interval_consistency(gpu_data_df)
    frame = _numeric(gpu_data_df, "global_world_size", "value").reset_index(drop=True)
    found = [
        (strategy, size, _mean_of_jobs(rows, POWER), _mean_of_jobs(rows, UTILIZATION))
        for (strategy, size), rows in frame.groupby(_POINT)
    ]
    return pd.DataFrame(found, columns=[*_POINT, "total_energy_wh", "utilization"])


def calculate_comp_and_comm_time(df: pd.DataFrame) -> tuple[float, float]:
    """Return seconds in ATen and autograd operators, and in NCCL operations and stream waits."""
    spent = _device_time(df)
    return spent.compute_s, spent.communication_s


def calculate_comp_time(df: pd.DataFrame) -> float:
    """Return the seconds spent in ATen and autograd operators."""
    return _device_time(df).compute_s


def get_computation_fraction_data(df: pd.DataFrame) -> pd.DataFrame:
    """Return computation as a fraction of computation plus communication.

    The columns are `strategy, num_gpus, computation_fraction`. There is a row for each strategy at
    each size, with NaN where nothing was measured.
    """
    return _fractions(df, "computation_fraction")


def get_computation_vs_other_data(df: pd.DataFrame) -> pd.DataFrame:
    """Return computation as a fraction of all profiled time.

    The frame is laid out like that of `get_computation_fraction_data`.
    """
    return _fractions(df, "computation_vs_other")


def _numeric(frame: pd.DataFrame, *columns: str) -> pd.DataFrame:
    frame = frame.copy()
    for column in columns:
        try:
            frame[column] = pd.to_numeric(frame[column])
        except (TypeError, ValueError) as error:
            raise InputError(f"The column {column} must hold numbers: {error}.") from None
    return frame


def _split(frame: pd.DataFrame, *columns: str) -> list[pd.DataFrame]:
    """Split a frame into groups, by those of `columns` that it has."""
    present = [column for column in columns if column in frame]
    return [rows for _, rows in frame.groupby(present, dropna=False)] if present else [frame]


def _mean_of_jobs(rows: pd.DataFrame, metric: str) -> float:
    """Return the mean over jobs of their utilisation in %, or for power, of their energy in Wh."""
    rows = rows[(rows["metric_name"] == metric) & rows["value"].notna()]
    values = []
    for job in _split(rows, "job_id") if len(rows) else []:
        streams = [one for gpu in _split(job, "global_rank", "gpu") for one in _repeats(gpu)]
        means, lengths_s = np.array([_mean_and_length(stream) for stream in streams]).T
        if metric == UTILIZATION:
            values.append(means.mean())
            continue
        # Samples start late, so they give the power, and the epochs give the time.
        known = job.iloc[0].dropna()
        joules = (means * known.get("job_time_s", lengths_s)).mean()
        values.append(joules * known.get("job_gpus", known["global_world_size"]) / 3600)
    return float(np.mean(values)) if values else np.nan


def _repeats(stream: pd.DataFrame) -> list[pd.DataFrame]:
    """Split one GPU's samples into jobs by their repeating index, if the frame has no `job_id`."""
    if "job_id" in stream or "sample_idx" not in stream:
        return [stream]
    stream = stream.sort_values("timestamp", kind="stable") if "timestamp" in stream else stream
    return [rows for _, rows in stream.groupby(stream.groupby("sample_idx").cumcount())]


def _mean_and_length(stream: pd.DataFrame) -> tuple[float, float]:
    """Return the time-weighted mean of one GPU's samples, and the seconds that they cover."""
    interval_s = probing_interval_s(stream["probing_interval"].iloc[0])
    history = np.zeros(len(stream), dtype=POINT)
    history["value"] = stream["value"]
    history["time_ms"] = np.arange(len(stream)) * interval_s * 1000
    if "timestamp" in stream:
        stamps: Any = stream["timestamp"]
        if pd.api.types.is_datetime64_any_dtype(stamps):
            stamps = (stamps - stamps.min()).dt.total_seconds() * 1000
        stamps = pd.to_numeric(stamps).to_numpy()
        if (
            1 / _MAX_SPAN_RATIO
            < np.ptp(stamps) / max(np.ptp(history["time_ms"]), 1)
            < _MAX_SPAN_RATIO
        ):
            history["time_ms"] = stamps
    (area,), (seconds,) = integrate(history, interval_s, np.array([[-np.inf, np.inf]]))
    return area / seconds if seconds else np.nan, seconds


def _device_time(df: pd.DataFrame) -> DeviceTime:
    check_contains_columns(df, ["name", "self_cuda_time_total"])
    tables = _split(_numeric(df, "self_cuda_time_total"), "job_id", "global_rank")
    rows = (zip(map(str, t["name"]), t["self_cuda_time_total"], strict=True) for t in tables)
    return sum(map(device_time, rows), DeviceTime())


def _fractions(df: pd.DataFrame, name: str) -> pd.DataFrame:
    check_contains_columns(df, ["strategy", "num_gpus", "name", "self_cuda_time_total"])
    frame = _numeric(df, "num_gpus").dropna(subset=["strategy", "num_gpus"])
    means = {}
    for point, rows in frame.groupby(["strategy", "num_gpus"]):
        fractions = [getattr(_device_time(job), name) for job in _split(rows, "job_id")]
        means[point] = pd.Series(fractions, dtype=float).mean()
    found = [
        (strategy, int(size), means.get((strategy, size), np.nan))
        for strategy in sorted(frame["strategy"].unique())
        for size in sorted(frame["num_gpus"].unique())
    ]
    return pd.DataFrame(found, columns=["strategy", "num_gpus", "computation_fraction"])
