"""Read a GPU's power straight from its vendor's library, apart from the recorder's meters."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from scalability_profiling.errors import ScalabilityError
from scalability_profiling.shared.error_text import describe_error


@dataclass(frozen=True)
class PowerSensor:
    """One GPU whose power can be read."""

    gpu_name: str
    #: Returns the power now, or None if the GPU gives none.
    read_w: Callable[[], float | None]
    #: What to pass to the recorder as `gpus`. None if it must find the GPU by itself.
    recorder_gpus: list[str] | None = None


def open_sensor(properties: Any | None, *, rocm: bool) -> PowerSensor:
    """Return the sensor of the GPU that the workload uses.

    Where torch uses no GPU but NVML shows one, that GPU is read, which still checks the meter.

    Args:
        properties: What `torch.cuda.get_device_properties` says of the GPU, or None on a CPU.
        rocm: Whether torch was built for AMD's GPUs.

    Raises:
        ScalabilityError: If no power can be read. The message says why.
    """
    if properties is None:
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
        if not (gpu.isdecimal() or gpu.startswith("GPU-")):
            raise ScalabilityError("it needs a GPU, and CUDA_VISIBLE_DEVICES names no whole one")
        try:
            sensor = PowerSensor(f"GPU {gpu}, which torch does not use", _nvml_reader(gpu), [gpu])
        except ScalabilityError as error:
            raise ScalabilityError(f"it needs a GPU; torch sees none, and {error}") from None
    elif " MIG " in properties.name:
        raise ScalabilityError("a MIG slice has no power reading of its own")
    elif rocm:
        sensor = PowerSensor(properties.name, _amdsmi_reader(properties))
    else:
        uuid = "GPU-" + str(properties.uuid).removeprefix("GPU-")
        sensor = PowerSensor(properties.name, _nvml_reader(uuid))
    if sensor.read_w() is None:
        raise ScalabilityError("the GPU does not report its power")
    return sensor


def _nvml_reader(gpu: str) -> Callable[[], float | None]:
    """Return a function that reads the NVIDIA GPU with this UUID, or this index in NVML's order."""
    try:
        import pynvml
    except ImportError:
        raise ScalabilityError("the package nvidia-ml-py is not installed") from None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise ScalabilityError(f"no NVIDIA driver could be used ({error})") from None
    try:
        if gpu.isdecimal():
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(gpu))
        else:
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu)
    except pynvml.NVMLError as error:
        raise ScalabilityError(f"NVML does not know GPU “{gpu}” ({error})") from None

    def read_w() -> float | None:
        try:
            return float(pynvml.nvmlDeviceGetPowerUsage(handle)) / 1000 or None
        except pynvml.NVMLError:
            return None

    return read_w


def _amdsmi_reader(properties: Any) -> Callable[[], float | None]:
    """Return a function that reads an AMD GPU.

    The GPU is found by its PCI address and the recorder's by its UUID, so a mix-up would show.
    """
    if not hasattr(properties, "pci_bus_id"):
        raise ScalabilityError("this release of torch does not give the GPU's PCI address")
    domain, bus, slot = properties.pci_domain_id, properties.pci_bus_id, properties.pci_device_id
    try:
        import amdsmi

        amdsmi.amdsmi_init()
        handle = amdsmi.amdsmi_get_processor_handle_from_bdf(f"{domain:04x}:{bus:02x}:{slot:02x}.0")
    except Exception as error:  # Without ROCm, even the import raises errors of several kinds.
        raise ScalabilityError(f"amdsmi could not open the GPU ({describe_error(error)})") from None

    def read_w() -> float | None:
        try:
            power = amdsmi.amdsmi_get_power_info(handle)
        except amdsmi.AmdSmiException:
            return None
        # A card has one of the two. The other is "N/A", 0 or the largest value of its type.
        values = (power.get("current_socket_power"), power.get("average_socket_power"))
        return next((w for w in values if isinstance(w, int) and 0 < w < 2**16 - 1), None)

    return read_w
