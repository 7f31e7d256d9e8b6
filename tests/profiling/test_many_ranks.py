"""What keeps a large job small and quick must not change what is read or found."""

import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pyarrow.parquet as pq
import pytest

from scalability_profiling.shared.attribution import arrays
from scalability_profiling.shared.job import artifacts, data
from scalability_profiling.shared.job.data import EMPTY, Job, Rank, make_table
from scalability_profiling.shared.job.summary import DETAIL_TABLES, summarise_job
from scalability_profiling.shared.job.tables import join, share_rows, share_tables
from scalability_profiling.shared.spool.columns import GrowingTable, as_texts
from tests.support.recording import SPOOL, only_job, record_job


@pytest.fixture
def job(clock):
    """Five ranks with a timed all-reduce in each step, and one send from rank 0 to rank 4."""
    record_job(clock, world_size=5)
    random, ranks = np.random.default_rng(0), {}
    for number, rank in only_job().ranks.items():
        starts = rank.tables["steps"]["start_ns"]
        calls = [
            (0, 0, i + 1, -1, 64, at, random.integers(1e6, 1e9)) for i, at in enumerate(starts)
        ]
        if number in (0, 4):
            calls.append((0, 10 if number else 9, 1, 4 - number, 8, starts[5], 1e7 + 1e8 * number))
        columns = dict(zip(EMPTY["collectives"], zip(*calls, strict=True), strict=True))
        info = {
            **rank.stored,
            "groups": [{"name": "0", "members": "0,1,2,3,4", "size": 5}],
            "collective_totals": [[0, 0, 64, 12, 768, 12, 10**9]],
        }
        tables = {**rank.tables, "collectives": make_table("collectives", columns)}
        ranks[number] = Rank(info, tables)
    return Job(ranks)


def read_back(folder, skip=()):
    return artifacts.read_artifacts(lambda name: (folder / name).read_bytes(), skip)


def tables_of(job):
    return {
        (number, name): dict(table)
        for number, rank in job.ranks.items()
        for name, table in rank.tables.items()
    }


@pytest.mark.parametrize("rows", [1, 20])
def test_calls_are_matched_across_batches(job, monkeypatch, rows):
    whole = summarise_job(job)
    assert whole.lateness and whole.times_in(whole.periods[1]).waiting_s.any()
    monkeypatch.setattr(data, "BATCH_ROWS", rows)
    np.testing.assert_equal(asdict(summarise_job(job)), asdict(whole))


def test_a_rank_may_span_row_groups(job, monkeypatch, tmp_path):
    write = pq.ParquetWriter.write_table
    monkeypatch.setattr(pq.ParquetWriter, "write_table", lambda w, table, **_: write(w, table, 5))
    artifacts.write_artifacts(job, tmp_path)
    assert pq.ParquetFile(tmp_path / "steps.parquet").num_row_groups == 12
    np.testing.assert_equal(tables_of(read_back(tmp_path)), tables_of(job))


def test_ranks_share_the_columns_that_are_equal(job, tmp_path):
    artifacts.write_artifacts(job, tmp_path)
    for copy in (job, read_back(tmp_path)):
        assert copy.ranks[0].tables["steps"]["epoch"] is copy.ranks[4].tables["steps"]["epoch"]


def test_a_brief_summary_has_the_same_times_and_warnings(job, tmp_path):
    artifacts.write_artifacts(job, tmp_path)
    whole, brief = summarise_job(job), summarise_job(read_back(tmp_path, DETAIL_TABLES), brief=True)
    for name in ("facts", "periods", "profile", "warnings", "collectives_reason"):
        assert getattr(brief, name) == getattr(whole, name)


def test_many_records_keep_their_order_and_what_was_not_measured():
    table, values = GrowingTable("metrics"), [None if i % 7 else i / 2 for i in range(300)]
    for step, value in enumerate(values):
        table.add(as_texts({"name": ["a"], "step": [step], "time_ns": [2**62], "value": [value]}))
    columns = {"name": ["a"] * 300, "step": range(300), "time_ns": [2**62] * 300, "value": values}
    np.testing.assert_equal(table.whole(), make_table("metrics", columns))


