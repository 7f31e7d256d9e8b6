"""gloo retires a call that failed like one that succeeded. Its peers' dumps tell them apart."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final

from scalability_report.diagnosis.evidence import CODES, DEFAULT_GROUP
from scalability_report.diagnosis.readers.dump_file import Dump, DumpedCall

# The root of these can finish before the others have begun.
_ROOTED: Final = {CODES[name] for name in ("broadcast", "reduce", "gather", "scatter")}
_EQUAL_SIZES: Final = {CODES[name] for name in ("all_reduce", "all_gather", "broadcast", "reduce")}
#: The longest time from a timeout to the dump that its handler writes.
_HANDLER_NS: Final = 3_000_000_000
#: How many last calls are compared. A dump with fewer is taken to have overwritten none.
_LAST_CALLS: Final = 64


def reopen_failed_calls(dumps: Mapping[int, Dump], *, some_are_missing: bool) -> set[int]:
    """Mark as unfinished the calls that cannot have succeeded, and return their ranks."""
    groups: dict[str, dict[int, list[DumpedCall]]] = {}
    for rank, dump in dumps.items():
        for call in dump.calls if dump.gloo else ():
            groups.setdefault(call.group, {}).setdefault(rank, []).append(call)
    failed: set[int] = set()
    for name, views in groups.items():
        reached = min(calls[-1].sequence for calls in views.values())
        if name == DEFAULT_GROUP and any(
            rank not in views and len(dump.calls) < _LAST_CALLS for rank, dump in dumps.items()
        ):
            reached = 0  # That rank's ring has not wrapped, so it never made a call here.
        disputed = _first_disputed(views, reached)
        for rank, calls in views.items():
            alone = [c for c in calls if c.sequence > reached and c.operation not in _ROOTED]
            if disputed is not None:
                lost = [call for call in calls if call.sequence >= disputed]
            elif alone and _ended_there(dumps[rank], alone[0]):
                lost = [call for call in calls if call.sequence > reached]
            elif calls[-1] is dumps[rank].calls[-1] and _written_on_timeout(dumps[rank]):
                unexplained = some_are_missing or len(views) == 1
                lost = calls[-1:] if unexplained or calls[-1].sequence > reached else []
            else:
                lost = []
            for call in lost:
                if call.completed:
                    call.completed = False
                    failed.add(rank)
    return failed


def _first_disputed(views: Mapping[int, list[DumpedCall]], reached: int) -> int | None:
    """Return the number of the first recent call whose operation or size differs between ranks.

    Returns None if there is none, or if the job went on in agreement.
    """
    seen: dict[int, set[tuple[int, int]]] = {}
    for calls in views.values():
        for call in calls[-_LAST_CALLS:]:
            size = call.size_bytes if call.operation in _EQUAL_SIZES else 0
            seen.setdefault(call.sequence, set()).add((call.operation, size))
    disputed = [sequence for sequence, kinds in seen.items() if len(kinds) > 1]
    # A job that went on in agreement has survived the difference.
    return min(disputed) if disputed and max(disputed) >= reached - 1 else None


def _ended_there(dump: Dump, call: DumpedCall) -> bool:
    """Whether a rank stopped at this call. If it went straight on, its peer's dump is older."""
    later = [other.time_ns for other in dump.calls if other.time_ns > call.time_ns]
    if not later or _written_on_timeout(dump):
        return True
    return call.timeout_ns > 0 and later[-1] - call.time_ns >= call.timeout_ns


def _written_on_timeout(dump: Dump) -> bool:
    """Whether a dump was written just after its last call's timeout passed."""
    last = dump.calls[-1]
    if dump.written_ns is None or not last.timeout_ns:
        return False
    late_ns = dump.written_ns - last.time_ns - last.timeout_ns
    return 0 <= late_ns <= min(_HANDLER_NS, last.timeout_ns // 4)
