import json
import math
import random
from pathlib import Path

import pytest
from click.testing import CliRunner
from pytest import approx

from scalability_profiling.outside.publisher.sync import sync_spool
from scalability_report import InputError, Study, compare
from scalability_report.cli import main
from scalability_report.comparison.matching import Pair
from scalability_report.comparison.noise import estimate_noise, t_quantile
from scalability_report.comparison.sides import CATEGORIES, parse_side
from scalability_report.model import Measurement
from tests.support.recording import SPOOL, record_job
from tests.support.studies import make_run, make_study


def point(size, time_s, std_s=0.05, runs=3, parts=None, **fields):
    return {
        **{"strategy": "ddp", "workload": "", "world_size": size, "runs": runs},
        **{"epoch_time_s": time_s, "epoch_time_std_s": std_s if runs > 1 else None},
        "breakdown_s": parts and dict(zip(CATEGORIES, parts, strict=True)),
        **fields,
    }


def save(name, *points):
    Path(name).write_text(json.dumps({"schema_version": 1, "points": points}))
    return name


def compared(a, b, **options):
    return compare(save("a.json", *a), save("b.json", *b), **options)


def command(*arguments):
    return CliRunner().invoke(main, ["compare", *arguments], catch_exceptions=False)


def test_a_slowdown_is_found_at_its_size_and_in_its_category():
    found = compared(
        [point(1, 20, parts=[19, 0, 0, 1, 0]), point(2, 11, parts=[9.5, 0.5, 0.5, 0.5, 0])],
        [point(1, 20.05, parts=[19, 0, 0, 1.05, 0]), point(2, 13.2, parts=[9.5, 0.5, 0.7, 2.5, 0])],
    )
    one, two = found.points
    assert (one.verdict, one.category, one.changed_categories) == ("within_noise", None, ())
    assert (two.verdict, two.category) == ("slower", "data_loading")
    assert two.change_fraction == approx(0.2)
    assert list(two.breakdown_change_s.values()) == approx([0, 0, 0.2, 2, 0])
    assert "+20.0 % time, mostly in data loading" in str(found)
    assert (found.warnings, found.passed) == ([], None)


def test_sizes_that_count_nodes_are_not_called_workers():
    points = [point(8, 10), point(2, 10, strategy="fsdp", size_unit="node")]
    found = compared(points, points)
    heads = [line.split()[0] for line in str(found).splitlines() if "Verdict" in line]
    assert heads == ["Workers", "Nodes"]
    assert [one["size_unit"] for one in found.to_dict()["points"]] == ["rank", "node"]


def test_a_category_that_one_side_lacks_is_not_taken_for_zero():
    (change,) = compared(
        [point(2, 10, parts=[None, None, None, 1, 9])], [point(2, 12, parts=[6, 2, 1, 1, 2])]
    ).points
    assert list(change.breakdown_change_s.values()) == [None, None, None, 0, 2]
    assert change.category == "other"


@pytest.mark.parametrize(
    ("sources", "parts", "changes"),
    [
        (("steps", "collectives"), [6, 2, 1, 1, 0], [None, None, None, 0, 0]),
        (("profile", "profile"), [2, 1, 0, 1, 6], [0, None, None, 0, 0]),
    ],
)
def test_another_way_of_measuring_is_no_change(sources, parts, changes):
    def measured(sources, parts):
        told = dict(zip(CATEGORIES, sources, strict=False))
        return [point(2, 10, parts=parts, gpus=2, breakdown_from=told)]

    found = compared(
        measured(("profile", "collectives"), [2, 1, 2, 1, 4]), measured(sources, parts)
    )
    assert list(found.points[0].breakdown_change_s.values()) == changes
    assert "measured differently" in found.warnings[0]


@pytest.mark.parametrize(("times_s", "passed"), [((40, 56, 84), False), ((29, 56, 84), True)])
def test_erratic_runs_that_are_all_too_slow_fail(times_s, passed):
    a, b = (
        make_study(*(make_run(4, time_s) for time_s in side))
        for side in ((28, 28.2, 27.8), times_s)
    )
    assert compare(a, b, max_slowdown_pct=5).passed is passed


@pytest.mark.parametrize("size", [2, 4, 8])
def test_only_a_size_that_b_lost_fails_the_limit(size):
    a = make_study(make_run(2, 10), make_run(4, 6))
    b = make_study(make_run(2, 10), make_run(size, 6, status="FAILED"))
    found = compare(a, b, max_slowdown_pct=5)
    assert found.passed is (size != 4)
    assert ("no usable run for ddp at 4" in str(found)) is (size == 4)


def test_changes_that_cancel_out_are_shown():
    (change,) = compared(
        [point(2, 10, parts=[8, 2, 0, 0, 0])], [point(2, 10, parts=[5, 5, 0, 0, 0])]
    ).points
    assert change.verdict == "within_noise"
    assert change.changed_categories == ("compute", "communication")


