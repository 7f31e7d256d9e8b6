import math
import random
from dataclasses import replace

import pytest
from pytest import approx

from scalability_profiling.shared.job.facts import JobFacts
from scalability_profiling.shared.layout import Layout
from scalability_report import InputError
from scalability_report.analysis.forecast import forecast_series
from scalability_report.model import Measurement
from tests.support.studies import make_run, make_study


def study_of(time_at, sizes=(1, 2, 4, 8, 16), **options):
    return make_study(*(make_run(size, time_at(size)) for size in sizes), **options)


def only(frame):
    (row,) = frame.to_dict("records")
    return row


@pytest.mark.parametrize(
    ("time_at", "scaling", "tolerance"),
    [
        (lambda p: 100 / p, "strong", 1e-9),
        (lambda p: 2 + 100 / p, "strong", 0.02),
        (lambda p: 50 + 10 / p, "strong", 0.02),
        (lambda p: 100 / p**0.8, "strong", 0.03),
        (lambda p: 10, "weak", 1e-9),
        (lambda p: 10 + math.log2(p), "weak", 0.03),
    ],
)
def test_a_smooth_curve_is_continued_by_one_doubling(time_at, scaling, tolerance):
    row = only(study_of(time_at, scaling=scaling).forecast())
    assert (row["world_size"], row["forecast"]) == (32, True)
    assert row["epoch_time_s"] == approx(time_at(32), rel=tolerance)
    assert 0.8 * row["epoch_time_s"] < row["low_s"] < time_at(32) < row["high_s"]
    assert row["high_s"] < 1.2 * row["epoch_time_s"]
    assert row["backtest_error"] < 0.06


def test_a_curve_that_has_turned_keeps_rising():
    def time_at(size):
        return 100 / size + 0.5 * size

    with pytest.warns(UserWarning, match="back-test missed"):
        row = only(study_of(time_at, (2, 4, 8, 16, 32)).forecast())
    assert row["epoch_time_s"] > 1.3 * time_at(32)
    assert row["low_s"] < time_at(64) < row["high_s"]


def test_a_jump_is_not_taken_for_a_trend():
    row = only(study_of(lambda p: 10 if p < 8 else 13, scaling="weak").forecast())
    assert row["epoch_time_s"] == approx(13, rel=0.03)


def test_a_superlinear_gain_is_not_extrapolated():
    assert only(study_of(lambda p: 100 / p**1.1).forecast())["epoch_time_s"] == approx(
        100 / 16**1.1 / 2, rel=0.03
    )


def test_a_size_between_two_measured_ones_is_interpolated():
    row = only(study_of(lambda p: 2 + 100 / p).forecast(12))
    assert row["interpolated"]
    assert row["epoch_time_s"] == approx(2 + 100 / 12, rel=0.01)


def test_steps_and_throughputs_are_forecast_in_their_own_unit():
    def run(size, time_s, basis):
        plain = make_run(size, 1, basis, batch=8, basis=basis)
        return replace(plain, epochs=(), settled=Measurement(time_s))

    steps = only(make_study(*(run(p, 0.5, "step") for p in (1, 2, 4))).forecast())
    assert (steps["step_time_s"], steps["speedup"]) == approx((0.5, 8))
    assert math.isnan(steps["epoch_time_s"])
    rate = only(make_study(*(run(p, 0.01 / p, "sample") for p in (1, 2, 4))).forecast())
    assert rate["samples_per_s"] == approx(800)


@pytest.mark.parametrize(
    ("sizes", "wanted", "reason", "given"),
    [
        ([4], 8, "one size", 0),
        ([4, 8], 16, "only two sizes", 1),
        ([4, 8, 16], 8, "was measured", 0),
        ([4, 8, 16], 2, "below the smallest", 0),
        ([4, 8, 16], 128, "far beyond", 1),
        ([4, 8, 16], 1024, "over 32 times", 0),
    ],
)
def test_a_doubtful_forecast_warns_or_is_refused(sizes, wanted, reason, given):
    with pytest.warns(UserWarning, match=reason):
        assert len(study_of(lambda p: 1 + 64 / p, sizes).forecast(wanted)) == given


