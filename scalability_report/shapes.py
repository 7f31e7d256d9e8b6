"""Apply a regular expression to millions of lines, at the speed of arrays.

With every hexadecimal digit blanked out, a log has few different lines. These are its shapes.
The expression runs on one line of each shape, and says where the fields lie in all the others.
So a pattern must accept a to f wherever it accepts a digit; `ScannedLines.number` checks later.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

#: The value of a whole number that a line lacks.
UNKNOWN: Final = -1

Integers = NDArray[np.int64]
Span = tuple[int, int]
#: What a line holds: for each record, a code of the reader's choice and where its fields lie.
Layouts = Iterable[tuple[int, Sequence[Span]]]

_MAX_SHAPES, _MAX_SHAPE_BYTES = 100_000, 2**26
_PADDING: Final = bytes(256)
_U: Final = np.uint64
#: At index n, a mask of the last n bytes of a little-endian word.
_LAST_BYTES: Final = np.array([2**64 - 2 ** (64 - 8 * n) for n in range(9)], dtype=_U)
_FACTORS: Final = np.random.default_rng(0).integers(2**64, size=(8, 32), dtype=_U) | _U(1)


class ScannedLines:
    """The records found in one block, in order. A field that a record lacks is empty.

    Every array that a method returns has shape (records,).
    """

    def __init__(
        self, block: bytes, fields: Sequence[str], line_starts: Integers, layouts: NDArray[Any]
    ) -> None:
        self.code: NDArray[np.int32] = layouts[0]
        self._text = _PADDING + block
        self.line_starts = line_starts
        self._origin = line_starts + len(_PADDING)
        self._fields = {name: layouts[1 + 2 * i : 3 + 2 * i] for i, name in enumerate(fields)}

    def __len__(self) -> int:
        return len(self.code)

    def length(self, field: str) -> NDArray[np.int32]:
        length: NDArray[np.int32] = self._fields[field][1]
        return length

    def end(self, field: str) -> NDArray[np.int32]:
        """Return the position in its line at which the field ends, for each record."""
        end: NDArray[np.int32] = self._fields[field][0]
        return end

    def text(self, field: str, row: int) -> bytes:
        end, length = self._fields[field][:, row].tolist()
        end += int(self._origin[row])
        return self._text[end - length : end]

    def number(self, field: str, base: int = 10) -> Integers:
        """Parse a field of every record as an integer.

        The value is UNKNOWN where the field is empty, too long for 63 bits, or not in that base.
        """
        length = self.length(field)
        most = 18 if base == 10 else 15
        bad = (length == 0) | (length > most)
        value = np.zeros(len(self), _U)
        for index, word in enumerate(self._words_from_end(field, most)):
            letters = word & _U(0x4040404040404040)
            word &= _U(0x0F0F0F0F0F0F0F0F)
            if base == 10:
                bad |= letters != 0
            else:
                word += (letters >> _U(6)) * _U(9)
            # Neighbouring digits are joined in pairs, then fours, then all eight.
            for width, mask in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 2**32 - 1)):
                word *= _U((base**width << 8 * width) + 1)
                word >>= _U(8 * width)
                word &= _U(mask)
            value += word * _U(base ** (8 * index))
        result = value.view(np.int64)
        result[bad] = UNKNOWN
        return result

    def decimal(self, field: str) -> NDArray[np.float64]:
        """Parse a field of every record as a number such as 1,234 or 1.5E-03. Else it is NaN."""
        length, values = self.length(field), np.full(len(self), np.nan)
        for width in np.unique(length[length > 0]).tolist():
            rows = np.flatnonzero(length == width)
            windows = np.ndarray((len(self._text) - width + 1,), f"S{width}", self._text, 0, (1,))
            texts = windows[self._origin[rows] + self.end(field)[rows] - width]
            try:
                values[rows] = texts.astype(float)
            except ValueError:
                values[rows] = [_decimal(text.replace(b",", b"")) for text in texts.tolist()]
        return values

    def nanoseconds(self, fraction: str) -> Integers:
        """Parse a field that holds up to nine decimals of a second. An empty one is 0."""
        length = self.length(fraction)
        scaled = self.number(fraction) * (10 ** np.arange(9, -1, -1))[length]
        return np.where(length == 0, 0, scaled)

    def look_up(
        self,
        known: dict[int, int],
        work_out: Callable[[int], int],
        fields: Sequence[str],
        *columns: NDArray[Any],
    ) -> Integers:
        """Return `work_out(row)` for each row, calling it once per set of fields and columns.

        `known` caches the values from earlier blocks, by a 64-bit digest.
        """
        digest = np.zeros(len(self), _U)
        texts = (self._words_from_end(field, len(_PADDING)) for field in fields)
        parts = [(column.astype(_U) for column in columns), *texts]
        for factors, words in zip(_FACTORS, parts, strict=False):
            for factor, word in zip(factors, words, strict=False):
                word ^= word >> _U(32)  # Else a word's last bytes would reach few of the bits.
                word *= factor
                digest += word
        kinds = np.sort(digest)
        kinds = kinds[np.concatenate([[True], kinds[1:] != kinds[:-1]])]
        kind = np.searchsorted(kinds, digest)
        digests = kinds.tolist()
        if not all(map(known.__contains__, digests)):
            first = np.full(len(kinds), len(self))
            np.minimum.at(first, kind, np.arange(len(self)))
            for row, each in sorted(zip(first.tolist(), digests, strict=True)):
                if each not in known:
                    known[each] = work_out(row)
        return np.fromiter(map(known.__getitem__, digests), np.int64, len(digests))[kind]

    def _words_from_end(self, field: str, most: int) -> Iterable[NDArray[np.uint64]]:
        """Yield a field eight bytes at a time from its end, with zeros for what precedes it."""
        end, length = self._fields[field]
        shortest, longest = int(length.min()), min(int(length.max()), most)
        if not longest:
            return
        width = -(-longest // 8) * 8
        # One gather for the whole field: gathering is the slowest step.
        windows = np.ndarray((len(self._text) - width + 1,), f"V{width}", self._text, strides=(1,))
        words = windows[self._origin + (end - width)].view("<u8").reshape(len(self), -1)
        for offset, word in zip(range(0, width, 8), words.T[::-1], strict=True):
            if shortest == longest or shortest >= offset + 8:
                yield word & _LAST_BYTES[min(shortest - offset, 8)]
            else:
                yield word & _LAST_BYTES.take(length - offset, mode="clip")


def _decimal(text: bytes) -> float:
    try:
        return float(text)
    except ValueError:  # A letter stands where the line's shape has a digit.
        return np.nan


class Scanner:
    """Finds the fields in blocks of lines, and remembers their shapes from block to block."""

    def __init__(self, fields: Sequence[str], describe: Callable[[bytes], Layouts]) -> None:
        self._fields = fields
        self._describe = describe
        # Once it has freed an array this large, glibc keeps each block's memory for the next.
        # Handing it back and faulting it in again took a third of the time.
        np.empty(30 * 2**20, np.uint8)
        self._forget()

    def _forget(self) -> None:
        self._shapes: defaultdict[bytes, int] = defaultdict(itertools.count().__next__)
        self._bytes = 0
        self._counts = np.zeros(0, np.int64)
        self._layouts = np.zeros((1 + 2 * len(self._fields), 0), np.int32)

    def scan(self, block: bytes) -> ScannedLines:
        """Return the records in a block of whole lines."""
        if len(self._shapes) > _MAX_SHAPES or self._bytes > _MAX_SHAPE_BYTES:
            self._forget()
        text = np.frombuffer(block, np.uint8)
        kept = (text - np.uint8(ord("0")) > 9) & (text - np.uint8(ord("a")) > 5)
        lines = (text * kept.view(np.uint8)).tobytes().split(b"\n")[:-1]
        shape = np.fromiter(map(self._shapes.__getitem__, lines), np.int64, len(lines))
        ends = np.flatnonzero(text == ord("\n"))
        starts = np.concatenate([[0], ends[:-1] + 1])
        if len(new := np.flatnonzero(shape >= len(self._counts))):
            new = new[np.unique(shape[new], return_index=True)[1]]
            spans = zip(starts[new].tolist(), ends[new].tolist(), strict=True)
            self._learn([block[start:end] for start, end in spans])
        self._latest = block, shape, starts, ends
        counts = self._counts[shape]
        layout = (np.cumsum(self._counts) - self._counts)[shape]
        if (counts != 1).any():
            starts = np.repeat(starts, counts)
            layout = np.repeat(layout - np.cumsum(counts) + counts, counts) + np.arange(len(starts))
        return ScannedLines(block, self._fields, starts, self._layouts.take(layout, axis=1))

    def examples(self) -> bytes:
        """Return one line of each shape in the latest block. Searching them is far quicker."""
        block, shape, starts, ends = self._latest
        firsts = np.unique(shape, return_index=True)[1]
        spans = zip(starts[firsts].tolist(), ends[firsts].tolist(), strict=True)
        return b"".join(block[start : end + 1] for start, end in spans)

    def _learn(self, lines: Sequence[bytes]) -> None:
        counts = []
        flat: list[int] = []
        for line in lines:
            records = list(self._describe(line))
            counts.append(len(records))
            self._bytes += len(line)
            for code, spans in records:
                flat.append(code)
                for start, end in spans:
                    flat += (end, end - start)
        self._counts = np.concatenate([self._counts, counts])
        layouts = np.array(flat, np.int32).reshape(-1, len(self._layouts)).T
        self._layouts = np.concatenate([self._layouts, layouts], axis=1)
