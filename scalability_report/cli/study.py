"""`scalability study`."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from scalability_profiling.shared.wording import counted, listing
from scalability_report.cli import report_options
from scalability_report.cli.console import fail, interruptible, result, tell
from scalability_report.cli.report import present

if TYPE_CHECKING:
    from scalability_report.launch.results import ReportOrder
    from scalability_report.launch.runner import Runner
    from scalability_report.launch.spec import PlannedJob, Spec
    from scalability_report.launch.submission import Submitter

_TRAINING, _ARGUMENTS = "scalability.training", "scalability.arguments"


class _StudyCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Without a firm border, the script's --epochs would be taken for ours.
        border = args.index("--") if "--" in args else len(args)
        ctx.meta[_TRAINING], ctx.meta[_ARGUMENTS] = args[border + 1 :], list(args)
        return super().parse_args(ctx, args[:border])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "(FILE.toml | -- SCRIPT [ARGS]...)"]


@click.command(cls=_StudyCommand)
@click.argument("files", nargs=-1, type=click.Path(path_type=Path))
@click.option("--experiment", metavar="NAME", help="The MLflow experiment.")
@click.option("--workers", metavar="N,N", help="The sizes, such as 1,2,4.")
@click.option("--repeats", metavar="N", type=int, help="Runs at each size.  [default: 1]")
@click.option(
    "--axis",
    "axes",
    metavar="NAME=V,V",
    multiple=True,
    help="Run every combination of such values, as in tp=1,2. The script gets them as {NAME}.",
)
@click.option(
    "--skip", metavar="NAME=V,NAME=V", multiple=True, help="Leave out the combinations with these."
)
@click.option(
    "--global-batch", metavar="N", type=int, help="Gives {accumulation} for each {micro_batch}."
)
@click.option(
    "--budget",
    metavar="SHARE",
    type=float,
    help="Search with this share of the jobs, such as 0.25.",
)
@click.option("--layout", metavar="tp=2,pp=2", help="How every job splits the model.")
@click.option("--strategy", metavar="NAME", help="The series' name.  [default: distributed]")
@click.option(
    "--launcher",
    metavar="torchrun|mpirun|mpiexec|slurm",
    help="[default: torchrun; in an allocation of several nodes, slurm or mpiexec]",
)
@click.option(
    "--python", metavar="WORDS", help="The ranks' Python, such as 'apptainer exec x.sif python'."
)
@click.option("--hostfile", metavar="FILE", help="mpiexec: the hosts.  [default: PBS_NODEFILE]")
@click.option(
    "--launcher-arg",
    "launcher_args",
    metavar="WORD",
    multiple=True,
    help="A further argument of torchrun, mpirun, mpiexec or srun.",
)
@click.option(
    "--out",
    metavar="DIR",
    help="For the jobs' logs and the report.  [default: scalability-study/EXPERIMENT]",
)
@click.option(
    "--tracking-uri", metavar="URI", help="[default: MLFLOW_TRACKING_URI, else mlflow.db]"
)
@click.option("--max-epochs", metavar="N", help="End each job after so many epochs.")
@click.option("--max-steps", metavar="N", help="End each job after so many steps.")
@click.option("--until-stable", is_flag=True, help="End each job once its step time is known.")
@click.option("--stable-within", metavar="PERCENT", type=float, help="How precisely.  [default: 1]")
@click.option("--samples-per-epoch", metavar="N", help="Where the loader does not show it.")
@click.option("--samples-per-step", metavar="N", help="Of all ranks, such as {workers*32}.")
@click.option("--tokens-per-step", metavar="N", help="Of all ranks.")
@click.option("--flops-per-step", metavar="N", help="Of all ranks.  [default: counted]")
@click.option("--param", "params", metavar="KEY=VALUE", multiple=True, help="An MLflow param.")
@click.option("--profile/--no-profile", default=True, help="Profile a few steps of each job.")
@click.option("--profile-steps", metavar="N", help="Profile so many steps.  [default: up to 8]")
@click.option(
    "--collectives",
    metavar="on|off|timed",
    help="Record every collective, none, or also their time on the GPU.  [default: on]",
)
@click.option("--hang-timeout", metavar="SECONDS", type=float, help="Record where a job is stuck.")
@click.option("--timeout", metavar="SECONDS", type=float, help="End a job that takes longer.")
@click.option(
    "--threads", metavar="N", type=int, help="Per worker.  [default: OMP_NUM_THREADS, else 1]"
)
@click.option("--account", metavar="NAME", help="SLURM: the account.")
@click.option("--partition", metavar="NAME", help="SLURM: the partition.")
@click.option("--time", metavar="HH:MM:SS", help="SLURM: each job's limit. mpiexec: the time left.")
@click.option(
    "--workers-per-node", metavar="N", type=int, help="SLURM, mpiexec.  [default: --gpus-per-node]"
)
@click.option(
    "--cpus-per-worker", metavar="N", type=int, help="SLURM.  [default: its share of a node]"
)
@click.option("--exclusive/--no-exclusive", default=True, help="SLURM: whole nodes, by default.")
@click.option("--setup", metavar="LINE", multiple=True, help="SLURM: a shell line before srun.")
@click.option(
    "--sbatch-option", "options", metavar="--NAME=VALUE", multiple=True, help="SLURM: any other."
)
@click.option("--template", metavar="FILE", help="SLURM: your sbatch script, with {command}.")
@click.option(
    "--one-allocation/--no-one-allocation",
    help="SLURM: queue once for all jobs.  [default: only inside an allocation that holds them]",
)
@click.option("--in-own-job", is_flag=True, hidden=True)
@click.option("--no-wait", is_flag=True, help="SLURM: return once the jobs are queued.")
@click.option("--dry-run", is_flag=True, help="Show the scripts and the most they can cost.")
@click.option(
    "--report-only", is_flag=True, help="Launch nothing; publish and report what is done."
)
@click.option(
    "--accept-changes", is_flag=True, help="Go on although the script or its arguments changed."
)
@click.option(
    "--retry-failed", is_flag=True, help="Also launch the jobs that would fail in the same way."
)
@click.pass_context
def study(
    context: click.Context,
    /,
    files: tuple[Path, ...],
    no_wait: bool,
    dry_run: bool,
    report_only: bool,
    accept_changes: bool,
    retry_failed: bool,
    in_own_job: bool,
    **options: Any,
) -> None:
    """Run a training script at several sizes, and report how it scales.

    The script needs no changes. In its arguments, {workers} stands for the size. Run the same
    command again to do only what is missing. On SLURM, --gpus-per-node asks for GPUs.
    """
    from scalability_profiling.shared.store.settings import configure_process
    from scalability_report.launch.attempts import locked
    from scalability_report.launch.finish import finish
    from scalability_report.launch.runner import Runner
    from scalability_report.launch.submission import Submitter
    from scalability_report.render.ownership import DOCUMENTS, check_replaceable

    if dry_run and report_only:
        raise click.UsageError("Give --dry-run or --report-only, not both.")
    spec, order = _read(context, files, options)
    if no_wait and spec.launcher != "slurm":
        raise click.UsageError("--no-wait needs --launcher slurm.")
    if in_own_job and not spec.allocation:
        raise click.UsageError("The study no longer fits the allocation. Run it again.")
    runner = Runner(spec, tell, accept_changes=accept_changes, retry_failed=retry_failed)
    submitter = Submitter(runner, tell, context.meta[_ARGUMENTS])
    if dry_run:
        texts = list(runner.preview())
        if texts:
            texts.append("Jobs:\n" + "".join(f"  {job.label}\n" for job in runner.missing()))
            texts += [*(submitter.preview() if spec.is_submitted else ()), runner.most_cost()]
        for text in texts:
            click.echo(text.encode(errors="surrogateescape"))
        return
    check_replaceable(spec.folder, DOCUMENTS)  # Before any job is spent.
    if not report_only:
        runner.check_launcher()
    elif not spec.folder.is_dir():
        raise click.UsageError(f"There is no study in {spec.folder}. Name its folder with --out.")
    queued = "Jobs that are queued go on. " if spec.is_submitted else ""
    with interruptible(f"{queued}Run it again to continue."):
        submits = spec.is_submitted and not report_only
        if submits and not _go_through_queue(runner, submitter, order, no_wait=no_wait):
            return
        with locked(spec.folder, tell) as lock:
            told: set[str] = set()
            if spec.is_submitted or report_only:
                runner.refresh()
            else:
                for job, outcome in runner.run_here(lock):
                    if outcome.state == "out_of_memory":
                        tell(f"    It {outcome.reason}.")
                    elif outcome.state != "done":
                        _tell_failure(runner, job)
                        told.add(job.name)
            if in_own_job:
                runner.fill_in(order).save(spec.folder)
                finish(spec.folder)
            else:
                configure_process()  # Only now: the jobs must not inherit these settings.
                _list_failures(runner, told)
                _conclude(runner, order)


study.params += report_options.SHARED.values()


def _read(
    context: click.Context, files: tuple[Path, ...], options: dict[str, Any]
) -> tuple[Spec, ReportOrder]:
    """Return the study and its report's settings, from the study file and the flags."""
    from scalability_profiling.shared.error_text import redact
    from scalability_profiling.shared.store.uri import resolve_tracking_uri
    from scalability_report.launch.allocation import slurm_allocation
    from scalability_report.launch.results import ReportOrder
    from scalability_report.launch.settings import make_spec, read_study_file
    from scalability_report.settings_table import Flag, SettingsTable

    training = context.meta[_TRAINING]
    if len(files) != (0 if training else 1) or any(path.suffix == ".py" for path in files):
        raise click.UsageError(
            "Give a study file, or -- and then the script with its arguments, as in "
            "`scalability study --experiment X --workers 1,2 -- train.py --lr 0.1`."
        )
    file = files[0] if files else None
    flags = {  # Only those that the user gave, since a flag overrides the study file.
        name: Flag(option.opts[0], options[name])
        for option in context.command.params
        if (name := option.name or "") in options
        and context.get_parameter_source(name) is not ParameterSource.DEFAULT
    }
    if file is None:
        for key in {"experiment", "workers"} - flags.keys():
            raise click.UsageError(f"Missing option '--{key}'.")
        flags |= {"script": Flag("SCRIPT", training[0]), "args": Flag("ARGS", training[1:])}
    if context.params["no_wait"] and slurm_allocation() and not context.params["in_own_job"]:
        flags.setdefault("one_allocation", Flag("--no-wait", False))  # It asks for the queue.
    values = read_study_file(file) if file else {}
    spec = make_spec(values, flags, file)
    reading, writing = report_options.choose(
        context, SettingsTable(values, file=file).table("report")
    )
    if spec.launcher in ("slurm", "mpiexec"):
        writing["gpus_per_node"] = writing["gpus_per_node"] or spec.slurm.gpus_per_node
    uri = redact(resolve_tracking_uri(spec.tracking_uri))
    return spec, ReportOrder(spec.experiment, [], uri, reading, writing)


