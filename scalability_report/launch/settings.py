"""Build a `Spec` from a study file and the command line, finding mistakes before any launch."""

from __future__ import annotations

import datetime
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from scalability_profiling.errors import InputError
from scalability_profiling.recording.settings import COLLECTIVES_MODES, DEFAULT_WITHIN_PCT
from scalability_profiling.shared.error_text import describe_error
from scalability_profiling.shared.store.uri import resolve_tracking_uri
from scalability_profiling.shared.wording import listing
from scalability_report.bundle import split_words
from scalability_report.launch import directives, resources, sbatch
from scalability_report.launch.axes import AXIS_KEYS, read_grid
from scalability_report.launch.placeholders import NODE_NAMES, fill, unescape_others
from scalability_report.launch.placing import choose_launcher, find_allocation
from scalability_report.launch.spec import STABLE_OPTION, PlannedJob, Slurm, Spec, Strategy, slug
from scalability_report.settings_table import Flag, SettingsTable, holder, read_toml

SLURM_KEYS = tuple(field.name for field in fields(Slurm))

_LIMITS = ("max_epochs", "max_steps", "samples_per_epoch", "profile_steps")
_COUNTS = (*_LIMITS, "samples_per_step", "tokens_per_step")
_STRATEGY_KEYS = (
    *("script", "args", "workers", *_COUNTS, "flops_per_step", *AXIS_KEYS),
    *("profile", "collectives", "params", "env", "until_stable", "stable_within"),
)
#: With mpiexec these stand at the top of a study file.
_MPIEXEC_KEYS = {"hostfile", "time", "gpus_per_node", "workers_per_node"}
_TOP_KEYS = (
    *("experiment", "strategy", "repeats", "launcher", "launcher_args", "out", "threads"),
    *("timeout", "hang_timeout", "tracking_uri", *_STRATEGY_KEYS, "strategies", "slurm", "report"),
    *("budget", "python", "one_allocation", *sorted(_MPIEXEC_KEYS)),
)
_HOMES = {
    **dict.fromkeys(_TOP_KEYS, "at the top, before the first heading"),
    **dict.fromkeys(SLURM_KEYS, "under [slurm]"),
}
_SET_BY_US = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_\w+|SCALABILITY_(SPOOL|PUBLISH|SCRATCH)"
)
_OF_NODES = re.compile(rf"(?<![{{$])\{{({'|'.join(NODE_NAMES)})\}}")
_MAX_NAME_LENGTH = 200
_MAX_WORKERS = 10**6
#: More than the largest training runs take in all.
_MAX_FLOPS = 1e30
#: The most jobs that a study may have, and the most repeats of one size.
_MAX_JOBS, _MAX_REPEATS = 10_000, 1000


def read_study_file(path: Path) -> dict[str, Any]:
    """Return the content of a study's TOML file. Raises InputError if it cannot be read."""
    return read_toml(path, "Name a study's TOML file.")


def make_spec(
    values: Mapping[str, Any], flags: Mapping[str, Flag], file: Path | None = None
) -> Spec:
    """Check a study's settings and return its `Spec`. `flags` override the `values` of `file`."""
    top = SettingsTable(values, flags, file)
    top.allow(_TOP_KEYS, _HOMES)
    directory = (file.parent if file else Path()).resolve()
    experiment = _name(top, "experiment") or top.fail("experiment", "it is missing.")
    launcher = choose_launcher(top)
    _check_keys_suit(top, launcher)
    repeats = top.count("repeats", _MAX_REPEATS) or 1
    slurm = _slurm(top if launcher == "mpiexec" else top.table("slurm", flags))
    tables = _strategy_tables(top)
    largest = max(max(_workers(holder(own, "workers"))) for own in tables.values())
    allocation, slurm = find_allocation(top, launcher, slurm, largest)
    is_local = launcher == "torchrun" or (launcher == "mpirun" and not top.words("launcher_args"))
    room = largest if is_local else slurm.most_per_node
    spec = Spec(
        experiment,
        tuple(_strategy(name, own, directory, repeats, room) for name, own in tables.items()),
        top.path("out") or directory / "scalability-study" / slug(experiment),
        directory,
        repeats,
        launcher,
        top.words("launcher_args"),
        top.count("threads") or (launcher == "slurm" and slurm.cpus_per_worker) or _own_threads(),
        top.seconds("timeout"),
        top.seconds("hang_timeout"),
        _store(top),
        slurm,
        _budget(top),
        _python(top),
        allocation,
        bool(top.switch("one_allocation")) and allocation is None,
    )
    layouts = [len(same) for one in spec.strategies for same in one.combinations.values()]
    _check_job_count(top, repeats * sum(layouts))
    if spec.budget and len(spec.strategies) == max(layouts) == 1:
        top.fail("budget", "no size has layouts to choose from. Add axes, or leave the budget out.")
    if launcher == "slurm":
        sbatch.check_folders(spec)
    return spec


