"""Read the report of TORCH_NCCL_DESYNC_DEBUG, which says how far each member of a group came."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Final

from scalability_report.diagnosis.evidence import MAX_WORLD_SIZE

#: All expressions are for text without white space.
OPENING: Final = r"\[(?P<reporter>\d{1,6})\]Timeoutatcollective:(?P<stuck_in>\w+),#(?P<at>\d{1,18})"
_PLACES: Final = r"\[(\d{1,6}(?:,\d{1,6})*)\]"
_NEVER_JOINED: Final = re.compile(rf"ranks{_PLACES}arethelaggingranks")
_LAGGING: Final = re.compile(rf"{_PLACES}(joinedbutdidn.?tfinish|finished)collective#(\d{{1,18}})")
_SNAPSHOT: Final = re.compile(
    rf"#(\d{{1,18}})(?:started|finished)ranks:|{_PLACES}(started|finished)(?!collective)([A-Za-z_]+)"
)


@dataclass(frozen=True)
class MemberState:
    """The last collective that one member started."""

    #: It counts from 1, and is 0 if the member never started one.
    sequence: int
    finished: bool
    operation: str = ""


@dataclass(frozen=True)
class DesyncReport:
    """One member's report. Members go by their place, which is their rank within the group."""

    #: The place of the member that wrote it, and the collective that this member started last.
    place: int
    sequence: int
    operation: str
    states: tuple[tuple[int, MemberState], ...]
    #: The group's size, if the report lists every member.
    size: int | None


def content(body: str) -> tuple[str, ...]:
    """Return a key that is equal for the copies of a report that a group's members write."""
    expressions = (_NEVER_JOINED, _LAGGING, _SNAPSHOT)
    return tuple(match[0] for one in expressions for match in one.finditer(body))


def read_excerpt(text: str, place: int, sequence: int) -> DesyncReport | None:
    """Return the report of which `text` quotes only who never joined the call `sequence`.

    `place` is that of a member that timed out in the call. Returns None if there is no such line.
    """
    states = {
        lagging: MemberState(int(number), finished=True)
        for places, verb, number in _LAGGING.findall(text)
        if verb == "finished" and int(number) < sequence
        for lagging in _places(places)
    }
    return DesyncReport(place, sequence, "", tuple(states.items()), None) if states else None


def read_report(opening: re.Match[str], body: str) -> DesyncReport:
    """Return the report that begins with a match of OPENING, and goes on with `body`."""
    states: dict[int, MemberState] = {}
    if never := _NEVER_JOINED.search(body):
        states |= dict.fromkeys(_places(never[1]), MemberState(0, finished=True))
    for places, verb, number in _LAGGING.findall(body):
        states |= dict.fromkeys(_places(places), MemberState(int(number), verb == "finished"))
    sequence, listed = None, set[int]()
    for number, places, verb, operation in _SNAPSHOT.findall(body):
        if number:
            sequence = int(number)
        elif sequence is not None:
            state = MemberState(sequence, verb == "finished", operation)
            states |= dict.fromkeys(_places(places), state)
            listed.update(_places(places))
    place = int(opening["reporter"])
    whole = place in listed and len(listed) == max(states) + 1
    return DesyncReport(
        place,
        int(opening["at"]),
        opening["stuck_in"],
        tuple(sorted(states.items())),
        len(listed) if whole else None,
    )


def _places(text: str) -> list[int]:
    return [place for place in map(int, text.split(",")) if place < MAX_WORLD_SIZE]
