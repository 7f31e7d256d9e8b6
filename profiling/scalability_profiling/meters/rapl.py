"""Read the energy of CPU packages through Linux's powercap files."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from pathlib import Path

from scalability_profiling.errors import ScalabilityError
from scalability_profiling.meters.base import Device, Reading


class RaplMeter:
    """The `Meter` for CPU packages. Read it at least once a minute, since the counters wrap."""

    name = "RAPL"

    def __init__(self) -> None:
        root = Path(os.environ.get("SCALABILITY_POWERCAP", "/sys/class/powercap"))
        packages: dict[str, Path] = {}
        # Cores and DRAM are zones too, and intel-rapl-mmio repeats a package. AMD uses these names.
        for zone in sorted(root.glob("intel-rapl:*")):
            with contextlib.suppress(OSError):
                if (name := (zone / "name").read_text().strip()).startswith("package"):
                    packages.setdefault(name, zone)
        if not packages:
            raise ScalabilityError(f"{root} lists no CPU package, as in most virtual machines")
        host = socket.gethostname()
        self._devices = [Device(f"{host}/{name}", name, zone) for name, zone in packages.items()]
        self._lock = threading.Lock()
        #: By zone: the last value, and what wrapping has taken from it.
        self._counters: dict[Path, tuple[int, int]] = {}
        if any(self.read(device).energy_j is None for device in self._devices):
            raise ScalabilityError(f"energy_uj under {root} cannot be read; usually only root may")

    def close(self) -> None:
        self._counters.clear()

    def count(self) -> int:
        return len(self._devices)

    def driver_version(self) -> str | None:
        return os.uname().release

    def find(self, name: int | str) -> Device | None:
        return next((d for i, d in enumerate(self._devices) if name in (i, d.model)), None)

    def read(self, device: Device) -> Reading:
        zone = device.handle
        with self._lock:
            try:
                now_uj = int((zone / "energy_uj").read_text())
                last_uj, wrapped_uj = self._counters.get(zone, (now_uj, 0))
                if now_uj < last_uj:
                    wrapped_uj += int((zone / "max_energy_range_uj").read_text())
            except (OSError, ValueError):
                return Reading()
            self._counters[zone] = (now_uj, wrapped_uj)
        return Reading(energy_j=(now_uj + wrapped_uj) / 1e6)

    def read_energy(self, device: Device) -> Reading:
        return self.read(device)
