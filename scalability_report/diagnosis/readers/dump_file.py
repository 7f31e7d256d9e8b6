"""One Flight Recorder dump: decode it safely, and undo the quirks of its entries."""

from __future__ import annotations

import io
import math
import pickle
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NoReturn

from scalability_profiling.shared.nesting import load_json
from scalability_report.diagnosis.evidence import (
    CODES,
    DEFAULT_GROUP,
    MAX_RANKS,
    RECV,
    SEND,
    UNKNOWN,
)

_LARGEST: Final = 2**63 - 1
_PEERS: Final = re.compile(r"(\d{1,7}) ?(?:->|<-) ?(\d{1,7})")
# In the order of trial: `all_reduce_barrier` is a barrier, and `reduce_scatter` is no scatter.
_NAMES: Final = (
    *("barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all"),
    *("broadcast", "reduce", "gather", "scatter", "send", "recv"),
)
_ELEMENT_BYTES: Final = {
    **dict.fromkeys(("Half", "BFloat16", "Short"), 2),
    **dict.fromkeys(("Float", "Int"), 4),
    **dict.fromkeys(("Double", "Long", "ComplexFloat"), 8),
}
# What reading a field of the wrong type or range raises.
_MALFORMED: Final = (
    KeyError,
    IndexError,
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
    RecursionError,
)


@dataclass(slots=True)
class DumpedCall:
    """One collective, send or receive in a dump."""

    group: str
    operation: int
    sequence: int
    size_bytes: int
    time_ns: int
    completed: bool
    timeout_ns: int
    #: Of a send or receive: this rank's and its peer's position in the group.
    ends: tuple[int, int] | None
    #: The group's counts of collectives and of transfers, which the calls of a batch share.
    counters: tuple[int, int]
    frames: Any

    @property
    def is_transfer(self) -> bool:
        return self.operation in (SEND, RECV)


@dataclass
class Dump:
    """One rank's calls, and what its dump says of each process group, by the group's name."""

    calls: list[DumpedCall] = field(default_factory=list)
    members: dict[str, Sequence[int]] = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)
    #: The last number enqueued and the last completed.
    status: dict[str, tuple[int, int]] = field(default_factory=dict)
    #: Groups with sends or receives, whose numbers get into the status.
    mixed: set[str] = field(default_factory=set)
    gloo: bool = False
    #: gloo counted calls that it did not record.
    hidden_calls: bool = False
    #: The job has at least this many ranks.
    least_world_size: int = 0
    #: The latest time at which it can have been written.
    written_ns: int | None = None
    skipped: int = 0


