"""Find a rank's own GPUs, and sample them and its node's CPUs for as long as it records."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Sequence

from scalability_profiling.device import cuda
from scalability_profiling.errors import ScalabilityError
from scalability_profiling.meters.base import Device, Meter, is_second_die
from scalability_profiling.meters.choice import open_gpu_meter
from scalability_profiling.meters.rapl import RaplMeter
from scalability_profiling.recording.guard import guarded
from scalability_profiling.shared.schema import reading_interval_ns
from scalability_profiling.shared.spool.writer import SpoolWriter

#: The time between samples. Short jobs need close samples; a week's job would drown in them.
EARLY_INTERVAL_S, LATE_INTERVAL_S = 0.2, 1.0
#: For how long the early interval holds.
EARLY_PERIOD_NS = 120 * 10**9
#: The counter moves in steps of tens of milliseconds, so closer readings add nothing.
EDGE_SPACING_NS = 50 * 10**6


class Sampler:
    """Writes readings of the rank's GPUs and its node's CPUs to the spool, from a thread."""

    def __init__(self, spool: SpoolWriter, chosen: Sequence[int | str] | None) -> None:
        self._spool = spool
        self._chosen = chosen
        self._meter: Meter | None = None
        self._cpus: Meter | None = None
        self._gpus: dict[str, Device] = {}
        self._asked: set[int | str] = set()
        self._answered: set[str] = set()
        self._last_edge_ns = -EDGE_SPACING_NS
        self._cpus_due_ns = 0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="scalability-gpu", daemon=True)
        turned_off = chosen is not None and not chosen
        spool.describe(
            energy_reason="gpus=[] turned GPU readings off" if turned_off else "the job used no GPU"
        )

    def attach(self, cuda_devices: list[int], local_rank: int) -> None:
        """Sample the GPUs that are now known to be this rank's, and no others."""
        with guarded(self._spool, "Finding the rank's GPUs"):
            own = dict(map(name_cuda_device, cuda_devices))
            wanted = (
                own_gpu_names(cuda_devices, local_rank) if self._chosen is None else self._chosen
            )
            if own:
                self._spool.describe(cuda_gpus=[{"uuid": u, "model": m} for u, m in own.items()])
            if wanted and set(wanted) != self._asked:
                self._asked = set(wanted)
                self._find(wanted, guessed=self._chosen is None and not own)

    def attach_cpus(self) -> None:
        """Sample the energy of the node's CPUs too. Call this on one rank of each node."""
        try:
            self._cpus = RaplMeter()
        except ScalabilityError as error:
            self._spool.describe(cpu_energy_reason=str(error))
        else:
            self._start()

    def mark_edge(self) -> None:
        """Read the energy now, so that an epoch or a section has a reading at its edge."""
        has_meter = self._meter or self._cpus
        if has_meter and self._spool.now_ns() - self._last_edge_ns >= EDGE_SPACING_NS:
            self._sample(energy_only=True)
            self._last_edge_ns = self._spool.now_ns()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join(timeout=2)
        if not self._thread.is_alive():
            self._cpus_due_ns = 0
            self._sample()
            for meter in filter(None, (self._meter, self._cpus)):
                meter.close()
        self._meter = self._cpus = None

    def _find(self, names: Sequence[int | str], *, guessed: bool) -> None:
        try:
            meter = self._meter = self._meter or open_gpu_meter()
        except ScalabilityError as error:
            self._spool.describe(energy_reason=str(error))
            if not guessed:
                self._spool.note(f"GPU energy is not measured: {error}.")
            return
        gpus: dict[str, Device] = {}
        for name in names:
            if gpu := meter.find(name):
                gpus[gpu.uuid] = gpu
            else:
                gpus[str(name)] = Device(str(name), None)
                self._spool.note(
                    f"{meter.name} does not know GPU {name!r} (it lists {meter.count()}), so it "
                    "has no readings. Pass indices or UUIDs from `scalability doctor` as gpus."
                )
        self._gpus = gpus
        if guessed:
            self._spool.note(
                "torch did not use CUDA, so GPU readings are of the devices that "
                "CUDA_VISIBLE_DEVICES allots to the job.",
                log=False,
            )
        self._spool.describe(
            gpus=[
                {"uuid": g.uuid, "model": g.model} for g in gpus.values() if g.handle is not None
            ],
            unknown_gpus=[g.uuid for g in gpus.values() if g.handle is None],
            driver=meter.driver_version(),
            meter=meter.name,
            energy_reason=_why_no_energy(meter, list(gpus.values())),
        )
        self._start()

    def _start(self) -> None:
        self._sample()
        if self._thread.ident is None:
            self._thread.start()

    def _run(self) -> None:
        while not self._closed.wait(
            EARLY_INTERVAL_S if self._spool.now_ns() < EARLY_PERIOD_NS else LATE_INTERVAL_S
        ):
            self._sample()

    def _sample(self, *, energy_only: bool = False) -> None:
        meter, cpus = self._meter, self._cpus
        with guarded(self._spool, "Reading a GPU"):
            for gpu in self._gpus.values():
                if meter and gpu.handle is not None:
                    read = meter.read_energy if energy_only else meter.read
                    time_ns, reading = self._spool.now_ns(), read(gpu)
                    self._spool.add(("gpu_samples", gpu.uuid, time_ns, *reading))
                    if reading.energy_j is not None or reading.power_w is not None:
                        self._answered.add(gpu.uuid)
                    elif gpu.uuid in self._answered:
                        self._spool.note(
                            f"{gpu.uuid} stopped answering, so its readings have gaps."
                        )
        if cpus:
            with guarded(self._spool, "Reading a CPU"):
                self._sample_cpus(cpus, at_edge=energy_only)

    def _sample_cpus(self, cpus: Meter, *, at_edge: bool) -> None:
        """Read each package, since its counter soon wraps, but write ever fewer of the readings."""
        now_ns = self._spool.now_ns()
        if is_due := at_edge or now_ns >= self._cpus_due_ns:
            self._cpus_due_ns = now_ns + reading_interval_ns(now_ns)
        for package in filter(None, map(cpus.find, range(cpus.count()))):
            energy_j = cpus.read(package).energy_j
            if is_due:
                self._spool.add(("cpu_samples", package.uuid, self._spool.now_ns(), energy_j))


