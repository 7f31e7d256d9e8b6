"""The first cause in a job's ordinary output, and what a diagnosis says to do about it."""

import json
import random
import textwrap
from pathlib import Path

import pytest

from scalability_report import diagnose
from scalability_report.launch.attempts import Attempt
from scalability_report.launch.outcomes import Survey

CLOSED = "RuntimeError: [../gloo/transport/tcp/pair.cc:534] Connection closed by peer [::1]:7"
WAITED = "RuntimeError: [unbound_buffer.cc:81] Timed out waiting 5000ms for recv operation"
OOM = "torch.cuda.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
NCCL_ECHO = (
    "torch.distributed.DistBackendError: NCCL error in: ProcessGroupNCCL.cpp:1275, internal error\n"
    "ncclInternalError: Internal check failed.\nLast error:\nNet : Connection closed by remote peer"
)
NCCL_OOM = (
    "RuntimeError: NCCL error in: ProcessGroupNCCL.cpp:1970, unhandled cuda error\n"
    "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
    "Cuda failure 2 'out of memory'"
)
TIME_LIMIT = (
    "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T10:00 DUE TO TIME LIMIT ***\n"
)
OOM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n"
STEPS = "".join(f"step {step} loss 1.0\n" for step in range(5))
CHAIN = "\nDuring handling of the above exception, another exception occurred:\n\n"


