"""Start jobs of `rank.py`, and look at what they left."""

import contextlib
import json
import os
import random
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from mlflow import MlflowClient

from scalability_profiling.outside.publisher.sync import sync_spool
from scalability_profiling.shared import processes
from scalability_profiling.shared.spool.handover import read_state
from scalability_profiling.shared.store.settings import configure_process
from scalability_report import Study
from tests.support.processes import wait_for

RANK_SCRIPT = Path(__file__).with_name("rank.py")
EXIT_LIMIT_S = 15


class Node:
    """Some ranks of a job, with a working directory and so a spool of their own."""

    def __init__(self, folder, experiment, uri=None, *, size=1, ranks=None, **environment):
        self.folder = Path(folder).resolve()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.spool = Path(environment.get("SCALABILITY_SPOOL", self.folder / "scalability-spool"))
        self.ranks = {}
        where = {"MLFLOW_TRACKING_URI": uri} if uri else {"SCALABILITY_PUBLISH": 0}
        shared = {**where, "EXPERIMENT": experiment, "WORLD_SIZE": size, "TMPDIR": self.folder}
        for local_rank, rank in enumerate(range(size) if ranks is None else ranks):
            variables = {**shared, "RANK": rank, "LOCAL_RANK": local_rank, **environment}
            (self.folder / f"{rank}.log").unlink(missing_ok=True)
            with (self.folder / f"{rank}.err").open("w") as errors:
                self.ranks[rank] = subprocess.Popen(
                    [sys.executable, RANK_SCRIPT],
                    cwd=self.folder,
                    env={**os.environ, **{k: str(v) for k, v in variables.items()}},
                    stderr=errors,
                )

    def facts(self, rank, key):
        path = self.folder / f"{rank}.log"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [facts[key] for facts in map(json.loads, lines) if key in facts]

    def errors(self, rank=0):
        return (self.folder / f"{rank}.err").read_text()

    def reach(self, key):
        wait_for(lambda: all(self.facts(rank, key) for rank in self.ranks))
        return self

    def go(self):
        (self.folder / "go").touch()
        return self

    def finish(self):
        """Training ended as it would have without a recorder, and the exit was prompt."""
        for rank, process in self.ranks.items():
            assert process.wait(120) == 0, self.errors(rank)
            steps = len(self.facts(rank, "step"))
            assert self.facts(rank, "weight") == [undisturbed_weight(rank, steps)]
            assert self.facts(rank, "exit_delay_s")[0] < EXIT_LIMIT_S
            assert "Traceback" not in self.errors(rank)
        return self

    def kill(self, ranks=None, how=signal.SIGKILL):
        chosen = [self.ranks[rank] for rank in ranks or self.ranks]
        for process in chosen:
            process.send_signal(how)
        for process in chosen:
            process.wait(60)

    def publishers(self):
        """The ids of this node's publishers that still run."""
        named = [read_state(folder).get("process", {}) for folder in self.spool.glob("[!.]*")]
        return [process["pid"] for process in named if processes.is_alive(process)]

    def kill_publisher(self, how=signal.SIGKILL):
        for pid in self.publishers():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, how)
        self.await_publisher()

    def await_publisher(self):
        wait_for(lambda: not self.publishers(), 180)
        return self


def undisturbed_weight(rank, steps=20):
    numbers, weight = random.Random(rank), 0.0
    for _ in range(steps):
        weight = 0.9 * weight + numbers.random()
    return weight


def printed_spool(errors):
    """The folder in the `scalability sync` line that a job printed last."""
    program, command, folder, *_ = shlex.split(errors.splitlines()[-1])
    assert (program, command) == ("scalability", "sync")
    return Path(folder)


def sync(spool, uri):
    """In this process, which saves the seconds that importing MLflow takes."""
    configure_process()
    outcomes = list(sync_spool(spool, uri))
    assert not any(outcome.fault for outcome in outcomes), outcomes
    return [outcome.message for outcome in outcomes]


def sync_at_once(spools, uri):
    """One process for each entry. All of them import MLflow before any begins."""
    script = (
        "import sys, mlflow; from scalability_report.cli import main; "
        "import scalability_profiling.outside.publisher.sync; print(flush=True); input(); main()"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    started = [
        subprocess.Popen(
            [sys.executable, "-c", script, "sync", spool, f"--tracking-uri={uri}"], **pipes
        )
        for spool in spools
    ]
    for process in started:
        process.stdout.readline()
    for process in started:
        os.write(process.stdin.fileno(), b"\n")
    errors = [process.communicate(timeout=180)[1].decode() for process in started]
    assert [process.returncode for process in started] == [0] * len(started), errors


def runs_of(uri, experiment):
    client = MlflowClient(uri)
    found = client.get_experiment_by_name(experiment)
    return client.search_runs([found.experiment_id]) if found else []


def only_run(uri, experiment):
    (run,) = runs_of(uri, experiment)
    return run


def ending(run):
    return run.info.status, run.data.tags.get("scalability.missing_ranks", "")


def logged_epochs(uri, run):
    history = MlflowClient(uri).get_metric_history(run.info.run_id, "epoch_time_s")
    return sorted(point.step for point in history)


def assert_whole(uri, experiment, spool):
    """One finished run, with each epoch once and the figures of its spool."""
    run = only_run(uri, experiment)
    assert ending(run) == ("FINISHED", "")
    assert logged_epochs(uri, run) == [0, 1, 2, 3]
    stored = Study.from_mlflow(experiment, tracking_uri=uri)
    assert stored.excluded == []
    assert stored.summary().equals(Study.from_spool(spool).summary())
