"""One rank's part in one job attempt: from joining the job to handing it to the publisher."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from scalability_profiling.collectives.hook import GLOO_EXIT_WAIT_S
from scalability_profiling.launcher import (
    detect_placement,
    initialised_distributed,
    rank_and_size,
    require_world_size,
)
from scalability_profiling.recording import active, lifetime, publishing, stability, supervision
from scalability_profiling.recording.collective_log import CollectiveLog
from scalability_profiling.recording.cpu_time import follow_cpu_time
from scalability_profiling.recording.environment import describe_environment
from scalability_profiling.recording.gpus import Sampler
from scalability_profiling.recording.guard import guarded
from scalability_profiling.recording.hindsight import Hindsight
from scalability_profiling.recording.identity import agree_on_job_id
from scalability_profiling.recording.memory import MemoryWatch, is_out_of_memory
from scalability_profiling.recording.settings import Settings
from scalability_profiling.recording.stopwatch import Loop
from scalability_profiling.recording.watchdog import Watchdog
from scalability_profiling.shared import processes, schema
from scalability_profiling.shared.error_text import describe_error, redact
from scalability_profiling.shared.spool import default_spool, rank_file, spare_spool
from scalability_profiling.shared.spool.writer import SpoolWriter
from scalability_profiling.shared.store.settings import WORKSPACE


class _MemoryStopwatch(Hindsight):
    """A stopwatch that tells a `MemoryWatch` of its steps, and of the recorder's own work."""

    memory: MemoryWatch

    def end_step(self, loop: Loop, at_ns: int | None = None) -> None:
        Hindsight.end_step(self, loop, at_ns)
        if self.steps >= self.memory.next_step:
            self.memory.after_step(self.steps)

    @contextlib.contextmanager
    def _own_pause(self) -> Iterator[None]:
        with super()._own_pause(), self.memory.own_work():
            yield


