"""What each of `doctor`'s checks returns."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Capability:
    """The result of one check: what was found, and what to do if it is not enough."""

    subject: str
    ok: bool
    found: str
    remedy: str | None = None
