"""Decode a Chrome-format trace a piece at a time, so that its size does not matter."""

from __future__ import annotations

import contextlib
import gzip
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from isal import igzip, isal_zlib
from numpy.typing import NDArray

from scalability_profiling.errors import InputError

T = TypeVar("T")

BLOCK_BYTES = 2**18  # Small enough that its events stay in the cache.
MAX_BYTES = 16 * 2**30
#: Real traces unpack to 10 to 40 times their size. Small files are exempt.
MAX_RATIO, RATIO_FROM_BYTES = 250, 128 * 2**20
#: The most bytes of one event, or of what comes before or after the events.
MAX_PIECE_BYTES = 64 * 2**20

_EVENTS_START = re.compile(rb'\A\s*\[|"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = re.compile(rb"\}\s*,(?=\s*\{)")
# Kineto has written bare nan and inf, nothing at all for a value, and a comma after the last event.
_BAD_VALUE = re.compile(rb'(?<=":)\s*(?:-?(?:nan|inf|NaN|Infinity)\s*)?(?=[,}])')
_LAST_COMMA = re.compile(rb"(?<=\}),\s*(?=\])")
_UNPACKING_ERRORS: Any = (isal_zlib.error, gzip.BadGzipFile)
_ZERO, _NULL = msgspec.Raw(b"0"), msgspec.Raw(b"null")


class TraceError(InputError):
    """Says what is wrong with one file, without its name."""


class _Link(msgspec.Struct, gc=False):
    correlation: int | str | None = None


class Arguments(msgspec.Struct, gc=False):
    """The arguments of an event that describe a collective."""

    shapes: msgspec.Raw = msgspec.field(default=_ZERO, name="Input Dims")
    types: msgspec.Raw = msgspec.field(default=_ZERO, name="Input type")
    collective: Any = msgspec.field(default=None, name="Collective name")
    elements_in: Any = msgspec.field(default=None, name="In msg nelems")
    elements_out: Any = msgspec.field(default=None, name="Out msg nelems")
    dtype: Any = None
    group_size: Any = msgspec.field(default=None, name="Group size")
    group_name: Any = msgspec.field(default=None, name="Process Group Name")
    group_ranks: Any = msgspec.field(default=None, name="Process Group Ranks")


class TraceEvent(msgspec.Struct, gc=False):
    """One event, with the Chrome format's names. `ts` and `dur` are in microseconds."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = 0
    tid: int | str | None = 0
    # Raw, because microseconds since 1970 with three decimals do not fit a double.
    ts: msgspec.Raw = _ZERO
    dur: msgspec.Raw = _ZERO
    # Raw, because most are never looked at.
    args: msgspec.Raw = _NULL


class TraceHeader(msgspec.Struct):
    """The top level of a trace file, with the profiler's names."""

    traceEvents: list[TraceEvent]
    distributedInfo: Any = None
    deviceProperties: Any = None
    baseTimeNanoseconds: Any = None


_decode_events = msgspec.json.Decoder(list[TraceEvent]).decode
_decode_links = msgspec.json.Decoder(list[_Link | None]).decode
_decode_arguments = msgspec.json.Decoder(Arguments | None).decode
_decode_header = msgspec.json.Decoder(TraceHeader).decode
_WholeTime = Annotated[int, msgspec.Meta(gt=-(2**62) // 1000, lt=2**62 // 1000)]
_decode_whole_times = msgspec.json.Decoder(list[_WholeTime]).decode


def decode_trace(path: Path, take: Callable[[list[TraceEvent]], None]) -> TraceHeader:
    """Hand a file's events to `take` in batches, and return the rest of it. Raises TraceError."""
    try:
        with contextlib.closing(_blocks(path)) as blocks:
            return _decode(blocks, take)
    except RecursionError:
        raise TraceError("it is nested deeper than the limit of about 1,000 levels") from None
    except EOFError:
        raise TraceError("it is cut short, as when a job is killed while writing it") from None
    except _UNPACKING_ERRORS as error:
        raise TraceError(f"its compression is damaged ({error})") from None
    except OSError as error:
        raise TraceError(f"it cannot be read ({error.strerror or error})") from None


def correlations(events: Sequence[TraceEvent]) -> list[int | str | None]:
    """Return each event's correlation id, which ties a kernel to the call that launched it."""
    try:
        links = _decode_links(b"[%s]" % b",".join([event.args for event in events]))
    except (msgspec.DecodeError, UnicodeDecodeError):
        return [None] * len(events)
    return [link.correlation if link else None for link in links]


def arguments_of(event: TraceEvent) -> Arguments | None:
    """Decode an event's arguments. Returns None if it has none, or they are damaged."""
    try:
        arguments: Arguments | None = _decode_arguments(event.args)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    return arguments


def whole_number(value: object, below: int) -> int | None:
    """Return a decoded value if it is an integer from 0 up to but not including `below`."""
    return value if isinstance(value, int) and 0 <= value < below else None


def nanoseconds(microseconds: Sequence[msgspec.Raw]) -> NDArray[np.int64]:
    """Convert JSON numbers in microseconds to nanoseconds, exactly, from their text."""
    joined = b",".join(microseconds)
    try:
        with contextlib.suppress(msgspec.ValidationError):
            return integers(_decode_whole_times(b"[%s]" % joined)) * 1000
        texts = joined.replace(b'"', b"").split(b",")
        values = [
            int(t.replace(b".", b"")) if t[-4:-3] == b"." and t[-3:].isdigit() else _slowly(t)
            for t in texts
        ]
        if max(map(abs, values)) < 2**62 and len(values) == len(microseconds):
            return integers(values)
    except (ValueError, ArithmeticError):
        pass
    raise TraceError("an event's ts or dur is not a time in microseconds")


def integers(values: Sequence[int]) -> NDArray[np.int64]:
    """Convert a list to an array, several times faster than NumPy does."""
    return np.frombuffer(struct.pack(f"{len(values)}q", *values), dtype=np.int64)


def _slowly(text: bytes) -> int:
    """Convert a number in any notation to nanoseconds. One that is far too large gives 2**62."""
    value = Decimal(text[:40].decode())
    return round(value * 1000) if value.adjusted() < 19 else 2**62


def _blocks(path: Path) -> Any:
    """Yield a file's bytes in blocks, unpacked if it is gzipped, up to the limits on size."""
    with path.open("rb") as file:
        packed = file.peek(2)[:2] == b"\x1f\x8b"
        with igzip.IGzipFile(fileobj=file) if packed else file as source:
            total = 0
            while block := source.read(BLOCK_BYTES):
                yield block if total else block.removeprefix(b"\xef\xbb\xbf")
                total += len(block)
                if total > MAX_BYTES:
                    raise TraceError(
                        f"it is over the limit of {MAX_BYTES // 2**30} GiB; profile fewer steps"
                    )
                if total > max(RATIO_FROM_BYTES, MAX_RATIO * file.tell()):
                    raise TraceError(
                        f"it unpacks to over the limit of {MAX_RATIO} times its size; if it is a "
                        "real trace, unpack it first"
                    )


def _decode(blocks: Iterator[bytes], take: Callable[[list[TraceEvent]], None]) -> TraceHeader:
    head, pending, retry_at = b"", bytearray(), 0
    for block in blocks:
        pending += block
        if len(pending) > MAX_PIECE_BYTES:
            raise TraceError(
                f"it is damaged or no trace: {MAX_PIECE_BYTES // 2**20} MiB of it, which is the "
                "limit, hold no whole event"
            )
        if len(pending) < retry_at:
            continue
        if not head:
            if bytes(pending.lstrip()[:1]) not in (b"{", b"[", b""):
                raise TraceError("it is not JSON, so it is no PyTorch profiler trace")
            if start := _EVENTS_START.search(pending):
                head = bytes(pending[: start.end()])
                del pending[: start.end() - 1]
        if head and (events := _whole_events(pending)) is not None:
            take(events)
            retry_at = 0
        else:
            retry_at = 2 * len(pending)  # So that a file without progress costs linear time.
    rest = head[:-1] + pending
    if not rest.strip():
        raise TraceError("it is empty")
    try:
        if head.lstrip() == b"[":
            header = TraceHeader(_repairing(_decode_events, rest))
        else:
            header = _repairing(_decode_header, rest)
    except msgspec.ValidationError as error:
        raise TraceError(f"it is JSON, but no PyTorch profiler trace ({error})") from None
    except msgspec.DecodeError as error:
        if "truncated" in str(error):
            raise EOFError from None
        raise TraceError(f"it is damaged ({str(error).partition(' (byte')[0]})") from None
    take(header.traceEvents)
    header.traceEvents = []
    return header


def _whole_events(pending: bytearray) -> list[TraceEvent] | None:
    """Remove and return the whole events at the front of `[event, event, ...`, if there are any.

    Text can only look like the gap between two events, but then what precedes it does not parse.
    """
    # Try the last three gaps near the end, and then about eight spread over all of it.
    for reach in (2**13, len(pending)):
        gaps = list(_BETWEEN_EVENTS.finditer(pending, max(len(pending) - reach, 0)))
        for gap in gaps[:-4:-1] if reach < len(pending) else gaps[:: -(len(gaps) // 8 + 1)]:
            try:
                events = _repairing(_decode_events, pending[: gap.start() + 1] + b"]")
            except msgspec.DecodeError:
                continue
            del pending[1 : gap.end()]
            return events
    return None


def _repairing(decode: Callable[[bytes | bytearray], T], text: bytes | bytearray) -> T:
    """Decode JSON. If its syntax is bad, mend the known faults of traces and try once more."""
    try:
        return decode(text)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if "truncated" in str(error):
            raise
    text = bytes(text).decode(errors="replace").encode().translate(_NO_CONTROLS)
    return decode(_LAST_COMMA.sub(b"", _BAD_VALUE.sub(b"null", text)))


_NO_CONTROLS = bytes.maketrans(bytes(range(32)), b" " * 32)
