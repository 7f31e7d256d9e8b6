"""The watchdog's messages and desync reports, from a job's output to the verdict."""

import random
import textwrap
from pathlib import Path

import pytest

from scalability_report import diagnose
from scalability_report.diagnosis.examination import examine
from scalability_report.diagnosis.layout.config import Stated
from scalability_report.diagnosis.readers.job_size import JobSize
from scalability_report.diagnosis.readers.watchdog import WatchdogReader

WORLD = "PG ID 0 PG GUID 0(default_pg)"
TENSOR = "PG ID 2 PG GUID 7(TENSOR_MODEL_PARALLEL_GROUP)"
SCATTER_OF_8 = "_REDUCE_SCATTER_BASE, NumelIn=8192, NumelOut=1024"


def head(rank):
    return f"[rank{rank}]:[E626 06:24:44.903881913 ProcessGroupNCCL.cpp:616] "


def timeout(place, sequence=808, call="ALLREDUCE, NumelIn=64, NumelOut=64"):
    return (
        f"[Rank {place}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={sequence}, "
        f"OpType={call}, Timeout(ms)=600000) ran for 600020 milliseconds before timing out."
    )


def complaint(rank, place=None, group=WORLD, sequence=808, **call):
    place = rank if place is None else place
    said = timeout(place, sequence, **call)
    return [
        head(rank) + said,
        f"{head(rank)}[{group} Rank {place}]  failure detected by watchdog at work sequence id: "
        f"{sequence} PG status: last enqueued work: {sequence + 3}, "
        f"last completed work: {sequence - 1}",
        f"  what():  [{group} Rank {place}] Process group watchdog thread terminated with "
        f"exception: {said}",
    ]


def bystander(rank, count, signaller=0):
    return [
        f"{head(rank)}[{WORLD} Rank {rank}] Received a dump signal due to a collective timeout "
        f"from  rank {signaller} and we will try our best to dump the debug info. "
        f"Last enqueued NCCL work: {count}, last completed NCCL work: {count}.This is most likely"
    ]


def report(place, *snapshot, at=808):
    return [f"\t - [{place}] Timeout at collective: ALLREDUCE, #{at}", *snapshot]


def read(*parts, lines_per_block=1000):
    lines, reader = [line for part in parts for line in part], WatchdogReader()
    for start in range(0, len(lines), lines_per_block):
        block = "".join(f"{line}\n" for line in lines[start : start + lines_per_block])
        reader.feed(Path("job.out"), block.encode())
    return reader.finish()


def examined(*parts, world_size=None):
    return examine([read(*parts)], Stated(world_size=world_size), "hang")


def verdict(*parts, world_size=None):
    hang = examined(*parts, world_size=world_size).hang
    return hang.culprits, hang.suspects


@pytest.mark.parametrize("group", ["PG 1", "PG 0 (default_pg)", WORLD, "PG ID 1 PG GUID 1"])
@pytest.mark.parametrize(("speakers", "world_size"), [((0, 1, 3), None), ((0, 1, 2), 4)])
def test_the_one_rank_that_does_not_complain_is_the_culprit(group, speakers, world_size):
    said = [complaint(rank, group=group) for rank in speakers]
    assert verdict(*said, world_size=world_size) == ((6 - sum(speakers),), ())


@pytest.mark.parametrize(
    "spelling",
    [
        "[E ProcessGroupNCCL.cpp:821] [Rank {r}] Watchdog caught collective operation timeout: "
        "WorkNCCL(SeqNum=9, OpType=BROADCAST, Timeout(ms)=1800000) ran for 1800902 milliseconds",
        "[E ProcessGroupNCCL.cpp:587] [Rank {r}] Watchdog caught collective operation timeout: "
        "WorkNCCL(OpType=BROADCAST, Timeout(ms)=1800000) ran for 1800902 milliseconds",
        "RuntimeError: NCCL communicator was aborted on rank {r}.  Original reason for failure "
        "was: [Rank {r}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9, "
        "OpType=BROADCAST, Timeout(ms)=1800000)",
        "[rank{r}]:[E ProcessGroupNCCL.cpp:1537] [PG 1 Rank {r}] Timeout at NCCL work: 9, "
        "last enqueued NCCL work: 9, last completed NCCL work: 8.",
        r"\[rank{r}\]:\[E1 x.cpp:1\] \[Rank {r}\] Watchdog caught collective operation timeout: "
        r"WorkNCCL(SeqNum=9, OpType=\_ALLGATHER\_BASE, NumelIn=2, NumelOut=8, Timeout(ms)=1)",
        "[36m(Worker pid=7)[0m [rank{r}]:[E1 x.cpp:1] [1m[Rank {r}][0m Watchdog caught collective "
        "operation timeout: WorkNCCL(SeqNum=9, OpType=BROADCAST, NumelIn=1, NumelOut=1, Timeout",
    ],
)
def test_each_spelling_is_read(spelling):
    assert verdict([spelling.format(r=rank) for rank in (0, 1, 3)]) == ((2,), ())