def _check_keys_suit(top: SettingsTable, launcher: str) -> None:
    """Raise an InputError for a setting that this launcher would ignore."""
    if launcher != "mpiexec":
        for key in top.values.keys() & _MPIEXEC_KEYS - {"hostfile"}:
            top.fail(key, "there is no such key here. It belongs under [slurm].")
        if top.get("hostfile"):
            top.fail("hostfile", "it needs --launcher mpiexec.")
    if launcher != "slurm":
        # The report has a use for the GPUs per node.
        usable = _MPIEXEC_KEYS if launcher == "mpiexec" else {"gpus_per_node"}
        for key in top.flags.keys() & set(SLURM_KEYS) - usable:
            launchers = "slurm or mpiexec" if key in _MPIEXEC_KEYS else "slurm"
            top.fail(key, f"it needs --launcher {launchers}.")
        if top.switch("one_allocation"):
            top.fail("one_allocation", "it needs --launcher slurm.")


def _python(top: SettingsTable) -> tuple[str, ...]:
    text = top.text("python")
    base = top.file.parent if top.file and "python" not in top.flags else Path()
    try:
        return split_words(text, base) if text else ()
    except ValueError:
        top.expected("python", "words as a shell takes them, such as 'apptainer exec x.sif python'")


def _check_job_count(top: SettingsTable, jobs: int) -> None:
    if jobs > _MAX_JOBS:
        top.fail("workers", f"the study would have more than {_MAX_JOBS:,} jobs.")


def _budget(top: SettingsTable) -> float | None:
    budget = top.get("budget")
    if budget is not None and not (type(budget) in (int, float) and 0 < budget <= 1):
        top.expected("budget", "a share of the layouts above 0 and up to 1, such as 0.25")
    return None if budget is None else float(budget)


def _own_threads() -> int:
    text = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(text), 1) if text.isdecimal() else 1


def _name(table: SettingsTable, key: str) -> str | None:
    name = table.text(key)
    if name and len(name) > _MAX_NAME_LENGTH:
        table.expected(key, f"at most {_MAX_NAME_LENGTH} characters")
    return name


def _store(top: SettingsTable) -> str | None:
    """Return the tracking URI, if one is set. A path in a study file starts at its folder."""
    uri = top.text("tracking_uri")
    if uri is None:
        return None
    if top.file and "tracking_uri" not in top.flags:
        scheme = "sqlite:///" if uri.startswith("sqlite:///") else ""
        if scheme or not (":" in uri or uri.startswith("databricks")):
            uri = f"{scheme}{top.file.parent / Path(uri.removeprefix(scheme)).expanduser()}"
    return resolve_tracking_uri(uri)


def _strategy_tables(top: SettingsTable) -> dict[str, list[SettingsTable]]:
    """Return the tables that hold each strategy's settings, by its name."""
    listed = top.table("strategies")
    if not listed.values:
        return {_name(top, "strategy") or "distributed": [top]}
    if top.get("strategy") is not None:
        top.fail("strategy", "it does not go with [strategies], whose tables have the names.")
    strategies = {}
    for name in listed.values:
        if not (name.strip() and name.isprintable() and len(name) <= _MAX_NAME_LENGTH):
            listed.fail(name, f"a name is one line of 1 to {_MAX_NAME_LENGTH} characters.")
        own = listed.table(
            name, {k: v for k, v in top.flags.items() if k not in ("params", "axes")}
        )
        own.allow(_STRATEGY_KEYS, _HOMES)
        strategies[name] = [top, own]
    return strategies


