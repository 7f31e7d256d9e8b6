"""Describe the interface of the installed packages: names, signatures, flags and JSON keys.

To pin a release, check it out, put its two packages on PYTHONPATH, and run this file in an empty
folder. It prints what `interface.json` holds.
"""

import importlib
import inspect
import json
import re
import shutil
import sys
from pathlib import Path

import click
from click.testing import CliRunner

from scalability_report import Study, cli

#: Those that the docs, notebooks and examples name, and itwinai's interface.
MODULES = (
    "scalability_profiling",
    "scalability_profiling.comms",
    "scalability_profiling.errors",
    "scalability_profiling.integrations.lightning",
    "scalability_profiling.integrations.transformers",
    "scalability_profiling.launcher",
    "scalability_profiling.record",
    "scalability_profiling.straggler",
    "scalability_report",
    "scalability_report.cli",
    "scalability_report.data",
    "scalability_report.plot",
    "scalability_report.reports",
    "scalability_report.utils",
)
SAMPLE_SPOOL = Path(__file__).parents[1] / "faults" / "formats" / "1" / "spool"
TABLE = "gpus,epoch_time_s,samples\n1,100,1000\n2,55,1000\n4,30,1000\n8,19,1000\n16,OOM,1000\n"


def describe():
    return {"names": names(), "flags": flags(), "keys": keys()}


def names():
    """Each public name, with its parameters if it is a function or method of ours."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in getattr(module, "__all__", None) or dir(module):
            if name.startswith("_"):
                continue
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            found[path] = _parameters(value)
            if inspect.isclass(value):
                found |= {f"{path}.{m}": _parameters(getattr(value, m)) for m in _members(value)}
    return found


def _members(kind):
    # A callback's hooks count whether it overrides them or inherits them from its framework.
    inherits = kind.__name__.endswith("Callback")
    ours = (base for base in kind.__mro__[:-1] if inherits or "scalability_" in base.__module__)
    protocol = ("__init__", "__call__", "__enter__", "__exit__")
    members = {name for base in ours for name in vars(base)}
    return sorted(name for name in members if not name.startswith("_") or name in protocol)


def _parameters(value):
    """Each as "name KIND", with "=default" if it has one. None for what is not a function."""
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return None
    return [
        f"{one.name} {one.kind.name}" + ("" if one.default is one.empty else f"={one.default!r}")
        for one in inspect.signature(value).parameters.values()
    ]


def flags():
    found = {}
    for name, command in cli.main.commands.items():
        options = [one for one in command.params if isinstance(one, click.Option)]
        found[name] = sorted(flag for one in options for flag in (*one.opts, *one.secondary_opts))
    # It leaves its flags to argparse.
    found["record"] = sorted(set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", _run("record", "--help"))))
    return found


def keys():
    """The keys of each JSON output and the columns of each table, for small synthetic inputs."""
    shutil.copytree(SAMPLE_SPOOL, "spool")
    Path("runs.csv").write_text(TABLE)
    Path("hang.log").write_text("".join(_calls(rank, 20 if rank == 2 else 60) for rank in range(4)))
    Path("slow.log").write_text("".join(_calls(rank, 200, late=rank == 2) for rank in range(4)))
    Path("traces").mkdir()
    for rank in range(2):
        Path(f"traces/{rank}.json").write_text(json.dumps(_trace(rank)))
    _run("report", "--spool=spool", "--out=recorded")
    _run("report", "--csv=runs.csv", "--out=table", "--epochs=10", "--forecast=16")
    texts = {
        "report of a spool": Path("recorded/report.json").read_text(),
        "report of a table": Path("table/report.json").read_text(),
        "compare": _run("compare", "recorded/report.json", "recorded/report.json", "--json"),
        "diagnose a spool": _run("diagnose", "spool", "--json"),
        "diagnose a hang": _run("diagnose", "hang.log", "--json"),
        "diagnose a slow rank": _run("diagnose", "slow.log", "--json"),
        "trace": _run("trace", "traces", "--json"),
        "doctor": _run("doctor", "--json"),
    }
    found = {name: sorted(set(_paths(json.loads(text)))) for name, text in texts.items()}
    studies = (Study.from_spool("spool"), Study.from_csv("runs.csv"))
    for table in ("summary", "runs", "breakdown", "findings", "collectives", "advice", "forecast"):
        found[f"Study.{table}"] = sorted({key for one in studies for key in getattr(one, table)()})
    return found


def _paths(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{prefix}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}.{key}"
            yield from _paths(item, f"{prefix}.{key}")


def _run(*arguments):
    done = CliRunner().invoke(cli.main, arguments, catch_exceptions=False)
    assert done.stdout, done.stderr
    return done.stdout


def _calls(rank, count, late=False):
    """A Megatrace log of one all-reduce a second. A late rank is so in the second half."""
    lines = []
    for call in range(count):
        time_s = 1_700_000_000 + call + (0.4 if late and call > count / 2 else 0)
        lines.append(
            f"[save_count 1] [{time_s:.9f}] [Rank {rank}] Fun AllReduce Data 8 stream 0xa0 "
            f"opCount {call}\n"
        )
    return "".join(lines)


def _trace(rank):
    events = []
    for step in range(3):
        start, work = 1000 * step, 400 + 300 * rank
        spans = [
            ("user_annotation", f"ProfilerStep#{step}", start, 1000),
            ("kernel", "gemm", start, work),
            ("kernel", "ncclDevKernel_AllReduce_Sum_f32_RING_LL", start + work, 900 - work),
        ]
        events += [
            {"ph": "X", "cat": kind, "name": name, "ts": at, "dur": length, "args": {}}
            for kind, name, at, length in spans
        ]
    return {"distributedInfo": {"rank": rank, "world_size": 2}, "traceEvents": events}


if __name__ == "__main__":
    json.dump(describe(), sys.stdout, indent=1)
    print()
