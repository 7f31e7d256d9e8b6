"""Restore the group hashes that Megatrace's limit on a line's length has cut."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import Final, NamedTuple

#: With this many characters, two communicators of a job do not agree by chance.
_TELLING: Final = 9


class Spelling(NamedTuple):
    """One way in which a rank's lines name a stream."""

    rank: int
    address: str
    hash: str
    #: The line's length, without and with what precedes the time. The limit is on one of them.
    length: int
    width: int
    torn: bool
    #: Its build counts calls per CUDA stream, not per communicator.
    per_stream: bool
    host: str


def restore_hashes(spellings: Sequence[Spelling]) -> tuple[list[str], set[str]]:
    """Return each spelling's hash in its longest form, and those that identify a communicator."""
    texts = sorted({spelling.hash for spelling in spellings})
    length, width = max(s.length for s in spellings), max(s.width for s in spellings)
    # A short hash on a line with room to spare is simply a small number, unless a long one says no.
    whole = {s.hash for s in spellings if 0 < s.length < length and s.width < width and not s.torn}
    longest = {text: _longest(text, texts) for text in texts}
    for text in whole:
        if all(len(other) < _TELLING for other in longest[text]):
            longest[text] = [text]
    at_address: dict[tuple[int, str], set[str]] = defaultdict(set)
    for spelling in spellings:
        at_address[spelling.rank, spelling.address].add(spelling.hash)
    restored = []
    for spelling in spellings:
        text = spelling.hash
        if longest[text] != [text] and text != "0":
            here = _longest(text, sorted(at_address[spelling.rank, spelling.address]))
            text = here[0] if len(here) == 1 else text
            if len(text) >= _TELLING and len(longest[text]) == 1:
                text = longest[text][0]
        restored.append(text)
    identifying = {
        text
        for text in restored
        # The interposing build writes 0 for a communicator whose creation it did not see.
        if text.strip("-0x")
        and longest[text] == [text]
        and (len(text) >= _TELLING or text in whole)
    }
    # A key must be on all members, and one whose hash is beyond repair may be of any that it fits.
    stubs = {text for s, text in zip(spellings, restored, strict=True) if not s.torn}
    stubs -= {*identifying, "0"}
    return restored, {
        text for text in identifying if not any(text[:n] in stubs for n in range(len(text)))
    }


def _longest(text: str, ordered: Sequence[str]) -> list[str]:
    """Return up to two of the hashes that start with `text` and are the start of no other."""
    found: list[str] = []
    for index in range(bisect.bisect_left(ordered, text), len(ordered)):
        if len(found) == 2 or not ordered[index].startswith(text):
            break
        if index + 1 == len(ordered) or not ordered[index + 1].startswith(ordered[index]):
            found.append(ordered[index])
    return found
