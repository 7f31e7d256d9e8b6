"""Read a file that a person or a job saved, and turn its bytes into text."""

import codecs
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from scalability_profiling.errors import InputError

#: The encodings that `as_utf8` converts. UTF-32 with no byte order mark is not among them: binary
#: files look like it, and so does a log that was emptied while its job wrote, and starts with NULs.
_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32")


def read_limited(path: Path, most_bytes: int, remedy: str) -> bytes:
    """Return a file's bytes. Raises InputError with the remedy if it is unreadable or too large."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}). {remedy}") from None
    if len(data) > most_bytes:
        raise InputError(f"{path} is over the limit of {most_bytes // 2**20} MiB. {remedy}")
    return data


def decode_text(data: bytes, errors: str = "replace") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, which the standard library tells apart by the first bytes."""
    return data.decode(json.detect_encoding(data), errors)


def decode_table(data: bytes) -> str:
    """Return a table's text, without the padding and marks that joined or DOS files have."""
    try:
        text = decode_text(data, "strict")
    except UnicodeDecodeError as error:  # Excel on Windows saves CSV in code page 1252.
        text = data.decode("cp1252", "replace") if error.encoding == "utf-8" else decode_text(data)
    return text.rstrip("\0\x1a").replace("\ufeff", "")


def as_utf8(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the pieces without a byte order mark, converted to UTF-8 if they are UTF-16 or 32."""
    decoder = None
    for index, piece in enumerate(pieces):
        if index == 0 and (encoding := json.detect_encoding(piece)) in _WIDE:
            decoder = codecs.getincrementaldecoder(encoding)("replace")
        text = decoder.decode(piece).encode() if decoder else piece
        yield text.removeprefix(codecs.BOM_UTF8) if index == 0 else text
