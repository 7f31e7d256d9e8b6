"""Whether a job has stopped, and which ranks the others wait for."""

from __future__ import annotations

from scalability_report.diagnosis.evidence import MEGATRACE, NCCL_LOG, WATCHDOG
from scalability_report.diagnosis.hangs.blocked import judge_blocked
from scalability_report.diagnosis.hangs.enqueued import judge_enqueued
from scalability_report.diagnosis.hangs.log_ends import uneven_ends_caution
from scalability_report.diagnosis.hangs.positions import last_operations
from scalability_report.diagnosis.hangs.result import Hang, HangCause, LastOperation, Wait
from scalability_report.diagnosis.hangs.silence import size_caution
from scalability_report.diagnosis.layout.topology import Topology

__all__ = [
    "Hang",
    "HangCause",
    "LastOperation",
    "Wait",
    "find_hang",
    "hang_cautions",
    "last_operations",
]

_SETTLE_SUSPECTS = (
    "These logs show when a call is issued, but not when it ends, so they cannot separate the "
    "suspects. Flight Recorder dumps can: set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and "
    "TORCH_NCCL_DUMP_ON_TIMEOUT=1. If the job may still be running, first copy the logs again and "
    "see whether they have grown."
)


def find_hang(topology: Topology) -> Hang | None:
    """Return the job's hang, if it has one.

    Returns None if the evidence fits a job that finished, is running or was ended as a whole.
    """
    if topology.evidence.format in (MEGATRACE, NCCL_LOG):
        return judge_enqueued(topology)
    return judge_blocked(topology)


def hang_cautions(topology: Topology, hang: Hang | None) -> list[str]:
    """Return warnings about what the verdict on a hang leaves open, and what would settle it."""
    caution = None
    if topology.evidence.format == WATCHDOG:
        caution = size_caution(topology)
    elif topology.evidence.format in (MEGATRACE, NCCL_LOG):
        if hang is None:
            caution = uneven_ends_caution(topology)
        elif not hang.culprits:
            caution = _SETTLE_SUSPECTS
    return [caution] if caution else []