def test_work_that_follows_no_rule_has_no_forecast():
    study = make_study(*(make_run(p, 10, dataset=n) for p, n in [(1, 100), (2, 150), (4, 390)]))
    with pytest.warns(UserWarning, match="follows no rule"):
        assert study.forecast(8).empty


@pytest.mark.parametrize("sizes", ["8,x", [0], [8.5], "1e3", -4])
def test_sizes_are_checked(sizes):
    with pytest.raises(InputError, match="numbers of workers"):
        study_of(lambda p: 1).forecast(sizes)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(40))
def test_any_series_gives_ordered_positive_times_in_any_unit(seed):
    chance = random.Random(seed)
    sizes = sorted(chance.sample(range(1, chance.choice([12, 5000])), chance.randint(2, 10)))
    times_s = {size: chance.lognormvariate(0, chance.choice([0.05, 3])) for size in sizes}
    wanted = [sizes[0] + 1, sizes[-1] + 1, 2 * sizes[-1], 32 * sizes[-1]]
    frame = study_of(times_s.get, sizes).forecast(wanted)
    for row in frame.itertuples():
        assert 0 < row.low_s < row.epoch_time_s < row.high_s < math.inf
    scaled = study_of(lambda size: 60 * times_s[size], sizes).forecast(wanted)
    assert scaled["high_s"].tolist() == approx((60 * frame["high_s"]).tolist(), rel=1e-6)


def test_repeats_that_disagree_widen_the_interval():
    def reach(spread):
        runs = [make_run(p, (1 + 64 / p) * f) for p in (2, 4, 8) for f in (1 - spread, 1 + spread)]
        row = only(make_study(*runs).forecast())
        return row["high_s"] / row["epoch_time_s"]

    assert reach(0.1) > 1.1 * reach(0)


