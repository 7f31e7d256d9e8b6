"""Speak of a store, or of an error, without credentials."""

from __future__ import annotations

import os
import re

# A database's password may hold a slash. Digits before one are a web server's port.
_USER_INFO = re.compile(r"(?<=://)(?:[^/\s:@\[]*:(?!\d*/)\S*@|[^/\s]*@)")
_QUERY_SECRET = re.compile(
    r"(?i)([?&;][\w-]*(?:password|pwd|token|secret|sig|signature|api[_-]?key)=)[^&;\s]*"
)
_SECRET_VARIABLE = re.compile(r"(MLFLOW|DATABRICKS|AWS|AZURE|PG).*(PASSWORD|TOKEN|SECRET|_KEY)$")


def redact(text: str) -> str:
    """Remove the credentials from every URI in a text."""
    return _QUERY_SECRET.sub(r"\1***", _USER_INFO.sub("", text))


def describe_error(error: BaseException) -> str:
    """One line about another library's error, fit to print or store."""
    text = " ".join(_without_secrets(str(error)).split()) or type(error).__name__
    # HTTP clients wrap the cause in several lines about pools and retries.
    if cause := re.search(r"\[Errno -?\d+\] ([\w ]+)|(Read timed out|timed out)", text):
        path = getattr(error, "filename", None)
        text = (cause[1] or cause[2]).strip() + (f": {path}" if path else "")
    elif status := re.search(r"(?:too many|with error code) (40[13]|429|5\d\d) ", text):
        refused = status[1] in ("401", "403")
        text = f"the server answered {status[1]}" + ", refusing the credentials" * refused
    elif "Connection aborted" in text:
        text = "the server closed the connection without a reply"
    return redact(text)[:300]


def _without_secrets(text: str) -> str:
    """Libraries and gateways quote a header or a setting that they cannot use."""
    text = re.sub(r"\b(Basic|Bearer) [\w+/=.~-]{8,}", r"\1 ***", text)
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.match(name):
            for word in value.split():
                text = text.replace(word, "***") if len(word) >= 6 else text
    return text
