"""Launch the jobs that a study still lacks."""

from __future__ import annotations

import hashlib
import json
import os
import shlex
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from scalability_profiling.errors import ScalabilityError
from scalability_profiling.shared import processes
from scalability_profiling.shared.masking import known_secrets, mask_words
from scalability_profiling.shared.store.uri import resolve_tracking_uri
from scalability_profiling.shared.wording import counted
from scalability_report.launch import attempts, local, recipes, sbatch, slurm
from scalability_report.launch.attempts import Attempt
from scalability_report.launch.commands import rank_script
from scalability_report.launch.estimate import expected_times_s, span
from scalability_report.launch.hiding import Hider
from scalability_report.launch.outcomes import JobOutcome, Survey
from scalability_report.launch.results import ORDER_FILE, ReportOrder
from scalability_report.launch.selection import Selection, describe_search, select_jobs
from scalability_report.launch.spec import PlannedJob, Spec
from scalability_report.render.ownership import check_replaceable, is_ours

#: The pause between two squeue calls grows by 1 s for each `_POLL_GROWTH_S`, up to a limit.
_POLL_GROWTH_S, _MAX_POLL_S = 30.0, 30.0
#: Later jobs must match the jobs in these states.
_BINDING = ("done", "active", "stuck")
_REPORT_SCRIPT, _REPORT_RECEIPT = "report.sbatch", "report.slurm-id"


