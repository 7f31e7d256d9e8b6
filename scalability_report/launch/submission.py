"""Submit a study to SLURM, as a job for each size or as one allocation, and wait for it."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterator, Sequence

from scalability_profiling.errors import ScalabilityError
from scalability_profiling.shared.store.uri import resolve_tracking_uri
from scalability_profiling.shared.wording import counted
from scalability_report.launch import attempts, sbatch, slurm
from scalability_report.launch.attempts import Attempt
from scalability_report.launch.estimate import expected_times_s, span
from scalability_report.launch.hiding import Hider
from scalability_report.launch.outcomes import JobOutcome
from scalability_report.launch.results import ORDER_FILE, ReportOrder
from scalability_report.launch.runner import Runner
from scalability_report.launch.spec import PlannedJob
from scalability_report.render.ownership import check_replaceable, is_ours

#: The pause between two squeue calls grows by 1 s for each `_POLL_GROWTH_S`, up to a limit.
_POLL_GROWTH_S, _MAX_POLL_S = 30.0, 30.0
_REPORT_SCRIPT, _REPORT_RECEIPT = "report.sbatch", "report.slurm-id"
_ALLOCATIONS = "allocations"


class Submitter:
    """Queues a runner's missing jobs. `submit` takes the descriptor of the study's lock.

    `arguments` are those of `scalability study`, which one allocation is to run again.
    """

    def __init__(
        self, runner: Runner, tell: Callable[[str], None], arguments: Sequence[str]
    ) -> None:
        self._runner, self._spec = runner, runner.spec
        self._tell, self._arguments = tell, arguments
        place = hashlib.sha256(os.fsencode(runner.spec.folder)).hexdigest()[:10]
        self._report_name = f"scalability-report-{place}"
        self._allocation_name = f"scalability-study-{place}"
        #: The user's jobs in the queue when it took no more. None if it has taken all so far.
        self._full_at: int | None = None
        self._allocation: slurm.QueuedJob | None = None

    @property
    def is_held_back(self) -> bool:
        """Whether some jobs wait for a place in the queue."""
        return self._full_at is not None

    @property
    def is_under_way(self) -> bool:
        return bool(self._allocation or self._runner.having("active") or self.is_held_back)

    def preview(self) -> Iterator[str]:
        """Yield the script of the job that is submitted besides the training jobs."""
        if self._spec.one_allocation:
            attempt = self._next_allocation()
            script = self._allocation_script(attempt, Hider())
            yield f"### One allocation\nsbatch {shlex.quote(str(attempt.batch_script))}\n\n{script}"
        else:
            script = sbatch.report_script(self._spec, self._report_name, ["JOB_IDS"])
            yield f"### The report, after the other jobs\n{Hider().script(script)}"

    def submit(self, lock: int, order: ReportOrder) -> None:
        """Queue the missing jobs, as far as the queue takes them, and see to the report."""
        runner, queue = self._runner, slurm.read_queue()  # If SLURM is down, say so once.
        missing, self._full_at = runner.missing(), None
        if missing or runner.having("active"):
            self._check_report_job_files()
            runner.fill_in(order).save(self._spec.folder)
        if self._note_allocation(queue) or (missing and self._spec.one_allocation):
            if not self._allocation:
                self._submit_allocation(lock)
            return
        if missing:
            if not sbatch.asks_for_gpus(self._spec):
                self._tell("Without --gpus-per-node, the study asks for no GPUs.")
            slurm.cancel_if_pending(self._report_jobs(queue))  # It would come too early.
        for index, job in enumerate(missing, start=1):
            if not self._submit_job(job, f"[{index}/{len(missing)}]", lock):
                self._tell(
                    f"The queue is full, so {counted(len(runner.waiting()), 'job')} must wait."
                )
                break
        queue = slurm.read_queue()
        runner.refresh(queue)
        after = [outcome.queued.id for outcome in runner.outcomes.values() if outcome.queued]
        if after and not self.is_held_back and (missing or not self._report_jobs(queue)):
            self._submit_report(after, lock)

    def wait(self) -> None:
        """Wait until a place in a full queue is free, or else until all has ended.

        A report job that is still pending is cancelled, unless other jobs in the folder need it.
        """
        runner, began, shown = self._runner, time.monotonic(), ""
        while True:
            try:
                queue = slurm.read_queue()
            except slurm.QueueError as error:
                status = f"Still waiting: {error}"
            else:
                self._note_allocation(queue)
                runner.refresh(queue)
                status = self._status()
                if self._full_at is not None:
                    if sum(entry.is_active for entry in queue) < self._full_at:
                        return
                    if all(entry.is_stuck for entry in queue if entry.is_active):
                        self._full_at = None  # No place will come free.
                elif not self.is_under_way:
                    # The report job is then another command's, with more sizes.
                    wanted = any(one.state == "active" for one in runner.other_jobs(queue))
                    if wanted or not self._report_jobs(queue):
                        self._explain_early_end(queue)
                        return
                    slurm.cancel_if_pending(self._report_jobs(queue))
            if status != shown:
                self._tell(shown := status)
            # Quick at first, for short jobs, and then light on the controller.
            time.sleep(min(1 + (time.monotonic() - began) / _POLL_GROWTH_S, _MAX_POLL_S))

    def _explain_early_end(self, queue: list[slurm.QueuedJob]) -> None:
        """If the one allocation has left jobs undone, say so, with the end of its log."""
        undone = self._runner.having("new")
        made = attempts.attempts_in(self._spec.folder / _ALLOCATIONS)
        if not (self._spec.one_allocation and undone and made):
            return
        state = next((f" as {one.state}" for one in queue if one.id == made[-1].slurm_id()), "")
        reason = f"The allocation ended{state} before it had run {counted(len(undone), 'job')}"
        self._tell(JobOutcome("failed", made[-1], reason).explain())

    def _submit_job(self, job: PlannedJob, place: str, lock: int) -> bool:
        """Submit one job. Returns False, and leaves nothing, if the queue has no place for it."""
        attempt, secrets = self._runner.claim(job)
        options = sbatch.job_options(self._spec, job.workers, attempt, attempt.facts["name"])
        refusal = slurm.submit(attempt.batch_script, options, attempt.receipt_file, lock, secrets)
        if refusal and self._is_full(refusal):
            self._runner.withdraw(job, attempt)
            return False
        if refusal:
            attempts.write_whole(attempt.refusal_file, refusal)
        news = refusal or f"SLURM job {attempt.slurm_id()}"
        self._tell(f"{place} {job.label} of {self._spec.repeats}: {news}")
        return True

    def _is_full(self, refusal: str) -> bool:
        """Return whether a refusal will pass once one of the user's jobs has left the queue."""
        if not slurm.may_be_submit_limit(refusal):
            return False
        # One that has only just ended may have held the place.
        recent = [e for e in slurm.read_queue() if e.is_active or e.has_just_ended]
        self._full_at = len(recent) or None
        return self.is_held_back

    def _note_allocation(self, queue: list[slurm.QueuedJob]) -> bool:
        """Note the study's one allocation, and return whether it is queued or running."""
        ours = (one for one in queue if one.name == self._allocation_name and one.is_active)
        self._allocation = entry = next(ours, None)
        if entry and entry.is_stuck:
            raise ScalabilityError(
                f"The allocation cannot start ({entry.reason}). Remove it with "
                f"`scancel {entry.id}`, and change the study's SLURM settings."
            )
        return entry is not None

    def _next_allocation(self) -> Attempt:
        folder = self._spec.folder / _ALLOCATIONS
        earlier = attempts.attempts_in(folder)
        return attempts.following(folder, earlier[-1] if earlier else None)

    def _allocation_script(self, attempt: Attempt, hider: Hider) -> str:
        arguments = " ".join(hider.quote(self._arguments))
        name = self._allocation_name
        return sbatch.allocation_script(self._spec, attempt, name, arguments, hider.script)

    def _submit_allocation(self, lock: int) -> None:
        spec, attempt, hider = self._spec, self._next_allocation(), Hider()
        attempts.claim(attempt, {attempt.batch_script: self._allocation_script(attempt, hider)})
        options = sbatch.allocation_options(spec, attempt, self._allocation_name)
        variables = self._store_variable() | hider.variables
        refusal = slurm.submit(attempt.batch_script, options, attempt.receipt_file, lock, variables)
        if refusal:
            shutil.rmtree(attempt.folder)
            raise ScalabilityError(f"The allocation was refused ({refusal}).")
        self._tell(f"One allocation runs them: SLURM job {attempt.slurm_id()}, {attempt.log}")
        self._note_allocation(slurm.read_queue())

    def _status(self) -> str:
        runner = self._runner
        active = runner.having("active")
        entries = [self._allocation, *(runner.outcomes[job.name].queued for job in active)]
        pending = [entry for entry in entries if entry and entry.state == "PENDING"]
        reasons = ", ".join(sorted({entry.reason for entry in pending} - {"None"}))
        to_come = runner.having("new") if self._allocation or self.is_held_back else []
        queued = [job for job in active if runner.outcomes[job.name].queued in pending]
        status = (
            f"{len(runner.having('done'))} of {len(runner.jobs)} done, "
            f"{runner.out_of_memory_words()}"
            f"{len(runner.having('failed', 'stuck'))} failed, {len(active) - len(queued)} running, "
            f"{len(queued) + len(to_come)} queued{f' ({reasons})' if reasons else ''}."
        )
        if left_s := expected_times_s([*active, *to_come], runner.jobs, runner.outcomes):
            status += f" About {span(sum(left_s))} of jobs left, without the wait in the queue."
        return status

    def _report_jobs(self, queue: list[slurm.QueuedJob]) -> list[slurm.QueuedJob]:
        return [entry for entry in queue if entry.name == self._report_name and entry.is_active]

    def _check_report_job_files(self) -> None:
        names = [ORDER_FILE, _REPORT_SCRIPT]
        # SLURM writes these two, so only our script beside them shows that they are ours.
        if not is_ours(self._spec.folder / _REPORT_SCRIPT):
            names += [_REPORT_RECEIPT, sbatch.REPORT_LOG]
        check_replaceable(self._spec.folder, names)

    def _store_variable(self) -> dict[str, str]:
        """Return the store in a variable, so that no file holds its credentials."""
        return {"MLFLOW_TRACKING_URI": resolve_tracking_uri(self._spec.tracking_uri)}

    def _submit_report(self, after: list[str], lock: int) -> None:
        spec, name = self._spec, self._report_name
        script, hider = spec.folder / _REPORT_SCRIPT, Hider()
        attempts.write_whole(script, hider.script(sbatch.report_script(spec, name, after)))
        options = sbatch.report_options(spec, name, after)
        variables = self._store_variable() | hider.variables
        refusal = slurm.submit(script, options, spec.folder / _REPORT_RECEIPT, lock, variables)
        if refusal and slurm.may_be_submit_limit(refusal):
            self._tell(
                "The queue has no place for the job that writes the report. Let this command wait, "
                "or run it again when the jobs are done."
            )
        elif refusal:
            self._tell(
                f"Warning: the job that writes the report was refused ({refusal}). Set "
                "slurm.report_options, or run this again with --report-only when the jobs are done."
            )