@pytest.mark.parametrize("prefix", ["", "3: ", "> ", "2025-02-18 12:54:01 ", "(Worker pid=12) "])
def test_wrapping_anywhere_changes_nothing(prefix):
    lines = [line for place in (0, 2, 3) for line in complaint(12 + place, place, TENSOR)]
    whole, draw = read(lines), random.Random(prefix)
    for width in draw.sample(range(30, 200), 40):
        cut = [line[at : at + width] for line in lines for at in range(0, len(line), width)]
        for wrapped in (cut, [part for line in lines for part in textwrap.wrap(line, width)]):
            found = read([prefix + line for line in wrapped], lines_per_block=draw.randint(9, 40))
            assert found.streams == whole.streams, width
            assert found.operations.size.tolist() == [64] * 3


def test_damage_never_makes_a_culprit_of_a_rank_that_spoke():
    draw = random.Random(0)
    for _ in range(200):
        lines = [head(rank) + timeout(rank) for rank in (0, 1, 2, 3)]
        damaged = draw.randrange(4)
        line, at = lines[damaged], draw.randrange(110, len(lines[0]) - 32)
        lines[damaged] = draw.choice([line[:at], line[at:], f"{line[:at]}Epoch 3: 5%{line[at:]}"])
        assert verdict(lines, world_size=4)[0] == (), lines[damaged]


def test_several_silent_ranks_are_only_suspects():
    found = examined(*(complaint(rank, call=SCATTER_OF_8) for rank in (0, 2, 3)))
    assert (found.hang.culprits, found.hang.suspects) == ((), (1, 4, 5, 6, 7))
    assert not found.warnings


def test_without_a_size_higher_ranks_may_be_missing():
    found = examined(*map(complaint, range(3)))
    assert (found.hang.culprits, found.hang.suspects) == ((), ())
    assert "higher rank may be missing" in found.hang.headline
    assert "--world-size" in found.warnings[0]


@pytest.mark.parametrize("speakers", [(1,), (0, 2), (0, 1, 2, 4, 5)])
def test_a_gap_among_an_unusual_number_of_ranks_blames_nobody(speakers):
    assert verdict(*map(complaint, speakers))[0] == ()


def test_when_every_rank_complains_nobody_is_blamed():
    hang = examined(*map(complaint, range(4)), world_size=4).hang
    assert (hang.culprits, hang.suspects) == ((), ())
    assert "no rank is missing" in hang.headline


@pytest.mark.parametrize(
    ("line", "size"),
    [
        ("n1:5:9 [0] NCCL INFO comm 0x1 rank 0 nranks 8 cudaDev 0 busId 1 - Init COMPLETE", 8),
        ("using world size: 16, data-parallel size: 4", 16),
        ("  world_size ...................... 16", 16),
        ("{'world_size': 8, 'local_world_size': 4}", 8),
        ("train.py --world-size 8", 8),
        ("export WORLD_SIZE=8", 8),
        ("torchrun --nnodes=2 --nproc_per_node 4 train.py", 8),
        ("torchrun --nproc-per-node=4 train.py", 4),
        ("Initializing distributed: GLOBAL_RANK: 0, MEMBER: 1/8", 8),
        ("[Gloo] Expected number of connected peer ranks is : 3", 4),
        ("LOCAL_WORLD_SIZE=8 tp_world_size=4, data parallel world size: 4", None),
        ("world_size=1", None),
        ("torchrun --nproc_per_node=4 train.py\n[rank6]: Traceback", None),
    ],
)
def test_the_size_is_taken_from_the_output(line, size):
    found = JobSize()
    found.feed(f"{line}\n".encode())
    assert found.stated(3) == size


@pytest.mark.parametrize("attempts", [1, 3])
def test_the_processes_that_torchrun_ends_are_counted(attempts):
    endings = [
        line
        for base in range(100, 100 + 10 * attempts, 10)
        for line in (
            *(f"api.py:897] Sending process {base + r} closing signal SIGTERM" for r in (1, 2, 3)),
            f"api.py:869] failed (exitcode: -6) local_rank: 0 (pid: {base}) of binary: python",
        )
    ]
    assert verdict(*map(complaint, range(3)), endings) == ((3,), ())


