"""Prove the recorder on this node, against workloads whose figures are measured without it.

The workloads run in child processes (`processes`, `rank`, `workloads`), and this process compares
their own `timings` with the recorder's figures (`checks`). It imports neither torch nor MLflow.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_report.diagnosis import diagnose
from scalability_report.verification import checks, timings
from scalability_report.verification.processes import run_ranks
from scalability_report.verification.verdicts import Check

__all__ = ["Check", "verify"]

#: With fewer GPUs than this, the checks of communication run on this many CPU ranks.
LEAST_RANKS = 2


def verify(on_progress: Callable[[str], None] = lambda message: None) -> list[Check]:
    """Run every check that this node allows. It leaves no file or process behind.

    Args:
        on_progress: Called with a sentence before each launch of workloads.

    Raises:
        ScalabilityError: If not even one rank can run, as without torch, or nothing was recorded.
    """
    with tempfile.TemporaryDirectory(prefix="scalability-verify-") as temporary:
        try:
            return _run_checks(Path(temporary).resolve(), on_progress)
        except InputError as error:  # The spools are ours, so this is no fault of the user's input.
            raise ScalabilityError(
                "The recorder left no usable recording of a workload. Point TMPDIR at a folder "
                "with free space, and try again."
            ) from error


def _run_checks(folder: Path, on_progress: Callable[[str], None]) -> list[Check]:
    """Run both launches in an empty folder, and compare their figures."""
    on_progress("Running known workloads on one rank.")
    solo = _run_solo(folder / timings.SOLO)
    steady = checks.read_recording(folder / timings.SOLO / timings.STEADY)
    found = [
        checks.check_step_time(solo.steady, steady),
        checks.check_compute_time(solo.steady, steady),
        checks.check_energy(solo.steady, steady),
        checks.check_overhead(solo.overhead),
    ]
    on_gpus = solo.gpus >= LEAST_RANKS
    world_size = max(solo.gpus, LEAST_RANKS)
    note = f"on {world_size} GPUs over NCCL" if on_gpus else f"on {world_size} CPU ranks"
    on_progress(f"Running known workloads {note}.")
    group = _check_group(folder / timings.GROUP, world_size, on_gpus=on_gpus)
    return [*found, *(replace(check, note=note) for check in group)]


def _run_solo(folder: Path) -> timings.SoloTimings:
    """Run the workloads of one rank. They also tell how many GPUs torch sees."""
    try:
        return run_ranks(timings.SOLO, 1, folder, timings.SoloTimings)[0]
    except ScalabilityError as error:
        raise ScalabilityError(
            f"Nothing could be verified: {error}. The checks need a working PyTorch and a free "
            "device. Install torch, or run `scalability doctor` to see what this node lacks."
        ) from None


def _check_group(folder: Path, world_size: int, *, on_gpus: bool) -> Iterator[Check]:
    """Run the workloads that communicate. If they cannot run, their checks fail with the cause."""
    bandwidth_jobs, slow_jobs = {"bandwidth": timings.MIX}, {"slow_rank": timings.SLOW}
    if on_gpus:
        bandwidth_jobs["bandwidth_timed"] = timings.MIX_TIMED
        slow_jobs["slow_rank_timed"] = timings.SLOW_TIMED
    try:
        ranks = run_ranks(timings.GROUP, world_size, folder, timings.GroupTimings)
    except ScalabilityError as error:
        for name in ("compute_share", *bandwidth_jobs, *slow_jobs):
            yield Check(name, "fail", reason=str(error))
        return
    mixes = {job: [rank.jobs[job] for rank in ranks] for job in ranks[0].jobs}
    recordings = {job: checks.read_recording(folder / job) for job in bandwidth_jobs.values()}
    yield checks.check_compute_share(mixes[timings.MIX], recordings[timings.MIX])
    for name, job in bandwidth_jobs.items():
        yield checks.check_bandwidth(name, mixes[job], recordings[job], on_gpus=on_gpus)
    for name, job in slow_jobs.items():
        named = [slow["rank"] for slow in diagnose(folder / job).to_dict()["slow_ranks"]]
        yield checks.check_slow_rank(name, mixes[job], named)
