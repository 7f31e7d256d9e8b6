"""`CommsLogger`: DeepSpeed's interface over the capture of collectives."""

from __future__ import annotations

import difflib
import functools
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from types import FrameType
from typing import Any

from scalability_profiling.collectives import hook
from scalability_profiling.collectives.calls import COLLECTIVES, Call
from scalability_profiling.collectives.tracker import Tracker
from scalability_profiling.comms import tables
from scalability_profiling.comms.helpers import (
    SHARDED,
    calc_bw_log,
    convert_size,
    print_rank_0,
    with_caller,
)
from scalability_profiling.comms.ledger import Ledger
from scalability_profiling.copies import Original
from scalability_profiling.errors import InputError, ScalabilityError
from scalability_profiling.launcher import initialised_distributed, rank_and_size
from scalability_profiling.shared.announce import announce, get_logger
from scalability_profiling.shared.bandwidth import operation_of

#: The most latencies that rank 0 receives from all ranks together, unless that leaves a rank
#: fewer than the minimum for each kind of call.
MAX_GATHERED, _MIN_GATHERED = 2_000_000, 10
#: A key that is this similar to a setting's name, by difflib's ratio, is taken for a typo.
_TYPO_SIMILARITY = 0.85

_DEFAULTS = {"enabled": False, "verbose": False, "debug": False, "prof_all": True, "prof_ops": ()}
_QUEUED = (
    "Some calls began while others ran. Their latencies hold the time in the queue, so totals can "
    "exceed the wall time and bandwidths are too low."
)
_UNTIL_WAIT = "On gloo, an asynchronous send, receive or reduce-scatter lasts until wait() returns."
_log = get_logger("scalability_profiling.comms")


