"""Break real gloo jobs, and check what `diagnose` makes of their ordinary output alone.

The output is kept in .work/failures, so a second run only scores it. Remove that folder to run
the jobs again. The last part times 1 GB of synthetic output.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from common import ROOT, SCALABILITY, WORK, judge, kept, measure, torchrun

sys.path.insert(0, str(ROOT))
from tests.support.processes import wait_for
from tests.support.slurm import slurm_cluster
from tests.support.training_logs import megatron_step

FOLDER = WORK / "failures"
JOB = ROOT / "tests" / "jobs" / "breaking.py"
#: The right verdict on each fault: a failure's kind, a hang, or None for a healthy job.
KINDS = {
    "healthy": None,
    "caught": None,
    "exception": "exception",
    "early": "exception",
    "sigkill": "killed",
    "segfault": "killed",
    "memory": "out_of_memory",
    "mismatch": "mismatch",
    "fingerprint": "mismatch",
    "skipped": "hang",
    "loop": "hang",
    "stopped": "hang",
    "time_limit": "time_limit",
}
JOB_LIMIT_S, MPI_TIME_LIMIT_S = 120, 12
LARGE_BYTES = 10**9


@dataclass(frozen=True)
class Case:
    """One job. `slurm-torchrun` has a torchrun on each of two nodes."""

    launcher: str
    fault: str
    size: int
    rank: int
    #: Whether the launcher is asked to put each line's rank before it.
    labelled: bool = False

    @property
    def name(self) -> str:
        return f"{self.launcher}-{self.fault}-{self.rank}-of-{self.size}"

    @property
    def output(self) -> Path:
        return FOLDER / f"{self.name}.out"


CASES = [
    Case("torchrun", "exception", 3, 1),
    Case("mpirun", "sigkill", 3, 2),
    Case("slurm", "sigkill", 3, 1),
    Case("torchrun", "stopped", 3, 2),
    Case("slurm", "loop", 3, 2),
    Case("mpirun", "mismatch", 2, 1),
    Case("torchrun", "fingerprint", 3, 1),
    Case("slurm-torchrun", "sigkill", 4, 3),
    Case("torchrun", "skipped", 3, 0),
    Case("mpirun", "loop", 3, 1, labelled=True),
    Case("slurm", "memory", 2, 0, labelled=True),
    Case("mpirun", "time_limit", 2, 0),
    Case("torchrun", "caught", 2, 1),
    Case("mpirun", "early", 2, 1),
    Case("slurm", "mismatch", 3, 0),
    Case("torchrun", "memory", 2, 1),
    Case("torchrun", "loop", 2, 0),
    Case("mpirun", "exception", 3, 0, labelled=True),
    Case("mpirun", "memory", 2, 1),
    Case("mpirun", "healthy", 2, 0),
    Case("slurm", "exception", 4, 2, labelled=True),
    Case("slurm", "stopped", 2, 1),
    Case("slurm", "skipped", 2, 1, labelled=True),
    Case("slurm", "healthy", 2, 0),
    Case("mpirun", "segfault", 2, 0),
    Case("slurm", "time_limit", 2, 0),
    Case("torchrun", "sigkill", 8, 5),
]


def command_of(case: Case, scratch: Path) -> list[str]:
    """The command that runs a case, or for SLURM the one that its batch script runs."""
    job = [str(JOB), case.fault, str(case.rank), str(scratch / "store")]
    if case.launcher == "torchrun":
        return [*torchrun(case.size), *job]
    if case.launcher == "mpirun":
        options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        options += ["--mca", "oob_tcp_if_include", "lo", "-n", str(case.size)]
        options += ["--tag-output"] if case.labelled else []
        options += ["--timeout", str(MPI_TIME_LIMIT_S)] if case.fault == "time_limit" else []
        return ["mpirun", *options, sys.executable, *job]
    if case.launcher == "slurm":
        # Without --wait, srun would wait for a stuck rank until the time limit.
        return ["srun", "--wait=3", *(["--label"] if case.labelled else []), sys.executable, *job]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    agent += [f"--nproc-per-node={case.size // 2}", "--local-addr=127.0.0.1"]
    agent += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return ["srun", "sh", "-c", f"{shlex.join(agent)} --node-rank=$SLURM_NODEID {shlex.join(job)}"]


def run(case: Case, scratch: Path, env: dict[str, str]) -> None:
    """Run a case in the folder `scratch`, and keep all that it prints in one file."""
    command, output = command_of(case, scratch), scratch / "output"
    if case.fault == "fingerprint":
        env = {**env, "TORCH_DISTRIBUTED_DEBUG": "DETAIL"}
    if case.launcher.startswith("slurm"):
        tasks = case.size if case.launcher == "slurm" else 2
        options = ["--parsable", "--nodes=2", f"--ntasks={tasks}", "--time=2", f"--output={output}"]

        def ask(*words: str) -> str:
            return subprocess.check_output(words, env=env, cwd=scratch, text=True).strip()

        number = ask("sbatch", *options, "--wrap", shlex.join(command))
        if case.fault == "time_limit":  # The shortest limit that sbatch takes is a minute.
            wait_for((scratch / "store.started").exists, JOB_LIMIT_S)
            ask("scontrol", "update", f"JobId={number}", "EndTime=now+2")
        wait_for(lambda: not ask("squeue", "-h"), JOB_LIMIT_S)
    else:
        with output.open("wb") as file:
            job = subprocess.Popen(command, env=env, cwd=scratch, stdout=file, stderr=file)
            try:
                job.wait(JOB_LIMIT_S)
            finally:
                job.terminate()  # The launcher then ends its ranks.
    case.output.write_bytes(output.read_bytes())


def generate() -> None:
    """Run the cases whose output is not there yet, one at a time."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    missing = [case for case in CASES if not case.output.exists()]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        if any(case.launcher.startswith("slurm") for case in missing):
            env["SLURM_CONF"] = str(stack.enter_context(slurm_cluster()))
        for case in missing:
            start_s = time.perf_counter()
            with tempfile.TemporaryDirectory() as scratch:
                run(case, Path(scratch), env)
            print(f"Ran {case.name} in {time.perf_counter() - start_s:.0f} s", file=sys.stderr)


