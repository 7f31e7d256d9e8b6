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
WORKERS = ("gpu", "device", "worker", "rank", "node", "process")


def words_of(name: str) -> list[str]:
    """`avgEpochTime (s)` gives avg, epoch, time and s. A slash reads as "per"."""
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=\bn)(?=GPU)", " ", name)
    return re.findall(r"[^\W_]+|%", name.replace("/", " per ").casefold())


def unit_in_name(name: str, units: Mapping[str, float]) -> float | None:
    last = words_of(name)[-1:]
    # At the end of a metric's name these more often mean a minimum, or nothing.
    return units.get(last[0]) if last and last[0] not in ("m", "min", "d") else None


def is_per_worker(name: str) -> bool:
    text = " ".join(words_of(name))
    return any(f"per {worker}" in text for worker in WORKERS) or text.startswith("device ")
