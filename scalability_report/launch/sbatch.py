"""Build the text of sbatch scripts, and check the user's options and template."""

from __future__ import annotations

import math
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from scalability_profiling.errors import InputError
from scalability_report.launch import directives, resources
from scalability_report.launch.attempts import TIMED_OUT, Attempt
from scalability_report.launch.commands import rank_command
from scalability_report.launch.placeholders import NODE_NAMES, fill
from scalability_report.launch.spec import PlannedJob, Spec

REPORT_LOG = "report.log"
#: The flag with which the one allocation that a study submits runs that study.
IN_OWN_JOB = "--in-own-job"
_REPORT_MINUTES = 3
#: srun would take these as requests, although they describe the whole allocation or our own step.
_OF_THE_ALLOCATION = (
    *("SLURM_GPUS", "SLURM_NTASKS_PER_GPU", "SLURM_CPUS_PER_GPU", "SLURM_DISTRIBUTION"),
    *("SLURM_CPU_BIND", "SLURM_CPU_BIND_LIST", "SLURM_CPU_BIND_TYPE"),
)

_TEMPLATE = """\
#!/bin/bash
set -e
{setup}
{command}
"""
_COMMAND = re.compile(r"^[ \t]*\{command\}[ \t]*$", re.MULTILINE)
_SETUP = re.compile(r"^[ \t]*\{setup\}[ \t]*$", re.MULTILINE)
_HEAD = re.compile(r"\A(?:[ \t]*(?:#.*)?\n)*")
# With these a job would run several times, or where squeue does not show it.
_FORBIDDEN = ("array", "clusters", "requeue", "wait", "wrap", "test-only")
_OURS = ("job-name", "output", "error", "chdir", "nodes", "ntasks", "ntasks-per-node")
_FOR_EVERY_JOB = re.compile(r"--(account|partition|qos|reservation|constraint)=")


def option_fault(option: str) -> str | None:
    """Return what is wrong with one of the user's sbatch options, or None."""
    match = re.fullmatch(r"--([a-z][a-z-]*)(=.*)?", option)
    if not (match and option.isprintable()):
        return f"write each option as --name or --name=value, not {option!r}."
    if any(name.startswith(match[1]) for name in (*_FORBIDDEN, *_OURS)):  # sbatch takes prefixes.
        return f"--{match[1]} cannot be set, because the study decides it."
    return None


def template_fault(text: str) -> str | None:
    """Return what is wrong with the user's sbatch template, or None."""
    if not re.match(r"#!.*\b(ba|z|k)?sh\b", text):
        return "its first line must name a shell, such as #!/bin/bash."
    if len(_COMMAND.findall(text)) != 1:
        return "it needs one line that holds only {command}, which becomes the srun call."
    banned = rf"^#SBATCH(?:\s[^#\n]*)?\s(--(?:{'|'.join(_FORBIDDEN)})(?![\w-])|-[aMW])"
    if match := re.search(banned, text, re.MULTILINE):
        return f"{match[1]} cannot be set, because the study decides it."
    return None


def check_folders(spec: Spec) -> None:
    """Raise an InputError if SLURM cannot take the path of the study or its working directory."""
    for folder in (spec.folder, spec.directory):
        if "\\" in str(folder) or not str(folder).isprintable():
            raise InputError(
                f"SLURM cannot take the path {str(folder)!r}. Use a folder without backslashes "
                "and control characters in its name."
            )


def asks_for_gpus(spec: Spec) -> bool:
    return resources.asks_for_gpus(requests(spec, spec.largest_size))


def time_limit_s(spec: Spec) -> float | None:
    """Return the time limit of the largest SLURM job that the study submits for training."""
    return directives.time_limit_s(requests(spec, spec.largest_size).get("time", ""))


def job_options(spec: Spec, workers: int, attempt: Attempt, name: str) -> list[str]:
    """Return the sbatch options of a job that holds the nodes for so many workers."""
    return [*_common_options(spec, name, str(attempt.log)), *_resource_options(spec, workers)]


def requests(spec: Spec, workers: int) -> dict[str, str]:
    """Return by name what such a job asks for, with what remains of the template's options."""
    ours = directives.by_name(_resource_options(spec, workers))
    template = _template_options(spec, workers)
    replaced = resources.superseded(spec.slurm, ours, template)
    return {name: value for name, value in template.items() if name not in replaced} | ours