def can_tell(case: Case) -> bool:
    """Whether the output holds enough to name the rank. The kind can always be told.

    This goes by what each launcher and gloo print, not by what `diagnose` answers.
    """
    if case.fault == "mismatch":  # gloo's message is raised by either side, and names neither.
        return False
    if case.fault == "skipped":  # Every rank, the culprit too, ends with an error in a collective.
        return False
    # A stuck rank says nothing, and mpirun does not say how many ranks there were.
    return not (KINDS[case.fault] == "hang" and case.launcher == "mpirun")


def score() -> list[bool]:
    from scalability_report import diagnose

    told, kinds, blamed, alarms = [], [], 0, 0
    for case in CASES:
        found = diagnose(case.output).to_dict()
        failure, hang = found["failure"], found["hang"]
        kind = failure["kind"] if failure else "hang" if hang else None
        ranks = {*(failure["ranks"] if failure else ()), *(hang["culprits"] if hang else ())}
        expected = set() if KINDS[case.fault] in (None, "time_limit") else {case.rank}
        is_right = kind == KINDS[case.fault] and ranks == expected
        blamed += bool(ranks - expected)
        kinds.append(kind == KINDS[case.fault])
        if KINDS[case.fault] is None:
            alarms += kind is not None
        elif can_tell(case):
            told.append(is_right)
        mark = "right" if is_right else "WRONG" if can_tell(case) or not kinds[-1] else "no rank"
        print(f"{case.name:32} {mark:8} {found['verdict'][:150]}")
    print(f"{len(CASES)} jobs; the kind is right in {sum(kinds)}.")
    print(f"The output of {len(told)} failed jobs can tell the rank; {sum(told)} are right.")
    return [
        judge("Right kind and ranks, %", 100 * sum(told) / len(told), least=95),
        judge("Jobs in which a healthy rank is named", blamed, most=0),
        judge("Alarms on healthy jobs", alarms, most=0),
    ]


def write_large(folder: Path) -> None:
    """Write steps, warnings, NCCL's chatter and caught errors, and then a real failure."""
    chatter = (
        "node17:4711:4890 [3] NCCL INFO Channel 07/0 : 3[3] -> 11[3] [send] via NET/IB/3/GDRDMA\n"
        "[rank3]:[W312 09:14:07.100049410 reducer.cpp:1400] Warning: unused parameters\n"
    )
    caught = (
        '[rank2]: Traceback (most recent call last):\n[rank2]:   File "data.py", line 9, in load\n'
        "[rank2]:     image.load()\n[rank2]: OSError: image file is truncated\n"
    )
    with (folder / "large.out").open("w") as file:
        step = 0
        while file.tell() < LARGE_BYTES:
            numbers = range(step + 1, (step := step + 1000) + 1)
            file.write(caught)
            file.write("".join(f"{chatter}{megatron_step(n, 500 + n % 7)}\n" for n in numbers))
        file.write(CASES[0].output.read_text())


def time_large() -> list[bool]:
    cost = measure([*SCALABILITY, "diagnose", kept("large-output", write_large) / "large.out"])
    assert cost.output.startswith("Failed: rank 1"), cost.output
    print(f"1 GB of synthetic output took {cost.cpu_s:.1f} s of CPU time.")
    return [
        judge("  Wall time, s", cost.wall_s, most=20),
        judge("  Peak memory, MB", cost.peak_mib * 2**20 / 1e6, most=500),
    ]


if __name__ == "__main__":
    generate()
    sys.exit(not all([*score(), *time_large()]))