class Session:
    """Starts and stops everything that records on this rank.

    Times count from `origin_ns`. A `held` session stays in memory until it is released.
    """

    def __init__(
        self, settings: Settings, origin_ns: int | None = None, *, held: bool = False
    ) -> None:
        lifetime.current.watch()
        self._held = held
        self._settings = settings
        self._spool_folder: Path | None = None
        with contextlib.suppress(OSError):  # The working directory may be gone.
            self._spool_folder = default_spool()
        self._pid = os.getpid()
        now_ns = time.perf_counter_ns()
        self._origin_ns = origin_ns = origin_ns or now_ns
        self._started_ms = round(time.time() * 1000 - (now_ns - origin_ns) / 1e6)
        self.spool = SpoolWriter(origin_ns)
        self._collectives: CollectiveLog | None = None
        self._watchdog: Watchdog | None = None
        self._sampler = Sampler(self.spool, settings.gpus)
        self.stopwatch = _MemoryStopwatch(
            self.spool, origin_ns, self._sampler, settings, self._join
        )
        self._memory = self.stopwatch.memory = MemoryWatch(self.spool)
        self._joined = False
        self._rank = 0
        self._on_gloo = self._has_process_start = False
        self._job_folder: Path | None = None

    def begin(self) -> None:
        """Make this the active recording, and join the job if the rank is already known."""
        supervision.current.recorded = True
        active.spools.append(self.spool)
        self._memory.begin()
        # Without a process group the rank is not certain yet: the script may still make one.
        if initialised_distributed():
            self._join()
        if self._joined or self._settings.gpus:
            self.stopwatch.find_devices()

    def release(self) -> bool:
        """Let a held session join its job and write to disk. Returns False if it was not held."""
        held, self._held = self._held, False
        if held:
            self._join()
        return held

    def discard(self) -> None:
        """Leave no run or, if there is one already, a run that reports exclude."""
        if self._held:
            self._joined = True
            self.spool.discard()
        self.end(KeyboardInterrupt("the script began a recording of its own"))
        if self._has_process_start:
            lifetime.current.withdraw()

    def finish_device_work(self, error: BaseException | None) -> None:
        """Read the times of the work that is still queued on the device.

        Call this before the last epoch or section is closed, if that comes before `end`.
        """
        if os.getpid() == self._pid:
            self.stopwatch.finish_device_work(failed=_status(error) != schema.FINISHED)

    def end(self, error: BaseException | None) -> None:
        """Stop recording, set the run's status from `error`, and see to its publishing."""
        if os.getpid() != self._pid:
            return  # A forked worker is on its way out.
        self._held = False
        self._join()
        active.spools.remove(self.spool)
        status = _status(error)
        with guarded(self.spool, "Stopping the watchdog"):
            if self._watchdog:
                self._watchdog.close(finished=status == schema.FINISHED)
        self.finish_device_work(error)
        with guarded(self.spool, "Stopping the capture of collectives"):
            if self._collectives:
                self._collectives.close(failed=status != schema.FINISHED)
        with guarded(self.spool, "Stopping the measurements"):
            self.stopwatch.close()
            self._sampler.close()
        with guarded(self.spool, "Reading the memory"):
            self._memory.close(error if status == schema.FAILED else None)
        cause = None if error is None else f"{type(error).__name__}: {describe_error(error)}"
        self.spool.describe(status=status, error=None if status == schema.FINISHED else cause)
        with guarded(self.spool, "Finishing the run"):
            self.spool.close()
            self._hand_over(status)
            if self._job_folder:
                lifetime.current.closed(self._job_folder)
        if self._on_gloo:
            # torch aborts if Python exits before a gloo thread has released its last operation.
            time.sleep(GLOO_EXIT_WAIT_S)

    def _join(self) -> None:
        """Open this rank's file in the job's folder, and start what depends on it, once."""
        if self._joined or self._held:
            return
        self._joined = True
        with guarded(self.spool, "Recording"):
            try:
                if self._spool_folder is None:
                    raise FileNotFoundError("the working directory is gone")
                self._open_spool(self._spool_folder)
            except OSError as error:
                spare = spare_spool()
                self.spool.note(
                    f"The spool could not be written ({describe_error(error)}), so {spare} is "
                    "used. Point SCALABILITY_SPOOL at a folder that all nodes can write."
                )
                self._open_spool(spare)
        if self._job_folder is None:
            self.spool.discard()
            return
        with guarded(self.spool, "Describing the hardware"):
            environment = describe_environment()
            self._on_gloo = "gloo" in str(environment.get("backend"))
            self.spool.describe(**environment)
            follow_cpu_time(self.spool)
        if self.stopwatch.local_rank == 0:
            with guarded(self.spool, "Finding the node's CPUs"):
                self._sampler.attach_cpus()
        self._capture_collectives()
        if within_pct := supervision.current.options.stable_within_pct:
            with guarded(self.spool, "Watching the step time"):
                self._end_when_stable(self._job_folder, within_pct)
        if self._rank == 0 and publishing.publishing_is_on() and self._settings.store_is_found:
            with guarded(self.spool, "Starting the publisher"):
                publishing.start_publisher(self._job_folder, self._settings.tracking_uri)
        if timeout_s := self._settings.hang_timeout_s:
            with guarded(self.spool, "Watching for a hang"):
                self._watchdog = Watchdog(
                    self.spool,
                    self.stopwatch,
                    self._collectives,
                    self._job_folder,
                    self._rank,
                    timeout_s,
                )
                self._watchdog.start()

    def _end_when_stable(self, folder: Path, within_pct: float) -> None:
        if self._rank:
            follow = functools.partial(stability.follow_decision, self.stopwatch, folder)
            self.spool.before_flush.append(follow)
            return
        judge = stability.StabilityJudge(self.stopwatch, folder, rank_and_size()[1], within_pct)

        def see(steps: dict[str, list[int]]) -> None:
            with guarded(self.spool, "Watching the step time"):
                judge.see(steps)

        self.spool.on_steps = see

    def _capture_collectives(self) -> None:
        wanted, dist = self._settings.collectives, sys.modules.get("torch.distributed")
        if not wanted:
            reason = "collectives=False or --collectives off turned their capture off"
            self.spool.describe(collectives_reason=reason)
        elif dist is not None and dist.is_available():
            with guarded(self.spool, "Capturing collectives"):
                self._collectives = CollectiveLog(
                    self.spool, self._origin_ns, time_devices=wanted == "timed"
                )
                self.stopwatch.follow_collectives(self._collectives)

    def _open_spool(self, spool: Path) -> None:
        settings, placement = self._settings, detect_placement()
        world_size = require_world_size(placement)
        self.stopwatch.local_rank = placement.local_rank
        # First, because agreeing twice would put this rank into a job of its own.
        spool.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=spool) as probe:
            probe.write(b"0")  # A full disk still takes an empty file.
        job_id = agree_on_job_id(placement, settings.experiment, spool)
        strategy = settings.strategy or (
            schema.NON_DISTRIBUTED if world_size == 1 else "distributed"
        )
        folder = spool / job_id
        folder.mkdir(exist_ok=True)
        launch = lifetime.current.describe_launch(self._origin_ns)
        header = {
            "format_version": schema.WHOLE_FORMAT,
            "job_id": job_id,
            "experiment": settings.experiment,
            "strategy": strategy,
            "run_name": settings.run_name or f"{strategy[:200]}-{world_size}-{job_id[-6:]}",
            "tracking_uri": redact(settings.tracking_uri),
            "workspace": os.environ.get(WORKSPACE),
            "params": settings.params,
            "samples_per_epoch": settings.samples_per_epoch,
            "samples_per_step": settings.samples_per_step,
            "tokens_per_step": settings.tokens_per_step,
            "flops_per_step": settings.flops_per_step,
            "stated_layout": settings.layout,
            "launcher": placement.launcher,
            "rank": placement.rank,
            "local_rank": placement.local_rank,
            "world_size": world_size,
            "host": socket.gethostname(),
            "process": processes.identify(self._pid),
            "started_ms": self._started_ms,
            "launch": launch,
        }
        self.spool.open(rank_file(folder, placement.rank), header)
        self._job_folder, self._rank = folder, placement.rank
        self._has_process_start = launch["start_ns"] is not None
        lifetime.current.opened(folder, placement.rank, self._origin_ns)

    def _hand_over(self, status: str) -> None:
        """Wait for the publisher, or tell the user why the run is not published."""
        folder, uri = self._job_folder, self._settings.tracking_uri
        if folder is None:
            return
        if rescued := self.spool.rescue():
            where = f"the spool's disk is full, so its end is on {socket.gethostname()}"
            publishing.announce_sync(rescued, uri, where)
        elif not folder.is_dir():
            self.spool.note(
                f"{folder} was removed while the job ran, so what was not yet published is lost. "
                "Point SCALABILITY_SPOOL at a folder that stays."
            )
        elif not self._settings.store_is_found:
            if self._rank == 0:
                publishing.announce_sync(folder, uri, "its store's working directory is gone")
        elif publishing.publishing_is_on():
            # Rank 0's publisher cannot see the spool of a node that has its own.
            apart = self.stopwatch.local_rank == 0 and not rank_file(folder, 0).exists()
            if apart:
                publishing.start_publisher(folder, uri)
            publishing.await_publisher(folder, uri, status, announce=self._rank == 0 or apart)
        elif self._rank == 0 and not publishing.is_published_later():
            publishing.announce_sync(folder, uri, str(publishing.why_not_publishing()))


def record_early_failure(error: BaseException | None) -> None:
    """Leave a run without steps if the script ran out of memory before anything recorded."""
    failed = _status(error) == schema.FAILED
    if failed and not supervision.current.recorded and is_out_of_memory(error):
        with contextlib.suppress(Exception):  # The script's own error is the one to show.
            session = Session(supervision.settings_for())
            session.begin()
            session.end(error)


def _status(error: BaseException | None) -> str:
    if error is None or isinstance(error, GeneratorExit | StopIteration):
        return schema.FINISHED
    if isinstance(error, SystemExit) and error.code in (None, 0):
        return schema.FINISHED
    return schema.KILLED if isinstance(error, KeyboardInterrupt) else schema.FAILED