def prefixed(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def raised(error, rank=None):
    text = (
        'Traceback (most recent call last):\n  File "/srv/fit.py", line 40, in main\n    fit()\n'
        f'  File "/v/site-packages/torch/x.py", line 9, in f\n    go()\n{error}'
    )
    return prefixed("" if rank is None else f"[rank{rank}]: ", text)


def summary(host, first_rank, *exits):
    """torchrun's account of one node. Each exit is a rank and its code; the first is the root."""
    entries = [
        f"[0]:\n  host      : {host}\n  rank      : {rank} (local_rank: {rank - first_rank})\n"
        f"  exitcode  : {code} (pid: {500 + rank})\n  error_file: <N/A>\n"
        for rank, code in exits
    ]
    return (
        raised("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + f"{'=' * 60}\nFailures:\n{''.join(entries[1:])}"
        + f"Root Cause (first observed failure):\n{entries[0]}{'=' * 60}\n"
    )


def signalled(*ranks):
    return "".join(
        f"W0312 api.py:897] Sending process {500 + r} closing signal SIGTERM\n" for r in ranks
    )


def timed_out(rank):
    return (
        f"[rank{rank}]:[E312 09:14:07.1 ProcessGroupNCCL.cpp:632] [Rank {rank}] Watchdog caught "
        "collective operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE, NumelIn=4, NumelOut=4, "
        "Timeout(ms)=600000) ran for 600011 milliseconds before timing out.\n"
    )


def differs(rank, size, other, other_size):
    call = "is running collective: CollectiveFingerPrint(SequenceNumber=5, OpType=ALLREDUCE, "
    return raised(
        f"RuntimeError: Detected mismatch between collectives on ranks. Rank {rank} {call}"
        f"TensorShape=[{size}], TensorDtypes=Float), but Rank {other} {call}"
        f"TensorShape=[{other_size}], TensorDtypes=Float).",
        rank,
    )


def diagnosed(text, **options):
    Path("job.out").write_text(text)
    return diagnose("job.out", **options)


def verdict(text):
    failure = diagnosed(text).to_dict()["failure"]
    return failure and (failure["kind"], failure["ranks"], failure["hosts"])


CAUSES = {
    "echo first, and called the root cause": (
        raised(CLOSED, 0) + raised(OOM, 1) + summary("n1", 0, (0, 1), (1, 1)),
        ("out_of_memory", [1], ["n1"]),
    ),
    "two nodes' summaries": (
        raised(NCCL_ECHO, 0) + summary("n1", 0, (0, 1)) + summary("n2", 2, (3, -9)),
        ("killed", [3], ["n2"]),
    ),
    "no prefix, one exit": (
        raised("KeyError: 'x'") + raised(CLOSED) + signalled(0) + summary("n1", 0, (1, 1)),
        ("exception", [1], ["n1"]),
    ),
    "no prefix, two exits": (
        raised(CLOSED) + raised("KeyError: 'x'") + summary("n1", 0, (0, 1), (1, 1)),
        ("exception", [], []),
    ),
    "a local rank": (
        prefixed("[default1]:", raised(OOM)) + summary("n2", 4, (5, 1)),
        ("out_of_memory", [5], ["n2"]),
    ),
    "srun's labels are nodes under torchrun": (
        prefixed("1: ", raised(OOM) + summary("n2", 4, (6, 1)))
        + prefixed("0: ", raised(CLOSED) + summary("n1", 0, (0, 1))),
        ("out_of_memory", [6], ["n2"]),
    ),
    "mpirun's tags": (prefixed("[1,3]<stderr>:", raised(ECC)), ("device_error", [3], [])),
    "an unusual name": (raised("data.BadShard: 7", 2), ("exception", [2], [])),
    "NCCL's last error": (raised(NCCL_OOM, 1), ("out_of_memory", [1], [])),
    "a handler's error on a victim": (
        raised(CLOSED, 0) + prefixed("[rank0]: ", CHAIN) + raised("ValueError: lost", 0)
        + summary("n1", 0, (0, 1), (1, -11)),
        ("killed", [1], ["n1"]),
    ),
    "caught, and then another rank dies": (
        raised(OOM, 0) + STEPS + signalled(0) + summary("n1", 0, (1, -9), (0, -15)),
        ("killed", [1], ["n1"]),
    ),
    "buffered steps after the error": (
        raised("KeyError: 'x'", 0) + STEPS + summary("n1", 0, (0, 1)),
        ("exception", [0], ["n1"]),
    ),
    "the kernel's kill for memory": (
        raised(CLOSED, 0) + summary("n1", 0, (1, -9)) + OOM_KILL,
        ("out_of_memory", [1], ["n1"]),
    ),
    "errors after the time limit": (
        STEPS + TIME_LIMIT + raised("ValueError: closed file", 1),
        ("time_limit", [], []),
    ),
    "a crash, and then the time limit": (raised(OOM, 1) + TIME_LIMIT, ("out_of_memory", [1], [])),
    "a traceback within the summary": (
        summary("n1", 0, (1, 1)).replace("<N/A>", f"e.json\n  traceback : {raised(ECC)}"),
        ("device_error", [1], ["n1"]),
    ),
    "a failed node": (
        raised(NCCL_ECHO, 0) + "srun: error: Node failure on n7\n"
        + TIME_LIMIT.replace("TIME LIMIT", "NODE FAILURE"),
        ("killed", [], ["n7"]),
    ),
    "the odd fingerprint": (
        differs(0, 8, 2, 4) + differs(1, 8, 2, 4) + differs(2, 4, 0, 8),
        ("mismatch", [2], []),
    ),
    "spawn": (
        "spawn.ProcessExitedException: process 1 terminated with signal SIGKILL",
        ("killed", [], []),
    ),
    "spliced": (
        raised(CLOSED, 0)[:-1] + raised(OOM, 1).splitlines()[-1],
        ("out_of_memory", [1], []),
    ),
    "only echoes": (raised(CLOSED, 0) + summary("n1", 0, (0, 1)), ("network", [], [])),
}  # fmt: skip


@pytest.mark.parametrize("name", CAUSES)
def test_the_first_cause_is_told_from_its_echoes(name):
    text, expected = CAUSES[name]
    assert verdict(text) == expected
    assert diagnosed(text).next_steps


@pytest.mark.parametrize("seed", range(12))
def test_the_cause_survives_mixing_prefixes_colours_and_wrapping(seed):
    chance = random.Random(seed)
    culprit = chance.randrange(4)
    error, kind = chance.choice([(OOM, "out_of_memory"), (ECC, "device_error")])
    ranks = [raised(error if r == culprit else CLOSED, r).splitlines() for r in range(4)]
    prefix = chance.choice(["", "2026-03-12T09:14:07.123Z ", "node-1: ", "> ", "\x1b[31m"])
    width, lines = chance.randrange(60, 90), []
    while ranks := [rank for rank in ranks if rank]:
        line = prefix + chance.choice(ranks).pop(0)
        lines += textwrap.wrap(line, width) if "Error" in line else [line]
    assert verdict("\n".join(lines))[:2] == (kind, [culprit])


@pytest.mark.parametrize("seed", range(10))
def test_damaged_output_is_read_without_an_error(seed):
    chance = random.Random(seed)
    text = "".join(text for text, _ in chance.sample(list(CAUSES.values()), 4))
    pieces = [text[start : start + 25] for start in range(0, len(text), 25)]
    found = diagnosed(STEPS + "".join(p for p in pieces if chance.random() < 0.8))
    assert json.loads(json.dumps(found.to_dict()))["next_steps"]


def test_a_dead_rank_outweighs_the_silence_of_another():
    found = diagnosed(timed_out(0) + timed_out(1) + raised(OOM, 3), world_size=4).to_dict()
    assert (found["failure"]["ranks"], found["hang"]) == ([3], None)


def test_ranks_that_the_watchdog_aborted_are_not_the_cause():
    text = timed_out(0) + timed_out(1) + summary("n1", 0, (0, -6), (1, -6))
    found = diagnosed(text, world_size=3).to_dict()
    assert (found["failure"], found["hang"]["culprits"]) == (None, [2])


@pytest.mark.parametrize(
    ("size", "culprits", "suspects"), [(3, [1], []), (4, [], [1, 3]), (None, [], [1])]
)
def test_a_silent_rank_is_named_only_if_no_other_can_be_silent(size, culprits, suspects):
    hang = diagnosed(raised(WAITED, 0) + raised(WAITED, 2), world_size=size).to_dict()["hang"]
    assert (hang["culprits"], hang["suspects"]) == (culprits, suspects)


@pytest.mark.parametrize(
    "text",
    [
        raised(OOM, 1) + STEPS + "Training finished\n",
        STEPS + "Training complete.\nException ignored in: <x>\n" + raised("OSError: closed"),
        summary("n1", 0, (1, 1)) + STEPS + "Training finished\n",
        "iteration 9/10 | loss 1\niteration 10/10 | loss 1\n",
    ],
)
def test_a_job_that_ended_well_is_said_to_have(text):
    found = diagnosed(text)
    assert (found.verdict, found.to_dict()["failure"]) == ("The job ended well.", None)


def test_output_that_merely_stops_is_not_called_healthy():
    found = diagnosed(raised("OSError: bad image") + STEPS).to_dict()
    assert (found["failure"], found["hang"], found["ended_well"]) == (None, None, False)


def test_every_view_ends_with_the_steps_and_shows_no_secret_or_markup():
    error = f"{ECC} <b>x</b> at https://ann:hunter2pass@example.org"
    found = diagnosed(raised(error, 1) + summary("n1", 0, (1, 1)))
    page = found.save("page")[0].read_text()
    assert "<b>x</b>" not in page
    for view in (found.to_text(), page, json.dumps(found.to_dict())):
        assert "--exclude=n1" in view
        assert "/srv/fit.py:40 in main" in view
        assert "hunter2pass" not in view
    assert found.to_text().rstrip().endswith(found.next_steps[-1])


@pytest.mark.parametrize(
    ("error", "would_recur"),
    [("KeyError: 'lr'", True), ("FileNotFoundError: [Errno 2] data", False), (ECC, False)],
)
def test_a_study_knows_each_cause_and_whether_it_would_recur(error, would_recur):
    attempt = Attempt(Path("out/jobs/a/1"))
    attempt.folder.mkdir(parents=True)
    attempt.facts_file.write_text(json.dumps({"name": "a", "launcher": "torchrun"}))
    attempt.ending_file.write_text("1 2.0")
    attempt.log.write_text(raised(CLOSED, 0) + raised(error, 1))
    outcome = Survey(Path("out")).look(["a"])["a"]
    assert outcome.reason.startswith("exited with 1: rank 1 ")
    assert outcome.reason.endswith(error)
    assert outcome.would_recur == would_recur
