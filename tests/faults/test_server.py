"""A real server on PostgreSQL: in good health, and behind a proxy that misbehaves."""

import itertools
import json
import random
from pathlib import Path

import pytest
from mlflow import MlflowClient

from scalability_profiling.outside.publisher.sync import sync_spool
from scalability_profiling.shared.store.settings import configure_process
from tests.faults.jobs import assert_whole, only_run, printed_spool, runs_of, sync, sync_at_once
from tests.faults.proxy import HANG, LOSE_REPLY
from tests.support.processes import scalability, torchrun, wait_for, write_script

pytestmark = pytest.mark.faults

DDP = """
    import os, sys, time, torch, torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler
    from scalability_profiling import Recorder

    def train(epochs, steps):
        torch.manual_seed(0)
        data = torch.randn(64, 8)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        loader = DataLoader(
            data, 4, sampler=DistributedSampler(data), num_workers=2, multiprocessing_context="fork"
        )
        for _ in epochs(4):
            for batch in steps(loader):
                time.sleep(0.01)
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
        return model.module.weight

    dist.init_process_group("gloo")
    plain = train(range, iter)
    with Recorder("main", strategy="ddp") as recorder:
        recorded = train(recorder.epochs, recorder.steps)
    assert torch.equal(plain, recorded)
    dist.destroy_process_group()
"""


def test_a_ddp_job_with_forked_workers_reaches_a_published_report(service, database):
    torchrun(2, write_script(DDP), MLFLOW_TRACKING_URI=service)
    wait_for(lambda: [run for run in runs_of(service, "main") if run.info.status == "FINISHED"])
    assert len(list(Path("scalability-spool").glob("*/*.spool"))) == 2
    assert_whole(service, "main", "scalability-spool")
    run = only_run(service, "main")
    assert run.info.artifact_uri.startswith("mlflow-artifacts:")
    assert only_run(database, "main").info.run_id == run.info.run_id

    source = ["--experiment=main", f"--tracking-uri={service}"]
    scalability("report", *source, "--out=out", "--publish", check=True)
    (point,) = json.loads(Path("out/report.json").read_text())["points"]
    assert (point["world_size"], point["runs"]) == (2, 1)
    (report,) = [r for r in runs_of(service, "main") if "scalability.report" in r.data.tags]
    copy = MlflowClient(service).download_artifacts(report.info.run_id, "report.pdf", ".")
    assert Path(copy).read_bytes() == Path("out/report.pdf").read_bytes()


def test_a_job_outlives_a_server_that_fails_for_good(service, proxy, node):
    faults = {"down": None, "hanging": HANG, "429": 429, "500": 500, "mute": LOSE_REPLY}
    proxies = {name: proxy(lambda _, fault=fault: fault) for name, fault in faults.items()}
    proxies["down"].stop()
    jobs = {name: node(name, f"server {name}", proxies[name].uri) for name in faults}
    for name, job in jobs.items():
        spool = printed_spool(job.finish().errors())
        print(name, "exit delay:", job.facts(0, "exit_delay_s"))
        proxies[name].stop()
        sync(spool, service)
        assert_whole(service, f"server {name}", job.spool)


def test_a_job_outlives_a_server_that_dies_or_hangs_midway(service, proxy, node):
    proxies = {"dies": proxy(), "hangs": proxy()}
    jobs = {name: node(name, name, one.uri, size=2, GATE_EPOCH=2) for name, one in proxies.items()}
    for name in jobs:
        wait_for(lambda name=name: [run for run in runs_of(service, name) if run.data.metrics])
    proxies["dies"].stop()
    proxies["hangs"].fault = lambda _: HANG
    for job in jobs.values():
        job.go()
    for name, job in jobs.items():
        spool = printed_spool(job.finish().errors())
        print(name, "exit delay:", job.facts(0, "exit_delay_s"))
        assert only_run(service, name).info.status == "RUNNING"
        proxies[name].stop()
        sync(spool, service)
        assert_whole(service, name, job.spool)


def test_a_publisher_catches_up_when_the_server_returns(service, proxy, node):
    flaky = proxy(lambda _: 500)
    job = node("job", "returns", flaky.uri, GATE_EPOCH=2)
    wait_for(lambda: any("answered 500" in p.read_text() for p in job.spool.glob("*/pub*.json")))
    flaky.fault = lambda _: None
    job.go().finish().await_publisher()
    assert_whole(service, "returns", job.spool)


@pytest.mark.parametrize("fault", [429, 500, LOSE_REPLY])
def test_one_sync_is_enough_when_each_kind_of_request_fails_once(service, proxy, node, fault):
    job, seen = node("job", f"once {fault}").finish(), set()

    def once(request):
        kind = request.command, request.path.partition("?")[0]
        if kind in seen:
            return None
        seen.add(kind)
        return fault

    sync(job.spool, proxy(once).uri)
    assert_whole(service, f"once {fault}", job.spool)
    assert "already in" in sync(job.spool, service)[0]


@pytest.mark.parametrize("seed", range(4))
def test_a_sync_that_is_cut_off_at_any_request_is_made_good(service, proxy, node, seed):
    job, count = node("job", f"cut {seed}").finish(), itertools.count()
    last = random.Random(seed).randrange(3, 14)
    configure_process()
    cut = proxy(lambda _: 400 if next(count) > last else None)
    assert [outcome.fault for outcome in sync_spool(job.spool, cut.uri)] == ["store"]
    assert [run for run in runs_of(service, f"cut {seed}") if run.info.status != "RUNNING"] == []
    cut.fault = lambda _: None  # In one process, MLflow keeps a run's artifacts at one address.
    sync(job.spool, cut.uri)
    assert_whole(service, f"cut {seed}", job.spool)


def test_syncs_at_once_leave_one_run(service, node):
    job = node("job", "at once", size=2).finish()
    sync_at_once([job.spool] * 3, service)
    assert_whole(service, "at once", job.spool)
