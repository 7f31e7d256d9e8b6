"""A job's power from stored samples, whichever release of the recorder wrote them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from scalability_profiling.shared import schema
from scalability_profiling.shared.job.data import Job, Rank, concatenate, make_table
from scalability_profiling.shared.job.readings import gpu_samples
from scalability_report.itwinai.data import _gpu_frames
from scalability_report.itwinai.utils import _mean_of_jobs
from scalability_report.report.tables import summary_tables
from scalability_report.sources.itwinai.layout import POWER
from scalability_report.sources.recorded import read_attempt
from tests.support.recording import only_job, record_job
from tests.support.studies import energy_method, make_study

MI250X = "AMD Instinct MI250X"
FOREIGN = "not the job's"


def samples(uuid, power_w, counter_w):
    """Forty seconds of a steady draw, which cover the job of `record_job`."""
    times_s = np.arange(41.0)
    columns = dict.fromkeys(schema.TABLES["gpu_samples"], times_s * np.nan)
    columns.update(uuid=[uuid] * len(times_s), time_ns=times_s * 1e9, energy_j=times_s * counter_w)
    return make_table("gpu_samples", {**columns, "power_w": np.full(len(times_s), power_w)})


def with_samples(rank, tables, **facts):
    own = {"gpu_samples": concatenate("gpu_samples", tables)}
    return Rank({**rank.stored, **facts}, {**rank.tables, **own})


def job_on(clock, places, model=MI250X, second_w=0.0):
    """A rank for each place, such as "a3" for die 3 of node a; "-" is a rank that left no data.

    Every card draws 500 W, and reports it on its even die.
    """
    record_job(clock, len(places.split()))
    recorded, ranks = only_job(), {}
    for number, place in enumerate(places.split()):
        if place != "-":
            table = (
                samples(place, second_w, np.nan) if int(place[1]) % 2 else samples(place, 500, 500)
            )
            facts = {"host": place[0], "meter": "amdsmi", "gpus": [{"uuid": place, "model": model}]}
            ranks[number] = with_samples(recorded.ranks[number], [table], **facts)
    return Job(ranks)


def report_on(job):
    """The study, the job's power, and all warnings as one text."""
    study = make_study(read_attempt(lambda: job, "job", "id").run)
    point = study.summary().iloc[0]
    return study, point.energy_wh_per_epoch * 3600 / point.epoch_time_s, " ".join(study.warnings)


@pytest.mark.parametrize(
    ("places", "watts", "scaled_from", "foreign"),
    [
        ("a0 a1", 500, None, 0),
        ("a0 a1 a2 a3 a4 a5 a6 a7", 2000, None, 0),
        ("a0 a0 a1 a1", 500, None, 0),
        ("a0", 500, None, 1),
        ("a0 a2 a4 a6", 2000, None, 4),
        ("a0 a1 a2", 1000, None, 1),
        ("a1 a2 a3", 750, "2 of 3", 0),
        ("a0 b1", 1000, "1 of 2", 1),  # Dies of different nodes share no card.
        ("a0 a1 a2 a3 - - - -", 2000, "4 of 8", 0),
        ("- a1 a2 a3", 1000, "2 of 4", 0),
        ("a0 - - -", 1000, "2 of 4", 0),
        ("a0 a1 a2 -", 1000, None, 0),
        ("a0 - a2 - a4 - a6 -", 2000, None, 0),
        ("a0 - a2", 1000, None, 1),
        ("a0 a2 a4 a6 - - - -", 4000, "4 of 8", 4),
    ],
)
def test_each_card_of_two_dies_counts_once(clock, places, watts, scaled_from, foreign):
    study, found_w, warnings = report_on(job_on(clock, places))
    assert found_w == approx(watts)
    if scaled_from:
        assert f"scaled up from {scaled_from} GPUs" in warnings
    else:
        assert "scaled up" not in warnings
    assert "samples of power" not in energy_method(study)
    caption = summary_tables(study._results)[0].caption
    assert [FOREIGN in text for text in (warnings, energy_method(study), caption)] == [
        foreign > 0
    ] * 3
    if foreign:
        assert f"includes {foreign} die" in warnings


