"""Speak of a store, or of an error, without credentials."""

from __future__ import annotations

import re

from scalability_profiling.shared.masking import known_secrets, mask, redact

__all__ = ["describe_error", "redact", "text_of"]

#: Only so much of a text is kept, since some errors and params hold a whole tensor or file. The
#: line that describes an error is shorter still.
_MAX_TEXT_LENGTH, _MAX_LINE_LENGTH = 20_000, 300


def text_of(value: object) -> str:
    """Return the start of `str(value)`, or a placeholder if the value's own `__str__` raises."""
    try:
        return str(value)[:_MAX_TEXT_LENGTH]
    except (Exception, SystemExit):
        return f"<{type(value).__name__} that cannot be printed>"


def describe_error(error: BaseException) -> str:
    """Return one line about another library's error, masked so that it can be printed or stored."""
    known = known_secrets()
    text = " ".join(mask(text_of(error), known).split()) or type(error).__name__
    # HTTP clients wrap the cause in several lines about pools and retries.
    if cause := re.search(r"\[Errno -?\d+\] ([\w ]+)|(Read timed out|timed out)", text):
        path = error.filename if isinstance(error, OSError) else None
        text = (cause[1] or cause[2]).strip() + (f": {mask(text_of(path), known)}" if path else "")
    elif status := re.search(r"(?:too many|with error code) (40[13]|429|5\d\d) ", text):
        refusal = ", refusing the credentials" if status[1] in ("401", "403") else ""
        text = f"the server answered {status[1]}{refusal}"
    elif "Connection aborted" in text:
        text = "the server closed the connection without a reply"
    return text[:_MAX_LINE_LENGTH]
