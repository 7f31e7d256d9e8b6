"""Read AMD GPUs through amdsmi, which comes with ROCm."""

from __future__ import annotations

import contextlib
import io
from typing import Any

from scalability_profiling.errors import ScalabilityError
from scalability_profiling.meters.base import Device, Reading
from scalability_profiling.shared import schema
from scalability_profiling.shared.error_text import describe_error
from scalability_profiling.shared.gpu_models import TWO_DIE_DEVICE_IDS, TWO_DIE_MODEL, has_two_dies

#: amdsmi gives "N/A" or the largest value of a type for what a card lacks.
_ABSENT = (2**16 - 1, 2**32 - 1, 2**64 - 1)


class AmdMeter:
    """The `Meter` for AMD GPUs."""

    name = schema.METER_AMD

    def __init__(self) -> None:
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # It prints when ROCm is missing.
                import amdsmi
            amdsmi.amdsmi_init()
            self._handles = amdsmi.amdsmi_get_processor_handles()
        except ImportError:
            raise ScalabilityError("the package amdsmi is not installed") from None
        except Exception as error:
            raise ScalabilityError(f"amdsmi could not start ({describe_error(error)})") from None
        self._smi = amdsmi

    def close(self) -> None:
        self._ask("shut_down")

    def count(self) -> int:
        return len(self._handles)

    def driver_version(self) -> str | None:
        info = self._ask("get_gpu_driver_info", *self._handles[:1]) or {}
        return info.get("driver_version")

    def find(self, name: int | str) -> Device | None:
        """Find a GPU by amdsmi's index, UUID or serial number, which is torch's UUID on ROCm."""
        if isinstance(name, int) or name.isdecimal():
            return self._describe(self._handles[int(name)])[0] if int(name) < self.count() else None
        wanted = {_plain(name)}
        with contextlib.suppress(ValueError):  # torch prints the serial's characters as bytes.
            wanted.add(_plain(bytes.fromhex(name.removeprefix("GPU-").replace("-", "")).decode()))
        found = [gpu for gpu, names in map(self._describe, self._handles) if names & wanted]
        return found[0] if len(found) == 1 else None

    def read(self, device: Device) -> Reading:
        smi, ask, handle = self._smi, self._ask, device.handle
        kinds = smi.AmdSmiTemperatureType
        now = smi.AmdSmiTemperatureMetric.CURRENT
        temperatures = (ask("get_temp_metric", handle, k, now) for k in (kinds.HOTSPOT, kinds.EDGE))
        clock = ask("get_clock_info", handle, smi.AmdSmiClkType.GFX)
        used_mib = _field(ask("get_gpu_vram_usage", handle), "vram_used")
        return self.read_energy(device)._replace(
            utilization_pct=_field(ask("get_gpu_activity", handle), "gfx_activity"),
            temperature_c=next(filter(None, map(_number, temperatures)), None),
            clock_mhz=_field(clock, "clk", "cur_clk"),
            memory_bytes=None if used_mib is None else used_mib * 2**20,
        )

    def read_energy(self, device: Device) -> Reading:
        counter = self._ask("get_energy_count", device.handle)
        ticks, tick_uj = (
            _field(counter, "energy_accumulator", "power"),
            _field(counter, "counter_resolution"),
        )
        power = self._ask("get_power_info", device.handle)
        power_w = _field(power, "current_socket_power") or _field(power, "average_socket_power")
        return Reading(
            energy_j=ticks * tick_uj / 1e6 if ticks and tick_uj else None,
            power_w=power_w or None,  # No GPU runs on 0 W: it is what a die without a meter says.
        )

    def _describe(self, handle: Any) -> tuple[Device | None, set[str]]:
        """Return the GPU and the names that it answers to, or None and no names without a UUID."""
        uuid, asic = (
            self._ask("get_gpu_device_uuid", handle),
            self._ask("get_gpu_asic_info", handle),
        )
        if not uuid:
            return None, set()
        names = {_plain(str(name)) for name in (uuid, (asic or {}).get("asic_serial")) if name}
        return Device(str(uuid), _model(asic or {}), handle), names

    def _ask(self, function: str, *arguments: Any) -> Any:
        try:
            return getattr(self._smi, f"amdsmi_{function}")(*arguments)
        except Exception:  # Its errors, functions and arguments differ between ROCm's releases.
            return None


def _model(asic: dict[str, Any]) -> str | None:
    """Return the GPU's name, from which the analysis must be able to tell a card of two dies.

    Without ROCm's list of names, as in some containers, any card is "AMD Radeon Graphics".
    """
    name: str | None = asic.get("market_name")
    if asic.get("device_id") in TWO_DIE_DEVICE_IDS and not has_two_dies(name):
        return TWO_DIE_MODEL
    return name


def _number(value: object) -> float | None:
    return value if isinstance(value, int | float) and value not in _ABSENT else None


def _field(answer: dict[str, Any] | None, *keys: str) -> float | None:
    """Return the first of the keys' values that is a real reading, or None."""
    values = (_number((answer or {}).get(key)) for key in keys)
    return next((value for value in values if value is not None), None)


def _plain(name: str) -> str:
    """Return a UUID or serial number without prefix, dashes, case or leading zeros."""
    return name.lower().removeprefix("gpu-").removeprefix("0x").replace("-", "").lstrip("0")
