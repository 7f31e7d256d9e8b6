"""What every meter offers. No vendor's error leaves one, except as ScalabilityError on opening."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from scalability_profiling.shared.gpu_models import has_two_dies


class Reading(NamedTuple):
    """One instant of one device, in the order of the gpu_samples table. None where it has none."""

    energy_j: float | None = None
    power_w: float | None = None
    utilization_pct: float | None = None
    temperature_c: float | None = None
    clock_mhz: float | None = None
    memory_bytes: float | None = None
    throttle_reasons: float | None = None


@dataclass(frozen=True)
class Device:
    """A GPU or CPU package. `handle` is what its meter reads it by, or None if it is unknown."""

    uuid: str
    model: str | None
    handle: Any = None
    #: Its energy counter also covers a CPU, so the meter gives only its power.
    counter_includes_cpu: bool = False


class Meter(Protocol):
    """Finds and reads the devices of one vendor. `read_energy` gives only energy and power."""

    name: str

    def count(self) -> int: ...
    def find(self, name: int | str) -> Device | None: ...
    def read(self, device: Device) -> Reading: ...
    def read_energy(self, device: Device) -> Reading: ...
    def driver_version(self) -> str | None: ...
    def close(self) -> None: ...


def is_second_die(meter: Meter, device: Device) -> bool:
    """Return whether this die of a two-die card leaves power and energy to the other one."""
    if not has_two_dies(device.model):
        return False
    reading = meter.read_energy(device)
    return not (reading.energy_j or reading.power_w)
