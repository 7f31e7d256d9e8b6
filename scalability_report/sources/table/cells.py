"""Parse numbers and durations in a table's cells. An ambiguous one is an error, never a guess."""

from __future__ import annotations

import datetime
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping

from scalability_report.sources.table.files import Cell
from scalability_report.sources.table.headers import ColumnHeader
from scalability_report.sources.table.stated import column_flag
from scalability_report.sources.units import MULTIPLES, SECONDS

MISSING = {"", "-", "--", "–", "—", "na", "n/a", "#n/a", "nan", "null", "none", "?", "tbd"}
MISSING |= {"oom", "failed", "timeout", "crashed", "not measured", "out of memory"}
#: Counts, times and rates must be below this, and times and rates above its inverse.
MAX_VALUE = 1e15

#: In characters: the length from which a cell is no evidence of the decimal mark, and the most of a
#: cell that is parsed.
_LONG_CELL, _MAX_PARSED = 60, 200
_DIGITS = r"[.,]?\d(?:[\d.,]|[ '\u2019_](?=\d{3}(?!\d)))*"
_NUMBER = rf"[-+]?{_DIGITS}(?:e[-+]?\d{{1,3}})?"
_WITH_UNIT = re.compile(rf"(?P<number>{_NUMBER})\s*(?P<unit>[^\W\d][^\d]*|%|/\w+)?")
_SUPERSCRIPT = "[⁰¹²³⁴-⁹]"
_POWER = rf"(?:(?<=\b10)|(?<=\b2))(?={_SUPERSCRIPT})"
#: A footnote's mark, or a speedup or share after a value, as in `380 (3.8x)`.
_REMARK = re.compile(rf"(?<=\S) ?(?:{_SUPERSCRIPT}+|[*†‡]+|\([-+]?[\d.,]+ ?[x×%]\))$")
_EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_CLOCK = re.compile(r"(?:(\d+)(?:-| days?,? ))?(\d+):([0-5]?\d)(?::([0-5]?\d))?([.,]\d+)?")


class CellError(ValueError):
    """A cell cannot be read. The message completes a sentence whose subject is the cell."""


class DoubtError(CellError):
    """A cell has two readings, and so has its whole column. Only the user can settle that."""


def starts_with_number(cell: Cell) -> bool:
    return not isinstance(cell, str) or bool(re.match(r"[-+.~≈]?\d", cell))


def is_missing(cell: Cell) -> bool:
    return isinstance(cell, str) and cell.casefold() in MISSING


def decimal_mark(cells: Iterable[Cell]) -> set[str]:
    """Return the marks that these cells prove to be decimal. `1,234` proves nothing."""
    marks = set()
    for cell in cells:
        for digits in (
            re.findall(_DIGITS, cell) if isinstance(cell, str) and len(cell) < _LONG_CELL else ()
        ):
            digits = digits.rstrip(".,")
            found = re.findall("[.,]", digits)
            if len(found) > 1 and len(set(found)) == 1:
                marks.add("," if found[0] == "." else ".")
            elif found and not _EITHER.fullmatch(digits):
                marks.add(found[-1])
    return marks


def quantity(cell: Cell, mark: str | None) -> tuple[float, str]:
    """Return a cell's number and the unit after it. `mark` is the file's decimal mark, if known."""
    if isinstance(cell, float):
        return cell, ""
    match = _WITH_UNIT.fullmatch(_plain(cell))
    if match is None:
        raise CellError("is not a number")
    return _number(match["number"], mark), (match["unit"] or "").strip(" .")


def measure(cell: Cell, mark: str | None, units: Mapping[str, float], bare: float) -> float:
    """Return a cell's number times its unit's factor in `units`, or times `bare` if it has none."""
    value, unit = quantity(cell, mark)
    if unit and unit not in units:
        raise CellError(f"has the unit “{unit}”, which is none of {', '.join(list(units)[:40])}")
    return value * (units[unit] if unit else bare)


def seconds(cell: Cell, mark: str | None, header: ColumnHeader) -> float:
    """Return a duration such as `90`, `1.5 min`, `1m 30s` or `0:01:30` in seconds."""
    text = _plain(cell)
    if header.has_no_hours and re.fullmatch(r"(\d+ days?, )?[1-9]\d*:\d\d:00", text):
        raise DoubtError("has hours, though the header has none; a spreadsheet may have added :00")
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    text = re.sub(r"(?<=\dm)(?= ?\d\d?$)( ?\d\d?)", r"\1s", text)
    if clock := _CLOCK.fullmatch(text):
        return _clock_s(clock, header)
    parts = re.findall(r"(\d[\d.,]*)\s*([^\W\d]+)\s*", text)
    if len(parts) > 1 and re.fullmatch(r"(\d[\d.,]*\s*[^\W\de]\D*)+", text):  # 1h 2m 3s
        return sum(measure(number + unit, mark, SECONDS, 1) for number, unit in parts)
    if isinstance(cell, str):
        cell = re.sub(r"\s*(/|per )\s*(epoch|step|it|iter)$", "", text)
    return measure(cell, mark, SECONDS, header.factor or 1)


