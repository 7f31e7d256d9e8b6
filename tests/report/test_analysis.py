import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from scalability_profiling.shared.wording import number
from scalability_report import InputError
from scalability_report.model import Measurement
from tests.support.studies import make_run, make_study


def column(study, name):
    return study.summary()[name].tolist()


def warns(study, text):
    return any(text in warning for warning in study.warnings)


def test_strong_scaling_is_relative_to_the_smallest_size():
    study = make_study(*(make_run(p, t, dataset=900) for p, t in [(32, 9), (4, 45), (8, 30)]))
    assert column(study, "speedup") == approx([1, 1.5, 5])
    assert column(study, "efficiency") == approx([1, 0.75, 0.625])
    assert column(study, "samples_per_s") == approx([20, 30, 100])
    assert column(study, "gpu_hours_per_epoch") == approx([0.05, 240 / 3600, 0.08])
    assert "strong scaling, baseline 4 workers" in str(study)


def test_weak_scaling_is_inferred_from_the_work():
    study = make_study(make_run(1, 10, dataset=100), make_run(4, 12.5, dataset=400))
    assert column(study, "scaling") == ["weak"] * 2
    assert column(study, "efficiency") == approx([1, 0.8])
    assert column(study, "speedup") == approx([1, 3.2])


def test_without_recorded_work_strong_is_assumed_and_can_be_overruled():
    runs = make_run(1, 10), make_run(4, 12.5)
    assert "strong scaling (assumed)" in str(make_study(*runs))
    assert column(make_study(*runs, scaling="weak"), "efficiency") == approx([1, 0.8])


def test_irregular_work_follows_throughput_with_a_warning():
    study = make_study(make_run(1, 10, dataset=100), make_run(4, 10, dataset=300))
    assert column(study, "speedup") == approx([1, 3])
    assert warns(study, "speedup follows throughput")


@pytest.mark.parametrize(("batch", "scaling", "speedup"), [(8, "weak", 8), (2, "strong", 2)])
def test_without_epochs_the_global_batch_is_the_work(batch, scaling, speedup):
    def steps(size, time_s, batch):
        return make_run(size, [], batch=batch, basis="step", settled=Measurement(time_s))

    study = make_study(steps(1, 1.0, 8), steps(4, 0.5, batch))
    assert (column(study, "scaling")[1], column(study, "speedup")[1]) == (scaling, approx(speedup))
    assert "Step time" in str(study)


def test_runs_are_the_replicates_whatever_their_length():
    study = make_study(
        make_run(1, [99, 10], energy_wh=20), make_run(1, [99] + [14] * 9, energy_wh=22)
    )
    assert column(study, "epoch_time_s") == approx([12])
    assert column(study, "epoch_time_std_s") == approx([math.sqrt(8)])
    assert column(study, "energy_wh_per_epoch") == approx([21])
    assert warns(study, "the runs disagree")


@pytest.mark.parametrize(("warmup", "time_s"), [(None, 15), (0, 20), (2, 10)])
def test_warm_up_epochs_are_left_out(warmup, time_s):
    study = make_study(make_run(1, [30, 20, 10]), warmup_epochs=warmup)
    assert column(study, "epoch_time_s") == approx([time_s])


def test_a_run_with_only_warm_up_is_listed():
    study = make_study(make_run(1, [3, 2, 1]), make_run(2, [2, 1], name="short"), warmup_epochs=2)
    assert [(e.run, e.reason) for e in study.excluded] == [
        ("short", "it has 2 epochs, and 2 are warm-up")
    ]


def test_unfinished_jobs_count_only_on_request():
    runs = [make_run(1, 10)] + [make_run(1, 30, status=s) for s in ("FAILED", "KILLED", "RUNNING")]
    assert column(make_study(*runs), "epoch_time_s") == approx([10])
    assert len(make_study(*runs).excluded) == 3
    assert column(make_study(*runs, include_unfinished=True), "epoch_time_s") == approx([25])


