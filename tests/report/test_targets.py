"""Time to target, wall time, and how sure the advice is. The tables are synthetic."""

import itertools
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pypdf import PdfReader
from pytest import approx

from scalability_profiling.errors import InputError
from scalability_profiling.shared.job.quality import Quality
from scalability_profiling.shared.job.wall import WallTime
from scalability_report import Study
from scalability_report.analysis.targets import parse_target
from scalability_report.report.prose import headlines
from scalability_report.report.timing import target_table
from tests.support.studies import make_run, make_study
from tests.support.training_logs import megatron

EXAMPLES = Path(__file__).parents[2] / "examples"


def table(text, **options):
    Path("t.csv").write_text(text)
    return Study.from_files("t.csv", **options)


def epochs(losses_by_size, seconds):
    rows = (
        f"{size},{epoch},{seconds[size]},{loss},1000\n"
        for size, losses in losses_by_size.items()
        for epoch, loss in enumerate(losses)
    )
    return "gpus,epoch,epoch time (s),val_loss,dataset size\n" + "".join(rows)


def test_time_to_target_decides_and_a_size_that_never_gets_there_is_listed():
    losses = {1: (5, 3, 2), 2: (5, 3, 2), 4: (5, 4, 4, 3.3), 8: (5, 5, 5)}
    text = epochs(losses, {1: 80, 2: 42, 4: 21, 8: 11})
    (by_throughput,) = table(text).advice().itertuples()
    assert (by_throughput.recommended, by_throughput.judged_by) == (8, "throughput")

    study = table(text, target="val_loss <= 3.3")
    points = study.summary()
    assert points.time_to_target_s.tolist()[:3] == [160, 84, 84]
    assert points.efficiency_to_target.tolist()[:3] == approx([1, 160 / 168, 160 / 336])
    assert points.samples_to_target.tolist()[:3] == [2000, 2000, 4000]
    (advice,) = study.advice().itertuples()
    assert (advice.recommended, advice.judged_by, advice.conclusive) == (2, "time_to_target", True)
    written = study.report("out")
    assert "Throughput alone would suggest 8 GPUs." in " ".join(written.verdict.split())
    assert any("never reached the target" in warning for warning in written.warnings)
    assert table(text, target="val_loss<3.3").summary().time_to_target_s.count() == 2


def test_a_headline_gives_the_efficiency_to_the_target_too():
    text = epochs({1: (5, 3), 4: (5, 4, 4, 3)}, {1: 80, 4: 20})
    (headline,) = headlines(table(text, target="val_loss<=3").results).items
    assert "By time to target, the efficiency is 50.0 %." in " ".join(headline.text.split())


def test_a_size_that_never_reached_the_target_is_not_advised():
    text = epochs({4: (3, 2, 1), 8: (3, 2.5, 2), 16: (3, 2.9, 2.8)}, {4: 100, 8: 52, 16: 27})
    study = table(text, target="val_loss<=1", scaling="strong")
    (advice,) = study.advice().itertuples()
    # To hold 70 %, 8 GPUs have 214 s and ran for 156. 16 have 107 s and ran for 81.
    assert (advice.recommended, advice.conclusive) == (4, False)
    written = study.report("out")
    assert "no run of size 8 or 16 reached the target" in " ".join(written.verdict.split())
    warnings = " ".join(written.warnings)
    assert "2 runs never reached the target: the run from row 5 and" in warnings
    assert "not used" not in warnings
    assert any("not used" in one and "val_loss" in one for one in table(text).results.warnings)
    assert table(text, target="val_loss<=0", scaling="strong").advice().conclusive.tolist() == [
        False
    ]


def test_aborted_runs_count_as_misses():
    rows = "8,1000,success\n" * 3 + "16,520,success\n" + "16,5000,aborted\n" * 3 + "32,9,aborted"
    study = table(f"gpus,time_to_target_s,status\n{rows}")
    (advice,) = study.advice().itertuples()
    assert (advice.recommended, advice.conclusive) == (16, False)
    (group,) = target_table(study.results).groups
    assert [row[:2] for row in group.rows] == [("8", "3 of 3"), ("16", "1 of 4"), ("32", "0 of 1")]
    assert "never reached the target" in " ".join(study.report("out").verdict.split())


