"""Nodes that share no file system, and whose clocks are minutes apart."""

import os
import shutil
import time
import uuid
from pathlib import Path

import pytest
from mlflow import MlflowClient
from pytest import approx

from scalability_report import Study
from tests.faults.jobs import ending, only_run, runs_of, sync, sync_at_once
from tests.support.processes import run, wait_for, write_script
from tests.support.recording import only_job

pytestmark = pytest.mark.faults

ANOTHER_HOST = """
    import os, socket, time

    true_time_ns, lead_ns = time.time_ns, int(os.environ["CLOCK_LEAD_S"]) * 10**9
    time.time_ns = lambda: true_time_ns() + lead_ns
    time.time = lambda: time.time_ns() / 1e9
    socket.gethostname = lambda: os.environ["HOST"]
"""


@pytest.fixture
def host():
    """The variables that put a process, and its children, on a host with its own clock."""
    Path("site").mkdir()
    site = write_script(ANOTHER_HOST, "site/sitecustomize.py").parent
    return lambda name, lead_s: {"PYTHONPATH": site, "HOST": name, "CLOCK_LEAD_S": lead_s}


@pytest.fixture
def cluster(node, host):
    """Starts a rank on each of three nodes. The last is the slowest, and the most behind."""
    launch = {"TORCHELASTIC_RUN_ID": uuid.uuid4(), "size": 3}

    def start(experiment, uri=None, **variables):
        return [
            node(
                f"node-{rank}",
                experiment,
                uri,
                ranks=[rank],
                STEP_S=0.01 + 0.03 * rank,
                **{**host(f"node-{rank}", lead_s), **launch, **variables},
            )
            for rank, lead_s in enumerate([-240, 420, -540])
        ]

    return start


def assert_joined(uri, experiment, nodes):
    """As if the nodes had shared one spool."""
    for one in nodes:
        shutil.copytree(one.spool, "together", dirs_exist_ok=True)
    expected = Study.from_spool("together").summary()
    stored = Study.from_mlflow(experiment, tracking_uri=uri)
    assert stored.excluded == []
    assert stored.summary().equals(expected)
    joined = only_run(uri, experiment)
    assert ending(joined) == ("FINISHED", "")
    assert joined.data.params["nodes"] == "3"
    assert 0 < joined.info.end_time - joined.info.start_time < 180_000
    history = MlflowClient(uri).get_metric_history(joined.info.run_id, "epoch_time_s")
    shown = {point.step: point.value for point in sorted(history, key=lambda p: p.timestamp)}
    assert sum(shown[epoch] for epoch in (1, 2, 3)) / 3 == approx(expected.epoch_time_s[0])


def test_each_node_publishes_its_ranks_and_the_run_stays_open_for_the_last(service, cluster):
    first, *others = nodes = cluster("apart", service, GATE_EPOCH=2)
    wait_for(lambda: "run_id" in "".join(p.read_text() for p in first.spool.glob("*/pub*.json")))
    for other in others:
        other.go()
    for other in others:
        other.finish()
    # The publishers are on other hosts, so only their own word shows that they are done.
    wait_for(lambda: all(is_published(other) for other in others))
    assert only_run(service, "apart").info.status == "RUNNING"
    first.go().finish()
    wait_for(lambda: is_published(first))
    print("exit delays:", [one.facts(rank, "exit_delay_s") for rank, one in enumerate(nodes)])
    assert_joined(service, "apart", nodes)


def is_published(node):
    return any('"complete": true' in p.read_text() for p in node.spool.glob("*/publisher.json"))


def test_syncs_on_all_nodes_at_once_leave_one_whole_run(service, cluster):
    nodes = [one.finish() for one in cluster("racing")]
    sync_at_once([one.spool for one in nodes], service)
    assert_joined(service, "racing", nodes)


def test_syncs_one_after_the_other_correct_the_figures_of_the_first(store, cluster):
    nodes = [one.finish() for one in cluster("in turn")]
    for number in (1, 0, 2):
        sync(nodes[number].spool, store)
    assert_joined(store, "in turn", nodes)
    assert all("already in" in sync(one.spool, store)[0] for one in nodes)


def test_runs_that_two_nodes_made_for_one_job_become_one(store, cluster):
    nodes, client = [one.finish() for one in cluster("twice")], MlflowClient(store)
    sync(nodes[0].spool, store)
    # Hide the first run from the second node, as if it had not been made yet.
    hidden = only_run(store, "twice")
    client.delete_tag(hidden.info.run_id, "scalability.job_id")
    sync(nodes[1].spool, store)
    client.set_tag(hidden.info.run_id, "scalability.job_id", hidden.data.tags["scalability.job_id"])
    assert len(runs_of(store, "twice")) == 2
    sync(nodes[2].spool, store)
    assert_joined(store, "twice", nodes)


def test_another_host_closes_a_job_only_after_a_long_silence(store, node, host):
    job = node("job", "remote", GATE_EPOCH=2, **host("compute", 0)).reach("gate")
    command = ["-m", "scalability_report", "sync", job.spool, f"--tracking-uri={store}"]
    run(*command, **host("login", 1200))
    assert only_run(store, "remote").info.status == "RUNNING"
    job.kill()
    run(*command, **host("compute", 0))
    assert ending(only_run(store, "remote")) == ("KILLED", "0")
    sync(job.spool, store)  # From here it still looks alive, which must not reopen the run.
    assert ending(only_run(store, "remote")) == ("KILLED", "0")
    assert only_job(job.spool).status == "RUNNING"
    os.utime(next(job.spool.glob("*/*.spool")), (time.time() - 700,) * 2)
    assert only_job(job.spool).status == "KILLED"