def _go_through_queue(
    runner: Runner, submitter: Submitter, order: ReportOrder, *, no_wait: bool
) -> bool:
    """Submit and wait, in several rounds for a search or a full queue. False if it did not wait."""
    from scalability_report.launch.attempts import locked

    spec = runner.spec
    while True:
        with locked(spec.folder, tell) as lock:
            submitter.submit(lock, order)
        has_rounds = submitter.is_held_back or bool(spec.budget and not spec.one_allocation)
        if submitter.is_under_way and no_wait:
            _list_failures(runner)
            result(f"Queued. The report will be {spec.folder / 'report.pdf'}")
            if has_rounds:
                rest = "the rest" if submitter.is_held_back else "the search"
                tell(f"When these jobs have ended, run this again for {rest} to go on.")
            return False
        if submitter.is_under_way:
            more = " Further jobs are submitted only while this command runs." if has_rounds else ""
            tell(f"Waiting. You can press Ctrl-C or log out; the jobs go on.{more}")
        submitter.wait()
        if not (submitter.is_held_back or (spec.budget and has_rounds and runner.waiting())):
            return True


def _list_failures(runner: Runner, told: Collection[str] = ()) -> None:
    """Say why each job failed, except those whose names are in `told`."""
    for job in runner.having("failed", "stuck"):
        if job.name not in told:
            _tell_failure(runner, job)


