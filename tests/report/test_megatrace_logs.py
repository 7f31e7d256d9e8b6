"""Megatrace's logs."""

import gzip
import random

import pytest

from scalability_profiling.errors import InputError
from scalability_profiling.shared.schema import OPERATIONS
from scalability_report import files, shapes
from scalability_report.diagnosis.readers import read_evidence
from tests.support.log_lines import EPOCH_NS, column
from tests.support.log_lines import megatrace_line as line
from tests.support.log_lines import megatrace_run as run

NAMES = {
    "AllReduce": "all_reduce",
    "ReduceScatter": "reduce_scatter",
    "Send": "send",
    "X": "unknown",
}
HASH = "-5956285979098587305"


@pytest.fixture
def read(tmp_path):
    def read(*texts):
        for index, text in enumerate(texts):
            (tmp_path / f"rank_{index}.log").write_text(text)
        return read_evidence([tmp_path])[0]

    return read


@pytest.mark.parametrize("seed", range(8))
def test_it_agrees_with_a_line_by_line_reading(read, seed, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(shapes, "_MAX_SHAPES", 300)
    rng = random.Random(seed)
    counts, lines = {}, []
    for index in range(1500):
        rank, address = rng.choice([0, 7, 1023, 40_000]), rng.choice([0xA, 0x7F10C0, 2**63 + 5])
        counts[rank, address] = count = counts.get((rank, address), 0) + rng.choice([1, 1, 9000])
        size, name = rng.randrange(10 ** rng.randint(1, 18)), rng.choice(list(NAMES))
        lines.append(line(rank, count, index * 999_983, name=name, size=size, address=address))
    expected = [
        (
            int(w[4][:-1]),
            w[10],
            int(w[12]),
            NAMES[w[6]],
            int(w[8]),
            int(w[2][1:-1].replace(".", "")),
        )
        for w in map(str.split, lines)
    ]
    if seed % 2:
        lines += rng.sample([text for text in lines if "Send" not in text], 200)
        rng.shuffle(lines)
    evidence = read("".join(lines))
    table = evidence.operations
    streams = [evidence.streams[index] for index in table.stream]
    columns = (table.sequence, [OPERATIONS[i] for i in table.operation], table.size, table.time_ns)
    found = [(s.rank, s.label, *rest) for s, *rest in zip(streams, *columns, strict=True)]
    assert found == sorted(expected, key=lambda row: row[0])
    assert not evidence.warnings and not evidence.skipped_lines


def test_the_build_with_brackets_gives_hosts_too(read):
    evidence = read(
        "[job] [0] [10.0.0.1] [gpu-7] [save_count 1] [1700000000.25] [Rank 3] [PCI 0000:1B:00.0] "
        "[Func ncclAllGather] [Data 64] [stream (nil)] [opCount 1] [groupHash 0x00ab00ab00ab00ab]\n"
    )
    assert evidence.ranks[3].host == "gpu-7"
    assert evidence.streams[0].key == "0x00ab00ab00ab00ab"
    assert column(evidence, "time_ns", 3) == [EPOCH_NS + 250_000_000]
    assert OPERATIONS[evidence.operations.operation[0]] == "all_gather"


def test_a_hash_cut_differently_is_one_key(read):
    cuts = [HASH[:-3], HASH[:5], "-", ""]
    evidence = read(
        run(0, hash=HASH), "".join(line(1, i, i, hash=cut) for i, cut in enumerate(cuts))
    )
    assert [(s.rank, s.key) for s in evidence.streams] == [(0, HASH), (1, HASH)]


@pytest.mark.parametrize(("text", "keys"), [("0", [HASH, None]), (HASH[:4], [None, None])])
def test_a_key_is_on_all_members_or_on_none(read, text, keys):
    assert [s.key for s in read(run(0, hash=HASH), run(1, hash=text)).streams] == keys


def test_small_hashes_are_not_taken_for_cut_ones(read):
    evidence = read(run(0, hash=1), run(1, hash=12), run(2, hash=12, size=4096))
    assert [stream.key for stream in evidence.streams] == ["1", "12", "12"]


def test_a_communicator_on_two_cuda_streams_is_one_stream(read):
    evidence = read("".join(line(0, i, i, address=16 + i % 2, hash=HASH) for i in range(6)))
    assert [stream.key for stream in evidence.streams] == [HASH]


def test_a_hash_of_two_communicators_is_no_key(read):
    lines = [line(0, i % 5, i, address=16 + i // 5, hash=HASH) for i in range(10)]
    assert [stream.key for stream in read("".join(lines)).streams] == [None, None]


def test_counts_per_cuda_stream_become_counts_per_communicator(read):
    def calls(rank, hashes):
        name = "ncclAllReduce"
        return "".join(line(rank, i + 1, i, name=name, hash=h * 12) for i, h in enumerate(hashes))

    evidence = read(calls(0, "1212"), calls(1, "11"))
    assert (column(evidence, "sequence", 0), column(evidence, "sequence", 1)) == (
        [1, 1, 2, 2],
        [1, 2],
    )


def test_torn_and_unreadable_lines_are_counted(read):
    evidence = read(run(0)[:-2], run(1) + "[save_count 1] [17000\n" + line(1, 30, 0, size="1a"))
    assert column(evidence, "sequence", 0) == list(range(29))
    assert (len(column(evidence, "sequence", 1)), evidence.skipped_lines) == (30, 3)


def test_a_copy_counts_once_and_grouped_sends_twice(read, tmp_path):
    text = run(0, 5) + line(0, 5, 10**9, name="Send") * 2
    (tmp_path / "rank_0.log.gz").write_bytes(gzip.compress(text.encode()))
    evidence = read(text)
    assert column(evidence, "sequence", 0) == [0, 1, 2, 3, 4, 5, 5]
    assert "counted once" in evidence.warnings[0]


def test_a_rotated_log_is_one_run(read):
    evidence = read(line(0, 30, 9 * 10**9, save=2), run(0))
    assert column(evidence, "sequence", 0) == list(range(31)) and not evidence.warnings


def test_a_clock_set_back_keeps_the_order_of_the_file(read):
    evidence = read("".join(line(0, i, (i - 5 * (i > 9)) * 10**9 + i) for i in range(20)))
    assert column(evidence, "sequence", 0) == list(range(20)) and not evidence.warnings


@pytest.mark.parametrize("address", [0xA0, 0xB0])
@pytest.mark.parametrize("apart", [False, True])
def test_only_the_latest_run_is_read(read, address, apart):
    runs = [run(0), run(0, 20, start_s=30, address=address)]
    evidence = read(run(1), *(runs if apart else ["".join(runs)]))
    assert list(evidence.ranks) == [0] and column(evidence, "sequence", 0) == list(range(20))
    assert "latest" in evidence.warnings[0] and "1 rank (1)" in evidence.warnings[1]


def test_a_left_over_file_is_told_from_a_clock_offset(read):
    evidence = read(run(0, start_s=9000), run(1, start_s=5400), run(2, 900))
    assert list(evidence.ranks) == [0, 1] and len(evidence.warnings) == 2


def test_two_jobs_at_one_time_are_refused(read):
    with pytest.raises(InputError, match=r"rank_0.log and .*rank_1.log .* two jobs"):
        read(run(0), run(0, address=0xB0))