class _PlainData(pickle.Unpickler):
    """An unpickler that loads only plain data, so that a dump cannot run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it refers to code, which a dump never does")


def operation_code(name: str) -> int:
    """Return an operation's code from any of PyTorch's spellings, such as `_all_gather_base`."""
    plain = name.lower().replace("_", "")
    return CODES[next((known for known in _NAMES if known.replace("_", "") in plain), "unknown")]


def parse_dump(content: bytes, lists: dict[str, Sequence[int]]) -> Dump:
    """Decode a pickled or JSON dump. Raises ValueError if it is not one.

    `lists` is a cache that lets the dumps of a job share their lists of members.
    """
    try:
        is_json = content.lstrip()[:1] in (b"{", b"[")
        raw = load_json(content) if is_json else _PlainData(io.BytesIO(content)).load()
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ValueError(str(error) or type(error).__name__) from error
    if isinstance(raw, list):  # The first version was the entries alone.
        raw = {"entries": raw}
    if not isinstance(raw, dict) or not raw.keys() & {"entries", "pg_config", "pg_status"}:
        raise ValueError("it holds no entries")
    dump = Dump()
    try:
        _read_groups(dump, raw.get("pg_config") or {}, lists)
        names = _read_entries(dump, raw.get("entries") or [])
        if not dump.gloo:
            _read_status(dump, raw.get("pg_status") or {}, names)
            _complete_earlier_collectives(dump)
    except _MALFORMED as error:
        raise ValueError("its fields are not those of a dump") from error
    return dump


def _integer(value: Any) -> int:
    number = int(value)
    if abs(number) > _LARGEST:
        raise OverflowError
    return number


def _read_groups(dump: Dump, config: Mapping[Any, Any], lists: dict[str, Sequence[int]]) -> None:
    for name, group in config.items():
        ranks = group["ranks"] if isinstance(group, dict) else group
        text = ranks if isinstance(ranks, str) else ",".join(str(int(rank)) for rank in ranks)
        if text not in lists:
            members = tuple(map(int, re.findall(r"\d+", text)))
            if max(members, default=0) >= MAX_RANKS:
                raise ValueError
            lists[text] = members
        if name == "":
            # gloo files every group under no name, so this is whichever was created last.
            dump.least_world_size = max(lists[text], default=-1) + 1
            continue
        if lists[text]:
            dump.members[str(name)] = lists[text]
        dump.descriptions[str(name)] = str(group.get("desc", "")) if isinstance(group, dict) else ""


def _read_entries(dump: Dump, entries: Sequence[Any]) -> dict[int, str]:
    """Add the entries to `dump.calls`, and return the name for each of this rank's group ids."""
    names: dict[int, str] = {}
    codes: dict[str, int] = {}
    closed: set[int] = set()
    for entry in entries:
        try:
            title = entry["profiling_name"]
            if title not in codes:
                codes[title] = operation_code(title.partition(":")[2] or title)
            call = _read_entry(dump, entry, codes[title])
            if "pg_id" in entry:
                names[int(entry["pg_id"])] = call.group
        except _MALFORMED:
            dump.skipped += 1
            continue
        if title.endswith(":coalesced"):
            _close_batch(dump, call, closed)
        else:
            dump.calls.append(call)
    _mark_batched_groups(dump, closed)
    return names


def _read_entry(dump: Dump, entry: Mapping[str, Any], operation: int) -> DumpedCall:
    title = entry["profiling_name"]
    named = entry.get("process_group") or (entry["pg_id"], "")
    group, description = map(str, (named, "") if isinstance(named, str) else named)
    if description:
        dump.descriptions[group] = description
    collectives = _integer(entry["collective_seq_id" if "collective_seq_id" in entry else "seq_id"])
    transfers = _integer(entry.get("p2p_seq_id", 0))
    is_transfer = operation in (SEND, RECV)
    if transfers or is_transfer:
        dump.mixed.add(group)
    shapes = entry.get("input_sizes") or []
    types = entry.get("input_dtypes") or [""] * len(shapes)
    size = sum(
        math.prod(map(int, shape[:32])) * _ELEMENT_BYTES.get(kind, 1)
        for shape, kind in zip(shapes, types, strict=False)
    )
    completed = entry.get("state") == "completed"
    if title.startswith("gloo:"):
        dump.gloo, completed = True, bool(entry.get("retired"))
        dump.hidden_calls |= entry.get("op_id", 0) > collectives
        outputs = entry.get("output_sizes") or []
        if group == DEFAULT_GROUP and operation == CODES["all_gather"] and shapes and outputs:
            ranks = math.prod(map(int, outputs[0])) // max(math.prod(map(int, shapes[0])), 1)
            dump.least_world_size = max(dump.least_world_size, ranks if ranks < MAX_RANKS else 0)
    elif completed and entry.get("retired") is False and entry.get("time_discovered_completed_ns"):
        # The watchdog had not seen this one end, so it was the dump that found out.
        dump.written_ns = _integer(entry["time_discovered_completed_ns"])
    ends = _PEERS.search(title) if is_transfer else None
    return DumpedCall(
        group=group,
        operation=operation,
        sequence=(transfers or collectives) if is_transfer else collectives,
        size_bytes=_integer(size) if shapes else UNKNOWN,
        time_ns=_integer(entry.get("time_created_ns") or UNKNOWN),
        completed=completed,
        timeout_ns=int(entry.get("timeout_ms") or 0) * 1_000_000,
        ends=(int(ends[1]), int(ends[2])) if ends else None,
        counters=(collectives, transfers),
        frames=entry.get("frames"),
    )