def _tell_failure(runner: Runner, job: PlannedJob) -> None:
    tell(f"Failed: {job.label} {runner.outcomes[job.name].explain()}")


def _conclude(runner: Runner, order: ReportOrder) -> None:
    """Publish the ended jobs and write the report. Exits with 1 if any failed or is unpublished."""
    from scalability_profiling.shared.store.uri import resolve_tracking_uri
    from scalability_report.launch.results import gather, publish

    spec, order = runner.spec, runner.fill_in(order)
    outcomes = {job: runner.outcomes[job] for job in order.jobs}
    ended = {job: outcome for job, outcome in outcomes.items() if outcome.state != "active"}
    tell(f"Publishing to {order.tracking_uri}")
    unpublished = publish(spec.folder, ended, spec.tracking_uri)
    if futile := [job.name for job in runner.futile()]:
        tell(
            f"{listing(futile)} would fail in the same way again. Change the script or its "
            "arguments, or add --retry-failed."
        )
    found = gather(order, outcomes, resolve_tracking_uri(spec.tracking_uri))
    tell("Writing the report")
    failed = {job for job, outcome in outcomes.items() if outcome.state in ("failed", "stuck")}
    writing = order.writing | ({"publish": False} if unpublished else {})
    present(found, spec.folder, already_told=failed, **writing)
    faults = [runner.selection.fault] if runner.selection.fault else []
    if lacking := [job.name for job in runner.having("new", "failed", "stuck")]:
        faults.append(
            f"The report lacks {counted(len(lacking), 'job')}: {listing(lacking)}. "
            "Running the study again launches only what is missing."
        )
    if unpublished:
        faults.append(f"{unpublished}. Nothing is lost: run this again when the store works.")
    if faults:
        fail("\n".join(faults), 1)
