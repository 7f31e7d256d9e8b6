"""Complete the groups in the watchdog's messages with the members that said nothing.

The highest rank that spoke is not a group's last, and the silent ranks are the suspects.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Final

from scalability_report.diagnosis.evidence import DEFAULT_GROUP, Evidence, Stream

#: How the reader describes a group whose purpose the messages do not give.
_UNDESCRIBED: Final = ("group ", "an unnamed group")


def with_silent_members(evidence: Evidence, world_size: int) -> Evidence:
    """Return the evidence with each group of unstated size extended to fit `world_size` ranks."""
    has_parts = any(not _counts_from_zero(stream) for stream in evidence.streams if stream.members)
    members = {
        key: _members(stream, world_size, has_parts=has_parts)
        for key, stream in {stream.key: stream for stream in evidence.streams}.items()
        if stream.members and (stream.size is None or key == DEFAULT_GROUP)
    }
    streams = [replace(s, members=members.get(s.key, s.members)) for s in evidence.streams]
    return replace(evidence, streams=streams)


def _counts_from_zero(stream: Stream) -> bool:
    """Return whether the ranks within the group are the global ones."""
    return bool(stream.members and stream.members[-1] == len(stream.members) - 1)


def _members(stream: Stream, world_size: int, *, has_parts: bool) -> range:
    """Return all ranks if nothing shows that the group is a part of the job.

    Otherwise, return the smallest group that holds its known members and divides the job evenly.
    """
    known = stream.members or [stream.rank]
    anonymous = stream.description.startswith(_UNDESCRIBED) and not has_parts
    if stream.key == DEFAULT_GROUP or (anonymous and _counts_from_zero(stream)):
        return range(world_size)
    first, stride = known[0], known[1] - known[0] if len(known) > 1 else 1
    most = (world_size - 1 - first) // stride + 1
    sizes = range(max(len(known), 2), most + 1)
    size = next((size for size in sizes if world_size % (size * stride) == 0), len(known))
    return range(first, first + size * stride, stride)
