"""Read NVIDIA GPUs through pynvml. No NVML error leaves this module."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

from scalability_profiling.errors import ScalabilityError
from scalability_profiling.meters.base import Device, Reading
from scalability_profiling.shared.gpu_models import is_superchip

#: Where `scalability bundle` puts pynvml, out of the sight of the user's script.
BUNDLED_BINDINGS = "scalability_profiling.meters.bundled_pynvml"

# From nvml.h, since the oldest bindings that are supported lack some of these names.
#: NVML_FI_DEV_POWER_AVERAGE: milliwatts over the last second, in a given scope.
_POWER_AVERAGE = 185
#: NVML_POWER_SCOPE_GPU and NVML_POWER_SCOPE_MODULE.
_SCOPE_GPU, _SCOPE_MODULE = 0, 1


class NvmlMeter:
    """The `Meter` for NVIDIA GPUs."""

    name = "NVML"

    def __init__(self) -> None:
        # The bundled copy comes first, since a container's own may be years old.
        name = next(filter(importlib.util.find_spec, (BUNDLED_BINDINGS, "pynvml")), None)
        if name is None:
            raise ScalabilityError("the package nvidia-ml-py is not installed")
        pynvml: Any = importlib.import_module(name)
        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise ScalabilityError(f"no NVIDIA driver could be used ({error})") from None

    def close(self) -> None:
        self._ask(self._nvml.nvmlShutdown)

    def driver_version(self) -> str | None:
        return _text(self._ask(self._nvml.nvmlSystemGetDriverVersion))

    def count(self) -> int:
        return int(self._ask(self._nvml.nvmlDeviceGetCount) or 0)

    def find(self, name: int | str) -> Device | None:
        """Find a GPU by NVML index, by UUID or its unique beginning, or by MIG id."""
        nvml = self._nvml
        if isinstance(name, int) or name.isdecimal():
            return self._describe(self._ask(nvml.nvmlDeviceGetHandleByIndex, int(name)), None)
        if gpu := self._describe(self._ask(nvml.nvmlDeviceGetHandleByUUID, name), name):
            return gpu
        everyone = (self.find(index) for index in range(self.count()))
        matches = [g for g in everyone if g and g.uuid.startswith((name, f"GPU-{name}"))]
        return matches[0] if len(matches) == 1 else None

    def read(self, device: Device) -> Reading:
        nvml, ask, handle = self._nvml, self._ask, device.handle
        rates = ask(nvml.nvmlDeviceGetUtilizationRates, handle)
        memory = ask(nvml.nvmlDeviceGetMemoryInfo, handle)
        return self.read_energy(device)._replace(
            utilization_pct=None if rates is None else rates.gpu,
            temperature_c=self._ask_either(
                ("nvmlDeviceGetTemperature", "nvmlDeviceGetTemperatureV"),
                handle,
                nvml.NVML_TEMPERATURE_GPU,
            ),
            clock_mhz=ask(nvml.nvmlDeviceGetClockInfo, handle, nvml.NVML_CLOCK_SM),
            memory_bytes=None if memory is None else memory.used,
            throttle_reasons=self._ask_either(
                (
                    "nvmlDeviceGetCurrentClocksEventReasons",
                    "nvmlDeviceGetCurrentClocksThrottleReasons",
                ),
                handle,
            ),
        )

    def read_energy(self, device: Device) -> Reading:
        """Read only the energy counter and the power."""
        if device.uuid.startswith("MIG-"):
            return Reading()  # Whatever a driver answers here is the whole card's.
        energy_mj = power_mw = None
        if device.counter_includes_cpu:
            (power_mw,) = self._power_by_scope_mw(device.handle, _SCOPE_GPU)
        else:
            energy_mj = self._ask(self._nvml.nvmlDeviceGetTotalEnergyConsumption, device.handle)
        if power_mw is None:  # NVML documents this one as the GPU's, with its memory.
            power_mw = self._ask(self._nvml.nvmlDeviceGetPowerUsage, device.handle)
        return Reading(
            energy_j=None if energy_mj is None else energy_mj / 1000,
            power_w=None if power_mw is None else power_mw / 1000,
        )

    def _describe(self, handle: Any, asked_for: str | None) -> Device | None:
        if handle is None:
            return None
        uuid = asked_for if asked_for and asked_for.startswith("MIG-") else None
        uuid = uuid or _text(self._ask(self._nvml.nvmlDeviceGetUUID, handle)) or asked_for
        if uuid is None:
            return None
        model = _text(self._ask(self._nvml.nvmlDeviceGetName, handle))
        shares_module = is_superchip(model) or self._module_draws_more(handle)
        return Device(uuid, model, handle, counter_includes_cpu=shares_module)

    def _module_draws_more(self, handle: Any) -> bool:
        """Return whether the GPU's module draws more than it does, as on any superchip."""
        gpu_mw, module_mw = self._power_by_scope_mw(handle, _SCOPE_GPU, _SCOPE_MODULE)
        return gpu_mw is not None and module_mw is not None and module_mw > gpu_mw

    def _power_by_scope_mw(self, handle: Any, *scopes: int) -> list[int | None]:
        """Return the mean power of the last second in each scope, or None where there is none."""
        wanted = [(_POWER_AVERAGE, scope) for scope in scopes]
        fields = self._ask(self._nvml.nvmlDeviceGetFieldValues, handle, wanted)
        if fields is None:
            return [None] * len(scopes)
        return [
            field.value.uiVal if field.nvmlReturn == self._nvml.NVML_SUCCESS else None
            for field in fields
        ]

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (self._nvml.NVMLError, UnicodeDecodeError):
            return None

    def _ask_either(self, names: tuple[str, ...], *arguments: Any) -> Any:
        """Return the first answer from a function that has different names in different drivers."""
        answers = (
            self._ask(getattr(self._nvml, n), *arguments) for n in names if hasattr(self._nvml, n)
        )
        return next((answer for answer in answers if answer is not None), None)


def _text(value: str | bytes | None) -> str | None:
    return value.decode() if isinstance(value, bytes) else value
