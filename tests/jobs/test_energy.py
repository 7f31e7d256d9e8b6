"""The real pynvml over a stand-in library of known power. See tests/support/nvml.c."""

import concurrent.futures
from pathlib import Path

import pytest
from pytest import approx

from scalability_report import Study
from tests.support.processes import run, write_script
from tests.support.recording import SPOOL, only_job, only_summary
from tests.support.studies import energy_method

SCRIPT = """
    import json, os, pathlib, time
    from scalability_profiling import Recorder

    with Recorder("energy", gpus=json.loads(os.environ["GPUS"])) as recorder:
        for epoch in recorder.epochs(3):
            for _ in recorder.steps(range(5)):
                time.sleep(0.06)
            with recorder.section("validation"):
                idle = pathlib.Path(os.environ.get("STANDIN_IDLE_FILE", f"unused-{os.getpid()}"))
                idle.touch()
                time.sleep(0.3)
                idle.unlink()
"""


@pytest.fixture
def measure(nvml_folder):
    """Run a rank for each entry of `gpus`, and give the study and the job's power."""

    def measure(*gpus, world_size=None, library=nvml_folder, **environment):
        script = write_script(SCRIPT)
        environment.update(LD_LIBRARY_PATH=library, SCALABILITY_PUBLISH=0)
        environment.update(WORLD_SIZE=world_size or len(gpus))
        with concurrent.futures.ThreadPoolExecutor() as pool:
            ranks = [
                pool.submit(run, script, GPUS=own, RANK=rank, LOCAL_RANK=rank, **environment)
                for rank, own in enumerate(gpus)
            ]
        assert all(rank.result() for rank in ranks)
        study = Study.from_spool(SPOOL)
        point = study.summary().iloc[0]
        return study, point.energy_wh_per_epoch * 3600 / point.epoch_time_s

    return measure


@pytest.mark.parametrize("lacks", ["", "counter", "power", "temperature"])
def test_energy_is_power_times_epoch_time_with_whatever_the_gpu_offers(measure, lacks):
    study, watts = measure("[0]", "[1]", STANDIN_LACKS=lacks)
    assert watts == approx(300, rel=0.05)
    assert study.summary().gpu_utilization_pct[0] == approx(55)
    readings = only_summary().periods[1].readings
    assert readings["counter_gpus"] == (0 if lacks == "counter" else 2)
    assert readings.get("temperature_c") == (None if lacks == "temperature" else approx(61))
    assert (readings["clock_mhz"], readings["memory_bytes"]) == approx((1410, 3 * 2**30))
    assert readings["throttled_fraction"] == approx(0.5)


def test_samples_run_from_the_first_instant_to_the_last(measure):
    measure("[0]")
    tables = only_job().ranks[0].tables
    assert tables["gpu_samples"]["time_ns"].min() <= tables["epochs"]["start_ns"].min()
    assert tables["gpu_samples"]["time_ns"].max() >= tables["epochs"]["end_ns"].max()


def test_a_sections_power_is_not_the_epochs(measure):
    _, watts = measure("[2]", STANDIN_LACKS="counter", STANDIN_IDLE_FILE=Path("idle").resolve())
    assert watts == approx(300, rel=0.05)


def test_a_shared_gpu_counts_once_under_any_name(measure):
    study, watts = measure("[1]", '["GPU-11111111-0000-0000-0000-000000000000"]', '["GPU-1111"]')
    assert watts == approx(200, rel=0.05)
    assert study.summary().gpus[0] == 1


@pytest.mark.parametrize("visible", ["3,1", "GPU-33333333,GPU-11111111"])
def test_by_default_a_rank_reads_its_visible_device(measure, visible):
    assert measure("null", "null", CUDA_VISIBLE_DEVICES=visible)[1] == approx(600, rel=0.05)


def test_energy_is_scaled_up_with_a_warning_when_ranks_are_missing(measure):
    study, watts = measure("[0]", world_size=4)
    assert watts == approx(400, rel=0.05)
    assert any("scaled up from 1 of 4 GPUs" in warning for warning in study.warnings)


@pytest.mark.parametrize(
    ("gpus", "environment", "reason"),
    [
        ("null", {"CUDA_VISIBLE_DEVICES": "MIG-abc"}, "a MIG slice has no energy reading"),
        ("[0]", {"STANDIN_LACKS": "counter power"}, "the GPU reported neither energy nor power"),
        ("[9]", {}, "NVML does not know GPU 9"),
        ("null", {"CUDA_VISIBLE_DEVICES": ""}, "the job used no GPU"),
    ],
)
def test_energy_that_was_not_measured_has_its_reason(measure, gpus, environment, reason):
    study, _ = measure(gpus, **environment)
    assert study.summary().energy_wh_per_epoch.isna().all()
    assert f"Energy was not measured: {reason}." in study.warnings


@pytest.mark.parametrize(
    ("model", "lacks"),
    [("NVIDIA GH200 480GB", ""), ("NVIDIA GB200", "fields"), ("NVIDIA Graphics Device", "")],
)
def test_the_cpu_of_a_superchip_is_not_part_of_the_gpus_energy(measure, model, lacks):
    study, watts = measure("[2]", STANDIN_MODEL=model, STANDIN_CPU_W=150, STANDIN_LACKS=lacks)
    assert watts == approx(300, rel=0.05)
    assert "It comes from time-weighted samples of power. CPUs," in energy_method(study)


def test_a_superchip_with_only_its_counter_is_not_measured(measure):
    superchip = {"STANDIN_MODEL": "NVIDIA GH200 120GB", "STANDIN_CPU_W": 150}
    study, _ = measure("[0]", STANDIN_LACKS="power", **superchip)
    assert study.summary().energy_wh_per_epoch.isna().all()
    assert any("its energy counter includes the CPU" in warning for warning in study.warnings)
