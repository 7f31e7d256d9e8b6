"""Units as people write them in names and beside numbers."""

from __future__ import annotations

import re
from collections.abc import Mapping

SECONDS: dict[str, float] = {
    **dict.fromkeys(["ns", "nanoseconds"], 1e-9),
    **dict.fromkeys(["us", "μs", "usec", "microseconds"], 1e-6),
    **dict.fromkeys(["ms", "msec", "msecs", "millis", "millisecond", "milliseconds"], 1e-3),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
}
WATT_HOURS: dict[str, float] = {
    "wh": 1.0,
    "kwh": 1000.0,
    **dict.fromkeys(["j", "joule", "joules", "ws"], 1 / 3600),
    "kj": 1 / 3.6,
    "mj": 1000 / 3.6,  # Mega: no epoch is counted in millijoules.
}
WORKERS = ("gpu", "device", "worker", "rank", "process")


def words_of(name: str) -> list[str]:
    """Split a name into lower-case words. A slash becomes "per".

    For example, `avgEpochTime (s)` gives avg, epoch, time and s.
    """
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=\bn)(?=GPU)", " ", name)
    return re.findall(r"[^\W_]+|%", name.replace("/", " per ").casefold())


def unit_in_name(name: str, units: Mapping[str, float]) -> float | None:
    """Return the factor of the unit that a name such as `step_ms` states, or None."""
    words = [word for word in words_of(name) if word in units and word not in ("m", "d", "h")]
    # Beside another unit, or at the start, "min" is a minimum.
    minutes = ["min"] if words == ["min"] and words_of(name)[0] != "min" else []
    return next((units[word] for word in [*(w for w in words if w != "min"), *minutes]), None)


def counts_steps(rate: str) -> bool:
    """Return whether a rate such as `it/s` counts steps, whose work may grow with the workers."""
    return bool(
        re.search(r"\b(step|it|iter|iteration|batch|update)(s|es)? per\b", " ".join(words_of(rate)))
    )


def is_per_worker(name: str) -> bool:
    text = " ".join(words_of(name))
    return any(f"per {worker}" in text for worker in WORKERS) or " device " in f" {text}"


def is_per_node(name: str) -> bool:
    return "per node" in " ".join(words_of(name))