def test_a_breakdown_that_does_not_add_up_is_not_used():
    parts = [8, 2, 0, 0, 0]
    found = compared([point(2, 10, parts=parts)], [point(2, 13, parts=parts)])
    assert (found.points[0].verdict, found.points[0].category) == ("slower", None)
    assert "does not add up" in found.warnings[0]


@pytest.mark.parametrize(
    ("time_s", "std_s", "limit", "status"),
    [(12, 0.05, "10", 1), (12, 0.05, "20%", 0), (8, 0.05, "0", 0), (12, 3, "10", 0)],
)
def test_the_limit_sets_the_exit_status(time_s, std_s, limit, status):
    sides = save("a.json", point(2, 10)), save("b.json", point(2, time_s, std_s))
    done = command(*sides, "--max-slowdown", limit, "--json")
    assert (done.exit_code, json.loads(done.stdout)["passed"]) == (status, not status)
    assert ("more repeats would decide" in done.stderr) == (std_s == 3)
    assert command(*sides).exit_code == 0


@pytest.mark.parametrize("limit", ["nan", "inf", "-1", "five"])
def test_a_limit_that_could_never_fail_is_refused(limit):
    name = save("a.json", point(2, 10))
    assert command(name, name, f"--max-slowdown={limit}").exit_code == 2


def test_single_runs_state_their_assumption():
    found = compared([point(1, 10, runs=1)], [point(1, 10.4, runs=1)])
    assert found.points[0].noise_fraction == approx(math.expm1(1.96 * 0.02 * 2**0.5), rel=1e-3)
    assert found.points[0].verdict == "within_noise"
    assert "assumed to vary by 2 %" in found.warnings[0]


def test_a_noisy_size_does_not_hide_a_quiet_one():
    found = compared([point(1, 20, 6), point(2, 10)], [point(1, 25, 6), point(2, 11)])
    assert [change.verdict for change in found.points] == ["within_noise", "slower"]


@pytest.mark.parametrize(
    ("chance", "degrees", "tabled"), [(0.05, 1, 12.706), (0.05, 4, 2.776), (0.01, 9, 3.250)]
)
def test_quantiles_agree_with_tables(chance, degrees, tabled):
    assert t_quantile(chance, degrees) == approx(tabled, abs=1e-3)


@pytest.mark.parametrize("runs", [1, 2, 3])
def test_many_sizes_raise_no_more_false_alarms(runs):
    draw = random.Random(runs)

    def side():
        rows = []
        for size in range(1, 11):
            times = [draw.gauss(10, 0.2) for _ in range(runs)]
            mean = sum(times) / runs
            std = (sum((t - mean) ** 2 for t in times) / max(runs - 1, 1)) ** 0.5
            rows.append(point(size, mean, std, runs))
        return parse_side({"schema_version": 1, "points": rows}, "").points

    alarms = 0
    for _ in range(300):
        pairs = list(map(Pair, side(), side()))
        alarms += any(
            abs(math.log(pair.b.time_s / pair.a.time_s)) > noise.margin
            for pair, noise in zip(pairs, estimate_noise(pairs), strict=True)
        )
    assert alarms / 300 < 0.08


def test_what_only_one_side_has_is_listed():
    found = compared([point(1, 9), point(8, 2)], [point(1, 9), point(1, 9, strategy="fsdp")])
    assert found.warnings[:2] == [
        "Not compared: ddp at 8: only A has this size.",
        "Not compared: fsdp at 1: only B has this strategy.",
    ]


@pytest.mark.parametrize(
    ("other", "said"),
    [
        ({"gpu": "H100"}, "GPU is A100 in A and H100 in B"),
        ({"batch": 64}, "batch size is 32 in A and 64 in B"),
        ({"dataset": 2000}, "dataset size is 1,000 in A and 2,000 in B"),
        ({"workload": "vit"}, "workload is unnamed in A and vit in B"),
    ],
)
def test_other_work_or_hardware_is_compared_only_on_request(other, said):
    same = {"gpu": "A100", "batch": 32, "dataset": 1000}
    a, b = make_study(make_run(2, 10, **same)), make_study(make_run(2, 5, **{**same, **other}))
    with pytest.raises(InputError, match=said):
        compare(a, b)
    found = compare(a, b, allow_differences=True)
    assert found.points[0].verdict == "faster"
    assert said in found.warnings[0]


def test_workloads_are_paired_by_their_facts_not_their_order_or_wording():
    a = make_study(make_run(2, 10, batch=32), make_run(4, 6, batch=16))  # "global batch 64"
    b = make_study(make_run(2, 30, batch=8), make_run(2, 10, batch=32))
    found = compare(a, b)
    assert [(change.world_size, change.change_s) for change in found.points] == [(2, 0)]
    assert len(found.not_compared) == 2


def test_steps_are_never_compared_with_epochs():
    steps = make_run(2, [], basis="step", settled=Measurement(0.5))
    with pytest.raises(InputError, match="per epoch and B a time per step"):
        compare(make_study(make_run(2, 10)), make_study(steps), allow_differences=True)