class CommsLogger:
    """Counts and times every collective of this process. Use it as `with CommsLogger() as comms`.

    Args:
        comms_config: Settings, as for `configure`.
        time_devices: Whether to time NCCL's operations, with CUDA events. They can cost overlap
            when CUDA_DEVICE_MAX_CONNECTIONS is 1. Without, such calls are only counted.
    """

    def __init__(self, comms_config: object = None, *, time_devices: bool = True) -> None:
        self.verbose = self.debug = False
        self.prof_all = True
        self.prof_ops: list[str] = []
        self._time_devices = time_devices
        self._ledger = Ledger()
        self._tracker: Tracker | None = None
        self._before: dict[object, dict[tuple[str, int], int]] = {}
        #: Sequence numbers start anew each time that capture does.
        self._captures = 0
        self._caveats: set[str] = set()
        self._enabled = self._turned_off = self._reporting = self._inert = False
        if comms_config is not None:
            self.configure(comms_config)

    def __getstate__(self) -> dict[str, Any]:
        """Copy the settings but no figures. The copy captures only if it is handed over unused."""
        idle: dict[str, Any] = {"_ledger": None, "_tracker": None, "_before": {}, "_enabled": False}
        return {**vars(self), **idle, "_original": Original(self._inert or self._captures > 0)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        original = state.pop("_original")
        vars(self).update(state)
        self._ledger, self._caveats, self._inert = Ledger(), set(), not original.is_handed_over

    @property
    def comms_dict(self) -> dict[str, dict[int, list[Any]]]:
        """The figures: `[name][size]` is a count, and lists of latencies (ms) and bandwidths.

        The bandwidths are those of the algorithm and of the bus, in Gbit/s.
        """
        if self._tracker:
            self._tracker.device.collect()
        return self._ledger.comms_dict

    @comms_dict.setter
    def comms_dict(self, value: dict[str, dict[int, list[Any]]]) -> None:
        self._ledger.comms_dict = value

    @property
    def enabled(self) -> bool:
        return self._enabled

    @enabled.setter
    def enabled(self, value: bool) -> None:
        if self._inert:
            return
        self._enabled = bool(value)
        if value and self._tracker is None:
            try:
                self._tracker = hook.listen(self._began, time_devices=self._time_devices)
                self._captures += 1
                self._before = {group: dict(group.counts) for group in self._tracker.groups}
            except ScalabilityError as error:
                _log.warning("scalability: %s. Only what is passed to append() is logged.", error)
        elif not value:
            self._tracker = None
            hook.stop_listening(self._began)

    def __enter__(self) -> CommsLogger:
        self.enabled = not self._turned_off
        return self

    def __exit__(self, *exception: object) -> None:
        self.enabled = False

    def configure(self, comms_config: object) -> None:
        """Take DeepSpeed's settings: its object, its whole config, or the `comms_logger` part."""
        section = _get(comms_config, "comms_logger", None)
        section = comms_config if section is None else section
        if isinstance(section, (str, bytes, os.PathLike, bool, int)):
            raise InputError(
                f"The settings must be a dict or DeepSpeed's object, not {section!r}. "
                'Load a file with json.load, or pass {"comms_logger": {"enabled": True}}.'
            )
        keys = set(section) if isinstance(section, Mapping) else set()
        unknown = keys - {*_DEFAULTS, "comms_logger_enabled"}
        near = any(
            difflib.get_close_matches(str(key), _DEFAULTS, cutoff=_TYPO_SIMILARITY) for key in keys
        )
        if unknown and (section is not comms_config or near):
            raise InputError(
                f"comms_logger has no setting {min(map(str, unknown))!r}. "
                f"Its settings are {', '.join(_DEFAULTS)}."
            )
        for name in ("enabled", "verbose", "debug", "prof_all"):
            if isinstance(text := _get(section, name, None), str):
                raise InputError(f"comms_logger's {name} must be True or False, not {text!r}.")
        self.verbose, self.debug, self.prof_all = (
            bool(_get(section, name, _DEFAULTS[name])) for name in ("verbose", "debug", "prof_all")
        )
        self.prof_ops = _names(_get(section, "prof_ops", ()))
        # DeepSpeed's object sets the outer flag whenever the section is there.
        flags = [_get(comms_config, "comms_logger_enabled", None), _get(section, "enabled", None)]
        stated = [bool(flag) for flag in flags if flag is not None]
        self._turned_off = not all(stated)
        if stated:
            self.enabled = all(stated)

    def start_profiling_comms(self) -> None:
        """Log every operation from now on, unless the settings turned the logger off."""
        self.prof_all = True
        self.enabled = not self._turned_off

    def stop_profiling_comms(self) -> None:
        """From now on, log only the operations in `prof_ops`."""
        self.prof_all = False

    def start_profiling_op(self, op_name_list: Iterable[str] | str) -> None:
        """Add operations to `prof_ops` and start logging, unless the settings turned it off."""
        self.prof_ops = list(dict.fromkeys([*self.prof_ops, *_names(op_name_list)]))
        self.enabled = not self._turned_off

    def stop_profiling_op(self, op_name_list: Iterable[str] | str) -> None:
        """Remove operations from `prof_ops`. They are still logged while `prof_all` is set."""
        gone = {operation_of(name) or name for name in _names(op_name_list)}
        self.prof_ops = [name for name in self.prof_ops if (operation_of(name) or name) not in gone]

    def append(self, raw_name: str, record_name: str, latency: float, msg_size: int) -> None:
        """Add a call that you timed yourself, in milliseconds and bytes."""
        self._add(raw_name, record_name, float(latency), msg_size, None, None)

    def log_all(self, print_log: bool = True, show_straggler: bool = False) -> str:
        """Print the summary on rank 0, and return it. With `show_straggler`, call on every rank."""
        if self._tracker:
            self._tracker.settle(hook.SETTLE_S)
        entries = self._ledger.snapshot()
        text = "\n".join([tables.summary_table(entries), *sorted(self._caveats)])
        if show_straggler and (everyone := self._gather(entries)):
            text += "\n\n" + tables.straggler_table(entries, everyone)
        if print_log:
            print_rank_0(text)
        return text

    def _began(self, call: Call) -> Callable[[Call], None] | None:
        chosen = self.prof_all or call.operation in map(operation_of, self.prof_ops)
        if self._reporting or not chosen:
            return None
        name = with_caller(call.function, _user_function()) if self.debug else call.function
        if self._tracker and call.stream == COLLECTIVES and self._tracker.host.awaited:
            self._caveats.add(_QUEUED)
        sequence = call.sequence - self._before.get(call.group, {}).get(call.stream, 0)
        return functools.partial(self._ended, name, (self._captures, sequence))

    def _ended(self, name: str, sequence: tuple[int, int], call: Call) -> None:
        group = call.group
        size_bytes = call.size_bytes // (group.size if call.operation in SHARDED else 1)
        if call.until_wait:
            self._caveats.add(_UNTIL_WAIT)
        ends: tuple[int, ...] = tuple(group.members[:1])
        if call.stream != COLLECTIVES:
            own = rank_and_size()[0]
            ends = (own, call.peer) if call.operation == "send" else (call.peer, own)
        latency_ms = None if call.duration_ns is None else call.duration_ns / 1e6
        identity = (group.name, ends, sequence)
        self._add(call.function, name, latency_ms, size_bytes, group.size, identity)

    def _add(
        self,
        operation: str,
        name: str,
        latency_ms: float | None,
        size_bytes: int,
        group_size: int | None,
        identity: Hashable,
    ) -> None:
        sample = None
        if latency_ms is not None:
            sample = (latency_ms, *calc_bw_log(operation, size_bytes, latency_ms, group_size))
        self._ledger.add(name, size_bytes, sample, identity)
        if self.verbose and rank_and_size()[0] == 0:
            time, algorithm, bus = [f"{value:.2f}" for value in sample] if sample else ["n/a"] * 3
            announce(
                _log,
                f"comm op: {name} | time (ms): {time} | msg size: {convert_size(size_bytes)} | "
                f"algbw (Gbps): {algorithm} | busbw (Gbps): {bus}",
            )

    def _gather(self, entries: tables.Entries) -> list[Any] | None:
        """Return every rank's latest latencies on rank 0, and None elsewhere.

        Ranks need not have made the same calls.
        """
        rank, size = rank_and_size()
        most = max(MAX_GATHERED // size // max(len(entries), 1), _MIN_GATHERED)
        own = {
            identity: latency
            for entry in entries.values()
            for identity, latency in zip(
                entry.identities[-most:], entry.public[1][-most:], strict=True
            )
        }
        dist = initialised_distributed()
        if dist is None:
            if size > 1:
                _log.warning("scalability: the straggler table needs the job's process group.")
            return [own] if size == 1 else None
        everyone = [None] * size if rank == 0 else None
        self._reporting = True
        try:
            dist.gather_object(own, everyone, dst=0)
        finally:
            self._reporting = False
        return everyone


def _get(settings: object, name: str, default: Any) -> Any:
    if isinstance(settings, Mapping):
        return settings.get(name, default)
    return getattr(settings, name, default)


def _names(names: Iterable[str] | str | None) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names or ())
    if unknown := [name for name in listed if not operation_of(str(name))]:
        _log.warning("scalability: %r is not an operation of torch.distributed.", unknown[0])
    return listed


def _user_function() -> str:
    """Return the name of the innermost running function outside torch and this package."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("torch", "scalability_profiling", "contextlib"):
            return frame.f_code.co_name
        frame = frame.f_back
    return "backward"  # Autograd's threads run no user code.
