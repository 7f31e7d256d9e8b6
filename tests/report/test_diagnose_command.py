"""`scalability diagnose`: its flags, its layout and what it writes."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from scalability_report.cli import main
from tests.support.simulator import Scenario, simulate


@pytest.fixture
def logs():
    Path("logs").mkdir()
    simulate(Scenario(2, 2, 2, fault="slow", rank=5, gaps=0)).write(Path("logs"))


def run(*arguments):
    return CliRunner().invoke(main, ["diagnose", *map(str, arguments)])


def test_the_first_line_names_the_rank_and_the_page_has_its_figures(logs):
    result = run("--log-path", "logs", "--verbose", "--out", "page")
    assert result.exit_code == 0 and result.stdout.startswith("Slow: rank 5,")
    assert Path("page/diagnosis.html").read_text().count("data:image/svg+xml") == 2


@pytest.mark.parametrize(
    ("test", "first"),
    [("hang", "No hang."), ("slow", "Slow: rank 5"), ("parallel", "Layout: TP 2 × PP 2 × DP 2")],
)
def test_each_test_type_answers_its_own_question(logs, test, first):
    assert run("logs", "--test-type", test).stdout.startswith(first)


def test_a_hang_gets_a_wait_graph_and_old_figures_go(logs, shared_data):
    run("logs", "--out", "page")
    result = run(shared_data / "flight-recorder" / "nccl-gil-lock", "--out", "page")
    assert result.stdout.startswith("Hang: ranks 9 and 14 ")
    assert sorted(p.name for p in Path("page").iterdir()) == ["diagnosis.html", "wait_graph.png"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("TP: 2\nPP: 2\nworld_size: 8\n", "utf-8"),
        ("# job\r\ntp: '2'\r\npp: 2.0\r\n", "utf-16"),
        ("model:\n\ttensor_model_parallel_size: 2\n\tpipeline-model-parallel-size: 2", "utf-8-sig"),
    ],
)
def test_a_config_among_the_logs_gives_the_layout(logs, text, encoding):
    Path("logs/config.yaml").write_text(text, encoding)
    found = json.loads(run("logs", "--json").stdout)
    assert (found["layout"], found["layout_inferred"]) == ({"tp": 2, "pp": 2, "dp": 2}, False)
    assert found["groups"]["dp"] == [[0, 2], [1, 3], [4, 6], [5, 7]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("TP: 3\nPP: 2\nworld_size: 8", "does not fit 8 ranks"),
        ("TP: 2\nPP: 2\nworld_size: 4", "the job had at least 8"),
        ("TP: 2\nPP: 2\nDP: 4\nworld_size: 8", "must equal the world size"),
        ("TP: two", "tp is “two”"),
        ("TP: 0", "whole number from 1"),
        ("TP: 2\nTP: 4", "as 2 and as 4"),
        ("TP: [", "cannot be read"),
        pytest.param("%YAML 1.3\n---\na: " + "[" * 2000 + "]" * 2000, "cannot be read", id="deep"),
        ("lr: 0.1", "states no layout"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(logs, text, message):
    Path("layout.yaml").write_text(text)
    result = run("logs", "--config-path", "layout.yaml")
    assert result.exit_code == 2 and message in result.stderr


def test_a_layout_that_the_logs_contradict_is_warned_of(logs):
    assert "look like TP 2 × PP 2 × DP 2" in run("logs", "--tp", 4, "--pp", 2).stderr


def test_a_missing_rank_is_counted(logs):
    Path("logs/rank_7.log").unlink()
    found = json.loads(run("logs", "--json").stdout)
    assert (found["inputs"][0]["missing_ranks"], found["hang"]) == ([7], None)


@pytest.mark.parametrize("arguments", [[], ["."], ["nowhere"], [".", "--run", "x"]])
def test_nothing_to_read_is_a_usage_error(arguments):
    result = run(*arguments)
    assert result.exit_code == 2 and result.stderr.startswith("Error: ")