def _strategy(
    name: str, tables: Sequence[SettingsTable], directory: Path, repeats: int, room: int | None
) -> Strategy:
    """Build a strategy from its tables of settings. `room` is the most workers on a node.

    A later table adds to `args`, `env`, `params`, `axes` and `skip`, and replaces the other keys.
    """
    workers = _workers(holder(tables, "workers"))
    grid = read_grid(tables, workers)
    _check_job_count(tables[0], repeats * sum(map(len, grid.combinations.values())))
    bare = Strategy(name, (), workers, combinations=grid.combinations, splitting=grid.settings)
    bare = replace(bare, workers_per_node=room)
    jobs = [job for size in workers for run in range(repeats) for job in bare.jobs(size, run + 1)]
    command = [_script(holder(tables, "script"), directory)]
    env: dict[str, str] = {}
    params: dict[str, str] = {}
    for table in tables:
        command += [_checked(table, "args", word, jobs) for word in table.words("args")]
        for key, merged in (("env", env), ("params", params)):
            for entry, value in table.pairs(key).items():
                _check_entry(table.table(key), entry, is_variable=key == "env")
                merged[entry] = _checked(table.table(key), entry, value, jobs)
    for pair in tables[0].flags.get("params", Flag("", ())).value:
        key, equals, value = pair.partition("=")
        if not (key and equals):
            tables[0].fail("params", f"give KEY=VALUE, not {pair!r}.")
        _filled(tables[0], "params", [value], jobs)
        params[key] = value
    strategy = replace(bare, command=tuple(command), params=params, env=env)
    remarks = [f"Skipped for “{name}” {words}." for words in grid.skipped]
    if unused := _unused_axes([*command[1:], *env.values()], jobs):
        remarks.append(
            f"Warning: no argument or variable of {name} changes with {listing(unused)}, so jobs "
            f"that do the same would be reported as different. Pass the script {{{unused[0]}}}."
        )
    return replace(strategy, recording=_recording(tables, jobs), remarks=tuple(remarks))


def _unused_axes(texts: Sequence[str], jobs: Sequence[PlannedJob]) -> list[str]:
    """Return the axes in which jobs of one size differ although their `texts` come out the same."""
    first: dict[tuple[object, ...], PlannedJob] = {}
    unused: set[str] = set()
    for job in jobs:
        twin = first.setdefault((job.workers, job.repeat, *map(job.fill, texts)), job)
        unused |= {name for name, _ in job.combination.axes.items() ^ twin.combination.axes.items()}
    return sorted(unused)


def _recording(tables: Sequence[SettingsTable], jobs: list[PlannedJob]) -> tuple[str, ...]:
    """Return the options of `record`, checked for every job, with their placeholders still in."""
    recording = ["--no-profile"] if holder(tables, "profile").switch("profile") is False else []
    for key in _COUNTS:
        table = holder(tables, key)
        if (value := table.get(key)) is not None:
            if not all(re.fullmatch(r"[1-9][0-9]*", n) for n in _filled(table, key, [value], jobs)):
                table.expected(key, 'a whole number from 1 up, or one such as "{workers * 64}"')
            recording.append(f"--{key.replace('_', '-')}={value}")
    table = holder(tables, "flops_per_step")
    if (flops := table.get("flops_per_step")) is not None:
        if not all(map(_is_flops, _filled(table, "flops_per_step", [flops], jobs))):
            table.expected("flops_per_step", 'a number such as 3.2e15, or "{workers * 4e14}"')
        recording.append(f"--flops-per-step={flops}")
    table = holder(tables, "stable_within")
    within_pct = table.number("stable_within", 100)
    if within_pct or holder(tables, "until_stable").switch("until_stable"):
        recording.append(
            f"{STABLE_OPTION}={within_pct or DEFAULT_WITHIN_PCT:f}".rstrip("0").rstrip(".")
        )
    # The default is left out: these options are compared with those of the jobs that are done,
    # and stating the default changes nothing.
    if (mode := _collectives_mode(holder(tables, "collectives"))) != "on":
        recording.append(f"--collectives={mode}")
    return tuple(recording)


def _is_flops(text: str) -> bool:
    try:
        return 1 <= float(text) < _MAX_FLOPS
    except ValueError:
        return False


def _collectives_mode(table: SettingsTable) -> str:
    """Return "on", "off" or "timed". A file may also say true or false, as `Recorder` does."""
    value = table.get("collectives")
    if value is None or value is True:
        return "on"
    if value is False:
        return "off"
    if not isinstance(value, str) or value not in COLLECTIVES_MODES:
        table.expected("collectives", "on, off or timed")
    return value