def test_lower_throughput_is_slower():
    a, b = (make_study(make_run(2, [1 / rate] * 3, basis="sample")) for rate in (100, 80))
    (change,) = compare(a, b).points
    assert (change.basis, change.change_fraction) == ("sample", approx(0.25))


def test_nothing_comparable_is_never_a_pass():
    sides = save("a.json", point(1, 9)), save("b.json", point(2, 9))
    done = command(*sides, "--max-slowdown", "5", "--json")
    assert (done.exit_code, done.stdout) == (2, "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("%PDF-1.7", "not a report in JSON"),
        ('{"schema_version": 1, "points": [{"stra', "not a report in JSON"),
        ('{"ranks": []}', "not a scalability report"),
        ('{"schema_version": 2, "points": []}', "Upgrade"),
        ('{"schema_version": 1, "points": []}', "no points"),
        ('{"points": [1], "points": [2]}', "points twice"),
        *(
            (json.dumps({"schema_version": 1, "points": [{**point(1, 9), key: value}]}), key)
            for key, values in {
                "epoch_time_s": [0, -1, math.nan, "9", True, None, 10**400],
                "world_size": [0, 1.5, None],
                "breakdown_s": [[1]],
                "strategy": [["ddp"]],
            }.items()
            for value in values
        ),
    ],
)
def test_damaged_and_foreign_files_are_explained(content, message):
    Path("bad.json").write_text(content)
    done = command(save("a.json", point(1, 9)), "bad.json")
    assert done.exit_code == 2
    assert "bad.json" in done.stderr
    assert message in done.stderr


def test_an_experiment_and_its_report_give_the_same_comparison(clock, store):
    for experiment, epoch_s in [("before", 8), ("after", 10)]:
        for size in (1, 2):
            record_job(clock, size, epoch_s / size, experiment=experiment)
    assert not any(outcome.fault for outcome in sync_spool(SPOOL, store))
    Study.from_mlflow("before").report("out", formats=[])
    direct = compare("before", "after")
    assert [change.change_fraction for change in direct.points] == approx([0.25, 0.25])
    assert compare("out", "after").points == direct.points
    Path("out").rename("after")
    assert compare("after/report.json", "experiment:after").points == direct.points
    assert "Did you mean “before”" in command("befor", "after").stderr


def table(text):
    Path("table.csv").write_text(text)
    return Study.from_csv("table.csv")


@pytest.mark.parametrize(("header", "basis"), [("tokens/s", "token"), ("Total TFLOP/s", "flop")])
def test_tokens_and_flops_are_compared_as_themselves(header, basis):
    a, b = (table(f"gpus,{header}\n2,{rate}\n2,{rate + 1}") for rate in (1000, 800))
    (change,) = compare(a, b).points
    assert (change.basis, change.verdict, change.assumed_spread) == (basis, "slower", None)
    assert change.change_fraction == approx(0.25, abs=0.001)


def test_steps_without_an_efficiency_are_compared_by_their_time():
    fields = dict.fromkeys(["epoch_time_std_s", "scaling", "speedup", "efficiency"])
    a, b = ([point(2, None, step_time_s=s, samples_per_s=8 / s, **fields)] for s in (1, 2))
    assert [(one.basis, one.change_s) for one in compared(a, b).points] == [("step", 1)]


def test_layouts_are_matched_and_one_that_no_longer_runs_fails():
    a = table("gpus,tp,tokens/s\n4,1,1000\n4,2,800\n4,4,600")
    b = table("gpus,tp,pp,tokens/s\n4,2,1,400\n4,1,1,1000\n4,4,1,OOM\n4,1,4,600")
    found = compare(a, b, max_slowdown_pct=5, allow_differences=True)
    changes = {one.layout: one.change_fraction for one in found.points}
    assert changes == approx({"DP 4": 0, "DP 2 × TP 2": 1})
    assert {one.layout: one.failed for one in found.not_compared} == {"TP 4": True, "PP 4": False}
    assert "slower for training at 4 (DP 2 × TP 2)" in str(found)


def test_a_released_point_matches_one_that_knows_its_layout_and_model():
    new = point(2, 12, layout={"dp": 2, "zero": 0}, parameters=10**6, precision="bf16")
    found = compared([point(2, 10)], [new])
    assert found.points[0].verdict == "slower"
    assert "A does not state its number of parameters, precision and layout" in found.warnings[0]


@pytest.mark.parametrize(
    ("key", "values", "words"),
    [
        ("parameters", (1000, 2000), "number of parameters is 1,000 in A and 2,000 in B"),
        ("precision", ("bf16", "fp8"), "precision is bf16 in A and fp8 in B"),
        ("sequence_length", (512, 1024), "sequence length is 512 in A and 1,024 in B"),
        ("layout", ({"dp": 2}, {"dp": 1, "tp": 2}), "layout is DP 2 in A and TP 2 in B"),
    ],
)
def test_another_model_or_layout_is_compared_only_on_request(key, values, words):
    a, b = ([point(2, 10, **{key: value})] for value in values)
    with pytest.raises(InputError, match=words):
        compared(a, b)
    assert compared(a, b, allow_differences=True).points[0].differences == (f"the {words}",)