def _close_batch(dump: Dump, closing: DumpedCall, closed: set[int]) -> None:
    """Give the calls of a batch the state of the entry that closes it.

    The calls of a batch stay `scheduled` for ever; only the entry that closes it has a state.
    """
    calls, first = dump.calls, len(dump.calls)
    while first and first - 1 not in closed:
        if (calls[first - 1].group, calls[first - 1].counters) != (closing.group, closing.counters):
            break
        first -= 1
    if first == len(calls):
        if closing.group in dump.mixed:
            return  # The ring has overwritten the transfers that it closes.
        calls.append(closing)
    elif not calls[first].is_transfer:
        # Uneven gathers become one call per member, and their sizes differ by design.
        del calls[first + 1 :]
        calls[first].size_bytes = UNKNOWN
    for index in range(first, len(calls)):
        calls[index].completed = closing.completed
        closed.add(index)


def _mark_batched_groups(dump: Dump, closed: set[int]) -> None:
    """Mark the calls of finished batches as completed, and drop unreliable sequence numbers.

    A dump of unfinished entries keeps the calls of finished batches, without their ends.
    """
    shared = Counter((call.group, call.is_transfer, call.counters) for call in dump.calls)
    for index, call in enumerate(dump.calls):
        if index not in closed and shared[call.group, call.is_transfer, call.counters] > 1:
            call.completed = True
    batches = [
        call
        for index, call in enumerate(dump.calls)
        if call.is_transfer and (index in closed or shared[call.group, True, call.counters] > 1)
    ]
    batched = {call.group for call in batches}
    newest = {call.group: index for index, call in enumerate(dump.calls) if call.is_transfer}
    for index, call in enumerate(dump.calls):
        if call.is_transfer and call.group in batched and index not in closed:
            call.completed |= index < newest[call.group]
    # Some versions count a batch of transfers as a collective, so members' numbers drift apart.
    drifting = {call.group for call in batches if call.counters[1] == 0}
    for call in dump.calls:
        if call.group in drifting and not call.is_transfer:
            call.sequence = UNKNOWN


def _read_status(dump: Dump, status: Mapping[Any, Any], names: dict[int, str]) -> None:
    """Read each group's last enqueued and completed numbers, and complete the transfers covered."""
    ids = sorted(map(int, status))
    if len(ids) == len(dump.descriptions) and all(map(str.isdecimal, dump.descriptions)):
        # Ids are local and names are shared, but both count groups in the order of creation.
        paired = dict(zip(ids, sorted(dump.descriptions, key=int), strict=True))
        if names.items() <= paired.items():
            names = paired
    if dump.descriptions.get(DEFAULT_GROUP) == "default_pg" and DEFAULT_GROUP not in names.values():
        names.setdefault(0, DEFAULT_GROUP)
    for number, state in status.items():
        if int(number) in names:
            dump.status[names[int(number)]] = (
                max(_integer(state["last_enqueued_collective"]), 0),
                max(_integer(state["last_completed_collective"]), 0),
            )
    # If the status calls a scheduled transfer complete, the group's transfers are batched.
    batched = {
        call.group: call.sequence
        for call in dump.calls
        if call.is_transfer
        and not call.completed
        and call.sequence == dump.status.get(call.group, (0, 0))[1]
    }
    for call in dump.calls:
        if call.is_transfer and call.sequence <= batched.get(call.group, UNKNOWN):
            call.completed = True


def _complete_earlier_collectives(dump: Dump) -> None:
    """Mark a collective as completed if a later one of its group is.

    NCCL runs a group's collectives in order, whatever the entries say.
    """
    done: set[str] = set()
    for call in reversed(dump.calls):
        if call.is_transfer:
            continue
        if call.completed:
            done.add(call.group)
        elif call.group not in dump.mixed and call.group in dump.status:
            call.completed = 0 < call.sequence < dump.status[call.group][1]
        call.completed |= call.group in done
