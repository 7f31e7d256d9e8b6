"""Finding logs, in whatever form they were saved."""

import gzip
import os
import random

import pytest

from scalability_profiling.errors import InputError
from scalability_report import files
from scalability_report.diagnosis.evidence import MEGATRACE, NCCL_LOG, WATCHDOG
from scalability_report.diagnosis.readers import read_evidence, scanning
from tests.support.log_lines import column, megatrace_run, nccl_run

TIMEOUT = (
    "[rank1]:[E ProcessGroupNCCL.cpp:616] [Rank 1] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=5, OpType=ALLREDUCE, NumelIn=8, NumelOut=8, Timeout(ms)=600000) ran for "
    "600010 milliseconds before timing out.\n"
)


def each_line(form):
    return lambda text: "".join(form.format(line) for line in text.splitlines()).encode()


FORMS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip members": lambda t: gzip.compress(t[:99].encode()) + gzip.compress(t[99:].encode()),
    "padded gzip": lambda text: gzip.compress(text.encode()) + bytes(600),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without bom": lambda text: text.encode("utf-16-be"),
    "no last line feed": lambda text: text.rstrip().encode(),
    "hole": lambda text: bytes(100_000) + text.encode() + bytes(50),
    "web page": lambda text: text.replace(" ", "\xa0").encode(),
    "crlf": each_line("{}\r\n"),
    "cr": each_line("{}\r"),
    "colour": each_line("\x1b[1;36m(Worker pid=3)\x1b[0m {}\x1b[0m\n"),
    "srun": each_line(" 0: [default0]:{}\n"),
    "progress bars": each_line(" 50%|█████| 1/2\r{}\nloss 0.3\n\n"),
    "spliced": each_line("{} "),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_file_changes_nothing(tmp_path, form):
    text = "".join(nccl_run(rank) + megatrace_run(rank, 12) for rank in range(4))
    (tmp_path / "output.bin").write_bytes(FORMS[form](text))
    megatrace, nccl = read_evidence([tmp_path])
    for rank in range(4):
        assert column(megatrace, "sequence", rank) == list(range(12))
        assert column(nccl, "size", rank) == [1, 2, 3, 4, 5]
    assert not (megatrace.warnings or nccl.warnings or megatrace.skipped_lines + nccl.skipped_lines)


def test_one_output_can_hold_every_text_format(tmp_path):
    (tmp_path / "slurm.out").write_text(nccl_run(0) + megatrace_run(0) + TIMEOUT)
    assert {e.format for e in read_evidence([tmp_path])} == {MEGATRACE, NCCL_LOG, WATCHDOG}


def test_foreign_files_links_and_pipes_are_passed_over(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "a").write_text(megatrace_run(0))
    (tmp_path / "logs" / "loop").symlink_to(tmp_path)
    (tmp_path / "config.yaml").write_text("TP: 2\n")
    (tmp_path / "model.pt").write_bytes(b"PK\3\4" + random.Random(0).randbytes(200_000))
    (tmp_path / "empty").touch()
    os.mkfifo(tmp_path / "pipe")
    told = []
    (evidence,) = read_evidence([tmp_path, tmp_path / "logs" / "a"], lambda *x: told.append(x))
    assert (len(evidence.operations), evidence.files, evidence.warnings) == (30, 1, ())
    assert told[-1] == (4, 4)


def test_a_damaged_file_is_named_and_the_rest_is_read(tmp_path):
    packed = gzip.compress(megatrace_run(1, 3000).encode())
    (tmp_path / "a.log").write_text(megatrace_run(0, 3000))
    (tmp_path / "cut.gz").write_bytes(packed[: len(packed) // 2])
    (tmp_path / "bad.gz").write_bytes(b"\x1f\x8b" + b"rubbish" * 9)
    (evidence,) = read_evidence([tmp_path])
    salvaged = column(evidence, "sequence", 1)
    assert len(salvaged) > 1000 and salvaged == list(range(len(salvaged)))
    assert "bad.gz" in evidence.warnings[0] and "cut.gz" in evidence.warnings[1]


def test_a_blank_file_among_the_ranks_is_named(tmp_path):
    (tmp_path / "rank_0.log").write_text(megatrace_run(0))
    (tmp_path / "rank_1.log").touch()
    (tmp_path / "fault_injection.log").write_text("slowed a device\n")
    ((warning,),) = [evidence.warnings for evidence in read_evidence([tmp_path])]
    assert "rank_1.log" in warning and "fault" not in warning


def test_nothing_usable_says_how_to_get_something(tmp_path):
    (tmp_path / "logs.zst").write_bytes(b"\x28\xb5\x2f\xfd....")
    with pytest.raises(InputError, match=r"(?s)logs.zst.*unpack.*INIT,COLL.*Megatrace.*Flight"):
        read_evidence([tmp_path])
    with pytest.raises(InputError, match="does not exist"):
        read_evidence([tmp_path / "nowhere"])


def test_a_log_without_calls_is_an_error_only_when_it_is_all_there_is(tmp_path):
    (tmp_path / "out").write_text(nccl_run(0, calls=0))
    with pytest.raises(InputError, match=r"shows no calls\. Set NCCL_DEBUG_SUBSYS=INIT,COLL"):
        read_evidence([tmp_path])
    (tmp_path / "err").write_text(TIMEOUT)
    (evidence,) = read_evidence([tmp_path])
    assert "shows no calls" in evidence.warnings[-1]


def test_limits_stop_bombs_endless_lines_and_too_many_calls(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "RATIO_FROM_BYTES", 2**20)
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(b"a" * 2**23))
    (tmp_path / "long.log").write_text("x" * 3_000_000 + "\n" + megatrace_run(0))
    (evidence,) = read_evidence([tmp_path])
    assert len(evidence.operations) == 30 and "500 times its size" in evidence.warnings[0]
    monkeypatch.setattr(scanning, "MAX_CALLS", 10)
    with pytest.raises(InputError, match="limit of 10 calls"):
        read_evidence([tmp_path / "long.log"])


@pytest.mark.parametrize("seed", range(60))
def test_random_damage_never_crashes_a_reader(tmp_path, seed):
    rng = random.Random(seed)
    stamp = "[2025-03-01 10:00:00.5] "
    text = "".join(nccl_run(r, prefix=stamp) + megatrace_run(r, 9, hash=-5) for r in range(4))
    data = bytearray(text.encode())
    for _ in range(rng.choice([3, 30, 200])):
        at, source = rng.randrange(len(data)), rng.randrange(len(data))
        data[at : at + rng.choice([0, 1, 30])] = rng.choice(
            [b"", b"\xff", b"a", b"9" * 25, b"\n", b"-", data[source : source + 200]]
        )
    (tmp_path / "out").write_bytes(data)
    try:
        found = read_evidence([tmp_path])
    except InputError:
        return
    for evidence in found:
        ranks = evidence.rank_of_row.tolist()
        assert ranks == sorted(ranks) and set(ranks) <= set(evidence.ranks)
