"""Run every check that this node's devices allow."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from scalability_profiling.errors import InputError, ScalabilityError
from scalability_report.diagnosis import diagnose
from scalability_report.verification import checks, timings
from scalability_report.verification.processes import run_ranks
from scalability_report.verification.verdicts import Check, Verification

#: With fewer GPUs than this, the checks of communication run on this many CPU ranks.
LEAST_RANKS = 2


def verify_node(on_progress: Callable[[str], None] = lambda message: None) -> Verification:
    """Run the workloads on one rank and then on several, and judge the recorder's figures.

    It leaves no file or process behind.

    Args:
        on_progress: Called with a sentence before each of the two launches.

    Raises:
        ScalabilityError: If not even one rank can run, as without torch, or nothing was recorded.
    """
    with tempfile.TemporaryDirectory(prefix="scalability-verify-") as temporary:
        folder = Path(temporary).resolve()
        try:
            on_progress("Running known workloads on one rank.")
            solo = _run_solo(folder / timings.SOLO)
            found = judge_solo(folder / timings.SOLO, solo)
            on_gpus, world_size = solo.gpus >= LEAST_RANKS, max(solo.gpus, LEAST_RANKS)
            ran_on = f"{world_size} GPUs" if on_gpus else f"{world_size} CPU ranks"
            on_progress(f"Running known workloads on {ran_on}.")
            group = check_group(folder, world_size, on_gpus=on_gpus)
        except InputError as error:  # The spools are ours, so this is no fault of the user's input.
            raise ScalabilityError(
                f"The recorder left no usable recording of a workload in {folder.parent}. Point "
                "TMPDIR at a folder with free space, and try again."
            ) from error
    return Verification([*found, *(replace(check, ran_on=ran_on) for check in group)], solo.gpus)


def judge_solo(folder: Path, solo: timings.SoloTimings) -> list[Check]:
    """Compare one rank's own timings with the recordings in its launch's folder."""
    recording = checks.read_recording(folder / timings.STEADY)
    timed = [
        checks.check_step_time(solo.steady, recording),
        checks.check_compute_time(solo.steady, recording),
        checks.check_overhead(solo.overhead, on_gpu=solo.gpus > 0),
    ]
    energy = checks.check_energy(solo.steady, recording)
    return [*(replace(check, ran_on=solo.device_name) for check in timed), energy]


def check_group(parent: Path, world_size: int, *, on_gpus: bool) -> list[Check]:
    """Run the workloads that communicate. If they cannot run, their checks fail with the cause."""
    launch = timings.GPU_GROUP if on_gpus else timings.CPU_GROUP
    try:
        ranks = run_ranks(launch, world_size, parent / launch, timings.GroupTimings)
    except ScalabilityError as error:
        names = ["compute_share", "bandwidth", *_slow_rank_jobs(on_gpus)]
        return [Check(name, "fail", reason=f"the workload failed: {error}") for name in names]
    return judge_group(parent / launch, ranks, on_gpus=on_gpus)


def judge_group(folder: Path, ranks: list[timings.GroupTimings], *, on_gpus: bool) -> list[Check]:
    """Compare several ranks' own timings with the recordings in their launch's folder."""
    mixes = {job: [rank.jobs[job] for rank in ranks] for job in ranks[0].jobs}
    timed_job = timings.MIX_TIMED if on_gpus else timings.MIX
    recordings = {job: checks.read_recording(folder / job) for job in {timings.MIX, timed_job}}
    found = [
        checks.check_compute_share(mixes[timings.MIX], recordings[timings.MIX]),
        checks.check_bandwidth(mixes[timed_job], recordings[timed_job], on_gpus=on_gpus),
    ]
    for name, job in _slow_rank_jobs(on_gpus).items():
        named = [slow["rank"] for slow in diagnose(folder / job).to_dict()["slow_ranks"]]
        found.append(checks.check_slow_rank(name, mixes[job], named))
    return found


def _slow_rank_jobs(on_gpus: bool) -> dict[str, str]:
    """Return the job that each check of a slow rank reads, by the name of the check."""
    if on_gpus:
        return {"slow_rank": timings.SLOW, "slow_rank_timed": timings.SLOW_TIMED}
    return {"slow_rank": timings.SLOW}


def _run_solo(folder: Path) -> timings.SoloTimings:
    """Run the workloads of one rank. They also tell how many GPUs torch sees."""
    try:
        return run_ranks(timings.SOLO, 1, folder, timings.SoloTimings)[0]
    except ScalabilityError as error:
        raise ScalabilityError(
            f"Nothing could be verified: {error}. The checks need PyTorch in this environment and "
            "a device that is free. Run `scalability doctor` to see what this node lacks."
        ) from None
