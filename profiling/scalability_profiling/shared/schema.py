"""The stored formats: what a spool and an MLflow run hold. See docs/formats.md.

Times ending in `_ns` count from the moment the rank's recorder was made, on that rank's
monotonic clock. They cannot be compared between ranks.
"""

from collections.abc import Sequence
from typing import Final

#: A recording begins in the first format, and goes over to the second once its rows are thinned.
WHOLE_FORMAT: Final = 1
THINNED_FORMAT: Final = 2
#: The newest format that this release reads.
FORMAT_VERSION: Final = THINNED_FORMAT

RUNNING: Final = "RUNNING"
FINISHED: Final = "FINISHED"
FAILED: Final = "FAILED"
KILLED: Final = "KILLED"

NON_DISTRIBUTED: Final = "non-distributed"

TAG_JOB_ID: Final = "scalability.job_id"
TAG_FORMAT: Final = "scalability.format_version"
TAG_MISSING_RANKS: Final = "scalability.missing_ranks"
#: On a store that replaces no file: the subfolder of ARTIFACT_FOLDER with the latest tables.
TAG_TABLES: Final = "scalability.tables"
#: When rank 0's process ended, which is after the tables were uploaded.
TAG_EXIT: Final = "scalability.exit_ns"
#: How many ranks the metrics came from while the job ran, if not from all.
TAG_FOLLOWED: Final = "scalability.followed_ranks"
ARTIFACT_FOLDER: Final = "scalability"
#: Raw profiler traces, in a job's spool folder and among its run's artifacts.
TRACES_FOLDER: Final = "traces"
#: The `source` of a job that was made from profiler traces, and not recorded.
FROM_TRACES: Final = "traces"

METER_AMD: Final = "amdsmi"

NO_EPOCH: Final = -1
#: A step that spends less than this on its batch did no training.
IDLE_STEP_NS: Final = 50_000

# Bits of steps.flags
STEP_FIRST: Final = 1  # first of its loop, so it includes starting the loader
STEP_PROFILED: Final = 2
STEP_CUT: Final = 4  # the loop was left during it, so it may have done any share of its work
STEP_SHORT: Final = 8  # it held only the batches that gradient accumulation left over
STEP_LONG: Final = 16  # it kept its row for its length, and is no part of the sample
STEP_LATEST: Final = 32  # it kept its row for being among the last, and is no part of the sample
#: In a row that merges steps, the bits from this one on hold their number. Otherwise they are 0.
MERGED_STEPS_SHIFT: Final = 32
#: A record's key for the rows that follow the steps table. The next such record replaces them.
LATEST_STEPS: Final = "latest_steps"

# Bits of epochs.flags
EPOCH_CUT: Final = 1  # the loop over epochs was left during it
EPOCH_CARRIED: Final = 2  # it went on with an iterator that an earlier epoch began
EPOCH_SHORT: Final = 4  # it ran only some of its planned steps, each of them whole

# Values of pauses.kind
PAUSE_SECTION: Final = 0
PAUSE_RECORDER: Final = 1  # the recorder's own work, such as reducing a profile
PAUSE_ASIDE: Final = 2  # a section in another section or thread: reported, but not subtracted
#: The name of a PAUSE_RECORDER in which the script ran, but did not train.
UNUSED_STEP: Final = "unused step"

# Values of the `cause` in a rank's `stuck`
STUCK_IDLE: Final = "no progress"
STUCK_PENDING: Final = "pending collective"
STUCK_FROZEN: Final = "frozen interpreter"  # no Python thread could run

#: A rank's `collective_state` lists no more unfinished calls than this.
MAX_UNFINISHED: Final = 64

OPERATIONS: Final = (
    *("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"),
    *("broadcast", "reduce", "gather", "scatter", "send", "recv", "unknown"),
)

_CALL_COLUMNS: Final[dict[str, type]] = {
    "group": int,  # position in the rank's `groups`
    "operation": int,  # position in OPERATIONS
    "sequence": int,  # from 1: of the group's collectives, or one peer's sends or receives
    "peer": int,  # the global rank sent to or received from, else -1
    "size_bytes": int,  # of the full buffer
    "start_ns": int,  # when the host issued it
    "duration_ns": float,
}

