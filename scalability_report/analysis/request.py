"""What the reader plans to run, and on what terms."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real

from scalability_profiling.errors import InputError
from scalability_report.model import MAX_WORLD_SIZE, Basis

Sizes = int | str | Iterable[int] | None

DEFAULT_MIN_EFFICIENCY = 0.7

#: Limits far above any real request: on amounts of work or money, and on counts of runs or GPUs.
_MAX_AMOUNT, _MAX_COUNT = 1e18, 10**9


@dataclass(frozen=True)
class Request:
    """The work that a user plans, and its terms. Make one with `make_request`, which checks it."""

    #: None asks for one doubling of each series.
    forecast: tuple[int, ...] | None = None
    min_efficiency: float = DEFAULT_MIN_EFFICIENCY
    epochs: float | None = None
    steps: float | None = None
    samples: float | None = None
    runs: int = 1
    gpus_per_node: int | None = None
    price_per_gpu_hour: float | None = None
    currency: str = ""
    #: In grams of CO₂ per kWh.
    grid_intensity: float | None = None
    tokens: float | None = None
    #: For the interval between checkpoints: the job's mean time between failures, and one's cost.
    mtbf_hours: float | None = None
    checkpoint_s: float | None = None

    def amount(self, basis: Basis) -> float | None:
        """Return the work of one planned run, if it is given in that unit."""
        return self.amounts.get(basis)

    @property
    def amounts(self) -> dict[Basis, float]:
        """The work of one planned run, in each unit in which it is given."""
        given: dict[Basis, float | None] = {
            "epoch": self.epochs,
            "step": self.steps,
            "sample": self.samples,
            "token": self.tokens,
        }
        return {unit: amount for unit, amount in given.items() if amount}

    @property
    def has_work(self) -> bool:
        return bool(self.amounts)


def make_request(
    *,
    forecast: Sizes = None,
    min_efficiency: float | str = DEFAULT_MIN_EFFICIENCY,
    epochs: float | None = None,
    steps: float | None = None,
    samples: float | None = None,
    runs: int | None = None,
    gpus_per_node: int | None = None,
    price_per_gpu_hour: float | None = None,
    currency: str | None = None,
    grid_intensity: float | None = None,
    tokens: float | None = None,
    mtbf_hours: float | None = None,
    checkpoint_s: float | None = None,
) -> Request:
    """Check the user's options and return them as a request. Raise InputError for a bad one."""
    request = Request(
        _sizes(forecast),
        _efficiency(min_efficiency),
        _amount("--epochs", epochs),
        _amount("--steps", steps),
        _amount("--samples", samples),
        _count("--runs", runs) or 1,
        _count("--gpus-per-node", gpus_per_node),
        _amount("--price-per-gpu-hour", price_per_gpu_hour, zero=True),
        (currency or "").strip(),
        _amount("--grid-intensity", grid_intensity, zero=True),
        _amount("--tokens", tokens),
        _amount("--mtbf-hours", mtbf_hours),
        _amount("--checkpoint-s", checkpoint_s),
    )
    for flag, value in (
        ("--runs", runs),
        ("--price-per-gpu-hour", price_per_gpu_hour),
        ("--grid-intensity", grid_intensity),
    ):
        if value is not None and not request.has_work:
            raise InputError(
                f"{flag} needs the planned work. Add --epochs, --steps, --samples or --tokens."
            )
    if request.currency and price_per_gpu_hour is None:
        raise InputError("--currency labels a price. Add --price-per-gpu-hour.")
    return request


def _sizes(given: Sizes) -> tuple[int, ...] | None:
    """Parse --forecast into sorted, distinct numbers of workers."""
    if given is None:
        return None
    items: list[object]
    if isinstance(given, str):
        _refuse_thousands(given)
        parts = [] if given.strip().lower() == "none" else map(str.strip, given.split(","))
        items = [int(part) if part.isdecimal() else part for part in parts if part]
    else:
        items = list(given) if isinstance(given, Iterable) else [given]
    sizes = [int(n) for n in items if isinstance(n, Integral) and 1 <= int(n) <= MAX_WORLD_SIZE]
    if len(sizes) < len(items):
        raise InputError(
            f"--forecast takes numbers of workers from 1 to {MAX_WORLD_SIZE:,}, such as 64,128, "
            f"or none; not {given!r}."
        )
    return tuple(sorted(set(sizes)))


def _refuse_thousands(text: str) -> None:
    """Raise InputError if a comma may be a thousands separator.

    64,128 is two sizes, but 1,024 and 8,192 are each more likely one.
    """
    for first, second in re.findall(r"(?<!\d)(?=(\d{1,3}),(\d{3})(?!\d))", text):
        joined = int(first + second)
        is_usual = (joined // 3 if joined % 3 == 0 else joined).bit_count() == 1
        if first == "1" or second.startswith("0") or is_usual:
            raise InputError(
                f"--forecast {first},{second} is ambiguous, since a comma separates sizes. Write "
                f"{joined} for one size, or “{first}, {int(second)}” for two."
            )


def _efficiency(given: object) -> float:
    """Parse --min-efficiency, such as 0.7, 70 or "70%", into a share up to 1."""
    text = str(given).strip()
    try:
        value = float(given) if isinstance(given, Real) else float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 < value <= 100:
        raise InputError(f"--min-efficiency takes a share such as 0.7 or 70%, not {given!r}.")
    if 1 < value < 10 and not text.endswith("%"):
        raise InputError(
            f"--min-efficiency {value:g} could be {value:g} % or {100 * value:g} %. Give a share "
            f"up to 1, or write {value:g}%."
        )
    return value / 100 if value > 1 or text.endswith("%") else value


def _amount(flag: str, given: object, *, zero: bool = False) -> float | None:
    if given is None:
        return None
    value = float(given) if isinstance(given, Real) else math.nan
    if value >= _MAX_AMOUNT:
        raise InputError(f"{flag} is too large: it must be below {_MAX_AMOUNT:g}, not {given!r}.")
    if not (value >= 0 and (value or zero)):
        raise InputError(f"{flag} must be {'0 or more' if zero else 'above 0'}, not {given!r}.")
    return value


def _count(flag: str, given: object) -> int | None:
    if given is None:
        return None
    if not (isinstance(given, Integral) and 1 <= int(given) < _MAX_COUNT):
        raise InputError(f"{flag} must be a whole number from 1 up, not {given!r}.")
    return int(given)
