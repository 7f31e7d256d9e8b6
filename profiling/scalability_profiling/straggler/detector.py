"""`StragglerDetector`: Megatron's interface."""

from __future__ import annotations

import itertools
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from scalability_profiling.copies import Original
from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.launcher import detect_placement, initialised_distributed
from scalability_profiling.meters.base import Meter, Reading
from scalability_profiling.meters.choice import open_gpu_meter
from scalability_profiling.recording import active
from scalability_profiling.recording.gpus import own_gpu_names
from scalability_profiling.recording.settings import check_count, check_name
from scalability_profiling.shared.announce import announce, get_logger
from scalability_profiling.straggler.control import ControlPort, open_port
from scalability_profiling.straggler.report import (
    FETCH,
    STEP,
    RankInterval,
    StragglerReport,
    compare,
)
from scalability_profiling.straggler.sections import SectionTimer

DEFAULT_PORT = 65535

_log = get_logger("scalability_profiling.straggler")


class StragglerDetector:
    """Times sections on every rank, and has rank 0 log which ranks are slow.

    There is one per process. `with detector:` times work, `with detector(bdata=True):` a batch
    fetch, and `with detector.section(name):` anything else.
    """

    _instance: StragglerDetector | None = None

    #: On rank 0, the latest comparison.
    last_report: StragglerReport | None = None
    _on: bool
    _next: str
    _configured = _toggle = False
    _rank, _world = 0, 1
    _control: ControlPort | None = None
    _meter: Meter | None = None
    _lock = threading.Lock()

    def __new__(cls) -> StragglerDetector:
        if StragglerDetector._instance is None:
            detector = StragglerDetector._instance = super().__new__(cls)
            detector._switch(False)
        return StragglerDetector._instance

    def __reduce__(self) -> tuple[Any, ...]:
        return _copy_of, (Original(self._configured or isinstance(self, _InertDetector)),)

    def configure(
        self,
        world: int,
        rank: int,
        mmcnt: int = 1,
        amp: float = 3.0,
        port: int | None = DEFAULT_PORT,
        prefill: int = 1024,
        enabled: bool = False,
        *,
        tp_size: int | None = None,
        host: str | None = None,
        token: str | None = None,
    ) -> None:
        """Set the detector up. Call this on every rank; calling it again starts afresh.

        Args:
            mmcnt: Above 1, list that many of the slowest and fastest ranks.
            amp: Divides the FLOPs: 3 if they count the backward pass and it is not timed.
            port: Rank 0's control port; 0 for a free one, None for none.
            prefill: How many sections' CUDA events may wait to be read.
            tp_size: The size of the tensor-parallel groups, which are of consecutive ranks.
            host: The address that the port is bound to, in place of loopback. It needs a token.
            token: By default SCALABILITY_STRAGGLER_TOKEN.
        """
        world, rank = check_count("world", world, least=1), check_count("rank", rank, least=0)
        if rank >= world or not amp > 0:
            raise InputError(
                f"rank ({rank}) must be below world ({world}), and amp ({amp}) above 0."
            )
        if tp_size is not None and world % check_count("tp_size", tp_size, least=1):
            raise InputError(f"tp_size ({tp_size}) must divide world ({world}).")
        mmcnt, prefill = (
            check_count("mmcnt", mmcnt, least=0),
            check_count("prefill", prefill, least=0),
        )
        self.close()
        self._world, self._rank, self._listed, self._amp = world, rank, mmcnt, amp
        self._tp_size, self._prefill = tp_size, prefill
        self._timer = SectionTimer(prefill)
        self._best_ms: dict[str, float] = {}
        self._iterations = 0
        self._configured, self._toggle, self.last_report = True, False, None
        self._switch(bool(enabled))
        if rank == 0 and port is not None:
            token = token or os.environ.get("SCALABILITY_STRAGGLER_TOKEN")
            self._control = open_port(host, port, token, self._request_toggle)

    def close(self) -> None:
        """Stop collecting, and free the port."""
        for resource in (self._control, self._meter):
            if resource is not None:
                resource.close()
        self._control = self._meter = None
        self._configured = False
        self._switch(False)

    @property
    def enabled(self) -> bool:
        return self._on

    @property
    def configured(self) -> bool:
        return self._configured

    @property
    def my_rank(self) -> int:
        return self._rank

    @property
    def world_size(self) -> int:
        return self._world

    @property
    def port(self) -> int | None:
        """The control port, where one is open."""
        return self._control.server_address[1] if self._control else None

    def __call__(self, bdata: bool = False) -> StragglerDetector:
        if bdata and self._on:
            self._next = FETCH
        return self

    def section(self, name: str) -> AbstractContextManager[object]:
        """Return a context that times a block under this name, while collection is on."""
        return self._section(check_name("A section's name", name)) if self._on else self

    @contextmanager
    def _section(self, name: str) -> Iterator[None]:
        timer = self._timer
        timer.start(name)
        try:
            yield
        finally:
            timer.stop()

    def __enter__(self) -> StragglerDetector:
        self._timer.start(self._next)
        self._next = STEP
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._timer.stop()

    _timing = (__enter__, __exit__)

    def start(self) -> None:
        self.__enter__()

    def stop(self) -> None:
        self.__exit__(None, None, None)

    def reset(self) -> None:
        """Forget what was timed since the last report."""
        if self._configured:
            self._timer = SectionTimer(self._prefill)

    def elapsed(
        self,
    ) -> tuple[float, float, float | None, float | None, float | None, float | None]:
        """Return the ms in work and in fetches since the last call, and the GPU's °C, W, %, MHz."""
        totals_ms, gpu = (self._timer.drain(), self._read_gpu()) if self._on else ({}, Reading())
        times_ms = (totals_ms.get(STEP, 0.0), totals_ms.get(FETCH, 0.0))
        return *times_ms, gpu.temperature_c, gpu.power_w, gpu.utilization_pct, gpu.clock_mhz

    def report(self, total_flops: float = 0.0, log_interval: int = 0) -> bool:
        """Compare the ranks, and log the result on rank 0.

        Call on every rank, with the job's FLOPs in the last `log_interval` iterations.

        Returns whether the ranks were compared. When collection is off or `log_interval` is 0, it
        only passes a toggle on, and what was timed stays for the next report.
        """
        if not self._configured:
            return False
        dist = initialised_distributed() if self._world > 1 else None
        if self._world > 1 and (dist is None or dist.get_world_size() != self._world):
            _log.warning("scalability: no process group of %d ranks to compare.", self._world)
            self.reset()
            return False
        self._iterations += max(log_interval, 0)
        comparing = self._on and log_interval > 0
        if comparing:
            everyone: list[Any] = [self._interval(float(total_flops), log_interval)] * self._world
            if dist:
                dist.gather_object(everyone[0], everyone if self._rank == 0 else None, dst=0)
            if self._rank == 0:
                self._publish(compare(everyone, self._listed, self._tp_size))
        with self._lock:
            toggle, self._toggle = [self._toggle], False
        if dist:
            dist.broadcast_object_list(toggle, src=0)
        if toggle[0]:
            self._switch(not self._on)
            self.reset()
            if self._rank == 0:
                announce(_log, f"The straggler detector is now {'ON' if self._on else 'OFF'}.")
        return comparing

    def _switch(self, on: bool) -> None:
        """Turn collection on or off, by replacing the class's `__enter__` and `__exit__`.

        While it is off, they are two built-ins that do nothing, at half the cost of Python methods.
        """
        self._on, self._next = on, STEP
        idle = (itertools.repeat(self).__next__, "".format)
        for name, method in zip(
            ("__enter__", "__exit__"), self._timing if on else idle, strict=True
        ):
            setattr(StragglerDetector, name, method)

    def _interval(self, total_flops: float, iterations: int) -> RankInterval:
        gpu = self._read_gpu()  # First, since waiting for the device leaves it idle.
        sections_ms = {name: ms / iterations for name, ms in self._timer.drain().items() if ms > 0}
        for name, time_ms in sections_ms.items():
            self._best_ms[name] = min(time_ms, self._best_ms.get(name, time_ms))
        step_ms = sections_ms.get(STEP)
        values = {
            "Rtt": step_ms,
            "Pwr": gpu.power_w,
            "Tmp": gpu.temperature_c,
            "Utl": gpu.utilization_pct,
            "Clk": gpu.clock_mhz,
            "DRtt": sections_ms.get(FETCH),
        }
        if step_ms and total_flops > 0:
            values["Etpt"] = total_flops / iterations / (step_ms * 1e9 * self._world) / self._amp
        known = {key: value for key, value in values.items() if value is not None}
        return RankInterval(socket.gethostname(), sections_ms, dict(self._best_ms), known)

    def _publish(self, report: StragglerReport) -> None:
        self.last_report = report
        for line in report.lines:
            announce(_log, line)
        active.log_metrics(
            {f"straggler/{k}": v for k, v in report.metrics.items()}, self._iterations
        )

    def _read_gpu(self) -> Reading:
        try:
            if names := own_gpu_names(self._timer.find_devices(), detect_placement().local_rank):
                self._meter = self._meter or open_gpu_meter()
                if gpu := self._meter.find(names[0]):
                    return self._meter.read(gpu)
        except ScalabilityError as error:
            _log.debug("No GPU readings: %s", error)
        return Reading()

    def _request_toggle(self) -> bool:
        """Ask for a toggle at the next report. Returns whether collection will then be on."""
        with self._lock:
            self._toggle = not self._toggle
            return self._on != self._toggle


class _InertDetector(StragglerDetector):
    """A copy of the detector. It is always off, and leaves the process's own detector alone."""

    _on = False

    def __new__(cls) -> _InertDetector:
        return object.__new__(cls)

    def configure(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __enter__(self) -> StragglerDetector:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pass

    def _switch(self, on: bool) -> None:
        pass


def _copy_of(original: Original) -> StragglerDetector:
    return StragglerDetector() if original.is_handed_over else _InertDetector()
