import math
import random
from dataclasses import replace

import pytest
from pytest import approx

from scalability_report import InputError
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
