"""A collective as one rank sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

#: The stream of a group's collectives. Sends and receives are counted apart for each peer.
COLLECTIVES = ("", -1)


@dataclass(eq=False)
class Group:
    """A process group, and the number of calls that this rank has made in it."""

    name: str
    #: As global ranks, in the group's order. Empty if torch does not know them.
    members: Sequence[int]
    size: int
    description: str
    #: The calls so far on each stream.
    counts: dict[tuple[str, int], int] = field(default_factory=dict)
    #: Its calls run on a device, behind the host.
    on_device: bool = False


@dataclass(eq=False, slots=True)
class Call:
    """One call of a collective, send or receive on this rank."""

    #: The function of torch.distributed, and what it does.
    function: str
    operation: str
    group: Group
    #: The global rank that is sent to or received from, else -1.
    peer: int
    #: The size of the full buffer, as in nccl-tests.
    size_bytes: int
    stream: tuple[str, int]
    #: Its number on its stream, from 1.
    sequence: int
    #: When the host issued it, on its performance counter. No two calls have the same.
    start_ns: int = 0
    #: When its device began it, on the same counter. None unless it was timed there.
    device_start_ns: int | None = None
    #: It ran beside the device's default stream, where computation may have hidden it.
    in_background: bool = False
    #: None while it runs, and if its end could not be seen.
    duration_ns: int | None = None
    failed: bool = False
    #: Its end is only seen when its caller waits, which may be much later.
    until_wait: bool = False
    #: When its caller began to wait for a send or receive on the host, on the same counter.
    waited_from_ns: int | None = None
    when_ended: list[Callable[[Call], None]] = field(default_factory=list)


#: Called as a collective begins. It may give a function to call, on any thread, once it has ended.
Listener = Callable[[Call], Callable[[Call], None] | None]