@pytest.mark.parametrize(
    ("places", "about_pairs", "about_ranks"),
    [("a0 a1 a2 a3 a4 a5 a6 a7", False, False), ("a1 a2", True, False), ("a0 -", False, True)],
)
def test_what_is_assumed_about_cards_is_said(clock, places, about_pairs, about_ranks):
    warnings = report_on(job_on(clock, places))[2]
    assert ("share their cards" in warnings) == about_pairs
    assert ("assumes that rank 1," in warnings) == about_ranks


def test_second_dies_alone_have_no_energy_and_a_remedy(clock):
    study, _, warnings = report_on(job_on(clock, "a1 a3"))
    assert study.summary().energy_wh_per_epoch.isna().all()
    assert "Give the job both dies of each card" in warnings


@pytest.mark.parametrize(
    ("model", "watts"),
    [
        ("AMD Instinct MI250X/MI250", 500),
        ("AMD INSTINCT MI200 (MCM) OAM LC MBA HPE C2", 500),
        ("Aldebaran/MI200 [Instinct MI250X]", 500),
        ("0x740c", 500),
        ("AMD Instinct MI210", 1000),
        ("Aldebaran/MI200 [Instinct MI210]", 1000),
        ("AMD Instinct MI300X", 1000),
        (None, 1000),
    ],
)
def test_a_silent_gpu_is_a_second_die_only_on_a_card_that_has_two(clock, model, watts):
    assert report_on(job_on(clock, "a0 a1", model))[1] == approx(watts)


def test_torchs_name_for_the_card_serves_where_amdsmi_gave_none(clock):
    job = job_on(clock, "a0 a1", model="N/A")
    for rank in job.ranks.values():
        job.ranks[rank.number] = Rank(
            {**rank.stored, "cuda_gpus": [{"uuid": f"GPU-{rank.number}", "model": MI250X}]},
            rank.tables,
        )
    assert report_on(job)[1] == approx(500)


@pytest.mark.parametrize("second_w", [0.0, np.nan])
@pytest.mark.parametrize(("places", "watts"), [("a0 a1", 500), ("a0 a1 a2", 1000)])
def test_itwinais_interface_counts_each_card_once(clock, places, watts, second_w):
    job = job_on(clock, places, second_w=second_w)
    frame = pd.concat(_gpu_frames(read_attempt(lambda: job, "job", "id").run, job))
    assert _mean_of_jobs(frame, POWER) == approx(watts * 32 / 3600)


@pytest.mark.parametrize(("model", "watts"), [("NVIDIA GH200 120GB", 400), ("NVIDIA H200", 550)])
def test_a_stored_counter_that_includes_the_cpu_is_not_used(clock, model, watts):
    record_job(clock)
    gpus = [{"uuid": "GPU-0", "model": model}]
    rank = with_samples(only_job().ranks[0], [samples("GPU-0", 400, 550)], gpus=gpus)
    assert report_on(Job({0: rank}))[1] == approx(watts)


def test_a_gpu_that_a_rank_no_longer_lists_is_not_its_own(clock):
    record_job(clock, 2)
    first, second = only_job().ranks.values()
    touched, own = samples("GPU-0", 100, 100), samples("GPU-1", 300, 300)
    second = with_samples(second, [touched, own], gpus=[{"uuid": "GPU-1", "model": None}])

    def owners(*ranks, name="gpu_samples"):
        return {table["uuid"][0]: index for index, table in gpu_samples(ranks, name)}

    assert owners(second) == {"GPU-1": 0}
    assert owners(with_samples(first, [touched], gpus=[])) == {}
    assert owners(with_samples(first, [touched]), second) == {"GPU-0": 0, "GPU-1": 1}
    package = make_table("cpu_samples", {"uuid": ["cpu"], "time_ns": [0], "energy_j": [1]})
    with_cpu = replace(second, tables={"cpu_samples": package})
    assert owners(with_cpu, name="cpu_samples") == {"cpu": 0}