def count(cell: Cell, mark: str | None) -> int:
    """Return a cell's positive whole number, which may have a word after it, as in `8 GPUs`."""
    if isinstance(cell, str) and _EITHER.fullmatch(cell) and not cell.endswith("000"):
        mark = "," if "." in cell else "."  # It is whole, so 1.024 can only be 1024.
    if isinstance(cell, str):
        cell = re.sub(r"^(\d+) ?[x×] ?[A-Za-z].*", r"\1", cell)  # 8x A100
    value, unit = quantity(cell, mark)
    if not re.fullmatch(r"(gpu|node|worker|rank|device|sample)s?|process(es)?|x|", unit):
        raise CellError("is not a plain number")
    if not (1 <= value < MAX_VALUE and value.is_integer()):
        raise CellError("must be a whole number from 1 up")
    return int(value)


def amount(cell: Cell, mark: str | None, factor: float | None) -> int:
    """Return a large count such as `7B` or `4,096`. `factor` is the header's, as for `(M)`."""
    if not factor and not re.search(r"[a-z]$", _plain(cell)):
        return count(cell, mark)
    value = measure(cell, mark or ".", MULTIPLES, factor or 1)
    if not 1 <= value < MAX_VALUE:
        raise CellError("must be 1 or more")
    return round(value)


def rounding(cell: Cell, mark: str | None) -> float:
    """Return the share of a cell's number that its last digit stands for: 0.04 for `2.5`."""
    number = re.search(_DIGITS, _plain(cell))
    digits = re.sub(r"\D", "", number[0] if number else "")
    if number and (mark or ".") not in number[0]:
        digits = re.sub("0{3,}$", "", digits)  # 1200000 was rounded, but 1200 need not be.
    return 1 / max(int(digits or 1), 1)


def _plain(cell: Cell) -> str:
    """Return a cell's text in lower case, without a spread, a remark or a spreadsheet's quoting."""
    text = re.sub(_POWER, "^", str(cell)[:_MAX_PARSED])
    text = unicodedata.normalize("NFKC", _REMARK.sub("", text)).casefold().replace("−", "-")
    text = re.sub(r"\s*(±|\+/-)\s*[\d.,]+", "", text)  # The spread is not read.
    return re.sub(r'^="(.*)"$|^[\'~≈]\s*', r"\1", text.replace("\u200b", "").strip())


def _number(text: str, mark: str | None) -> float:
    digits, _, exponent = re.sub(r"[ '\u2019_]", "", text).partition("e")
    unsigned = digits.lstrip("+-")
    if _EITHER.fullmatch(unsigned) and not exponent:
        if mark is None:
            small, large = (re.sub("[.,]", to, unsigned) for to in (".", ""))
            mark_in_it = re.sub(r"\d", "", unsigned)
            other = "." if mark_in_it == "," else ","
            raise DoubtError(
                f"may mean {small} or {large}. Add --decimal {mark_in_it} for the first, or "
                f"--decimal {other} for the second"
            )
    else:
        mark = (decimal_mark([unsigned]) or set(re.findall("[.,]", unsigned)) or {"."}).pop()
    group, point = re.escape("," if mark == "." else "."), re.escape(mark)
    if not re.fullmatch(
        rf"(\d*|\d{{1,3}}({group}\d{{2,3}})*{group}\d{{3}})({point}\d*)?", unsigned
    ):
        raise CellError("is not a number")
    value = float(re.sub(group, "", digits).replace(mark, ".") + f"e{exponent or 0}")
    if not math.isfinite(value):
        raise CellError("is too large")
    return value


def _clock_s(clock: re.Match[str], header: ColumnHeader) -> float:
    """Return a time such as 1:30 in seconds. The header may have to say what its parts are."""
    days, first, second, third, fraction = clock.groups()
    rest = float("0." + (fraction or ".0")[1:])
    days_s = int(days or 0) * 86400
    if third is not None:
        return days_s + int(first) * 3600 + int(second) * 60 + int(third) + rest
    by_unit = {1.0: 1.0, 60.0: 1.0, 3600.0: 60.0}.get(header.factor or 0)
    last_s = 60.0 if days else 1.0 if fraction else header.clock_s or by_unit
    if last_s is None:
        flag = column_flag(f"{header.meaning} (mm:ss)", header.text)
        raise DoubtError(
            f"may be minutes and seconds, or hours and minutes. Add {flag}, or the same with (h:mm)"
        )
    return days_s + (int(first) * 60 + int(second) + rest) * last_s
