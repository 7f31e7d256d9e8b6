"""Check what a node can measure and reach, and give a remedy for whatever is missing."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from scalability_profiling.errors import ScalabilityError
from scalability_profiling.launcher import LauncherError, placement_from, require_world_size
from scalability_profiling.meters.base import Meter, is_second_die
from scalability_profiling.meters.choice import open_gpu_meter
from scalability_profiling.meters.rapl import RaplMeter
from scalability_profiling.shared.error_text import describe_error, redact
from scalability_profiling.shared.gpu_models import has_two_dies
from scalability_profiling.shared.spool import default_spool
from scalability_profiling.shared.store.reading import open_store
from scalability_profiling.shared.store.uri import (
    exact_uri,
    local_path,
    resolve_tracking_uri,
    sqlite_path,
)
from scalability_profiling.shared.store.versions import require_current_schema
from scalability_profiling.shared.wording import counted, listing
from scalability_report.doctor.capability import Capability
from scalability_report.doctor.file_systems import check_locks, check_sharing, nearest_existing
from scalability_report.doctor.ranks_python import check_python

LEAST_FREE_BYTES = 100 * 2**20
#: A torch that takes longer than this to load counts as hung. The message says "3 minutes".
_TORCH_TIMEOUT_S = 180

_READINGS = (
    "energy counter",
    "power",
    "utilisation",
    "temperature",
    "clock",
    "memory",
    "throttling",
)
# This runs in a process of its own, since a broken torch or driver can crash whoever loads it.
_TORCH_TRIAL = """
import torch, torch.distributed as dist
ends = filter(dist.is_backend_available, ("nccl", "gloo", "mpi")) if dist.is_available() else ()
print(f"{torch.__version__}, {torch.cuda.device_count()} GPU(s), back ends:", *ends, flush=True)
from scalability_profiling.collectives.hook import listen
listen(lambda call: None, time_devices=False)
"""


def examine_node(tracking_uri: str | None, python: Sequence[str]) -> Iterator[Capability]:
    """Yield the checks of PyTorch, GPU and CPU energy, the launcher, the spool and MLflow.

    `python` holds the words that start the ranks' Python, if that is to be checked too.
    """
    yield from _torch()
    yield _gpus()
    yield _cpus()
    yield _launcher()
    yield (spool := _spool())
    if spool.ok:
        yield check_sharing(default_spool())
    yield _mlflow(uri := resolve_tracking_uri(tracking_uri))
    if (database := sqlite_path(uri)) and not _why_not_writable(database.parent):
        yield check_locks(database.parent)
    if python and spool.ok:
        yield check_python(python, nearest_existing(default_spool()))


def _torch() -> Iterator[Capability]:
    command = [sys.executable, "-c", _TORCH_TRIAL]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, timeout=_TORCH_TIMEOUT_S, check=False
        )
    except subprocess.TimeoutExpired:
        yield Capability("PyTorch", False, "it did not load in 3 minutes", "Check the GPU driver.")
        return
    fault = done.stderr.strip().rpartition("\n")[2]
    if not done.stdout:
        yield Capability(
            "PyTorch", False, fault, "Install torch to record. Reports do not need it."
        )
        return
    yield Capability("PyTorch", True, done.stdout.strip())
    if done.returncode:
        yield Capability("Collectives", False, fault, "Upgrade torch, or pass collectives=False.")
    else:
        yield Capability("Collectives", True, "they can be captured")


def _gpus() -> Capability:
    remedy = (
        "Run on a GPU node, with NVIDIA's driver or with ROCm's amdsmi package. Otherwise, "
        "`scalability report --assume-watts W` gives an estimate."
    )
    try:
        with contextlib.closing(open_gpu_meter()) as meter:
            described = list(_describe_gpus(meter))
    except ScalabilityError as error:
        return Capability("GPU energy", False, f"{error}, and amdsmi found no AMD GPU", remedy)
    found = "\n".join([f"{meter.name} lists {counted(len(described), 'GPU')}", *dict(described)])
    ok = bool(described) and all(has_energy for _, has_energy in described)
    return Capability("GPU energy", ok, found, None if ok else remedy)


def _describe_gpus(meter: Meter) -> Iterator[tuple[str, bool]]:
    """Yield a line about each GPU, and whether its energy can be measured."""
    spare_first_dies = 0
    for index in range(meter.count()):
        if (gpu := meter.find(index)) is None:
            yield f"{index}: it does not answer", False
            continue
        reading = meter.read(gpu)
        has_energy = bool(reading.energy_j or reading.power_w)
        lacks = [name for name, value in zip(_READINGS, reading, strict=True) if value is None]
        offer = f"no reading of {listing(lacks, 7)}" if lacks else "all readings"
        if is_second_die(meter, gpu):
            # A card's first die is listed before its second, unless it is hidden from this job.
            if spare_first_dies:
                spare_first_dies -= 1
                has_energy = True
                offer += "; it is a card's second die, whose energy the first die reports"
            else:
                offer += "; only a card's first die reports energy, and this one's is not here"
        elif has_two_dies(gpu.model):
            spare_first_dies += 1
        elif gpu.counter_includes_cpu:
            offer += "; its energy counter includes the CPU, so energy comes from its power"
        yield f"{index}: {gpu.model}, {gpu.uuid}: {offer}", has_energy


def _cpus() -> Capability:
    try:
        return Capability(
            "CPU energy", True, f"RAPL reads {counted(RaplMeter().count(), 'package')}"
        )
    except ScalabilityError as error:
        remedy = "On a physical node, ask its administrator for read access to RAPL's energy_uj."
        return Capability("CPU energy", False, str(error), remedy)


def _launcher() -> Capability:
    try:
        placement = placement_from(os.environ)
        size = require_world_size(placement)
    except LauncherError as error:
        return Capability("Launcher", False, *error.args)
    if placement.launcher == "none":
        return Capability(
            "Launcher", True, "none, so rank 0 of 1; torchrun, srun or mpirun start more"
        )
    place = f"rank {placement.rank} of {size}, local rank {placement.local_rank}"
    return Capability("Launcher", True, f"{placement.launcher}: {place}")


def _spool() -> Capability:
    folder = default_spool()
    if fault := _why_not_writable(folder):
        return Capability(
            "Spool", False, fault, "Point SCALABILITY_SPOOL at a folder that all nodes write."
        )
    return Capability("Spool", True, f"{folder} can be written")


def _mlflow(uri: str) -> Capability:
    remedy = (
        "Set MLFLOW_TRACKING_URI, or set SCALABILITY_PUBLISH=0 and run `scalability sync` later."
    )
    database = sqlite_path(uri)
    path = database or local_path(uri)
    if path and (fault := _why_not_writable(path.parent if database else path)):
        return Capability("MLflow", False, fault, remedy)
    if path and not path.exists():
        return Capability("MLflow", True, f"{path} does not exist yet; the first job creates it")
    if path and not os.access(path, os.W_OK):
        return Capability("MLflow", False, f"{path} is read-only", remedy)
    try:
        with contextlib.closing(open_store(uri)) as store:
            count = len(store.experiments())
        require_current_schema(exact_uri(uri))
    except ScalabilityError as error:
        return Capability("MLflow", False, str(error), remedy)
    return Capability("MLflow", True, f"{redact(uri)} answers, with {counted(count, 'experiment')}")


def _why_not_writable(folder: Path) -> str | None:
    try:
        existing = nearest_existing(folder)
        tempfile.TemporaryFile(dir=existing).close()
        free_bytes = shutil.disk_usage(existing).free
    except OSError as error:
        return f"{folder} cannot be written ({error.strerror or describe_error(error)})"
    return f"{folder} has under 100 MiB free" if free_bytes < LEAST_FREE_BYTES else None
