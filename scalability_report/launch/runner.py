"""Launch the jobs that a study still lacks."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from scalability_profiling.errors import ScalabilityError
from scalability_profiling.shared import processes
from scalability_profiling.shared.masking import known_secrets, mask_words
from scalability_profiling.shared.wording import counted
from scalability_report.bundle import bundle_folder, python_script, write_bundle
from scalability_report.launch import attempts, local, recipes, sbatch, slurm
from scalability_report.launch.attempts import Attempt
from scalability_report.launch.commands import rank_script
from scalability_report.launch.cost import describe_cost
from scalability_report.launch.estimate import expected_times_s, span
from scalability_report.launch.hiding import Hider
from scalability_report.launch.outcomes import JobOutcome, Survey
from scalability_report.launch.results import ReportOrder
from scalability_report.launch.selection import Selection, describe_search, select_jobs
from scalability_report.launch.spec import STABLE_OPTION, PlannedJob, Spec

#: An allocation's last tenth is kept for ending a job and writing the report, within these bounds.
_RESERVE_SHARE, _LEAST_RESERVE_S, _MOST_RESERVE_S = 0.1, 20.0, 120.0
#: Later jobs must match the jobs in these states.
_BINDING = ("done", "active", "stuck")
_UNFINISHED = ("new", "failed")


class Runner:
    """Tracks the outcomes of a study's jobs, and prepares and runs those that are missing.

    Methods that launch take the descriptor of the study's lock, which the caller holds.
    """

    def __init__(
        self,
        spec: Spec,
        tell: Callable[[str], None],
        *,
        accept_changes: bool = False,
        retry_failed: bool = False,
    ) -> None:
        self.spec = spec
        self._planned = spec.jobs()
        self.selection = Selection(self._planned)
        #: Of every planned job, also those that a search passes over.
        self.outcomes: dict[str, JobOutcome] = {}
        self._tell = tell
        self._accept_changes = accept_changes
        self._retry_failed = retry_failed
        self._survey = Survey(spec.folder)
        self._bundle = bundle_folder(spec.folder) if spec.python else None
        self._files = recipes.watched_files(spec, self._planned)
        #: The jobs that this command has launched. It does not try them again.
        self._launched: set[str] = set()

    @property
    def jobs(self) -> list[PlannedJob]:
        return self.selection.jobs

    def fill_in(self, order: ReportOrder) -> ReportOrder:
        """Return the order for a report of the jobs that the study consists of now."""
        limit = self.selection.limit
        notes = [describe_search(self._planned, limit)] if limit and self.spec.budget != 1 else []
        return replace(order, jobs=[job.name for job in self.jobs], notes=notes)

    def check_launcher(self) -> None:
        if self.spec.is_submitted:
            slurm.check_slurm()
        else:
            local.check_launcher(self.spec)

    def refresh(self, queue: list[slurm.QueuedJob] | None = None) -> None:
        """Read every job's outcome again."""
        self.outcomes = self._survey.look((job.name for job in self._planned), queue)
        for job, outcome in self.outcomes.items():
            # The change may be the user's remedy, such as a smaller batch.
            attempt = outcome.attempt if outcome.state == "out_of_memory" else None
            if (
                attempt
                and job not in self._launched
                and recipes.changes_since(self.spec, [attempt])
            ):
                self.outcomes[job] = JobOutcome("new", attempt, "has not been run since a change")
        self._select()

    def _select(self) -> None:
        """Choose the jobs, after working out which failures are worth another try."""
        ran = {job.setting for job in self._planned if self.outcomes[job.name].state == "done"}
        for job in self._planned:
            outcome = self.outcomes[job.name]
            if not (outcome.would_recur and outcome.attempt):
                continue
            # If a repeat of it ran, the failure was chance.
            may_pass = self._retry_failed or job.setting in ran
            if may_pass or recipes.changes_since(self.spec, [outcome.attempt]):
                self.outcomes[job.name] = replace(outcome, would_recur=False)
        self.selection = select_jobs(self.spec, self._planned, self.outcomes)

    def futile(self) -> list[PlannedJob]:
        """Return the failed jobs that are not launched again, since they would fail alike."""
        return [job for job in self.jobs if self.outcomes[job.name].would_recur]

    def waiting(self) -> list[PlannedJob]:
        """Return the missing jobs that this command has yet to launch, as far as they are known."""
        passed = self._launched | {job.name for job in self.futile()}
        return [job for job in self.having(*_UNFINISHED) if job.name not in passed]

    def having(self, *states: str) -> list[PlannedJob]:
        """Return the jobs that were in one of these states when they were last looked at."""
        return [job for job in self.jobs if self.outcomes[job.name].state in states]

    def missing(self) -> list[PlannedJob]:
        """Return the jobs to launch. Raises InputError if they would not match the earlier ones."""
        self.refresh()
        if not self._accept_changes:
            # Sizes that are not asked for this time count too: a later call may ask for all.
            names = {strategy.name for strategy in self.spec.strategies}
            known = [*self.outcomes.values(), *self.other_jobs()]
            kept = [one.attempt for one in known if one.attempt and one.state in _BINDING]
            recipes.check_unchanged(self.spec, (a for a in kept if a.facts["strategy"] in names))
        missing = self.waiting()
        if not self._launched:
            for remark in (remark for one in self.spec.strategies for remark in one.remarks):
                self._tell(remark)
            if limit := self.selection.limit:
                self._tell(describe_search(self._planned, limit))
                self._tell("Each result decides what it tries next. So far:")
        futile = f"{len(self.futile())} that would fail again, " if self.futile() else ""
        self._tell(
            f"{counted(len(self.jobs), 'job')}: {len(self.having('done'))} done, {futile}"
            f"{self.out_of_memory_words()}{len(self.having('active', 'stuck'))} under way, "
            f"{len(missing)} to launch."
        )
        return missing

    def preview(self) -> Iterator[str]:
        """Yield the launch commands and scripts of the missing jobs, without storing anything."""
        spec, missing = self.spec, self.missing()
        if missing and spec.launcher == "mpiexec" and not spec.allocation:
            self._tell("No hosts are known here. In a PBS job, each command also gets a host file.")
        for job in missing:
            attempt, files, secrets = self._draft(job)
            launch = (
                ["sbatch", str(attempt.batch_script)]
                if attempt.batch_script in files
                else local.launch_command(spec, job, attempt, secrets)
            )
            yield f"### {job.label}\n{shlex.join(mask_words(launch, known_secrets()))}\n"
            del files[attempt.facts_file]
            yield from (f"# {path}\n{text}" for path, text in files.items())

    def most_cost(self) -> str:
        """Return a sentence on the most that the missing jobs can cost."""
        if not self.spec.budget:
            return describe_cost(self.spec, self.waiting(), len(self.waiting()))
        # A search may choose any layout that it has not run, and repeats them all.
        open_jobs = [job for job in self._planned if self.outcomes[job.name].state in _UNFINISHED]
        most = (self.selection.limit or 0) * self.spec.repeats - len(self.having("done"))
        return describe_cost(self.spec, open_jobs, most)

    def run_here(self, lock: int) -> Iterator[tuple[PlannedJob, JobOutcome]]:
        """Run the missing jobs one after the other, and yield each with its outcome."""
        missing = self.missing()
        if active := self.having("active"):  # Two jobs at once would slow each other.
            reason = self.outcomes[active[0].name].reason
            raise ScalabilityError(f"The job {active[0].name} {reason}. Let it end first.")
        coming = self._planned if self.spec.budget else missing
        if missing and (caution := local.crowding(self.spec, max(job.workers for job in coming))):
            self._tell(f"Warning: {caution}")
        deadline = self._enter_allocation() if missing else None
        while missing := self.waiting():
            job, launched = missing[0], len(self._launched)
            most_s = deadline and deadline - time.time()
            needed_s = expected_times_s([job], self.jobs, self.outcomes) if launched else []
            if most_s is not None and most_s <= sum(needed_s):
                self._tell(f"The allocation has no time left for {counted(len(missing), 'job')}.")
                return
            count = len(missing) + self._tries_to_come()
            left_s = expected_times_s(missing, self.jobs, self.outcomes)
            left = f" (about {span(fmean(left_s) * count)} left)" if left_s else ""
            place = f"[{launched + 1}/{launched + count}]"
            self._tell(f"{place} {job.label} of {self.spec.repeats}{left}")
            attempt, secrets = self.claim(job)
            local.run_job(self.spec, job, attempt, lock, secrets, most_s)
            self.outcomes |= self._survey.look([job.name])
            self._select()
            yield job, self.outcomes[job.name]
            if attempt.rejection_file.exists():
                return  # The jobs after it would be spoilt in the same way.

    def _enter_allocation(self) -> float | None:
        """Say where the jobs run, and return the time by which they must end, if there is one."""
        allocation = self.spec.allocation
        if allocation is None:
            return None
        left_s = allocation.time_left_s
        if self.spec.launcher == "slurm" and (end_s := slurm.allocation_end_s()):
            left_s = end_s - time.time()
        per_node = self.spec.slurm.most_per_node or 1
        self._tell(
            f"The jobs run in this allocation of {counted(allocation.nodes, 'node')}, with up to "
            f"{counted(per_node, 'worker')} on each. "
            + (f"It ends in {span(left_s)}." if left_s else "Its time limit is not known.")
        )
        if allocation.is_spread:
            self._tell(
                "SLURM does not state a node's GPUs here, so the largest size is spread over all "
                "nodes. To fill each node first, add --gpus-per-node or --workers-per-node."
            )
        if left_s is None:
            return None
        reserve_s = min(max(_RESERVE_SHARE * left_s, _LEAST_RESERVE_S), _MOST_RESERVE_S)
        return time.time() + left_s - reserve_s

    def _tries_to_come(self) -> int:
        """Return how many more layouts a search will choose."""
        return max((self.selection.limit or 0) - sum(job.repeat == 1 for job in self.jobs), 0)

    def out_of_memory_words(self) -> str:
        """Return the count of jobs that ran out of memory, as part of a list, if there are any."""
        count = len(self.having("out_of_memory"))
        return f"{count} out of memory, " if count else ""

    def other_jobs(self, queue: list[slurm.QueuedJob] | None = None) -> list[JobOutcome]:
        """Return the outcomes of jobs in the study's folder that this command did not ask for."""
        names = {path.name for path in self.spec.folder.glob("jobs/*")} - self.outcomes.keys()
        return list(self._survey.look(sorted(names), queue).values())

    def claim(self, job: PlannedJob) -> tuple[Attempt, dict[str, str]]:
        """Create the job's next attempt. Returns it, and the variables that hold its secrets."""
        attempt, files, secrets = self._draft(job)
        if self._bundle and not self._bundle.exists():
            write_bundle(self._bundle)
        attempts.claim(attempt, files)
        self._launched.add(job.name)
        return attempt, secrets

    def withdraw(self, job: PlannedJob, attempt: Attempt) -> None:
        """Undo `claim` for a job that could not be launched yet."""
        shutil.rmtree(attempt.folder)
        self._launched.discard(job.name)

    def _draft(self, job: PlannedJob) -> tuple[Attempt, dict[Path, str], dict[str, str]]:
        """Return the next attempt, its files, and the variables that hold the files' secrets."""
        spec, folder = self.spec, attempts.job_folder(self.spec.folder, job.name)
        # After the attempt that we judged: if another command has come between, the claim fails.
        attempt = attempts.following(folder, self.outcomes[job.name].attempt)
        name = f"{job.name}-{uuid.uuid4().hex[:8]}"
        layout = spec.slurm.layout(job.workers) if spec.launcher in ("slurm", "mpiexec") else None
        facts = {
            "name": name,
            "strategy": job.strategy.name,
            "series": job.series,
            "axes": job.combination.axes,
            "layout": job.combination.layout,
            "workers": job.workers,
            "per_node": layout and layout[1],
            "launcher": spec.launcher,
            "directory": str(spec.directory),
            "until_stable": any(word.startswith(STABLE_OPTION) for word in job.strategy.recording),
            "timeout_s": spec.timeout_s,
            "recipe": recipes.recipe(spec, job.strategy),
            "files": self._files[job.name],
            "accept_changes": self._accept_changes,
            "owner": processes.identify(os.getpid()),
        }
        files = {attempt.facts_file: json.dumps(facts, indent=1)}
        hider = Hider()
        if spec.is_submitted and not spec.one_allocation:
            files[attempt.batch_script] = hider.script(sbatch.job_script(spec, job, attempt, name))
        elif spec.launcher == "slurm":
            files[attempt.step_script] = hider.script(sbatch.step_script(spec, job, attempt))
        elif spec.allocation:
            files[attempt.host_file] = local.host_file(spec, job)
        if self._bundle:
            files[attempt.python_script] = python_script(hider.quote(spec.python), self._bundle)
        files[attempt.rank_script] = rank_script(spec, job, attempt, name, hider)
        return attempt, files, hider.variables