def _resource_options(spec: Spec, workers: int) -> list[str]:
    slurm, template = spec.slurm, _template_options(spec, workers)
    nodes, per_node = slurm.layout(workers) or (None, None)
    threads = None if resources.states_cpus(slurm) or spec.threads == 1 else spec.threads
    gpus = resources.gpu_options(slurm, template, workers)
    values = {
        "nodes": nodes,
        "ntasks": workers,
        "ntasks-per-node": per_node,
        "cpus-per-task": slurm.cpus_per_worker or threads,
        "time": slurm.time or ("time" not in template and _default_minutes(spec)),
    }
    own = [option for option in slurm.options if directives.name_of(option) not in gpus]
    values = {key: value for key, value in values.items() if key not in directives.by_name(own)}
    return [
        *(f"--{key}={value}" for key, value in {**values, **gpus}.items() if value),
        *(["--exclusive"] if slurm.exclusive else []),
        *own,
    ]


def job_script(spec: Spec, job: PlannedJob, attempt: Attempt, name: str) -> str:
    """Return a training job's sbatch script, from the user's template or the default one."""
    head, body = _around(spec, job, _srun(spec, job, attempt))
    return f"{_head(spec, head, job_options(spec, job.workers, attempt, name))}\n\n{body}"


def step_script(spec: Spec, job: PlannedJob, attempt: Attempt) -> str:
    """Return the script that runs a training job on some nodes of the allocation at hand."""
    head, body = _around(spec, job, _srun(spec, job, attempt))
    return f"{head.splitlines()[0]}\n{body}"


def allocation_options(spec: Spec, attempt: Attempt, name: str) -> list[str]:
    """Return the sbatch options of the one job that runs all others. It holds whole nodes."""
    return job_options(spec, allocation_size(spec), attempt, name)


def allocation_size(spec: Spec) -> int:
    """Return the workers that the one allocation has room for."""
    slurm = spec.slurm
    nodes, _ = slurm.layout(spec.largest_size) or (1, 1)
    room = min(slurm.most_per_node or 1, spec.largest_size)
    return nodes * room


def allocation_script(
    spec: Spec, attempt: Attempt, name: str, arguments: str, hide: Callable[[str], str]
) -> str:
    """Return the script of that job, which runs the study with these quoted arguments."""
    study = shlex.join([sys.executable, "-m", "scalability_report", "study", IN_OWN_JOB])
    job = PlannedJob(spec.strategies[0], spec.largest_size, 1)
    head, body = _around(spec, job, "{command}")
    options = allocation_options(spec, attempt, name)
    before, after = _COMMAND.split(hide(f"{_head(spec, head, options)}\n\n{body}"))
    return f"{before}cd {shlex.quote(str(Path.cwd()))} && {study} {arguments}{after}"


def report_options(spec: Spec, name: str, after: Sequence[str]) -> list[str]:
    """Return the sbatch options of the report job, which waits for the job ids in `after`."""
    return [
        *_common_options(spec, name, str(spec.folder / REPORT_LOG)),
        *("--ntasks=1", "--time=30", f"--dependency=afterany:{':'.join(after)}"),
        *filter(_FOR_EVERY_JOB.match, spec.slurm.options),
        *spec.slurm.report_options,
    ]


def report_script(spec: Spec, name: str, after: Sequence[str]) -> str:
    """Return the sbatch script of the report job, which waits for the job ids in `after`."""
    inherited = filter(_FOR_EVERY_JOB.match, directives.options_in(spec.slurm.template or ""))
    values = {"workers": 1, "repeat": 1, "nodes": 1, "workers_per_node": 1}
    lines = [
        "#!/bin/bash",
        directives.as_lines([*inherited, *report_options(spec, name, after)]),
        "",
        *(fill(line, values, strict=False) for line in spec.slurm.setup),
    ]
    command = [sys.executable, "-m", "scalability_report.launch.finish", str(spec.folder)]
    return "\n".join([*lines, shlex.join(command), ""])


def _values(spec: Spec, workers: int, repeat: int = 1) -> dict[str, int]:
    """Return a template's placeholders. A name would be code there; numbers are safe anywhere."""
    layout = zip(NODE_NAMES, spec.slurm.layout(workers) or (), strict=False)
    return {"workers": workers, "repeat": repeat, **dict(layout)}


