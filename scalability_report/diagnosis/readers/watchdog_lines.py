"""Find the messages of PyTorch's NCCL watchdog, as torch 1.13 to 2.13 spell them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Final

from scalability_report.diagnosis.readers import desync
from scalability_report.diagnosis.readers.unwrapping import Unwrapped

#: Each message has two of these, so that one wrap cannot hide it.
MARKERS: Final = (
    b"WorkNCCL(",
    b"Watchdog caught",
    b"before timing out",
    b"ast enqueued",
    b"ast completed",
    b"dump signal",
    b"t join collective",
    b"Timeout at collective",
    b" ranks:\n",
)
#: The group of a message that names none.
UNNAMED: Final = "?"

# The expressions are for text without white space.
_MESSAGE: Final = re.compile(
    r"(?P<timeout>Watchdogcaught(?:collectiveoperationtimeout)?)"
    r"(?::[^\[\]]{0,80}?Work[A-Z]CCL\((?:SeqNum=(?P<sequence>\d{1,18}),)?"
    r"OpType=(?P<operation>\w+),(?:NumelIn=(?P<numel_in>\d{1,20}),"
    r"(?:NumelOut=(?P<numel_out>\d{1,20}),)?)?)?"
    r"|(?:(?:at(?:NCCL)?work|sequenceid):(?P<failed>\d{1,18}),?(?:PGstatus:)?)?"
    r"[Ll]astenqueued(?:NCCL)?work:(?P<enqueued>-?\d{1,20}),"
    r"(?:laststarted(?:NCCL)?work:[^,]{1,60},)?"
    r"lastcompleted(?:NCCL)?work:(?P<completed>-?\d{1,20})(?!\d)"
    r"|(?P<signal>flightrecorderdumpsignalfromanother)"
    r"|(?P<aborted>SomeNCCLoperationshavefailedortimedout)"
    r"|(?P<ending>millisecondsbeforetimingout)"
    rf"|{desync.OPENING}"
)
_TAG: Final = re.compile(r"\[rank(\d{1,6})\[?\]|\[\d+,(\d{1,6})\]<std(?:err|out)>")
_PREFIX: Final = re.compile(
    r"\[(?:PG(?:ID\d+PGGUID)?(?P<group>\w{1,64}?)(?:\((?P<description>[^()\[\]]{0,200})\))?)?"
    r"Rank(?P<place>\d{1,6})\]"
)
#: c10's header, such as `[E312 09:14:07.1 ProcessGroupNCCL.cpp:632]`.
_HEADER: Final = re.compile(r":?(?:\[[EWIF][^\[\]]{0,80}\])?")
_RETHROWN: Final = re.compile(r"[A-Za-z]{0,40}terminated[a-z]{0,20}:")
_SIGNALLER: Final = re.compile(r"timeout(?:signal)?from(?:rank(\d{1,6})and|(thislocalrank))")
#: The most characters between a prefix and its message, and between a tag and its message.
_MOST_BETWEEN, _MOST_BEFORE = 200, 600
#: "None yet" is -1, which some versions print unsigned. So is the size of a batch of transfers.
_UNSIGNED_FROM: Final = 2**62


@dataclass(frozen=True)
class Timeout:
    """The call that timed out. None stands for what the message does not say."""

    sequence: int | None = None
    operation: str | None = None
    numel_in: int | None = None
    numel_out: int | None = None


@dataclass(frozen=True)
class Message:
    """What one rank said of one group."""

    #: The global rank, if a tag such as `[rank3]:` gives it.
    rank: int | None
    #: The rank within the group.
    place: int
    group: str = UNNAMED
    description: str = ""
    timeout: Timeout | None = None
    #: The numbers of the last call that it enqueued and the last that it completed.
    status: tuple[int, int] | None = None
    #: The number of the call that the status is about.
    failed: int | None = None
    report: desync.DesyncReport | None = None
    #: It gave up on some call, which the message does not name.
    gave_up: bool = False


def find_messages(passage: Unwrapped) -> Iterator[Message | None]:
    """Yield a passage's messages, and None for each whose author cannot be told.

    Ranks that share an output can have their messages spliced into one line.
    """
    text, start = passage.text, 0
    matches = list(_MESSAGE.finditer(text))
    openings = [match.start() for match in matches if match["reporter"]]
    report_ends = dict(zip(openings, [*openings[1:], len(text)], strict=False))
    unended, last, reports = 0, None, set()
    for match in matches:
        if match["ending"]:
            if not unended:
                yield None  # The beginning of this timeout's line is lost.
            unended = max(unended - 1, 0)
            continue
        unended += bool(match["timeout"])
        start = max(start, match.start() - _MOST_BEFORE)
        before = text[start : match.start()]
        if match["reporter"]:
            body = text[match.end() : report_ends[match.start()]]
            if (content := desync.content(body)) not in reports:
                reports.add(content)
                report = desync.read_report(match, body)
                yield Message(None, report.place, report=report)
        elif "updateperiodically" in before[-_MOST_BETWEEN:]:
            pass  # A healthy job's progress report.
        elif author := _author(passage, start, match.start()):
            message = _with_fields(author, match)
            last = message if message.timeout else last
            yield message
            if match["enqueued"] and (signaller := _SIGNALLER.search(before[-_MOST_BETWEEN:])):
                own = author.place if author.rank is None else author.rank
                rank = own if signaller[2] else int(signaller[1])
                yield Message(rank, rank, gave_up=True)
        elif not match["aborted"]:  # Old versions write that line without any rank.
            yield None
        start = match.end()
    if last and last.timeout and not openings:
        excerpt = desync.read_excerpt(text, last.place, last.timeout.sequence or 0)
        if excerpt:
            yield Message(None, last.place, report=excerpt)


def _author(passage: Unwrapped, start: int, end: int) -> Message | None:
    """Return who wrote the message at `end`, by the prefixes and the tag that follow `start`."""
    text = passage.text
    prefixes = list(_PREFIX.finditer(text, start, end))
    if not prefixes or end - prefixes[-1].end() > _MOST_BETWEEN:
        return None
    prefix = prefixes[-1]
    if "ProcessGroupNCCL.cpp" in text[prefix.end() : end]:
        return None  # The prefix is an earlier line's.
    if len(prefixes) > 1 and _RETHROWN.fullmatch(text, prefixes[-2].end(), prefix.start()):
        prefix = prefixes[-2]
    rank = None
    if tags := list(_TAG.finditer(text, start, prefix.start())):
        tag = tags[-1]
        same_line = passage.line_at(tag.start()) == passage.line_at(prefix.start())
        taken = any(tag.end() <= other.start() < prefix.start() for other in prefixes)
        if _HEADER.fullmatch(text, tag.end(), prefix.start()) or (same_line and not taken):
            rank = int(tag[1] or tag[2])
    description = (prefix["description"] or "").removeprefix("undefined")
    return Message(rank, int(prefix["place"]), prefix["group"] or UNNAMED, description)


def _with_fields(author: Message, match: re.Match[str]) -> Message:
    if match["timeout"] and match["operation"]:
        sizes = _number(match["numel_in"]), _number(match["numel_out"])
        timeout = Timeout(_number(match["sequence"]), match["operation"], *sizes)
        return replace(author, timeout=timeout)
    if match["enqueued"]:
        status = _number(match["enqueued"]) or 0, _number(match["completed"]) or 0
        return replace(author, status=status, failed=_number(match["failed"]))
    return replace(author, gave_up=not match["signal"])


def _number(text: str | None) -> int | None:
    return int(text) if text and 0 <= int(text) < _UNSIGNED_FROM else None