def _check_entry(table: SettingsTable, name: str, *, is_variable: bool) -> None:
    if not is_variable:
        if not name or "=" in name or not name.isprintable():
            table.fail(name, "a param's name is one line without =.")
    elif not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        table.fail(name, "a variable's name holds letters, digits and _.")
    elif _SET_BY_US.fullmatch(name):
        table.fail(name, "the study sets this variable itself.")
    elif name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        table.fail(name, "use the key threads, which gives every size the same.")


def _checked(table: SettingsTable, key: str, text: str, jobs: list[PlannedJob]) -> str:
    """Check a text's placeholders for every job, and return the text for `PlannedJob.fill`."""
    _filled(table, key, [text], jobs)
    return text if key in table.flags else unescape_others(text, jobs[0].values)


def _filled(
    table: SettingsTable, key: str, texts: Iterable[object], jobs: list[PlannedJob]
) -> list[str]:
    strict, texts = key not in table.flags, list(texts)
    if "nodes" not in jobs[0].values and any(_OF_NODES.search(str(text)) for text in texts):
        table.fail(key, "{nodes} and {workers_per_node} need the GPUs or the workers per node.")
    try:
        return [fill(str(text), job.values, strict=strict) for text in texts for job in jobs]
    except InputError as error:
        table.fail(key, str(error))


def _workers(table: SettingsTable) -> tuple[int, ...]:
    sizes = table.get("workers")
    if sizes is None:
        table.fail("workers", "it is missing. List the sizes, such as [1, 2, 4].")
    if isinstance(sizes, str):
        sizes = [int(n) if re.fullmatch(r"\s*[0-9]{1,9}\s*", n) else n for n in sizes.split(",")]
    sizes = sizes if isinstance(sizes, list) else [sizes]
    if not sizes or not all(type(n) is int and 1 <= n <= _MAX_WORKERS for n in sizes):
        example = "1,2,4" if "workers" in table.flags else "[1, 2, 4]"
        table.expected("workers", f"numbers from 1 to {_MAX_WORKERS:,}, such as {example}")
    return tuple(sorted(set(sizes)))


def _script(table: SettingsTable, directory: Path) -> str:
    text = table.text("script") or table.fail("script", "it is missing. Name the training script.")
    if text == "-m" and table.words("args"):
        return text
    if re.fullmatch(r"python[\d.]*|torchrun|mpirun|srun", Path(text).name):
        table.fail("script", f"leave out {text}, and name the script itself.")
    script = Path(text).expanduser()
    if not (directory / script).is_file():
        table.fail("script", f"there is no file {directory / script}.")
    return f"./{script}" if str(script).startswith("-") else str(script)


def _slurm(table: SettingsTable) -> Slurm:
    if table.prefix:
        table.allow(SLURM_KEYS, _HOMES)
    setup = table.get("setup")
    slurm = Slurm(
        str(table.get("account")) if type(table.get("account")) is int else table.text("account"),
        table.text("partition"),
        _time(table),
        table.count("gpus_per_node"),
        table.count("workers_per_node"),
        table.count("cpus_per_worker"),
        table.switch("exclusive") is not False,
        tuple(setup.strip().splitlines()) if isinstance(setup, str) else table.words("setup"),
        _options(table, "options"),
        _options(table, "report_options"),
        _template(table),
    )
    slurm = resources.with_node_size(slurm)
    if slurm.cpus_per_worker and directives.by_name(slurm.options).keys() & resources.CPU_OPTIONS:
        table.fail("cpus_per_worker", "the options ask for CPUs too. Keep one of the two.")
    if slurm.gpus_per_node and (slurm.workers_per_node or 0) > slurm.gpus_per_node:
        table.fail("workers_per_node", f"a node has only {slurm.gpus_per_node} GPUs.")
    return slurm


def _time(table: SettingsTable) -> str | None:
    value = table.get("time")
    if value is None:
        return None
    text = str(value) if type(value) in (str, int, datetime.time) else ""
    # SLURM takes a limit of 0 for no limit.
    if directives.time_limit_s(text) is None:
        table.expected("time", 'a limit as sbatch takes it, such as "00:30:00" or "1-12:00:00"')
    return text


def _options(table: SettingsTable, key: str) -> tuple[str, ...]:
    options = table.words(key)
    for option in options:
        if fault := sbatch.option_fault(option):
            table.fail(key, fault)
    return options


def _template(table: SettingsTable) -> str | None:
    path = table.path("template")
    if path is None:
        return None
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        table.fail("template", f"it cannot be read ({describe_error(error)}).")
    if fault := sbatch.template_fault(text):
        table.fail("template", fault)
    return text