def test_an_aborted_mlperf_log_counts_as_a_miss():
    for name, status in (("a", "success"), ("b", "aborted")):
        events = [
            ("submission_benchmark", 0, "bert", {}),
            ("target_accuracy", 0, 0.72, {}),
            ("run_start", 1000, None, {}),
            ("eval_accuracy", 2000, 0.75 if status == "success" else 0.5, {}),
            ("run_stop", 3000, None, {"status": status}),
        ]
        records = (
            dict(zip(("key", "time_ms", "value", "metadata"), e, strict=True)) for e in events
        )
        lines = (f":::MLLOG {json.dumps({'namespace': '', **one})}\n" for one in records)
        Path(f"{name}.txt").write_text("".join(lines))
    shown = target_table(Study.from_files(["a.txt", "b.txt"], settings={"gpus": "2"}).results)
    assert shown.groups[0].rows[0][:2] == ("2", "1 of 2")
    assert "until eval_accuracy ≥ 0.72, with evaluation" in shown.caption


@pytest.mark.parametrize(
    ("lost_s", "conclusive"), [(0, True), (5, True), (100, False), (None, False)]
)
def test_a_restart_is_named_and_makes_advice_that_it_could_change_inconclusive(lost_s, conclusive):
    wall = WallTime(10, training=400, validation=500, lost=lost_s)
    study = make_study(
        make_run(1, 100, quality=Quality({}, True, 1000)),
        make_run(2, 50, quality=Quality({}, True, 800), wall=wall, attempts=2),
    )
    (advice,) = study.advice().itertuples()
    assert (advice.recommended, advice.conclusive) == (1, conclusive)
    caption = " ".join(target_table(study.results).caption.split())
    assert ("On 2 workers, the measurements had 1 restart" in caption) == (lost_s != 0)
    # 100 s of training were done again, with as much validation: 1,000 / (2 × 600) is 83 %.
    assert ("and the efficiency 83 %" in caption) == (lost_s == 100)


def test_every_size_that_the_repeats_allow_is_named():
    text = "gpus,epoch time (s)\n1,80\n2,45\n4,27\n4,31\n8,13\n8,17"
    verdict = " ".join(table(text, scaling="strong").report("out").verdict.split())
    assert "ask for 2 GPUs" in verdict
    assert "another choice among the repeats gives 4 or 8." in verdict


@pytest.mark.parametrize("text", ["val_loss", "val_loss=3", "<=3", "a<=x", "a<=1e999", "a<=1.2.3"])
def test_a_malformed_target_is_refused(text):
    with pytest.raises(InputError, match=r"val_loss<=3\.3"):
        parse_target(text)


def test_a_target_that_no_run_has_lists_the_figures():
    Path("job.out").write_text(megatron())
    with pytest.raises(InputError, match=r"“val_loss”.*loss"):
        Study.from_files("job.out", target="val_loss<=1")
    # The loss is 100 / step, and the first ten steps take 1.5 s each.
    assert Study.from_files("job.out", target="loss<=2").summary().time_to_target_s[0] == approx(35)


