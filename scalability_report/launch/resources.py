"""Decide how a SLURM job asks for GPUs and CPUs: once each, and in the user's own way."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from scalability_report.launch import directives
from scalability_report.launch.spec import Slurm, Spec

#: The options that ask for GPUs, besides --gres.
GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
CPU_OPTIONS = ("cpus-per-task", "cpus-per-gpu")
_GPUS_IN_GRES = re.compile(r"(?<![^,])(?:gres[:/])?gpu(?::[^,]*)?(?![^,])")


def with_node_size(slurm: Slurm) -> Slurm:
    """Return the settings with a node's GPUs or workers as the template states them, if it does."""
    if slurm.most_per_node:
        return slurm
    stated = directives.by_name(directives.options_in(slurm.template or ""))
    gpus, workers = node_size(stated)
    return replace(slurm, gpus_per_node=gpus, workers_per_node=workers)


def node_size(options: Mapping[str, str]) -> tuple[int | None, int | None]:
    """Return the GPUs of a node as these options state them or, failing that, its tasks."""
    if gpus := _gpus_per_node(options) or _on_each_node(options, "gpus"):
        return gpus, None
    tasks = _on_each_node(options, "ntasks") if "gpus-per-task" in options else None
    return None, _count(options.get("ntasks-per-node")) or tasks


def gpus_held(slurm: Slurm, options: Mapping[str, str]) -> int | None:
    """Return the GPUs that a job with these sbatch options keeps from others, if that is known."""
    nodes, tasks = _count(options.get("nodes")), _count(options.get("ntasks")) or 1
    per_task = _count(options.get("gpus-per-task")) or 0
    counts = [_count(options.get("gpus")) or 0, per_task * tasks]
    if nodes:
        counts.append(nodes * (_gpus_per_node(options) or 0))
    if nodes and "exclusive" in options:
        counts.append(nodes * (slurm.gpus_per_node or per_task * (slurm.workers_per_node or 0)))
    return max(counts) or None


def asks_for_gpus(options: Mapping[str, str]) -> bool:
    return bool(options.keys() & GPU_OPTIONS or _GPUS_IN_GRES.search(options.get("gres", "")))


def gpu_options(slurm: Slurm, template: Mapping[str, str], workers: int) -> dict[str, str]:
    """Return the options that give each worker a GPU, in the template's way and of its type.

    They replace the template's own. There are none if the user's `options` ask for GPUs.
    """
    own, layout = directives.by_name(slurm.options), slurm.layout(workers)
    if asks_for_gpus(own) or not (layout and slurm.gpus_per_node):
        return {}
    # These grow with the job as they are.
    if kept := {k: template[k] for k in ("gpus-per-task", "gpus-per-socket") if k in template}:
        return kept
    for name, count in (("gpus-per-node", layout[1]), ("gpus", workers)):
        if name in template:
            return {name: _recounted(template[name], count)}
    others = own.get("gres", template.get("gres", ""))
    gres, found = _GPUS_IN_GRES.subn(lambda gpus: _recounted(gpus[0], layout[1]), others)
    return {"gres": gres if found else ",".join(filter(None, [others, f"gpu:{layout[1]}"]))}


def superseded(slurm: Slurm, ours: Mapping[str, str], template: Mapping[str, str]) -> set[str]:
    """Return the names of the template's options that would repeat or contradict ours."""
    names = set(ours)
    if not slurm.exclusive:
        names.add("exclusive")
    if asks_for_gpus(ours):
        names |= {*GPU_OPTIONS, "ntasks-per-gpu"}
        if _GPUS_IN_GRES.search(template.get("gres", "")):
            names.add("gres")
    if ours.keys() & CPU_OPTIONS:
        names.update(CPU_OPTIONS)
    return names


def states_cpus(slurm: Slurm) -> bool:
    """Return whether the user says how many CPUs a rank gets."""
    stated = directives.by_name([*directives.options_in(slurm.template or ""), *slurm.options])
    return bool(slurm.cpus_per_worker or stated.keys() & CPU_OPTIONS)


def cpus_expression(spec: Spec, asked: Mapping[str, str]) -> str | None:
    """Return shell code for srun's CPUs per task, or None if srun should not be told.

    By default a rank gets its share of a node, so that its loader is not starved. The share is the
    same at every size. `asked` holds the sbatch options for the largest size.
    """
    if any(re.search(r"(mask|map)_cpu", word) for word in spec.launcher_args):
        return None  # The masks say which CPUs a rank gets, from all of the node's.
    slurm = spec.slurm
    if slurm.cpus_per_worker:
        return str(slurm.cpus_per_worker)
    if states_cpus(slurm) and spec.runs_as_steps:
        # A step holds all its nodes' GPUs, so --cpus-per-gpu would give it all their CPUs.
        return f"${{SLURM_CPUS_PER_TASK:-{_cpus_per_task(slurm, asked) or ''}}}"
    if states_cpus(slurm) or not (slurm.exclusive or spec.runs_as_steps):
        return "${SLURM_CPUS_PER_TASK:-}"  # Some releases of srun do not take it from the job.
    ranks = slurm.most_per_node or spec.largest_size
    share = f"${{SLURM_JOB_CPUS_PER_NODE%%[!0-9]*}} / {ranks}"
    return f"$(({share} > {spec.threads} ? {share} : {spec.threads}))"


def gpus_expression(nodes: int) -> str:
    """Return shell code for a step's part of the allocation's --gpus, which is empty without one.

    Unless it is told, a step asks for all those GPUs, and is refused if its nodes have fewer.
    """
    return f"${{SLURM_GPUS:+$((${{SLURM_GPUS##*:}} * {nodes} / SLURM_JOB_NUM_NODES))}}"


def _cpus_per_task(slurm: Slurm, options: Mapping[str, str]) -> int | None:
    """Return the CPUs that these options give a task, directly or through its GPUs."""
    if not (per_gpu := _count(options.get("cpus-per-gpu"))):
        return _count(options.get("cpus-per-task"))
    tasks = _count(options.get("ntasks")) or 1
    gpus = gpus_held(slurm, {k: v for k, v in options.items() if k != "exclusive"}) or tasks
    return max(per_gpu * gpus // tasks, 1)


def _gpus_per_node(options: Mapping[str, str]) -> int | None:
    in_gres = _GPUS_IN_GRES.search(options.get("gres", ""))
    return _count(in_gres[0] if in_gres else options.get("gpus-per-node"))


def _on_each_node(options: Mapping[str, str], name: str) -> int | None:
    """Return a node's part of what an option asks for the whole job, if it divides evenly."""
    total, nodes = _count(options.get(name)), _count(options.get("nodes"))
    return total // nodes if total and nodes and total % nodes == 0 else None


def _count(request: str | None) -> int | None:
    """Return the number in a request such as `gpu:a100:2` or `2`, if it has a plain one above 0."""
    count = (request or "").rpartition(":")[2]
    return int(count) or None if count.isdecimal() else None


def _recounted(request: str, count: int) -> str:
    """Return a request such as `gpu:a100:2`, `a100:2` or `2` with another count."""
    return ":".join([*filter(None, [re.sub(r"(^|:)[0-9]+$", "", request)]), str(count)])
