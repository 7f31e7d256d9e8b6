"""Run scripts and the command line as real processes."""

import os
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path


def write_script(source, name="train.py"):
    path = Path(name).resolve()
    path.write_text(textwrap.dedent(source))
    return path


def run(*command, check=True, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, command)],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def torchrun(size, *command, **options):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={size}", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return run(*launcher, f"--rdzv-id={uuid.uuid4()}", *command, GLOO_SOCKET_IFNAME="lo", **options)


def scalability(*arguments, check=False, **environment):
    return run("-m", "scalability_report", *arguments, check=check, **environment)


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)
    return value