def laid_out(size, time_s, *, pp=1, tp=1, global_batch=256, per_node=8, **facts):
    """A run timed by the step, with micro-batches of one sample."""
    dp = size // (pp * tp)
    layout = Layout(dp=dp, pp=pp, tp=tp, micro_batch=1, accumulation=global_batch // dp)
    known = {"nodes": -(-size // per_node), "gpus": size, "layout": layout, **facts}
    run = make_run(size, 1, basis="step", facts=JobFacts(global_batch_size=global_batch, **known))
    return replace(run, epochs=(), settled=Measurement(time_s))


def forecast_of(runs, size):
    (series,) = make_study(*runs)._results.series
    (forecast,), warnings = forecast_series(series, [size])
    return forecast, " ".join(warnings)


def pipelined_step_s(size, pp=4):
    """A step of 256 samples takes a slot for each micro-batch and each further stage."""
    return 0.1 * (256 / (size / pp) + pp - 1) + 0.2


def steady_runs(sizes, **options):
    return [laid_out(size, 64 / size, **options) for size in sizes]


def reach(forecast):
    return forecast.high_s / forecast.time_s


def test_a_pipelines_bubble_is_foreseen_from_two_sizes():
    runs = [laid_out(size, pipelined_step_s(size), pp=4) for size in (32, 64)]
    forecast, _ = forecast_of(runs, 128)
    assert forecast.method == "step_model"
    assert forecast.time_s == approx(1.3, rel=0.03)
    assert forecast.low_s < 1.3 < forecast.high_s


def test_an_overhead_grows_faster_where_the_replicas_share_a_batch():
    costs = {16: 1.1, 32: 1.2}
    shared = [laid_out(size, cost * 16 / size) for size, cost in costs.items()]
    own = [laid_out(size, cost, global_batch=16 * size) for size, cost in costs.items()]
    assert forecast_of(shared, 64)[0].efficiency < 0.95 * forecast_of(own, 64)[0].efficiency


def test_leaving_the_node_explains_a_rise_that_will_not_recur():
    def efficiency(per_node):
        times_s = {8: 1.0, 16: 1.15}
        runs = [laid_out(p, t, global_batch=p, per_node=per_node) for p, t in times_s.items()]
        return forecast_of(runs, 32)[0].efficiency

    assert efficiency(per_node=8) > 1.02 * efficiency(per_node=4)


@pytest.mark.parametrize(
    "runs",
    [
        pytest.param(steady_runs([8, 16], layout=None), id="no layout"),
        pytest.param(steady_runs([8, 16], gpus=0), id="no GPUs"),
        pytest.param([laid_out(8, 8), laid_out(16, 4, tp=2)], id="the layout changes"),
    ],
)
def test_curves_stand_in_where_the_step_is_not_known(runs):
    forecast, _ = forecast_of(runs, 32)
    assert (forecast.method, forecast.time_s) == ("curves", approx(2))


@pytest.mark.parametrize("known", [{}, {"layout": None}])
@pytest.mark.parametrize("slow", [8, 16, 32])
def test_a_lone_slow_run_is_left_out_and_named(slow, known):
    def run(size, factor=1):
        return laid_out(size, factor * pipelined_step_s(size), pp=4, **known)

    sizes = (8, 16, 32, 64)
    forecast, warnings = forecast_of([run(p, 20 if p == slow else 1) for p in sizes], 128)
    clean, _ = forecast_of([run(size) for size in sizes if size != slow], 128)
    assert (forecast.time_s, forecast.high_s) == approx((clean.time_s, clean.high_s))
    assert forecast.discounted_sizes == (slow,)
    assert f"leaves out the time on {slow} GPUs" in warnings


def test_a_lone_slow_run_is_not_interpolated_from():
    runs = [*steady_runs([8, 32]), laid_out(16, 80)]
    forecast, _ = forecast_of(runs, 24)
    assert (forecast.time_s, forecast.discounted_sizes) == (approx(64 / 24), (16,))


@pytest.mark.parametrize("sizes", [[16], [8, 16]])
def test_a_slow_last_run_may_be_a_limit_or_bad_luck(sizes):
    forecast, warnings = forecast_of([*steady_runs(sizes), laid_out(32, 20)], 64)
    assert forecast.method == "curves"
    assert forecast.time_s >= 9
    assert forecast.low_s < 1
    assert "32 GPUs is far worse" in warnings


@pytest.mark.parametrize("known", [{}, {"layout": None}])
def test_beyond_128_gpus_the_interval_is_wider_and_a_slower_run_is_warned_of(known):
    few, quiet = forecast_of(steady_runs([16, 32, 64], **known), 128)
    many, warnings = forecast_of(steady_runs([32, 64, 128], **known), 256)
    assert reach(many) > 1.05 * reach(few)
    assert not quiet
    assert "sometimes slower than a smaller one" in warnings


def test_a_pipeline_or_a_single_node_widens_the_interval():
    def reach_with(**options):
        return reach(forecast_of(steady_runs([16, 32, 64], **options), 128)[0])

    assert min(reach_with(pp=2), reach_with(per_node=64)) > 1.05 * reach_with()


def test_more_replicas_than_samples_are_warned_of():
    runs = steady_runs([8, 16, 32], global_batch=64)
    assert not forecast_of(runs, 64)[1]
    assert "more replicas than its global batch has samples" in forecast_of(runs, 128)[1]


@pytest.mark.parametrize("seed", range(40))
def test_any_layout_gives_ordered_times_and_no_gain_beyond_the_ideal(seed):
    chance = random.Random(seed)
    pp, is_weak = chance.choice([1, 2, 8]), chance.random() < 0.5
    sizes = sorted(chance.sample([pp * 2**n for n in range(8)], chance.randint(2, 6)))
    times_s = {size: chance.lognormvariate(0, chance.choice([0.05, 3])) for size in sizes}
    wanted = sizes[-1] * chance.choice([2, 3, 32])

    def forecast_in(unit):
        runs = [
            laid_out(size, unit * time_s, pp=pp, global_batch=4 * size if is_weak else 256)
            for size, time_s in times_s.items()
        ]
        return forecast_of(runs, wanted)[0]

    forecast = forecast_in(1)
    assert 0 < forecast.low_s < forecast.time_s < forecast.high_s < math.inf
    if not forecast.ends_abruptly:
        assert forecast.method == "step_model"
        assert forecast.time_s >= times_s[sizes[-1]] * (1 if is_weak else sizes[-1] / wanted)
    assert forecast_in(60).high_s == approx(60 * forecast.high_s)