def test_other_mlflow_runs_are_timed_to_their_target(store):
    from mlflow import MlflowClient

    client = MlflowClient(store)
    experiment = client.create_experiment("x")
    # One run logs as it goes, and evaluates for 5 s after each epoch. The other logs at its end.
    for size, epoch_s, pace_ms in ((1, 60, 65_000), (2, 30, 0)):
        run = client.create_run(experiment).info.run_id
        client.log_param(run, "gpus", size)
        for epoch, accuracy in enumerate((0.5, 0.8, 0.95, 0.9)):
            client.log_metric(run, "epoch_s", epoch_s, 10**12 + epoch * pace_ms, epoch)
            client.log_metric(run, "acc", accuracy, 10**12 + epoch * pace_ms + pace_ms // 13, epoch)
        client.set_terminated(run)
    study = Study.from_mlflow("x", time_metric="epoch_s", size_key="gpus", target="acc>=0.9")
    assert study.summary().time_to_target_s.tolist() == approx([195, 90])


def test_mlperfs_times_to_target_and_start_up(shared_data):
    folder = shared_data / "training-logs" / "mlperf"
    study = Study.from_files(folder / "llama2_70b_lora")
    # MLPerf's own scores leave out each size's fastest and slowest run.
    points = study.summary()
    assert (points.time_to_target_s / 60).tolist() == approx(
        [9.86, 6.15, 3.58, 2.09, 1.86], rel=0.01
    )
    assert points.efficiency_to_target.tolist() == approx([1, 0.8, 0.69, 0.59, 0.33], abs=0.012)
    assert study.advice().recommended.tolist() == [2]

    Study.from_files(folder / "llama31_8b").report("out")
    points = json.loads(Path("out/report.json").read_text())["points"]
    assert [points[i]["wall_s"]["startup"] for i in (0, -1)] == approx([57, 210], rel=0.05)
    for point in points:
        wall = point["wall_s"]
        assert wall["training"] + wall["validation"] == approx(point["time_to_target_s"])
        assert point["goodput"] == approx(wall["training"] / sum(filter(None, wall.values())))

    flux = Study.from_files(shared_data / "gpu-runs" / "mlperf-florida.csv").summary()
    last = flux[flux.workload.str.contains("flux1")].iloc[-1]
    assert (last.efficiency, last.efficiency_to_target) == approx((0.96, 0.45), abs=0.015)


def test_noisy_runs_give_inconclusive_advice_and_the_sizes_to_repeat():
    study = table("gpus,epoch time (s)\n1,3.2\n1,5.8\n2,3.3\n2,4.4", scaling="strong")
    assert study.advice().conclusive.tolist() == [False]
    verdict = " ".join(study.report("out").verdict.split())
    assert (
        "inconclusive: another choice among the repeats gives 2. Runs on idle nodes at" in verdict
    )
    assert "sizes 1 and 2 would settle it" in verdict


def test_advice_that_rests_on_an_assumed_scaling_is_inconclusive():
    text = "gpus,epoch time (s)\n1,10\n2,10.2\n4,10.5"
    assert table(text).advice().conclusive.tolist() == [False]
    assert table(text, scaling="weak").advice().conclusive.tolist() == [True]
    assert table("gpus,epoch time (s)\n1,10\n2,5.2").advice().conclusive.tolist() == [True]


@given(st.lists(st.lists(st.integers(40, 130), min_size=1, max_size=3), min_size=2, max_size=4))
def test_advice_is_conclusive_exactly_if_every_choice_among_the_repeats_agrees(costs):
    def advised(chosen):
        holding = [i for i, cost in enumerate(chosen) if chosen[0] / cost >= 0.7 - 1e-9]
        return 2 ** min(holding, key=lambda i: chosen[i] / 2**i)

    rows = "".join(f"{2**i},{cost / 2**i:.4f}\n" for i, own in enumerate(costs) for cost in own)
    (advice,) = table(f"gpus,epoch time (s)\n{rows}", scaling="strong").advice().itertuples()
    assert advice.conclusive == (len(set(map(advised, itertools.product(*costs)))) == 1)


def test_a_checkpoints_cost_and_a_failure_rate_give_an_interval():
    study = table("gpus,epoch time (s)\n1,10\n2,5")
    written = study.report("out", mtbf_hours=2, checkpoint_s=25)
    (advice,) = json.loads(Path("out/report.json").read_text())["advice"]
    assert advice["checkpoint_interval_s"] == 600  # √(2 × 25 × 7,200)
    assert "8.3" in written.verdict  # 25/600 in saving, and as much in work that is redone.
    assert any("--checkpoint-s" in text for text in study.report("out", mtbf_hours=2).warnings)


def test_a_report_shows_only_what_is_known():
    pages = PdfReader(Study.from_files(EXAMPLES / "virgo.csv").report("out").pdf).pages
    first, *rest = (" ".join(page.extract_text().split()) for page in pages)
    assert len(pages) <= 3
    assert all(words in first for words in ("ask for 32 GPUs", "Figure 1. Speedup", "Largest loss"))
    text = " ".join([first, *rest])
    assert text.lower().count("not measured") == 1
    assert not any(words in text for words in (" – ", "Energy and", "The work at each size"))
