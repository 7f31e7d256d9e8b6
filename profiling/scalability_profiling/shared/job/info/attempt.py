"""What a rank knows of its process's start, and of the earlier attempts at its job."""

from __future__ import annotations

import msgspec


class Launch(msgspec.Struct, frozen=True):
    """How the rank's process was started."""

    #: When the process, or the launcher that started it, began. It is before the recording, and so
    #: negative. None if it is not known, or if the process has made an earlier recording.
    start_ns: int | None = None
    #: The machine, process id and start of the rank's torchrun, which outlives a restart.
    agent: tuple[str, int, int] | None = None
    #: SLURM's cluster and job id, and how often that job had been requeued.
    slurm_job: str | None = None
    requeues: int = 0
    #: torchrun's run id, and how often it had restarted its ranks.
    torchrun_id: str | None = None
    restarts: int = 0
