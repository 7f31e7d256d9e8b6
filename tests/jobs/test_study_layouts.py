"""Studies with axes, under real launchers."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from scalability_report.cli import main
from tests.support.slurm import require
from tests.support.study import reported, tries, write_layout_probe

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("store")]

EXAMPLE = Path(__file__).parents[2] / "examples" / "gpt-layouts.toml"


def study(*words):
    done = CliRunner().invoke(main, ["study", "--out=out", *words], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def probe(*flags, arguments=("{micro_batch}",)):
    require("mpirun")
    common = ["--experiment=x", "--workers=1", "--launcher=mpirun", "--samples-per-step=16"]
    return study(*common, *flags, "--", "train.py", *arguments)


def test_out_of_memory_is_a_result_and_other_axes_are_never_averaged():
    write_layout_probe()
    flags = ["--axis=micro_batch=4,8", "--axis=mode=a,b", "--skip=micro_batch=8,mode=b"]
    done = probe(*flags, "--repeats=2", arguments=["{micro_batch}", "{mode}"])
    assert "It ran out of memory." in done.stderr
    assert tries() == ["4 a", "4 b", "8 a", "4 a", "4 b"]
    points = [(point["strategy"], point["runs"]) for point in reported()["points"]]
    assert points == [("distributed (mode=a)", 2), ("distributed (mode=b)", 2)]
    assert [one["reason"] for one in reported()["excluded"]] == ["the job ran out of memory"]
    assert [best["failed"] for best in reported()["best_layouts"]] == [1]

    done = probe(*flags, arguments=["{micro_batch}", "{mode}"])
    assert "2 done, 1 out of memory, 0 under way, 0 to launch" in done.stderr
    # After a change, what ran out of memory may fit.
    for folder in Path("out/jobs").glob("*micro_batch-4*"):
        folder.rename(folder.name)
    assert "0 done, 0 under way, 3 to launch" in probe(*flags, "--dry-run").stderr


def test_a_search_keeps_to_its_budget_and_goes_on_with_a_larger_one():
    write_layout_probe()
    axis = "--axis=micro_batch=1,2,4,8,16,32,64,128"
    probe(axis, "--budget=0.375")
    assert len(tries()) == 3
    probe(axis, "--budget=0.625")
    assert len(set(tries())) == len(tries()) == 5
    assert [best["layout"]["micro_batch"] for best in reported()["best_layouts"]] == [4]
    assert any("at most 5 of 8 layouts" in warning for warning in reported()["warnings"])


def test_the_gpt_example_names_the_best_layout_with_its_tokens_and_flops():
    study(str(EXAMPLE), "--workers=1,2", "--max-steps=8")
    hidden, layers, sequence, vocabulary = 128, 4, 64, 1024
    in_products = 12 * layers * hidden**2 + hidden * vocabulary
    flops_per_token = 6 * in_products + 12 * layers * hidden * sequence
    points = [point for point in reported()["points"] if point["strategy"] == "gpt"]
    splits = {tuple(point["layout"][key] for key in ("dp", "tp", "pp", "zero")) for point in points}
    assert splits == {(1, 1, 1, 0), (2, 1, 1, 0), (2, 1, 1, 3), (1, 2, 1, 0), (1, 1, 2, 0)}
    for point in points:
        assert point["tokens_per_s"] == pytest.approx(16 * sequence / point["step_time_s"], rel=0.1)
        assert point["flops_per_s"] / point["tokens_per_s"] == pytest.approx(flops_per_token)
    best = reported()["best_layouts"]
    assert [(one["world_size"], one["tried"], one["failed"]) for one in best] == [
        (1, 1, 0),
        (2, 4, 0),
    ]
    fastest = max((p for p in points if p["world_size"] == 2), key=lambda p: p["tokens_per_s"])
    assert best[1]["layout"] == fastest["layout"]
