"""What the benchmarks share: peers in environments of their own, and whole-process costs."""

from __future__ import annotations

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

#: Peers and generated inputs are kept here between runs.
WORK = Path(__file__).resolve().parent / ".work"
ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
SCALABILITY = [sys.executable, "-m", "scalability_report"]

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", SCALABILITY_CACHE="0", GLOO_SOCKET_IFNAME="lo")
# An installed package has its bytecode, as the peers do.
for package in ("profiling", "scalability_report"):
    compileall.compile_dir(ROOT / package, quiet=1)


@dataclass(frozen=True)
class Cost:
    wall_s: float
    peak_mib: float
    output: str
    cpu_s: float = 0.0

    def __str__(self) -> str:
        return f"{self.wall_s:6.2f} s  {self.peak_mib:6.0f} MiB"


def peer_python(name: str, *installs: Sequence[str]) -> str:
    """Each of `installs` is the arguments of one `pip install`."""
    folder = WORK / name
    python = str(folder / "bin" / "python")
    if not (folder / ".ready").exists():
        print(f"Installing {name} into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for arguments in installs:
            measure([python, "-m", "pip", "install", *arguments])
        (folder / ".ready").touch()
    return python


def kept(name: str, write: Callable[[Path], object]) -> Path:
    """A folder of generated input, written only if an earlier run did not leave it."""
    folder = WORK / name
    if not (folder / ".ready").exists():
        print(f"Writing {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        write(folder)
        (folder / ".ready").touch()
    return folder


def measure(command: Sequence[object], cwd: Path | None = None, exits_with: int = 0) -> Cost:
    """The peak is that of the largest process."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start_s = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        wall_s = time.perf_counter() - start_s
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode != exits_with:
            sys.exit(f"{command[:4]} failed:\n{errors.read()[-3000:]}")
        return Cost(wall_s, usage.ru_maxrss / 1024, output.read(), usage.ru_utime + usage.ru_stime)


def torchrun(size: int) -> list[str]:
    """The start of a command that runs so many ranks on loopback."""
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}", *options]


def typical(costs: Sequence[Cost]) -> Cost:
    wall_s, cpu_s = median(c.wall_s for c in costs), median(c.cpu_s for c in costs)
    return Cost(wall_s, max(c.peak_mib for c in costs), costs[0].output, cpu_s)


def together(costs: Sequence[Cost]) -> Cost:
    """Of commands that ran one after another."""
    wall_s, cpu_s = sum(c.wall_s for c in costs), sum(c.cpu_s for c in costs)
    return Cost(wall_s, max(c.peak_mib for c in costs), costs[-1].output, cpu_s)


def judge(
    what: str, value: float, *, least: float | None = None, most: float | None = None
) -> bool:
    met = (least is None or value >= least) and (most is None or value <= most)
    target = f"at least {least:,g}" if least is not None else f"at most {most:,g}"
    print(f"{what}: {value:,.2f} (target: {target}; {'met' if met else 'MISSED'})")
    return met
