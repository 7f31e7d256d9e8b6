"""Read what the words above a table state plainly, such as “8 GPUs” or “global batch size 16”."""

from __future__ import annotations

import re

from scalability_report.sources.table.finding import FoundTable
from scalability_report.sources.table.headers import SPEEDS, is_derived, read_header
from scalability_report.sources.units import is_per_node, is_per_worker

#: A longer paragraph is prose, whose numbers need not be about the table below it.
_MAX_CAPTION_LENGTH = 300
#: The longest name of a speed, such as “average throughput in tokens per second per GPU”.
_MAX_SPEED_WORDS = 8
_COUNT = r"(?<![\w.,/-])(\d{1,3}(?:,\d{3})+|\d{1,7})"
_WHOLE = r"(?![\w/-]|[.,]\d| ?(?:[kKmM]\b|tokens|million|per |to |or |and \d|, \d|[x×*]))"
_GPUS = r"(?: ?[x×])?(?: (?:NVIDIA|AMD))?(?: ?[A-Z]{1,2}\d{2,3}\w?(?:[ -]\d+ ?GB)?)?[ -]GPUs?\b"
_FACTS = {
    "gpus": re.compile(rf"{_COUNT}{_GPUS}(?! (?:per|each|in each|nodes?)\b| ?/)"),
    "nodes": re.compile(rf"{_COUNT} nodes?\b"),
    "gpus per node": re.compile(rf"{_COUNT}{_GPUS}(?: per | ?/ ?)node"),
    "global batch size": re.compile(rf"(?i)global batch(?: size)?(?: of| =|:)? {_COUNT}{_WHOLE}"),
    "sequence length": re.compile(rf"(?i)sequence length(?: of| =|:)? {_COUNT}{_WHOLE}"),
    "model": re.compile(
        r"(?<![\w.])((?:(?!The |Our |An? )[A-Z][\w-]* (?:\d[\d.]* )?)?\d+(?:\.\d+)?[BM]) model\b"
    ),
}
#: What stands before a number that is one of several, a limit or a factor.
_ONE_OF_SEVERAL = re.compile(r"(?:\d[BM]?(?:,|,? and|,? or| ?[-–x×]| vs\.?)|\bto|\bthan) ?$")


def caption_of(table: FoundTable) -> str:
    """Return a table's title together with the paragraph above it, unless that is long prose."""
    parts = dict.fromkeys([table.grid.heading, table.title, table.grid.paragraph])
    return ". ".join(part for part in parts if 0 < len(part) <= _MAX_CAPTION_LENGTH)


def facts_in(caption: str) -> dict[str, str]:
    """Return each value that a caption gives exactly once, under the header that it would have."""
    facts = {}
    for key, pattern in _FACTS.items():
        matches = list(pattern.finditer(caption))
        values = {match[1].replace(",", "") for match in matches}
        if len(values) == 1 and not any(
            _ONE_OF_SEVERAL.search(caption[: match.start(1)]) for match in matches
        ):
            facts[key] = values.pop()
    if "nodes" in facts and "gpus" in facts:
        return {}  # In “2 nodes with 8 GPUs”, the GPUs may be one node's or all.
    return facts


def rate_above(table: FoundTable) -> str | None:
    """Return the rate that the words above a table name, if only one of their sentences has one."""
    words = dict.fromkeys([table.grid.heading, table.title, table.grid.paragraph])
    sentences = (sentence for text in words for sentence in text.split(". "))
    rated = [one for one in sentences if re.search(r"(?i)(/ ?|per )(s|sec|second)\b", one)]
    return speed_in(rated[0]) if len(rated) == 1 and len(rated[0]) <= _MAX_CAPTION_LENGTH else None


def speed_in(caption: str) -> str | None:
    """Return the words with which a caption names one speed and its unit, such as “images/s”."""
    words = re.findall(r"[^\s()\[\],:.]+", caption)
    spans = (
        " ".join(words[start : start + length])
        for length in range(_MAX_SPEED_WORDS, 0, -1)
        for start in range(len(words) - length + 1)
    )
    named = (read_header(0, span) for span in spans)
    speed = next((h.text for h in named if h.meaning in SPEEDS and h.factor), None)
    if speed is None:
        return None
    rest = " ".join(words).replace(speed, "")
    is_qualified = re.search(r"(?i)\b(thousands?|millions?|each|\w+/s(ec)?)\b", rest)
    if is_qualified or is_derived(rest) or is_per_worker(rest) or is_per_node(rest):
        return None
    return speed
