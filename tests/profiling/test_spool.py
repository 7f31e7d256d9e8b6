import json
import os
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from scalability_profiling.errors import DamagedRunError
from scalability_profiling.shared.job.summary import summarise_job
from scalability_profiling.shared.spool import writer
from scalability_profiling.shared.spool.reader import JobReader
from tests.support.recording import SPOOL, as_rank, only_job, only_summary


@pytest.fixture
def file(clock, monkeypatch):
    """Six epochs of 2 s, each with a section of 50 s, flushed in many small records."""
    monkeypatch.setattr(writer, "FLUSH_INTERVAL_S", 1e6)
    with as_rank() as recorder:
        flush = recorder._trial.session.spool.flush
        for _ in recorder.epochs(6):
            for _ in recorder.steps(range(2)):
                clock.sleep(1)
            flush()
            with recorder.section("validation"):
                clock.sleep(50)
            flush()
    return next(SPOOL.glob("*/*.spool"))


def test_no_damage_gives_a_wrong_time(file):
    whole = file.read_bytes()
    header = whole.index(b"\n") + 1

    @given(st.integers(header, len(whole) - 1), st.sampled_from([None, b"7", b"\n", b"\0" * 90]))
    def check(at, garbage):
        file.write_bytes(whole[:at] + (garbage + whole[at + len(garbage) :] if garbage else b""))
        times_s = [period.time_s for period in summarise_job(JobReader(file.parent).read()).periods]
        assert times_s == approx([2] * len(times_s))
        assert garbage is None or len(times_s) >= 2

    check()


def test_a_torn_last_record_loses_only_itself(file):
    file.write_bytes(file.read_bytes()[:-9])
    assert len(only_summary().periods) == 5


def test_a_corrupt_record_is_reported(file):
    lines = file.read_bytes().splitlines(keepends=True)
    lines[6] = lines[6].replace(b"0", b"1")
    file.write_bytes(b"".join(lines))
    assert "rank 0 are damaged" in only_summary().warnings[0]


def test_a_growing_file_reads_as_the_whole_one_does(file):
    whole, reader = file.read_bytes(), JobReader(file.parent)
    for size in [*range(whole.index(b"\n") + 1, len(whole), 97), len(whole)]:
        file.write_bytes(whole[:size])
        job = reader.read()
    assert job.status == "FINISHED"
    assert summarise_job(job) == only_summary()


def test_a_later_format_is_refused_with_the_remedy(file):
    record = json.loads(file.read_bytes().splitlines()[0][9:])
    record["info"]["format_version"] = 99
    body = json.dumps(record).encode()
    file.write_bytes(b"%08x %s\n" % (zlib.crc32(body), body))
    with pytest.raises(DamagedRunError, match=r"format 99.*upgrade"):
        only_job()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_records_wait_while_the_disk_is_full(clock, caplog):
    with as_rank() as recorder, Path("/dev/full").open("wb") as full:
        for epoch in recorder.epochs(4):
            spool = recorder._trial.session.spool
            clock.sleep(1)
            if epoch == 2:
                real = os.dup(spool._descriptor)
                os.dup2(full.fileno(), spool._descriptor)
                spool.flush()
                os.dup2(real, spool._descriptor)
                os.close(real)
    assert "No space left" in caplog.text
    assert len(only_summary().periods) == 4
