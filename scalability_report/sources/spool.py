"""Read a study straight from a spool, without MLflow."""

from __future__ import annotations

import contextlib
from pathlib import Path

from scalability_profiling.errors import DamagedRunError, InputError
from scalability_profiling.shared.error_text import describe_error
from scalability_profiling.shared.job.info import RankInfo
from scalability_profiling.shared.spool.reader import JobReader, find_jobs, read_header
from scalability_profiling.shared.wording import suggest
from scalability_report.model import Exclusion, Records, Run, assemble
from scalability_report.sources.attempts import JobAttempt, join_attempts
from scalability_report.sources.recorded import read_attempt
from scalability_report.sources.selection import RunNames, select_runs


def read_spool(spool: Path, experiment: str | None, run_names: RunNames) -> Records:
    """Read one experiment's jobs from a spool. It must be named if the spool holds several."""
    headers: dict[Path, RankInfo] = {}
    damaged: list[Run | Exclusion] = []
    for folder in find_jobs(spool):
        try:
            headers[folder] = read_header(folder)
        except (DamagedRunError, OSError) as error:
            damaged.append(Exclusion(folder.name, describe_error(error), folder.name))
    experiments = sorted({header.experiment for header in headers.values()})
    if experiment is None and len(experiments) > 1:
        raise InputError(
            f"{spool} holds several experiments, so name one with --experiment. "
            + suggest("\0", experiments, "experiments")  # No name is close, so it lists them.
        )
    if experiment is not None and experiments and experiment not in experiments:
        offer = suggest(experiment, experiments, "experiments")
        raise InputError(f"There is no experiment named “{experiment}” in {spool}. {offer}")
    title = experiment or (experiments[0] if experiments else spool.name)
    jobs = [(folder, header) for folder, header in headers.items() if header.experiment == title]
    jobs.sort(key=lambda job: job[1].started_ms)
    found = [
        _read_job(folder, header)
        for folder, header in select_runs(
            jobs, run_names, lambda job: (job[1].run_name, job[1].job_id)
        )
    ]
    return assemble(title, "a spool", join_attempts(found) + ([] if run_names else damaged))


def experiments_in(spool: Path) -> set[str]:
    """Return the experiments of a spool's jobs, but for those whose header cannot be read."""
    names = set()
    for folder in find_jobs(spool):
        with contextlib.suppress(DamagedRunError, OSError):
            names.add(read_header(folder).experiment)
    return names


def _read_job(folder: Path, header: RankInfo) -> JobAttempt | Exclusion:
    found = read_attempt(JobReader(folder).read, header.run_name, header.job_id)
    return found if isinstance(found, JobAttempt) else found.at(header.strategy, header.world_size)