def own_gpu_names(cuda_devices: list[int], local_rank: int) -> list[str]:
    """Return a meter's names for the GPUs that torch uses.

    If torch uses none and was not built for a GPU, this is the rank's entry in
    CUDA_VISIBLE_DEVICES.
    """
    if cuda_devices:
        return [name_cuda_device(index)[0] for index in cuda_devices]
    torch = sys.modules.get("torch")
    if torch is not None and (torch.version.cuda or torch.version.hip):
        return []
    visible = _visible_devices()
    return [visible[local_rank % len(visible)]] if visible else []


def _why_no_energy(meter: Meter, gpus: list[Device]) -> str:
    """Return the reason to give if these GPUs turn out to have no energy readings."""
    if any(gpu.uuid.startswith("MIG-") for gpu in gpus):
        return "a MIG slice has no energy reading"
    if all(gpu.handle is None for gpu in gpus):
        return f"{meter.name} does not know GPU {gpus[0].uuid}"
    if all(is_second_die(meter, gpu) for gpu in gpus):
        return "the second die of an MI250 or MI250X card reports no power"
    if any(gpu.counter_includes_cpu for gpu in gpus):
        return "the GPU reported no power, and its energy counter includes the CPU"
    return "the GPU reported neither energy nor power"


def _visible_devices() -> list[str]:
    variables = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    listed = next((os.environ[name] for name in variables if name in os.environ), "")
    names = [name.strip() for name in listed.split(",")]
    for position, name in enumerate(names):  # CUDA stops at the first entry that is invalid.
        if not (name.isdecimal() or name.startswith(("GPU-", "MIG-"))):
            return names[:position]
    return names


def name_cuda_device(index: int) -> tuple[str, str]:
    """Return a device's name for NVML, and its model.

    The name is a UUID, because NVML's indices are not CUDA's.
    """
    uuid, model = cuda.identify(index)
    visible = _visible_devices()
    if index < len(visible) and visible[index].startswith("MIG-"):
        return visible[index], model
    prefix = "MIG-" if " MIG " in model else "GPU-"
    return prefix + uuid.removeprefix(prefix), model