def test_files_read_in_parallel_give_the_same_job(job):
    script = """
import sys
import numpy as np
from pathlib import Path
from scalability_profiling.shared.spool import reader

(folder,) = reader.find_jobs(Path(sys.argv[1]))
one_by_one = reader.JobReader(folder).read()
reader._FILES_PER_TASK, reader.forkable_cores = 2, lambda: 2
for number, rank in reader.JobReader(folder).read().ranks.items():
    known = one_by_one.ranks[number]
    assert rank.stored == known.stored
    for name, table in rank.tables.items():
        np.testing.assert_equal(dict(table), dict(known.tables[name]))
"""
    # In a process of its own, since a fork is unsafe beside other threads.
    subprocess.run([sys.executable, "-c", script, SPOOL], check=True)


@pytest.mark.parametrize("seed", range(30))
def test_tables_that_share_their_rows_give_back_every_value(seed):
    random = np.random.default_rng(seed)
    counts = random.integers(0, 5, 6) if seed % 2 else np.full(6, 4)
    common = random.integers(-(2**62), 2**62, 4)
    tables = [
        {
            "same": common[:count],
            "near": common[:count] + random.integers(-(2**30), 2**30, count),
            "far": random.integers(-(2**63), 2**63 - 1, count),
            "constant": np.full(count, np.nan),
            "whole": random.choice([0.0, 80, np.nan, np.inf], count),
            "fine": random.choice([0.1, 2.0**24 + 1, 1e300], count),
            "text": random.choice(np.array(["a", "b"], dtype=object), count),
        }
        for count in counts
    ]
    whole = {column: np.concatenate([table[column] for table in tables]) for column in tables[0]}
    for shared in (share_tables(tables), share_rows(whole, counts.tolist())):
        for chosen in ([0], [3], [5], range(6), [1, 2, 4, 5, 0]):
            joined = join([shared[index] for index in chosen], whole)
            for column, values in joined.items():
                given = np.concatenate([tables[index][column] for index in chosen])
                np.testing.assert_array_equal(values, given, strict=True)
                np.testing.assert_array_equal(shared[3][column], tables[3][column], strict=True)


def test_each_gpu_keeps_its_own_readings_when_many_are_averaged_at_once(job):
    """Each GPU has another power, and samples for another part of the job."""
    ranks = {}
    for number, rank in job.ranks.items():
        times_s = np.arange(-number, 43 - 5 * number)
        columns = dict.fromkeys(EMPTY["gpu_samples"], np.full(len(times_s), np.nan))
        columns |= {"uuid": [f"GPU-{number}"] * len(times_s), "time_ns": times_s * 10**9}
        columns["power_w"] = np.full(len(times_s), 100.0 * (number + 1))
        tables = {**rank.tables, "gpu_samples": make_table("gpu_samples", columns)}
        ranks[number] = Rank({**rank.stored, "gpus": [{"uuid": f"GPU-{number}"}]}, tables)
    first, *_, last = summarise_job(Job(ranks)).periods
    assert first.readings["power_w"] == pytest.approx(1500)
    assert first.readings["coverage"] == pytest.approx(1)
    assert last.readings["measured_gpus"] == 4
    assert last.readings["power_w"] == pytest.approx(5 * 250)


def test_a_wait_for_a_batch_that_needs_more_than_32_bits_is_kept_whole(job, monkeypatch):
    monkeypatch.setattr(arrays, "_BLOCK_CELLS", 1)
    ranks = {}
    for number, rank in job.ranks.items():
        fetch_ns = np.full(12, 10**9 * number)
        steps = {**rank.tables["steps"], "fetch_ns": fetch_ns}
        ranks[number] = Rank(rank.stored, {**rank.tables, "steps": steps})
    assert summarise_job(Job(ranks)).periods[1].fetch_s == pytest.approx(4 * 2)
