"""The energy check of `doctor --verify`: the real pynvml and amdsmi over stand-in libraries."""

import json

import pytest
from pytest import approx

from tests.support.processes import run, write_script

#: The steady workload with sleeping for work, so that it needs no torch. The stand-in for a GPU's
#: properties has the fields that torch's has.
SCRIPT = """
    import dataclasses, json, os, pathlib, sys, time, types
    from scalability_profiling.errors import ScalabilityError
    from scalability_report.verification.power_sensors import open_sensor

    properties = json.loads(sys.argv[1], object_hook=lambda fields: types.SimpleNamespace(**fields))
    try:
        sensor = open_sensor(properties, rocm="ROCM_PATH" in os.environ)
    except ScalabilityError as error:
        print(json.dumps({"status": "skipped", "reason": str(error)}))
        sys.exit()

    from scalability_profiling import Recorder
    from scalability_report.verification import checks, timings
    from scalability_report.verification.power_log import PowerLog

    power, spans_s = PowerLog(sensor.read_w), []
    with Recorder("energy", profile=False) as recorder:
        for _ in recorder.epochs(2):
            start_s = time.perf_counter()
            time.sleep(0.3)
            spans_s.append((start_s, time.perf_counter()))
    power.stop()
    energy = timings.Energy(sensor.gpu_name, [power.energy_j(*span) for span in spans_s])
    steady = timings.Steady(1, [b - a for a, b in spans_s], timings.StepPart([], []), energy)
    check = checks.check_energy(steady, checks.read_recording(pathlib.Path("scalability-spool")))
    print(json.dumps({**dataclasses.asdict(check), "watts": check.expected / steady.epoch_s[1]}))
"""
NVIDIA_GPU_1 = {"name": "A100", "uuid": "11111111-0000-0000-0000-000000000000"}
AMD_GPU_0 = {"name": "MI300X", "pci_domain_id": 0, "pci_bus_id": 0xC1, "pci_device_id": 0}


@pytest.fixture
def check_energy(nvml_folder):
    """A function that gives the check for a GPU as torch describes it, or for None."""

    def check_energy(properties, **environment):
        environment = {"CUDA_VISIBLE_DEVICES": 1, "SCALABILITY_PUBLISH": 0, **environment}
        if "ROCM_PATH" not in environment:
            environment["LD_LIBRARY_PATH"] = nvml_folder
        return json.loads(run(write_script(SCRIPT), json.dumps(properties), **environment).stdout)

    return check_energy


def test_a_counter_that_disagrees_with_the_power_fails(check_energy, tmp_path):
    # While this file exists, GPU 1 reports 10 W, and its counter still rises at 200 W.
    (tmp_path / "idle").touch()
    check = check_energy(NVIDIA_GPU_1, STANDIN_IDLE_FILE=tmp_path / "idle")
    assert (check["status"], check["watts"]) == ("fail", approx(10))
    assert check["measured"] == approx(20 * check["expected"], rel=0.1)


def test_a_recorder_that_reads_another_gpu_fails(check_energy):
    check = check_energy(NVIDIA_GPU_1, CUDA_VISIBLE_DEVICES=0)
    assert (check["status"], check["watts"]) == ("fail", approx(200))


def test_an_amd_gpu_is_found_by_its_pci_address(check_energy, rocm):
    check = check_energy(AMD_GPU_0, ROCM_PATH=rocm, STANDIN_TICK_UJ=15.25, CUDA_VISIBLE_DEVICES=0)
    assert (check["status"], check["watts"]) == ("pass", approx(250))


def test_the_second_die_of_an_mi250_is_skipped(check_energy, rocm):
    check = check_energy({**AMD_GPU_0, "pci_bus_id": 0xC2}, ROCM_PATH=rocm, STANDIN_SECOND_DIE=0)
    assert check == {"status": "skipped", "reason": "the GPU does not report its power"}


@pytest.mark.parametrize(
    ("properties", "environment", "reason"),
    [
        (None, {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES"),
        ({**NVIDIA_GPU_1, "name": "NVIDIA A100 MIG 1g.5gb"}, {}, "MIG slice"),
        (NVIDIA_GPU_1, {"STANDIN_LACKS": "power"}, "does not report its power"),
    ],
)
def test_a_gpu_without_a_power_reading_is_skipped(check_energy, properties, environment, reason):
    check = check_energy(properties, **environment)
    assert check["status"] == "skipped" and reason in check["reason"]
