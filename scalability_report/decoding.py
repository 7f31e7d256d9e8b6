"""Turn the bytes of a file that a person saved into text."""

from __future__ import annotations

import json


def decode_text(data: bytes, errors: str = "replace") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, which the standard library tells apart by the first bytes."""
    return data.decode(json.detect_encoding(data), errors)
