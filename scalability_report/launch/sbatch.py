"""Build the text of sbatch scripts, and check the user's options and template."""

from __future__ import annotations

import math
import re
import shlex
import sys
from collections.abc import Sequence

from scalability_profiling.errors import InputError
from scalability_report.launch.attempts import TIMED_OUT, Attempt
from scalability_report.launch.commands import rank_command
from scalability_report.launch.placeholders import fill
from scalability_report.launch.spec import PlannedJob, Spec

REPORT_LOG = "report.log"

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
_FOR_EVERY_JOB = re.compile(r"(--(account|partition|qos|reservation)[= ]|-[Apq])")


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


def job_options(spec: Spec, job: PlannedJob, attempt: Attempt, name: str) -> list[str]:
    """Return the sbatch options of a training job."""
    slurm = spec.slurm
    nodes, per_node = slurm.layout(job.workers) or (None, None)
    # A minute more, so that our own timeout comes first and is reported as such.
    minutes = spec.timeout_s and math.ceil(spec.timeout_s / 60) + 1
    own_gpus = any(re.match(r"--(gres=.*gpu|gpus)", option) for option in slurm.options)
    values = {
        "nodes": nodes,
        "ntasks": job.workers,
        "ntasks-per-node": per_node,
        "cpus-per-task": _cpus(spec),
        "gres": slurm.gpus_per_node and not own_gpus and f"gpu:{per_node}",
        "time": slurm.time or (not _template_sets(spec, "--time[= ]|-t") and minutes),
    }
    return [
        *_common_options(spec, name, str(attempt.log)),
        *(f"--{key}={value}" for key, value in values.items() if value),
        *(["--exclusive"] if slurm.exclusive else []),
        *slurm.options,
    ]


def job_script(spec: Spec, job: PlannedJob, attempt: Attempt, name: str) -> str:
    """Return a training job's sbatch script, from the user's template or the default one."""
    layout = spec.slurm.layout(job.workers)
    # A name in a script would be code; the numbers are safe anywhere.
    values = {"workers": job.workers, "repeat": job.repeat}
    values.update(zip(("nodes", "workers_per_node"), layout or (), strict=False))
    template = fill(spec.slurm.template or _TEMPLATE, values, strict=False)
    setup = "\n".join(fill(line, values, strict=False) for line in spec.slurm.setup)
    command = _srun(spec, job, attempt)
    if not _SETUP.search(template) and setup:
        command = f"{setup}\n{command}"
    head = _HEAD.findall(template)[0]
    before, after = _COMMAND.split(template[len(head) :])
    before, after = (_SETUP.sub(lambda _: setup, part) for part in (before, after))
    # Ours come after the template's, because the last of two directives counts.
    directives = _directives(job_options(spec, job, attempt, name))
    return f"{head.rstrip()}\n{directives}\n\n{before}{command}{after}"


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
    inherited = [
        line
        for line in (spec.slurm.template or "").splitlines()
        if line.startswith("#SBATCH") and _FOR_EVERY_JOB.match(line[7:].lstrip())
    ]
    values = {"workers": 1, "repeat": 1, "nodes": 1, "workers_per_node": 1}
    lines = [
        "#!/bin/bash",
        *inherited,
        _directives(report_options(spec, name, after)),
        "",
        *(fill(line, values, strict=False) for line in spec.slurm.setup),
    ]
    command = [sys.executable, "-m", "scalability_report.launch.finish", str(spec.folder)]
    return "\n".join([*lines, shlex.join(command), ""])


def _template_sets(spec: Spec, pattern: str) -> bool:
    return bool(re.search(rf"^#SBATCH.*\s({pattern})", spec.slurm.template or "", re.MULTILINE))


def _cpus(spec: Spec) -> int | None:
    if spec.slurm.cpus_per_worker or _template_sets(spec, "--cpus-per-task|-c"):
        return spec.slurm.cpus_per_worker
    return spec.threads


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
    """Return the shell lines that start the ranks with srun, and write down how they ended."""
    command = ["srun", f"--ntasks={job.workers}", "--kill-on-bad-exit=1", "--export=ALL"]
    if (layout := spec.slurm.layout(job.workers)) and job.workers % layout[0]:
        # srun drops --ntasks-per-node when the workers do not divide evenly.
        command.append(f"--distribution=plane={layout[1]}")
    if spec.timeout_s:
        command = ["timeout", "--kill-after=60", f"{spec.timeout_s:g}", *command]
    launch = shlex.join([*command, *spec.launcher_args])
    ranks = shlex.join(rank_command(str(attempt.folder)))
    ending = shlex.quote(str(attempt.ending_file))
    lines = [
        f"# Each rank gets RANK, MASTER_ADDR and the like, and runs {attempt.rank_script.name}.",
        # Some releases of srun do not take this from the allocation.
        'export SRUN_CPUS_PER_TASK="${SLURM_CPUS_PER_TASK:-1}"',
        "began=$(date +%s) code=0",
        f"{launch} \\\n  {ranks} || code=$?",
        "ending=$code",
        *([f'if [ "$code" = 124 ]; then ending={TIMED_OUT}; fi'] if spec.timeout_s else []),
        f'echo "$ending $(($(date +%s) - began))" > {ending}',
        '(exit "$code")',
    ]
    return "\n".join(lines)


def _directives(options: Sequence[str]) -> str:
    """Return the options as #SBATCH lines.

    sbatch parses these itself: it knows quotes and backslashes, and expands nothing.
    """
    lines = []
    for option in options:
        name, equals, value = option.partition("=")
        if not re.fullmatch(r"[\w%+,./:=@-]*", value, re.ASCII):
            value = '"{}"'.format(re.sub(r'(["\\])', r"\\\1", value))
        lines.append(f"#SBATCH {name}{equals}{value}")
    return "\n".join(lines)
