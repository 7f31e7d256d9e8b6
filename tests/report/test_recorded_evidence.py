import gzip
from pathlib import Path

import pytest

from scalability_profiling.errors import InputError
from scalability_profiling.shared import schema
from scalability_profiling.shared.job.data import Job, Rank, make_table
from scalability_report.diagnosis.evidence import COMPLETED, PENDING, RECV, UNKNOWN
from scalability_report.diagnosis.examination import examine
from scalability_report.diagnosis.layout.config import Stated
from scalability_report.diagnosis.readers.recorded import read_run, read_spool
from scalability_report.diagnosis.readers.recorded_job import evidence_of
from tests.support.processes import scalability
from tests.support.recording import SPOOL, only_job, record_job

MS = 10**6
GROUPS = [{"name": n, "members": "0,1", "size": 2, "description": "undefined"} for n in "01"]


def rank_of(number, info=None, **rows):
    tables = {
        name: make_table(name, {c: [r[i] for r in rows.get(name, [])] for i, c in enumerate(names)})
        for name, names in schema.TABLES.items()
    }
    facts = {"rank": number, "world_size": 2, "status": "KILLED", "last_record_ns": 99}
    return Rank({**facts, "groups": GROUPS, **(info or {})}, tables)


def test_ended_last_and_unfinished_calls_are_merged_in_order_of_issue():
    ended = [(0, 0, 2, -1, 8, 20, 1), (0, 0, 1, -1, 8, 10, 15), (1, 0, 1, -1, 8, 30, None)]
    failed, receive = (0, 0, 3, -1, 8, 40), (0, RECV, 1, 1, 8, 15)
    thinned_out, untimed = (0, 0, 20_000, -1, 8, 50), (1, 0, 20_000, -1, 8, 60)
    state = {"last": [thinned_out, untimed, receive], "unfinished": [failed, receive]}
    rank = rank_of(0, {"collective_state": state}, collectives=[*ended, (*failed, None)])
    calls = evidence_of(Job({0: rank})).operations
    assert list(zip(calls.time_ns, calls.state, calls.duration_ns, strict=True)) == [
        *[(10, COMPLETED, 15), (15, PENDING, UNKNOWN), (20, COMPLETED, 1), (30, UNKNOWN, UNKNOWN)],
        *[(40, PENDING, UNKNOWN), (50, COMPLETED, UNKNOWN), (60, UNKNOWN, UNKNOWN)],
    ]


@pytest.mark.parametrize(
    ("pausing", "profiled", "every", "excused"),
    [
        ([], None, 1, []),
        ([0], None, 1, [5, 6]),
        ([0], None, 4, [8]),
        ([0, 1], None, 1, []),
        ([], 3, 1, [3, 4]),
    ],
)
def test_waiting_for_a_section_or_the_profiler_has_no_duration(pausing, profiled, every, excused):
    ranks = {}
    for number in (0, 1):
        starts = [(100 * step + 7000 * number) * MS for step in range(13)]
        flags = [schema.STEP_PROFILED * (s == profiled and number == 1) for s in range(13)]
        pause = ("checkpoint", schema.PAUSE_SECTION, starts[5] + 30 * MS, starts[5] + 90 * MS)
        ranks[number] = rank_of(
            number,
            steps=[(0, at, 100 * MS, 0, 0, flag) for at, flag in zip(starts, flags, strict=True)],
            collectives=[(0, 0, s, -1, 8, starts[s] + MS, MS) for s in range(0, 13, every)],
            pauses=[pause] if number in pausing else [],
        )
    calls = evidence_of(Job(ranks)).operations
    assert calls.sequence[calls.duration_ns == UNKNOWN].tolist() == excused * 2


def test_a_spool_a_job_and_a_file_are_read_and_nothing_else(clock):
    record_job(clock, 2)
    file = next(SPOOL.glob("*/rank-00001.spool"))
    for path in (SPOOL, file.parent, file):
        evidence = read_spool(path)
        assert (list(evidence.ranks), evidence.world_size, evidence.warnings) == ([0, 1], 2, ())
    Path("notes.txt").write_text("rank 0\n")
    assert [read_spool(Path(name)) for name in ("notes.txt", ".", "absent")] == [None] * 3


def test_compressed_and_renamed_files_are_read(clock):
    record_job(clock, 2)
    for file in list(SPOOL.glob("*/*.spool")):
        Path(f"{file}.gz").write_bytes(gzip.compress(file.read_bytes()))
        file.replace("copy")
    assert [state.status for state in read_spool(SPOOL).ranks.values()] == ["FINISHED"] * 2
    assert len(read_spool(Path("copy")).ranks) == 1


def test_of_several_jobs_the_latest_is_read(clock):
    record_job(clock, 2)
    earlier = only_job().folder
    record_job(clock, 1, fail=True)
    evidence = read_spool(SPOOL)
    assert (evidence.world_size, evidence.ranks[0].status) == (1, "FAILED")
    assert str(earlier) in evidence.warnings[0]


def test_a_damaged_spool_is_an_error_that_names_it():
    Path("rank-00000.spool").write_text("nonsense\n")
    with pytest.raises(InputError, match="cannot be diagnosed: no file in"):
        read_spool(Path())


def test_a_run_is_found_by_name_or_id(clock, store):
    record_job(clock, 2, run_name="twice")
    record_job(clock, 1, run_name="twice")
    scalability("sync", check=True)
    latest = read_run("twice", None, "synthetic")
    earlier_id = latest.warnings[0].rstrip(".").split()[-1]
    assert (latest.world_size, read_run(earlier_id, store, None).world_size) == (1, 2)
    with pytest.raises(InputError, match="Did you mean “twice”"):
        read_run("twic", store, None)


def test_a_rank_stuck_in_python_is_not_blamed_for_a_call_whose_end_it_has_yet_to_read():
    groups = [{**GROUPS[0], "on_device": True}]
    calls = [(0, 0, number, -1, 8, number * MS) for number in range(1, 8)]

    def stuck(number, ended, issued, function):
        info = {
            "groups": groups,
            "collective_state": {"last": [calls[issued - 1]], "unfinished": calls[ended:issued]},
            "stuck": {
                "cause": schema.STUCK_IDLE,
                "time_ns": 10**12,
                "stack": [("t.py", 7, function)],
            },
        }
        return rank_of(number, info, collectives=[(*call, 1000) for call in calls[:ended]])

    job = Job({0: stuck(0, 6, 7, "step"), 1: stuck(1, 5, 6, "load_batch")})
    hang = examine([evidence_of(job)], Stated()).hang
    assert [(cause.kind, list(cause.ranks)) for cause in hang.causes] == [("never_arrived", [1])]
