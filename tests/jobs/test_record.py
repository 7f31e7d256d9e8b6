"""`scalability record` as a real process."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from pytest import approx

from scalability_report import Study
from tests.support.processes import run, scalability, torchrun, write_script
from tests.support.recording import only_job, only_summary

ROOT = Path(__file__).parents[2]
RECORD = ("-m", "scalability_profiling.record")
SHOW = """
    import json, sys
    main = sys.modules["__main__"]
    names = sorted(set(globals()) - {"json", "sys", "main"})
    print(json.dumps([sys.argv, sys.path, __file__, vars(main) is globals(), names]))
    print(sys.stdin.isatty(), "torch" in sys.modules, __spec__ and __spec__.name)
"""


@pytest.fixture(autouse=True)
def unpublished(monkeypatch):
    monkeypatch.setenv("SCALABILITY_PUBLISH", "0")


@pytest.mark.parametrize("target", [["code/train.py"], ["-m", "show"]])
def test_a_script_sees_what_python_would_show_it(target):
    Path("code").mkdir()
    write_script(SHOW, "code/train.py")
    write_script(SHOW, "show.py")
    command = [*target, "--experiment", "a b", "--", "-h", "-m", ""]
    done = scalability("record", "--experiment", "x", "--", "python", *command, check=True)
    assert done.stdout == run(*command).stdout
    assert json.loads(done.stdout.splitlines()[0])[0][1:] == command[len(target) :]
    assert "nothing was recorded" in done.stderr


@pytest.mark.parametrize(
    "source",
    [
        "raise SystemExit(7)",
        "raise SystemExit('no data')",
        "def f(): 1 / 0\nf()",
        "raise KeyboardInterrupt",
    ],
)
def test_a_failure_passes_through(source):
    script = write_script(source)
    done, plain = run(*RECORD, "--", script, check=False), run(script, check=False)
    assert (done.returncode, done.stderr) == (plain.returncode, plain.stderr)


def test_a_signal_reaches_the_script():
    script = write_script("""
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
        print(flush=True)
        time.sleep(100)
    """)
    command = [sys.executable, "-m", "scalability_report", "record", "--", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 42


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name the training script"),
        (["--", "torchrun", "train.py"], "A launcher goes first"),
        (["--", "-m", "absent"], "no module named 'absent'"),
        (["--max-steps", "0", "--", "train.py"], "from 1 up"),
        (["--collectives", "all", "--", "train.py"], "not on, off or timed"),
        (["--param", "lr", "--", "train.py"], "KEY=VALUE"),
        (["--hang-timeout", "-1", "--", "train.py"], "number of seconds"),
    ],
)
def test_bad_usage_is_explained_before_the_script_runs(words, message):
    write_script("print('ran')")
    done = run(*RECORD, *words, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.integration
def test_two_ranks_give_the_same_figures_in_every_framework():
    torchrun(2, ROOT / "tests/jobs/framework_cases.py", PYTHONPATH=ROOT)
    for name in ("plain", "lightning", "pytorch_lightning", "accelerate", "transformers"):
        whole, cut = (only_summary(Path(f"{name}-{limit}")) for limit in (None, 10))
        assert [(approx(p.full_time_s), p.steps) for p in whole.periods] == [(15, 6)] * 3, name
        assert (whole.facts.global_batch_size, whole.facts.samples_per_epoch) == (16, 96), name
        assert (whole.sections[0].name, whole.sections[0].total_s) == ("validation", approx(180))
        assert [(p.steps, p.full_steps) for p in cut.periods] == [(6, 6), (4, 6)], name
        assert whole.warnings == cut.warnings == [], name


@pytest.mark.integration
@pytest.mark.parametrize(
    ("command", "samples"),
    [
        (["train.py", "--strategy", "fsdp2"], 2048),
        (["train_lightning.py"], 2048),
        (["train_transformers.py"], 512),
        (["train_accelerate.py"], 2048),
    ],
)
def test_each_example_is_recorded_up_to_its_limit(command, samples):
    options = ["--experiment", "example", "--strategy", "s", "--max-steps", "40"]
    torchrun(2, *RECORD, *options, "--", ROOT / "examples" / command[0], *command[1:])
    job, summary = only_job(), only_summary()
    assert (job.status, job.info.experiment, len(job.ranks)) == ("FINISHED", "example", 2)
    assert [(p.steps, p.full_steps) for p in summary.periods] == [(16, 16), (16, 16), (8, 16)]
    assert (summary.facts.dataset_size, summary.sections[0].name) == (samples, "validation")


@pytest.mark.integration
def test_ranks_that_a_script_spawns_are_recorded():
    script = write_script("""
        import os, torch, torch.distributed as dist

        def train(rank):
            dist.init_process_group("gloo", "file://" + os.path.abspath("meet"), rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            data = torch.ones(80, 1)
            loader = torch.utils.data.DataLoader(
                data, 4, sampler=torch.utils.data.DistributedSampler(data), num_workers=1,
                persistent_workers=True, multiprocessing_context="fork",
            )
            while True:
                try:
                    for batch in loader:
                        model(batch).sum().backward()
                        optimizer.step()
                except Exception:
                    pass

        if __name__ == "__main__":
            torch.multiprocessing.spawn(train, nprocs=2)
            print("went on")
    """)  # noqa: E501
    options = ["--experiment", "spawned", "--max-epochs", "2", "--no-profile"]
    done = run(*RECORD, *options, "--collectives=off", "--", script, GLOO_SOCKET_IFNAME="lo")
    assert only_summary().traffic == []
    assert done.stdout == "" and "nothing was recorded" not in done.stderr
    assert [period.steps for period in only_summary().periods] == [10, 10]
    point = Study.from_spool("scalability-spool").summary().iloc[0]
    assert (point.world_size, point.dataset_size) == (2, 80)


@pytest.mark.integration
def test_ranks_that_lightning_starts_are_recorded():
    source = (ROOT / "examples/train_lightning.py").read_text()
    source = source.replace("devices=devices", "devices=2, accelerator='cpu'")
    source = source.replace("num_nodes=ranks // devices,", "")
    script = write_script(source.replace("callbacks=[ScalabilityCallback()],", ""))
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    run(*RECORD, "--max-epochs", "1", "--no-profile", "--", os.fspath(script), **loopback)
    job = only_job()
    assert (job.status, job.info.experiment, len(job.ranks)) == ("FINISHED", "train", 2)
    assert [period.steps for period in only_summary().periods] == [16]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("on", "True False timed"), ("off", "False False timed"), ("timed", "timed False timed")],
)
def test_collectives_reach_a_spawned_recorder_that_leaves_them_at_the_default(mode, expected):
    script = write_script("""
        import multiprocessing
        from scalability_profiling import Recorder

        def train():
            recorders = [Recorder(), Recorder(collectives=False), Recorder(collectives="timed")]
            print(*(recorder._settings.collectives for recorder in recorders))

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=train)
            child.start()
            child.join()
    """)
    assert run(*RECORD, "--collectives", mode, "--", script).stdout.strip() == expected
