"""Find the files under some paths, and turn one into blocks of plain lines."""

from __future__ import annotations

import os
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Final

from isal import isal_zlib

from scalability_profiling.errors import InputError

BLOCK_BYTES = 2**20  # Small enough that its columns stay in the cache.
HEAD_BYTES: Final = 2**16
MAX_FILES = 200_000
MAX_BYTES = 64 * 2**30
#: Real logs unpack to 10 to 100 times their size. Small files are exempt.
MAX_RATIO, RATIO_FROM_BYTES = 500, 256 * 2**20
MAX_LINE_BYTES = 2**20
#: Text has at most one control character in this many bytes.
_BYTES_PER_CONTROL = 50

#: Ends a line whose end may be lost, so that a number cut short is not taken for whole.
TORN: Final = b"\x1a"

_GZIP: Final = b"\x1f\x8b"
_UNPACKING_ERROR: Any = isal_zlib.error
_ESCAPES = re.compile(rb"\x1b(?:\[[0-9;?]*[A-Za-z]|\([A-Z])")
_NULS = re.compile(rb"\x00+")
_NOT_CONTROLS: Final = bytes([0, 8, 9, 10, 12, 13, 27, *TORN, *range(32, 256)])
_ARCHIVES: Final = (b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"7z\xbc\xaf")
_FOREIGN_FOLDERS: Final = frozenset({".git", "__MACOSX", "__pycache__", "site-packages"})


class FileError(InputError):
    """Says what is wrong with one file, without its name."""


def find_files(paths: Sequence[Path], warnings: list[str]) -> dict[Path, int]:
    """Return the files under `paths` with their sizes in bytes, each once despite any links."""
    found: dict[Path, int] = {}
    seen: set[tuple[int, int]] = set()
    for path in paths:
        if not os.path.lexists(path):
            raise InputError(f"{path} does not exist. Give a file, or a folder of them.")
    waiting = [(path, True) for path in reversed(paths)]
    while waiting:
        path, named = waiting.pop()
        try:
            status = path.stat()
            if status.st_ino and (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            if path.is_dir():
                inside = (item for item in path.iterdir() if item.name not in _FOREIGN_FOLDERS)
                waiting += [(item, False) for item in sorted(inside, reverse=True)]
            elif named or path.is_file():  # A pipe that is merely lying there would block.
                found[path] = status.st_size
        except OSError as error:
            warnings.append(f"{path} cannot be read ({error.strerror or error}).")
        if len(found) + len(waiting) > MAX_FILES:
            raise InputError(
                f"There are more than {MAX_FILES:,} files. Give the folder that holds the logs."
            )
    return found


def contents(path: Path) -> Generator[bytes, None, None]:
    """Yield a file's content in pieces, unpacked if it is gzipped.

    The first piece holds at least HEAD_BYTES, if the file does. What precedes any damage is yielded
    before FileError is raised.
    """
    held = b""
    problem = None
    try:
        with path.open("rb") as file:
            for piece in _unpacked(file):
                held += piece
                if len(held) >= HEAD_BYTES:
                    yield held
                    held = b""
    except OSError as error:
        problem = FileError(f"it cannot be read ({error.strerror or error})")
    except FileError as error:
        problem = error
    if held:
        yield held
    if problem:
        raise problem


def _unpacked(file: BinaryIO) -> Iterator[bytes]:
    data = file.read(BLOCK_BYTES)
    packed = data.startswith(_GZIP)
    read = len(data)
    given = 0
    unpacker = isal_zlib.decompressobj(31)
    while True:
        piece = data
        if packed:
            if unpacker.eof and (data := data.lstrip(b"\0")):
                unpacker = isal_zlib.decompressobj(31)
            try:
                piece = b"" if unpacker.eof else unpacker.decompress(data, BLOCK_BYTES)
            except _UNPACKING_ERROR as error:
                raise FileError(f"its compression is damaged ({error})") from None
        given += len(piece)
        if given > MAX_BYTES:
            raise FileError(f"it is larger than the limit of {MAX_BYTES // 2**30} GiB")
        if given > max(RATIO_FROM_BYTES, MAX_RATIO * read):
            raise FileError(f"it unpacks to more than the limit of {MAX_RATIO} times its size")
        yield piece
        if packed and (piece or data):
            data = unpacker.unused_data if unpacker.eof else unpacker.unconsumed_tail
            if data or (piece and not unpacker.eof):
                continue
        data = file.read(BLOCK_BYTES // 4 if packed else BLOCK_BYTES)
        read += len(data)
        if not data:
            break
    if packed and not unpacker.eof:
        raise FileError("its compression is cut short, so its last lines are missing")


def is_archive(path: Path, head: bytes) -> bool:
    """Whether a file is an archive, or is compressed with something other than gzip."""
    # A checkpoint is a zip file too, so there the name must decide.
    zipped = head.startswith(b"PK\3\4") and path.suffix.lower() == ".zip"
    return zipped or head.startswith(_ARCHIVES) or head[257:262] == b"ustar"


def is_binary(block: bytes) -> bool:
    """Whether the start of a block has too many control characters to be text."""
    sample = block[:4096]
    return len(sample.translate(None, _NOT_CONTROLS)) * _BYTES_PER_CONTROL > len(sample)


def blocks_of_lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Yield blocks of whole lines, each of which ends in a line feed and has no colour codes."""
    rest = b""
    problem = None
    try:
        for piece in pieces:
            text = rest + piece
            if b"\0" in text:
                # A network file system fills what a crashed node never wrote with NULs.
                text = _NULS.sub(TORN + b"\n", text)
            end = text.rfind(b"\n") + 1
            end = text.rfind(b"\r", end) + 1 or end
            rest = text[end:]
            if len(rest) > MAX_LINE_BYTES:
                text, rest = text + TORN + b"\n", b""
                end = len(text)
            if end:
                yield _plain(text[:end])
    except FileError as error:
        problem = error
    if rest:
        yield _plain(rest + TORN + b"\n")
    if problem:
        raise problem


def _plain(text: bytes) -> bytes:
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\xa0" in text:  # As in a log copied from a web page.
        text = text.replace("\N{NO-BREAK SPACE}".encode(), b" ")
    return _ESCAPES.sub(b"", text) if b"\x1b" in text else text