@pytest.mark.parametrize("time_s", [0.0, -1.0, math.nan, math.inf])
def test_an_impossible_value_names_its_run_and_epoch(time_s):
    (excluded,) = make_study(make_run(1, 10), make_run(2, [5, time_s], name="bad")).excluded
    assert excluded.run == "bad"
    assert "epoch 1" in excluded.reason


def test_with_nothing_usable_the_error_gives_each_reason():
    with pytest.raises(InputError, match=r"(?s)crashed: its status is FAILED.*include-unfinished"):
        make_study(make_run(1, 10, name="crashed", status="FAILED"))


@pytest.mark.parametrize(
    ("key", "values"), [("batch", (32, 512)), ("dataset", (100, 900)), ("gpu", ("A100", "H100"))]
)
def test_different_workloads_are_never_averaged(key, values):
    study = make_study(
        *(make_run(p, 8 / p, **{key: values[0]}) for p in (1, 2)),
        *(make_run(p, t, **{key: values[1]}) for p, t in [(1, 3), (2, 2)]),
    )
    assert column(study, "epoch_time_s") == approx([8, 4, 3, 2])
    assert column(study, "speedup") == approx([1, 2, 1, 1.5])
    assert study.summary().workload.nunique() == 2


def test_a_fixed_global_batch_is_one_series_also_beside_another():
    runs = [make_run(p, 8 / p, batch=total // p) for total in (64, 512) for p in (1, 2, 4)]
    study = make_study(*runs)
    assert column(study, "workload") == ["global batch 64"] * 3 + ["global batch 512"] * 3
    assert column(study, "speedup") == approx([1, 2, 4] * 2)


def test_a_non_distributed_run_is_the_baseline_of_those_that_lack_one():
    study = make_study(
        make_run(1, 12, "non-distributed", dataset=100),
        make_run(4, 4, "a", dataset=100),
        *(make_run(p, t, "b", dataset=100) for p, t in [(1, 16), (4, 4)]),
        make_run(4, 4, "c", dataset=777),
    )
    assert column(study, "speedup") == approx([1, 3, 1, 4, 1])
    assert column(study, "baseline_world_size") == [1, 1, 1, 1, 4]
    assert warns(study, "c: the non-distributed runs have another workload")


def test_averaging_runs_with_different_params_is_pointed_out():
    runs = (make_run(1, 1, params={"model": m, "seed": m}) for m in ("small", "large"))
    assert warns(make_study(*runs), "differ in model are averaged")


@given(
    st.lists(
        st.tuples(
            st.sampled_from([1, 2, 3, 8]),
            st.floats(0.01, 1e4),
            st.sampled_from([None, 8, 16]),
            st.sampled_from([None, 100, 800]),
        ),
        min_size=1,
        max_size=12,
    )
)
def test_every_run_counts_once_among_its_like(rows):
    runs = [make_run(size, time_s, batch=batch, dataset=data) for size, time_s, batch, data in rows]
    summary = make_study(*runs).summary()
    assert len(summary) == len({(size, batch, data) for size, _, batch, data in rows})
    assert (summary.epoch_time_s * summary.runs).sum() == approx(sum(row[1] for row in rows))
    ideal = summary.world_size / summary.baseline_world_size
    assert (summary.efficiency * ideal).tolist() == approx(summary.speedup.tolist())


@given(st.floats(1e-12, 1e18))
def test_a_printed_number_is_within_half_a_percent(value):
    assert float(number(value).replace(",", "")) == approx(value, rel=0.0051, abs=0)


def test_an_efficiency_far_above_the_ideal_is_doubted():
    assert any("far above" in w for w in make_study(make_run(1, 90), make_run(2, 15)).warnings)
    assert not any("far above" in w for w in make_study(make_run(1, 90), make_run(2, 44)).warnings)
