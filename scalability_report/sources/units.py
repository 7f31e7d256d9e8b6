"""Units as people write them in names and beside numbers."""

from __future__ import annotations

import itertools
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
#: Tools for GPUs write GB and MB for what they count in powers of two, so those are binary too.
BYTES: dict[str, float] = {
    "bytes": 1,
    **dict.fromkeys(["mb", "mib"], 2**20),
    **dict.fromkeys(["gb", "gib"], 2**30),
}
MULTIPLES: dict[str, float] = {
    **dict.fromkeys(["k", "thousand", "thousands"], 1e3),
    **dict.fromkeys(["m", "million", "millions"], 1e6),
    **dict.fromkeys(["b", "bn", "billion", "billions"], 1e9),
    **dict.fromkeys(["t", "trillion", "trillions"], 1e12),
}
_FLOPS = {"g": 1e9, "t": 1e12, "p": 1e15, "e": 1e18}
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


def rate_in_name(name: str) -> float:
    """Return the factor to a rate per second from the one in a name, such as `k img/min`."""
    words = words_of(name)
    pairs = itertools.pairwise(words)
    period_s = next((SECONDS[unit] for per, unit in pairs if per == "per" and unit in SECONDS), 1)
    counted = words[: words.index("per")] if "per" in words else words
    multiples = (MULTIPLES[word] for word in counted if word in MULTIPLES and word != "t")
    return next(multiples, 1) / period_s


def counts_steps(rate: str) -> bool:
    """Return whether a rate such as `it/s` counts steps, whose work may grow with the workers."""
    return bool(
        re.search(r"\b(step|it|iter|iteration|batch|update)(s|es)? per\b", " ".join(words_of(rate)))
    )


def counts_tokens(rate: str) -> bool:
    return bool(
        re.search(r"\b([km]?tok(en)?s?|tps|wps|tgs|t per (s|sec|gpu))\b", " ".join(words_of(rate)))
    )


def flops_in(rate: str) -> float | None:
    """Return the FLOPs that one unit of a rate such as `TFLOP/s` stands for, or None if not any."""
    match = re.search(r"\b(?:([gtpe])(?:iga|era|eta|xa)? ?)?flops?\b", " ".join(words_of(rate)))
    return _FLOPS.get(match[1], 1.0) if match else None


def is_per_worker(name: str) -> bool:
    text = " ".join(words_of(name))
    return any(f"per {worker}" in text for worker in WORKERS) or " device " in f" {text}"


def is_per_node(name: str) -> bool:
    return "per node" in " ".join(words_of(name))