class Runner:
    """Runs a study's missing jobs here or submits them to SLURM, and tracks their outcomes.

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
        self._files = recipes.watched_files(spec, self._planned)
        #: The jobs that this command has launched. It does not try them again.
        self._launched: set[str] = set()
        place = hashlib.sha256(os.fsencode(spec.folder)).hexdigest()[:10]
        self._report_name = f"scalability-report-{place}"

    @property
    def jobs(self) -> list[PlannedJob]:
        return self.selection.jobs

    def fill_in(self, order: ReportOrder) -> ReportOrder:
        """Return the order for a report of the jobs that the study consists of now."""
        limit = self.selection.limit
        notes = [describe_search(self._planned, limit)] if limit and self.spec.budget != 1 else []
        return replace(order, jobs=[job.name for job in self.jobs], notes=notes)

    def check_launcher(self) -> None:
        if self.spec.launcher == "slurm":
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
        return [job for job in self.having("new", "failed") if job.name not in passed]

    def having(self, *states: str) -> list[PlannedJob]:
        """Return the jobs that were in one of these states when they were last looked at."""
        return [job for job in self.jobs if self.outcomes[job.name].state in states]

    def missing(self) -> list[PlannedJob]:
        """Return the jobs to launch. Raises InputError if they would not match the earlier ones."""
        self.refresh()
        if not self._accept_changes:
            # Sizes that are not asked for this time count too: a later call may ask for all.
            names = {strategy.name for strategy in self.spec.strategies}
            known = [*self.outcomes.values(), *self._other_jobs()]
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
            f"{self._too_large()}{len(self.having('active', 'stuck'))} under way, "
            f"{len(missing)} to launch."
        )
        return missing

    def preview(self) -> Iterator[str]:
        """Yield the launch commands and scripts of the missing jobs, without storing anything."""
        spec, missing = self.spec, self.missing()
        for job in missing:
            attempt, files, secrets = self._draft(job)
            launch = (
                ["sbatch", str(attempt.batch_script)]
                if spec.launcher == "slurm"
                else local.launch_command(spec, job, attempt, secrets)
            )
            yield f"### {job.label}\n{shlex.join(mask_words(launch, known_secrets()))}\n"
            del files[attempt.facts_file]
            yield from (f"# {path}\n{text}" for path, text in files.items())
        if missing and spec.launcher == "slurm":
            script = sbatch.report_script(spec, self._report_name, ["JOB_IDS"])
            yield f"### The report, after the other jobs\n{Hider().script(script)}"

    def run_here(self, lock: int) -> Iterator[tuple[PlannedJob, JobOutcome]]:
        """Run the missing jobs one after the other, and yield each with its outcome."""
        missing = self.missing()
        if active := self.having("active"):  # Two jobs at once would slow each other.
            reason = self.outcomes[active[0].name].reason
            raise ScalabilityError(f"The job {active[0].name} {reason}. Let it end first.")
        coming = self._planned if self.spec.budget else missing
        if missing and (caution := local.crowding(self.spec, max(job.workers for job in coming))):
            self._tell(f"Warning: {caution}")
        while missing := self.waiting():
            job, launched = missing[0], len(self._launched)
            count = len(missing) + self._tries_to_come()
            left_s = expected_times_s(missing, self.jobs, self.outcomes)
            left = f" (about {span(fmean(left_s) * count)} left)" if left_s else ""
            place = f"[{launched + 1}/{launched + count}]"
            self._tell(f"{place} {job.label} of {self.spec.repeats}{left}")
            attempt, secrets = self._claim(job)
            local.run_job(self.spec, job, attempt, lock, secrets)
            self.outcomes |= self._survey.look([job.name])
            self._select()
            yield job, self.outcomes[job.name]

    def submit(self, lock: int, order: ReportOrder) -> None:
        """Queue the missing jobs, and one that writes the report after them."""
        slurm.read_queue()  # If SLURM is down, say so once.
        missing = self.missing()
        if missing or self.having("active"):
            self._check_report_job_files()
            self.fill_in(order).save(self.spec.folder)
        if missing and self.spec.slurm.layout(1) is None:
            self._tell("Without --gpus-per-node, the study asks for no GPUs.")
        for index, job in enumerate(missing, start=1):
            attempt, secrets = self._claim(job)
            options = sbatch.job_options(self.spec, job, attempt, attempt.facts["name"])
            refusal = slurm.submit(
                attempt.batch_script, options, attempt.receipt_file, lock, secrets
            )
            if refusal:
                attempts.write_whole(attempt.refusal_file, refusal)
            news = refusal or f"SLURM job {attempt.slurm_id()}"
            self._tell(f"[{index}/{len(missing)}] {job.label} of {self.spec.repeats}: {news}")
        queue = slurm.read_queue()
        self.refresh(queue)
        waited_for = [outcome.queued.id for outcome in self.outcomes.values() if outcome.queued]
        if waited_for and (missing or not self._report_jobs(queue)):
            slurm.cancel_if_pending(self._report_jobs(queue))
            self._submit_report(waited_for, lock)

    def wait(self) -> None:
        """Wait until no job is under way and the report job has ended.

        A report job that is still pending is cancelled, unless other jobs in the folder need it.
        """
        began, shown = time.monotonic(), ""
        while True:
            try:
                queue = slurm.read_queue()
            except slurm.QueueError as error:
                status = f"Still waiting: {error}"
            else:
                self.refresh(queue)
                status = self._status()
                if not self.having("active"):
                    # The report job is then another command's, with more sizes.
                    wanted = any(one.state == "active" for one in self._other_jobs(queue))
                    if wanted or not self._report_jobs(queue):
                        return
                    slurm.cancel_if_pending(self._report_jobs(queue))
            if status != shown:
                self._tell(shown := status)
            # Quick at first, for short jobs, and then light on the controller.
            time.sleep(min(1 + (time.monotonic() - began) / _POLL_GROWTH_S, _MAX_POLL_S))

    def _tries_to_come(self) -> int:
        """Return how many more layouts a search will choose."""
        return max((self.selection.limit or 0) - sum(job.repeat == 1 for job in self.jobs), 0)

    def _too_large(self) -> str:
        count = len(self.having("out_of_memory"))
        return f"{count} out of memory, " if count else ""

    def _status(self) -> str:
        active = self.having("active")
        entries = [self.outcomes[job.name].queued for job in active]
        pending = [entry for entry in entries if entry and entry.state == "PENDING"]
        reasons = ", ".join(sorted({entry.reason for entry in pending} - {"None"}))
        status = (
            f"{len(self.having('done'))} of {len(self.jobs)} done, {self._too_large()}"
            f"{len(self.having('failed', 'stuck'))} failed, {len(active) - len(pending)} running, "
            f"{len(pending)} queued{f' ({reasons})' if reasons else ''}."
        )
        if left_s := expected_times_s(active, self.jobs, self.outcomes):
            status += f" About {span(sum(left_s))} of jobs left, without the wait in the queue."
        return status

    def _other_jobs(self, queue: list[slurm.QueuedJob] | None = None) -> list[JobOutcome]:
        """Return the outcomes of jobs in the study's folder that this command did not ask for."""
        names = {path.name for path in self.spec.folder.glob("jobs/*")} - self.outcomes.keys()
        return list(self._survey.look(sorted(names), queue).values())

    def _report_jobs(self, queue: list[slurm.QueuedJob]) -> list[slurm.QueuedJob]:
        return [entry for entry in queue if entry.name == self._report_name and entry.is_active]

    def _check_report_job_files(self) -> None:
        names = [ORDER_FILE, _REPORT_SCRIPT]
        # SLURM writes these two, so only our script beside them shows that they are ours.
        if not is_ours(self.spec.folder / _REPORT_SCRIPT):
            names += [_REPORT_RECEIPT, sbatch.REPORT_LOG]
        check_replaceable(self.spec.folder, names)

    def _submit_report(self, after: list[str], lock: int) -> None:
        spec, name = self.spec, self._report_name
        script, hider = spec.folder / _REPORT_SCRIPT, Hider()
        attempts.write_whole(script, hider.script(sbatch.report_script(spec, name, after)))
        options = sbatch.report_options(spec, name, after)
        # In a variable, so that no file holds its credentials.
        store = {"MLFLOW_TRACKING_URI": resolve_tracking_uri(spec.tracking_uri)}
        receipt = spec.folder / _REPORT_RECEIPT
        if refusal := slurm.submit(script, options, receipt, lock, store | hider.variables):
            self._tell(
                f"Warning: the job that writes the report was refused ({refusal}). Set "
                "slurm.report_options, or run this again with --report-only when the jobs are done."
            )

    def _claim(self, job: PlannedJob) -> tuple[Attempt, dict[str, str]]:
        attempt, files, secrets = self._draft(job)
        attempts.claim(attempt, files)
        self._launched.add(job.name)
        return attempt, secrets

    def _draft(self, job: PlannedJob) -> tuple[Attempt, dict[Path, str], dict[str, str]]:
        """Return the next attempt, its files, and the variables that hold the files' secrets."""
        spec, folder = self.spec, attempts.job_folder(self.spec.folder, job.name)
        # After the attempt that we judged: if another command has come between, the claim fails.
        attempt = attempts.following(folder, self.outcomes[job.name].attempt)
        name = f"{job.name}-{uuid.uuid4().hex[:8]}"
        layout = spec.slurm.layout(job.workers) if spec.launcher == "slurm" else None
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
            "timeout_s": spec.timeout_s,
            "recipe": recipes.recipe(spec, job.strategy),
            "files": self._files[job.name],
            "accept_changes": self._accept_changes,
            "owner": processes.identify(os.getpid()),
        }
        files = {attempt.facts_file: json.dumps(facts, indent=1)}
        hider = Hider()
        if spec.launcher == "slurm":
            files[attempt.batch_script] = hider.script(sbatch.job_script(spec, job, attempt, name))
        files[attempt.rank_script] = rank_script(spec, job, attempt, name, hider)
        return attempt, files, hider.variables
