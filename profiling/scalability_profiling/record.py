"""`python -m scalability_profiling.record`: record a training script without changing it."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from scalability_profiling.errors import InputError
from scalability_profiling.recording.settings import (
    COLLECTIVES_MODES,
    DEFAULT_WITHIN_PCT,
    check_layout_fits,
)

__all__ = ["main"]

_LIMITS = ("max_epochs", "max_steps", "stable_within_pct")


def main(
    arguments: Sequence[str] | None = None, prog: str = "python -m scalability_profiling.record"
) -> None:
    """Run the script that the arguments name. Its exception or exit status is passed on."""
    parser = _parser(prog)
    words = list(sys.argv[1:] if arguments is None else arguments)
    given = vars(parser.parse_args(words))
    command = given.pop("command")
    flags = words[: len(words) - len(command)]
    if module := given.pop("module"):
        flags, command = words[: words.index("-m")], ["-m", *module]

    from scalability_profiling.integrations.script import record_script
    from scalability_profiling.recording import supervision
    from scalability_profiling.recording.opened_files import watch_opened_files

    steps = given.pop("profile_steps")
    given["profile"] = given["profile"] and (steps or True)
    if given.pop("until_stable") and not given["stable_within_pct"]:
        given["stable_within_pct"] = DEFAULT_WITHIN_PCT
    watch_opened_files()
    try:
        options = supervision.RecordOptions(**{**given, "params": dict(given["params"])})
        settings = supervision.settings_for(
            **{name: value for name, value in vars(options).items() if name not in _LIMITS}
        )
        check_layout_fits(settings)
        if options.tracking_uri:  # The script may change its working directory.
            options = replace(options, tracking_uri=settings.tracking_uri)
        run = record_script(options, [f for f in flags if f != "--"], _without_python(command))
    except InputError as error:
        parser.exit(2, f"Error: {error}\n")
    run()


def _without_python(command: list[str]) -> list[str]:
    """Return the script and its arguments, without a leading `python -u`. Applies the `-u`."""
    command = command[1:] if command[:1] == ["--"] else command
    if command and re.fullmatch(r"python[\d.]*t?", Path(command[0]).name):
        command = command[1:]
    if command[:1] == ["-u"]:
        command = command[1:]
        for stream in filter(None, (sys.stdout, sys.stderr)):  # One that is closed is None.
            stream.reconfigure(line_buffering=True, write_through=True)  # type: ignore[union-attr]
    if command in ([], ["-m"]):
        raise InputError("Name the training script after --, as in: -- train.py --lr 0.1")
    if command[0].startswith("-") and command[0] != "-m":
        raise InputError(
            f"{command[0]} is not a script. Put record's options before --, and Python's before "
            "-m scalability_profiling.record."
        )
    return command


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _percent(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not 0 < float(text) <= 100:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and up to 100")
    return float(text)


def _param(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def _collectives(text: str) -> bool | str:
    if text not in COLLECTIVES_MODES:
        raise argparse.ArgumentTypeError(f"{text!r} is not on, off or timed")
    return COLLECTIVES_MODES[text]


def _parser(prog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=prog,
        usage="%(prog)s [options] -- SCRIPT|-m MODULE [ARGS]",
        description="Record a training script without changing it. Run this on every rank.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--experiment", metavar="NAME", help="the MLflow experiment; by default the script's name")
    add("--strategy", metavar="NAME", help="the series that the job belongs to, such as ddp")
    add("--run-name", metavar="NAME", help="by default the strategy, the size and a short id")
    add("--tracking-uri", metavar="URI", help="by default MLFLOW_TRACKING_URI, else mlflow.db")
    add("--max-epochs", metavar="N", type=_positive, help="end the job after N epochs")
    add("--max-steps", metavar="N", type=_positive, help="end the job after N optimizer steps")
    add("--until-stable", action="store_true", help="end the job once its step time is known")
    add(
        "--stable-within",
        metavar="PERCENT",
        dest="stable_within_pct",
        type=_percent,
        help="how precisely; 1 by default. It implies --until-stable",
    )
    add(
        "--samples-per-epoch",
        metavar="N",
        type=_positive,
        help="over all ranks, where the loader does not show it",
    )
    for work in ("samples", "tokens"):
        add(f"--{work}-per-step", metavar="N", type=_positive, help=f"the {work} of all ranks")
    add(
        "--flops-per-step",
        metavar="N",
        type=float,
        help="the model FLOPs of all ranks, forward and backward; by default counted",
    )
    add("--layout", metavar="tp=2,pp=2", help="how the model is split, where the job does not say")
    add(
        "--param",
        metavar="KEY=VALUE",
        dest="params",
        type=_param,
        action="append",
        default=[],
        help="a further MLflow param; repeatable",
    )
    add("--no-profile", dest="profile", action="store_false", help="do not profile any steps")
    add("--profile-steps", metavar="N", type=_positive, help="profile N steps; by default up to 8")
    add(
        "--collectives",
        metavar="on|off|timed",
        type=_collectives,
        default=True,
        help="record every collective (on, the default), none, or also their time on the GPU",
    )
    add(
        "--hang-timeout",
        metavar="SECONDS",
        dest="hang_timeout_s",
        type=float,
        help="record where a rank is stuck after so long without progress",
    )
    # Some launchers drop the `--`.
    add("-m", dest="module", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


if __name__ == "__main__":
    main()