def test_rank_0_is_named_if_all_others_up_to_any_size_spoke():
    assert verdict(*map(complaint, range(1, 7))) == ((0,), ())


def test_a_rank_that_times_out_alone_is_a_suspect_too():
    said = [bystander(rank, 50, signaller=3) for rank in range(3)]
    assert verdict(*said) == ((), (0, 1, 2, 3))


def test_the_flag_wins_over_the_output():
    said = [["world_size=16"], *map(complaint, range(3))]
    assert verdict(*said) == ((), tuple(range(3, 16)))
    assert verdict(*said, world_size=4) == ((3,), ())


def test_a_rank_whose_count_is_behind_never_arrived():
    hang = examined(complaint(0), bystander(1, 807)).hang
    assert (hang.culprits, hang.causes[0].kind) == ((1,), "never_arrived")


def test_the_rank_that_sent_the_dump_signal_is_not_silent():
    said = [complaint(0), complaint(1), bystander(3, 807, signaller=2)]
    assert verdict(*said) == ((3,), ())


def test_the_rank_in_a_groups_prefix_is_not_global():
    others = [bystander(rank, 50, signaller=4) for rank in (0, 1, 2, 3, 5)]
    assert verdict(*(complaint(4 + p, p, TENSOR) for p in (0, 2, 3)), *others) == ((5,), ())


def test_the_last_member_of_a_group_is_found_by_the_jobs_size():
    others = [bystander(rank, 50, signaller=4) for rank in (0, 1, 2, 3, 7)]
    assert verdict(*(complaint(4 + p, p, TENSOR) for p in (0, 1, 2)), *others) == ((7,), ())


def test_messages_that_ray_folded_blame_nobody():
    said = [head(rank) + timeout(rank) for rank in (0, 1, 3)]
    assert verdict([*said[:2], f"{said[2]} [repeated 2x across cluster]"]) == ((), (2,))


def test_spliced_complaints_show_a_mismatch():
    calls = [f"ALLREDUCE, NumelIn={size}, NumelOut={size}" for size in (64, 64, 65)]
    line = "".join(complaint(rank, call=call)[0] for rank, call in enumerate(calls))
    assert verdict([line]) == ((2,), ())
    assert verdict([line], world_size=8)[0] == ()


def test_each_of_a_ranks_timeouts_keeps_its_operation():
    second = complaint(5, 0, "PG ID 9 PG GUID 44(EXPERT)", 910, call="ALLTOALL_BASE")
    second[0] = second[0].replace("[Rank 0]", "[Rank 1]")
    waits = examined(complaint(5, 1, TENSOR, 700)[:2], second[:2]).topologies[0].evidence
    assert waits.operations.sequence.tolist() == [700, 910]
    assert len(set(waits.operations.operation.tolist())) == 2


LAGGING = (
    "\t     [3] finished collective #807, but didn't join collective #808 (count from 1)",
    "\t   #807 finished ranks:",
    "\t     [3] finished ALLREDUCE",
    "\t   #808 started ranks:",
    "\t     [0, 1, 2] started ALLREDUCE",
)


def test_one_desync_report_gives_the_size_and_the_rank(tmp_path):
    (tmp_path / "job.out").write_text("\n".join([*complaint(0), *report(0, *LAGGING)]))
    found = diagnose(tmp_path).to_dict()
    assert (found["hang"]["culprits"], found["warnings"]) == ([3], [])


def test_one_quoted_line_of_a_desync_report_is_enough():
    assert verdict([timeout(0), "", LAGGING[0].replace("[3]", "[1]")]) == ((1,), ())


def test_a_desync_report_counts_within_its_group():
    said = [complaint(1 + 2 * place, place, "PG ID 3 PG GUID 5(DATA)") for place in (0, 1)]
    others = [bystander(rank, 50, signaller=1) for rank in (0, 2, 4, 6)]
    assert verdict(*said, report(0, *LAGGING), *others) == ((7,), ())
    alone = examined(said[0], report(0, *LAGGING))
    assert alone.hang.culprits == ()
    assert "does not tell their global ranks" in alone.warnings[0]


def test_a_desync_report_in_which_all_have_started_blames_nobody():
    snapshot = ("\t   #811 started ranks:", "\t     [0, 1, 2, 3] started _ALLGATHER_BASE")
    assert verdict(complaint(0), report(0, *snapshot, at=811)) == ((), ())


def test_a_healthy_jobs_output_is_no_evidence():
    periodic = "Work update periodically: last enqueued NCCL work: 9, last completed NCCL work: 8."
    assert read(["world_size=4", f"{head(0)}[{WORLD} Rank 0] {periodic}"]) is None
