from pathlib import Path

import pytest
from pytest import approx

from scalability_profiling.shared.bandwidth import bandwidths_gb_s, operation_of
from scalability_report import InputError
from scalability_report.sources.nccl_tests import read_nccl_tests

NEW_LAYOUT = """# Collective test starting: all_gather_perf
#  Rank  0 Group  0 Pid 1 on a device  0 [0000:1b:00] Synthetic
#  Rank  1 Group  0 Pid 2 on a device  1 [0000:43:00] Synthetic
#       size         count      type   redop    root     time   algbw   busbw #wrong     time
a:1:1 [0] NCCL INFO comm 0x1 rank 0 nranks 2
     1000000        125000     float    none      -1    10.00  100.00   50.00      0    11.0
# Collective test concluded: all_gather_perf
"""


def test_our_formulas_and_reader_reproduce_every_real_row(shared_data):
    checked = 0
    for path in (shared_data / "nccl-tests").iterdir():
        (ceiling,) = read_nccl_tests(path)
        assert (ceiling.operation, ceiling.group_size) == (operation_of(path.name), 8)
        for cells in map(str.split, path.read_text().splitlines()):
            if len(cells) > 10 and cells[0].isdecimal() and int(cells[0]):
                size, (time_us, *printed) = int(cells[0]), map(float, cells[-8:-5])
                ours = bandwidths_gb_s(ceiling.operation, size, time_us / 1e6, 8)
                assert ours == approx(printed, abs=0.011, rel=0.002)
                assert dict(ceiling.points)[size] == approx(ours[1])
                checked += 1
    assert checked > 150


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_new_layout_with_several_tests_in_a_file(encoding):
    second = NEW_LAYOUT.replace("all_gather", "all_reduce").replace(" 50.00", "100.00")
    Path("out.txt").write_text(NEW_LAYOUT + second, encoding, newline="\r\n")
    found = [(c.operation, c.points) for c in read_nccl_tests(Path("out.txt"))]
    assert found == [("all_gather", ((10**6, 50),)), ("all_reduce", ((10**6, 100),))]


def test_another_file_is_refused():
    with pytest.raises(InputError, match="no result of nccl-tests"):
        read_nccl_tests(Path(__file__).with_name("test_tables.py"))


@pytest.mark.parametrize(
    ("name", "copies", "operations"),
    [
        ("all_gather.log", 1, ["all_gather"]),
        ("reduce.log", 1, ["reduce.log"]),
        ("gathered.log", 1, ["gathered.log"]),
        ("all_gather.log", 2, ["all_gather.log, test 1", "all_gather.log, test 2"]),
    ],
)
def test_a_file_name_labels_only_a_single_test_that_fits_it(name, copies, operations):
    Path(name).write_text("".join(NEW_LAYOUT.splitlines(keepends=True)[1:-1]) * copies)
    assert [ceiling.operation for ceiling in read_nccl_tests(Path(name))] == operations


def test_a_split_run_has_the_size_of_one_group():
    more = "#  Rank  2 Group  1 Pid 3\n#  Rank  3 Group  1 Pid 4\n#       size"
    Path("out.txt").write_text(NEW_LAYOUT.replace("#       size", more))
    assert read_nccl_tests(Path("out.txt"))[0].group_size == 2


@pytest.mark.parametrize("lists_hosts", [True, False])
def test_rows_that_debug_output_has_cut_apart_are_joined(shared_data, tmp_path, lists_hosts):
    text = (shared_data.parent / "cases" / "tables" / "nccl-tests-spliced.txt").read_text()
    path = tmp_path / "out.txt"
    path.write_text(text if lists_hosts else text.replace(" on ", " "))
    (ceiling,) = read_nccl_tests(path)
    assert [rate for _, rate in ceiling.points] == pytest.approx([26.21, 41.94, 65.54], abs=0.005)
