"""Format numbers, names and lists for people to read."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Collection, Iterable, Sequence

NOT_MEASURED = "–"

#: Magnitudes in this range are written out in full, and others with an exponent.
_MIN_PLAIN, _MAX_PLAIN = 1e-7, 1e15
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Return the text without control characters, which can steer a terminal or break a figure."""
    return _UNPRINTABLE.sub(lambda match: " " if match[0].isspace() else "\ufffd", text)


def number(value: float | None, digits: int = 3) -> str:
    """Format a number with at least `digits` significant digits. Only extremes get an exponent."""
    if value is None:
        return NOT_MEASURED
    if value == 0:
        return "0"
    if not _MIN_PLAIN <= abs(value) < _MAX_PLAIN:
        return f"{value:.{digits - 1}e}"
    magnitude = math.floor(math.log10(abs(float(f"{value:.{digits}g}"))))
    return f"{value:,.{max(digits - 1 - magnitude, 0)}f}"


def percent(fraction: float | None, decimals: int = 1) -> str:
    """Format a fraction as a percentage, without the % sign."""
    return NOT_MEASURED if fraction is None else f"{fraction * 100:.{decimals}f}"


def byte_size(size_bytes: float | None) -> str:
    """Format a size in binary units, such as "1.5 MiB"."""
    if size_bytes is None:
        return NOT_MEASURED
    power = min(max(int(size_bytes).bit_length() - 1, 0) // 10, 4)
    amount = size_bytes / 1024**power
    return f"{amount:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def duration(time_s: float) -> str:
    """Return a time in the unit that suits it, such as "45.0 s", "12.3 min" or "4.50 h"."""
    unit, unit_s = ("h", 3600) if time_s >= 7200 else ("min", 60) if time_s >= 120 else ("s", 1)
    return f"{number(time_s / unit_s)}\u00a0{unit}"


def abbreviated(count: float) -> str:
    """Format a large count as people say it, such as "8.03 B". Below a million it is exact."""
    for amount, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if count >= amount:
            return f"{count / amount:.4g} {letter}"
    return f"{count:,.0f}"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 rank" or "8 ranks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def guard_formula(text: str) -> str:
    """Return a CSV cell's text, after an apostrophe if a spreadsheet would run it as a formula."""
    return f"'{text}" if text.lstrip("' ").startswith(_FORMULA_STARTS) else text


def unguard_formula(text: str) -> str:
    """Remove the apostrophe that `guard_formula` added, if any."""
    return text[1:] if text.startswith("'") and guard_formula(text[1:]) == text else text


def listing(items: Iterable[object], most: int = 6) -> str:
    """Join items as "a, b and c". Those after the first `most` are only counted."""
    texts = [str(item) for item in items]
    if len(texts) > most:
        return f"{', '.join(texts[:most])} and {len(texts) - most} more"
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def suggest(wanted: str, known: Sequence[str], plural: str) -> str:
    """Return a sentence that offers the known names close to `wanted`, or else lists the known."""
    folded = {name.casefold(): name for name in known}
    near = [folded[name] for name in difflib.get_close_matches(wanted.casefold(), folded, n=5)]
    near += [name for key, name in folded.items() if wanted.casefold() in key and name not in near]
    if near:
        return f"Did you mean {' or '.join(f'“{name}”' for name in near[:5])}?"
    if not known:
        return f"There are no {plural}."
    return f"The {plural} are {listing((f'“{name}”' for name in dict.fromkeys(known)), 12)}."


def format_numbers(numbers: Iterable[int], most_ranges: int = 12) -> str:
    """Return the numbers as sorted ranges, such as `0-3, 7`."""
    ranges: list[list[int]] = []
    for number in sorted(set(numbers)):
        if ranges and number == ranges[-1][1] + 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    texts = [str(first) if first == last else f"{first}-{last}" for first, last in ranges]
    return ", ".join(texts[:most_ranges]) + (", ..." if len(texts) > most_ranges else "")


def named(ranks: Collection[int]) -> str:
    """Return the ranks as words for a sentence, such as "rank 3" or "ranks 0 and 2"."""
    text = listing(sorted(ranks)) if len(ranks) < 3 else format_numbers(ranks, 8)
    return f"rank {text}" if len(ranks) == 1 else f"ranks {text}"
