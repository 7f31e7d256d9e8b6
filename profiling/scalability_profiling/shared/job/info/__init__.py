"""What a rank's recording says about the rank, as typed records. See docs/formats.md.

A field that a recording lacks has its default, so that older recordings read like new ones. Times
that end in `_ns` are nanoseconds on the rank's own clock, from the start of its recording.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from scalability_profiling.errors import DamagedRunError
from scalability_profiling.shared import schema
from scalability_profiling.shared.job.info.attempt import Launch
from scalability_profiling.shared.job.info.memory import SeenMemory
from scalability_profiling.shared.job.info.model import SeenModel
from scalability_profiling.shared.job.info.work import LoaderSizes, SeenLayout
from scalability_profiling.shared.layout import SeenPipeline


class Gpu(msgspec.Struct, frozen=True):
    """A GPU that a rank used or measured."""

    uuid: str
    model: str | None = None


class ProcessGroup(msgspec.Struct, frozen=True):
    """A process group, as one of its ranks recorded it."""

    name: str
    #: Its global ranks, as `schema.encode_members` writes them, and their number.
    members: str
    size: int
    description: str = ""
    #: Whether its calls run on a GPU. None if the recording does not say.
    on_device: bool | None = None


class ProfiledSteps(msgspec.Struct, frozen=True):
    """The profiler's window. Its five parts are nanoseconds over all its steps."""

    #: How many of the rank's steps came before it, and the number of its own.
    first_step: int
    steps: int
    compute_only_ns: float
    overlap_ns: float
    exposed_comm_ns: float
    exposed_memory_ns: float
    idle_ns: float
    #: For each step, the nanoseconds of communication that no computation hid.
    step_exposed_ns: list[float] | None = None


class CollectiveState(msgspec.Struct, frozen=True):
    """Where the rank stands, as rows of the table of collectives without their duration."""

    #: The last call on each group, and the calls that were not seen to end.
    last: list[list[int]] = []
    unfinished: list[list[int]] = []


class Stall(msgspec.Struct, frozen=True):
    """What the watchdog saw of a rank that made no progress."""

    #: One of the schema's `STUCK_` values.
    cause: str
    #: When the rank was last seen in this state.
    time_ns: int
    #: The training thread's files, lines and functions, the innermost last.
    stack: list[tuple[str, int, str]]


class WatchdogSetup(msgspec.Struct, frozen=True):
    #: Folders that hold none of the user's code.
    libraries: list[str] = []


class RankInfo(msgspec.Struct, frozen=True):
    """One rank's facts. The fields down to `source` are the same on all ranks of a job."""

    world_size: int
    rank: int
    job_id: str = ""
    experiment: str = ""
    strategy: str = ""
    run_name: str = ""
    params: dict[str, str] = {}
    #: The store without its credentials, and MLflow's workspace in it.
    tracking_uri: str = ""
    workspace: str | None = None
    #: In samples over all ranks, where the user stated them.
    samples_per_epoch: int | None = None
    samples_per_step: int | None = None
    #: What else the user stated: a step's tokens and FLOPs over all ranks, and some of the layout.
    tokens_per_step: int | None = None
    flops_per_step: float | None = None
    stated_layout: dict[str, int] | None = None
    #: `schema.FROM_TRACES` for a job that was made from profiler traces.
    source: str | None = None

    format_version: int = schema.WHOLE_FORMAT
    #: How many of its first steps keep a row each. None if all do, however many they are.
    whole_steps: int | None = None

    #: Milliseconds since 1970 at which the recording started, by the rank's own host.
    started_ms: int = 0
    last_record_ns: int = 0
    status: str = schema.RUNNING
    #: The exception that ended it, with its type.
    error: str | None = None
    #: Warnings for the report, as sentences.
    notes: list[str] = []
    #: From when to when records were lost, in nanoseconds.
    gaps: list[tuple[int, int]] = []

    launch: Launch | None = None
    #: The numbers of its first epoch and step in the whole training, where the script gives them.
    first_epoch: int | None = None
    first_step: int | None = None
    #: Whether a framework says that it restored a checkpoint.
    is_resumed: bool = False

    host: str | None = None
    launcher: str | None = None
    backend: str | None = None
    versions: dict[str, str] = {}
    cpu_model: str | None = None
    #: The cores that it may use: how many, and which, as `schema.encode_members` writes them.
    cpu_cores: int | None = None
    cpu_set: str | None = None
    #: The number of torch's threads.
    threads: int | None = None
    #: The GPUs that torch used; those that the meter reads, if it was asked; and those it lacks.
    cuda_gpus: list[Gpu] = []
    gpus: list[Gpu] | None = None
    unknown_gpus: list[str] = []
    #: The name of the GPUs' meter, and their driver's version.
    meter: str | None = None
    driver: str | None = None

    work: LoaderSizes = LoaderSizes()
    layout: SeenLayout | None = None
    pipeline: SeenPipeline | None = None
    model: SeenModel | None = None
    memory: SeenMemory | None = None
    #: No fetch of a batch was seen; and the passes over the data are no epochs.
    no_loader: bool = False
    no_epochs: bool = False
    profile: ProfiledSteps | None = None
    groups: list[ProcessGroup] = []
    #: Rows of group, operation, bytes of a call, calls, bytes, timed calls and their nanoseconds.
    collective_totals: list[list[int]] = []
    collective_state: CollectiveState = CollectiveState()
    #: Whether NCCL's calls were to be timed. None in recordings whose calls have the host's times.
    time_devices: bool | None = None
    watchdog: WatchdogSetup = WatchdogSetup()
    stuck: Stall | None = None

    #: Why there is no profile, no energy, and no collective, as parts of a sentence.
    profile_reason: str | None = None
    energy_reason: str | None = None
    collectives_reason: str | None = None


def decode_info(stored: Mapping[str, Any]) -> RankInfo:
    """Return the typed form of a rank's stored facts. Keys that it does not know are ignored."""
    try:
        return msgspec.convert(stored, RankInfo, strict=False)
    except msgspec.ValidationError as error:
        raise DamagedRunError(f"its recorded facts are damaged ({error})") from None