def _template_options(spec: Spec, workers: int) -> dict[str, str]:
    template = fill(spec.slurm.template or "", _values(spec, workers), strict=False)
    return directives.by_name(directives.options_in(_HEAD.findall(template)[0]))


def _around(spec: Spec, job: PlannedJob, command: str) -> tuple[str, str]:
    """Return the template's leading comments, and its rest with the set-up and `command` in it."""
    values = _values(spec, job.workers, job.repeat)
    template = fill(spec.slurm.template or _TEMPLATE, values, strict=False)
    setup = "\n".join(fill(line, values, strict=False) for line in spec.slurm.setup)
    if not _SETUP.search(template) and setup:
        command = f"{setup}\n{command}"
    head = _HEAD.findall(template)[0]
    before, after = _COMMAND.split(template[len(head) :])
    before, after = (_SETUP.sub(lambda _: setup, part) for part in (before, after))
    return head, f"{before}{command}{after}"


def _head(spec: Spec, template: str, options: Sequence[str]) -> str:
    """Return a template's leading comments with our options, less those that ours replace."""
    stated = directives.by_name(directives.options_in(template))
    replaced = resources.superseded(spec.slurm, directives.by_name(options), stated)
    return f"{directives.without(template, replaced).rstrip()}\n{directives.as_lines(options)}"


def _default_minutes(spec: Spec) -> int | None:
    """Return a limit that lets our own timeout come first, so that it is reported as such."""
    if spec.timeout_s is None:
        return None
    minutes = math.ceil(spec.timeout_s / 60) + 1
    return minutes * len(spec.jobs()) + _REPORT_MINUTES if spec.one_allocation else minutes


def _common_options(spec: Spec, name: str, log: str) -> list[str]:
    log = log.replace("%", "%%")
    values: dict[str, object] = {
        "job-name": name,
        "chdir": spec.directory,
        "output": log,
        "error": log,
        "account": spec.slurm.account,
        "partition": spec.slurm.partition,
    }
    return [*(f"--{key}={value}" for key, value in values.items() if value), "--no-requeue"]


def _srun(spec: Spec, job: PlannedJob, attempt: Attempt) -> str:
    """Return the shell lines that start the ranks with srun.

    In a job of its own they also write down how the ranks ended. In an allocation, the study does.
    """
    command = ["srun", f"--ntasks={job.workers}", "--kill-on-bad-exit=1", "--export=ALL"]
    lines = [
        f"# Each rank gets RANK, MASTER_ADDR and the like, and runs {attempt.rank_script.name}."
    ]
    layout = spec.slurm.layout(job.workers)
    if layout and job.workers % layout[0]:
        # srun drops --ntasks-per-node when the workers do not divide evenly.
        command.append(f"--distribution=plane={layout[1]}")
    computed = []
    if layout and spec.runs_as_steps:
        command += [f"--nodes={layout[0]}", f"--ntasks-per-node={layout[1]}"]
        command += ["--relative=0", "--overlap"]
        lines.append(f"gpus={resources.gpus_expression(layout[0])}")
        computed.append('${gpus:+"--gpus=$gpus"}')
        lines.append(f"unset {' '.join(_OF_THE_ALLOCATION)}")
    elif spec.timeout_s:
        command = ["timeout", "--kill-after=60", f"{spec.timeout_s:g}", *command]
    if cpus := resources.cpus_expression(spec, requests(spec, spec.largest_size)):
        lines.append(f"cpus={cpus}")
        computed.append('${cpus:+"--cpus-per-task=$cpus"}')
    words = [shlex.join(command), *computed, *map(shlex.quote, spec.launcher_args)]
    launch = f"{' '.join(words)} \\\n  {shlex.join(rank_command(spec, attempt))}"
    if spec.runs_as_steps:
        return "\n".join([*lines, f"{launch} || exit"])
    lines += [
        "began=$(date +%s) code=0",
        f"{launch} || code=$?",
        "ending=$code",
        *([f'if [ "$code" = 124 ]; then ending={TIMED_OUT}; fi'] if spec.timeout_s else []),
        f'echo "$ending $(($(date +%s) - began))" > {shlex.quote(str(attempt.ending_file))}',
        '(exit "$code")',
    ]
    return "\n".join(lines)
