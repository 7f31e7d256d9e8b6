"""Settle a study's launcher, and whether its jobs run in an allocation that is at hand."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from scalability_profiling.shared.wording import counted
from scalability_report.launch.allocation import Allocation, read_host_file, slurm_allocation
from scalability_report.launch.directives import time_limit_s
from scalability_report.launch.resources import node_size
from scalability_report.launch.slurm import allocation_requests
from scalability_report.launch.spec import LAUNCHERS, Slurm
from scalability_report.settings_table import SettingsTable


def choose_launcher(top: SettingsTable) -> str:
    """Return the stated launcher. Without one, an allocation of several nodes decides."""
    if launcher := top.text("launcher"):
        if launcher not in LAUNCHERS:
            top.expected("launcher", "torchrun, mpirun, mpiexec or slurm")
        return launcher
    if top.get("hostfile"):
        return "mpiexec"
    allocation = slurm_allocation()
    if "slurm" in top.values or top.get("one_allocation") or (allocation and allocation.nodes > 1):
        return "slurm"
    allocation = _listed_hosts(top)
    return "mpiexec" if allocation and allocation.nodes > 1 else "torchrun"


def find_allocation(
    top: SettingsTable, launcher: str, slurm: Slurm, largest: int
) -> tuple[Allocation | None, Slurm]:
    """Return the allocation to run in, if any, and `slurm` with the workers of one of its nodes.

    `largest` is the study's largest size.
    """
    wanted = top.switch("one_allocation")
    if launcher == "mpiexec" and (allocation := _listed_hosts(top)):
        allocation = replace(allocation, time_left_s=time_limit_s(slurm.time or ""))
    elif launcher == "slurm" and wanted is not False:
        allocation = slurm_allocation()
    else:
        allocation = None
    stated = slurm.most_per_node
    if allocation is None:
        if wanted and launcher == "slurm" and not stated:
            top.fail("one_allocation", "add --gpus-per-node or --workers-per-node, for its size.")
        return None, slurm
    if launcher == "slurm" and not stated:
        gpus, tasks = node_size(allocation_requests())
        allocation = replace(allocation, slots=gpus or tasks)
    per_node = stated or allocation.slots or -(-largest // allocation.nodes)
    allocation = replace(allocation, is_spread=not (stated or allocation.slots))
    fits = largest <= per_node * allocation.nodes
    if launcher == "slurm":
        # A notebook's or a shell's allocation is often only where the study is started from.
        partitions = (slurm.partition or "").split(",")
        elsewhere = slurm.partition and os.environ.get("SLURM_JOB_PARTITION") not in partitions
        if not fits or elsewhere:
            return None, slurm
    elif not fits:
        top.fail(
            "workers",
            f"{largest} do not fit on {counted(allocation.nodes, 'host')} with {per_node} each. "
            "Set --workers-per-node, or ask for more nodes.",
        )
    return allocation, slurm if stated else replace(slurm, workers_per_node=per_node)


def _listed_hosts(top: SettingsTable) -> Allocation | None:
    if named := top.path("hostfile"):
        allocation = read_host_file(named)
        if not allocation.nodes:
            top.fail("hostfile", f"{named} lists no host. Write one on each line.")
        return allocation
    if not (listed := os.environ.get("PBS_NODEFILE")):
        return None
    remedy = "PBS_NODEFILE names it. Unset that, or give --hostfile or --launcher torchrun."
    allocation = read_host_file(Path(listed), remedy)
    return allocation if allocation.nodes else None