# Column types. A float column holds NaN where nothing was measured; the others are always set.
TABLES: Final[dict[str, dict[str, type]]] = {
    "steps": {
        "epoch": int,  # position in the epochs table, or NO_EPOCH
        "start_ns": int,
        "duration_ns": int,  # fetch and body, on the device's timeline where there is one
        "fetch_ns": int,  # the host's time in the loader
        "stall_ns": int,  # the time the device sat idle for the fetch
        "flags": int,
    },
    "epochs": {
        "epoch": int,  # position, from 0
        "number": int,  # as the training loop counted it
        "start_ns": int,
        "end_ns": int,
        "planned_steps": float,  # the length of its loaders
        "samples": float,  # this rank's share of a whole epoch
        "flags": int,
    },
    "pauses": {"name": str, "kind": int, "start_ns": int, "end_ns": int},
    "gpu_samples": {
        "uuid": str,
        "time_ns": int,
        "energy_j": float,
        "power_w": float,
        "utilization_pct": float,
        "temperature_c": float,
        "clock_mhz": float,
        "memory_bytes": float,
        "throttle_reasons": float,
    },
    "cpu_samples": {"uuid": str, "time_ns": int, "energy_j": float},
    "cpu_times": {"time_ns": int, "cpu_ns": int},  # of the process, since it began
    # Between two steps, ever more rarely. The GPU is the first of the rank's `memory.gpus`.
    "memory_samples": {
        "time_ns": int,
        "step": int,  # the steps that had ended
        "host_bytes": float,  # resident, without mapped files and the profiler's memory
        "allocated_bytes": float,
        "reserved_bytes": float,
    },
    "collectives": _CALL_COLUMNS,
    # For each row of `collectives` that was timed on a device, when the device began the call.
    "device_starts": {
        "issued_ns": int,  # the row's `start_ns`
        "start_ns": int,
        "in_background": int,  # 1 if it ran beside the default stream, so that work may hide it
    },
    # The calls of the profiled steps, timed by their kernels. `start_ns` is the device's.
    "profiled_calls": _CALL_COLUMNS,
    "metrics": {"name": str, "step": int, "time_ns": int, "value": float},
    # Quality figures. `step` is the number of this recording's steps that the value rests on.
    "scores": {"name": str, "step": int, "time_ns": int, "value": float},
    "operators": {"window": int, "name": str, "kind": str, "calls": int, "total_ns": int},
}

#: The collectives table holds a stream's first 2**14 calls. From there on it holds one burst of 64
#: in every 2, 4, 8, ..., changing as the count doubles. All ranks so keep the same calls.
ALL_CALLS_BITS: Final = 14
BURST_BITS: Final = 6
#: With this, a month leaves about 10,000 readings of a device.
READING_AGE_DIVISOR: Final = 1000


def weight_of_call(sequence: int) -> int:
    """Return how many calls the row with this sequence number stands for; 0 if it is not kept."""
    stride = 1 << max(sequence.bit_length() - ALL_CALLS_BITS, 0)
    return 0 if (sequence >> BURST_BITS) % stride else stride


def reading_interval_ns(age_ns: int) -> int:
    """Return the least time between two stored readings of a device, at this age of a job."""
    return age_ns // READING_AGE_DIVISOR


def encode_members(members: Sequence[int]) -> str:
    """Return ranks as text: `0:1024:8` if they are evenly spaced, else `0,3,4`."""
    if len(members) > 2 and (step := members[1] - members[0]) > 0:
        spaced = range(members[0], members[-1] + 1, step)
        if list(spaced) == list(members):
            return f"{spaced.start}:{spaced.stop}:{step}"
    return ",".join(map(str, members))


def decode_members(text: str) -> Sequence[int]:
    """Return the ranks in a text that `encode_members` wrote."""
    if ":" in text:
        return range(*map(int, text.split(":")))
    return [int(part) for part in text.split(",") if part]
