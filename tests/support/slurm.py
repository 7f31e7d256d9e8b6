"""A real SLURM of two nodes on loopback, from the system's packages."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.processes import wait_for

_CONFIG = """\
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
KillWait=2
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
NodeName=a NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4 Gres=gpu:2
NodeName=b NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4 Gres=gpu:2
PartitionName=main Nodes=a,b Default=YES State=UP
PartitionName=closed Nodes=a,b State=DOWN
"""


def require(*programs, as_root=False):
    faults = [f"{program} is not on PATH" for program in programs if not shutil.which(program)]
    faults += ["SLURM's daemons need root"] * (as_root and os.geteuid() != 0)
    if faults:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(faults[0])


@contextlib.contextmanager
def slurm_cluster():
    """Gives the path for SLURM_CONF. The partition `closed` takes jobs and never starts them."""
    require("munged", "slurmctld", "slurmd", "sbatch", as_root=True)
    # Not under pytest's folder: the path of a socket has to be short.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        folder.chmod(0o755)
        config = _configure(folder)
        env = {**os.environ, "SLURM_CONF": str(config)}

        def start(*command):
            log = stack.enter_context((folder / "daemons.log").open("ab"))
            daemon = subprocess.Popen(command, env=env, cwd=folder, stdout=log, stderr=log)
            stack.callback(_stop, daemon)

        def ask(*command):
            return subprocess.run(command, env=env, capture_output=True, text=True).stdout.split()

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        try:
            wait_for((folder / "munge.socket").exists, 30)
            start("slurmctld", "-D")
            for node in "ab":
                start("slurmd", "-D", "-N", node)
            wait_for(lambda: ask("sinfo", "-hN", "-p", "main", "-o", "%T") == ["idle"] * 2, 60)
        except AssertionError:
            pytest.fail(f"SLURM did not start:\n{(folder / 'daemons.log').read_text()}")
        try:
            yield config
        finally:
            ask("scancel", f"--user={os.getuid()}")
            wait_for(lambda: not ask("squeue", "-h"))


def _configure(folder):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        ports = [probe.getsockname()[1] for probe in probes]
    for name in ("state", "a", "b"):
        (folder / name).mkdir()
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o400)
    # SLURM counts a GPU only if it has a device file, and these two are harmless.
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(_CONFIG.format(host=host, folder=folder, ports=ports))
    return folder / "slurm.conf"


def _stop(daemon):
    daemon.terminate()
    try:
        daemon.wait(20)
    except subprocess.TimeoutExpired:
        daemon.kill()
        daemon.wait()
