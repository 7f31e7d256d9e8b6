"""The real amdsmi over a stand-in library, RAPL over stand-in files, and `scalability doctor`."""

import json
from pathlib import Path

import pytest
from pytest import approx

from scalability_report import Study
from tests.support.processes import run, scalability, write_script
from tests.support.recording import SPOOL, as_rank


@pytest.mark.parametrize(("tick_uj", "doubted"), [(15.25, False), (61, True)])
def test_an_amd_counter_is_checked_against_power(rocm, tick_uj, doubted):
    script = write_script("""
        import time
        from scalability_profiling import Recorder

        with Recorder("amd") as recorder:
            for _ in recorder.epochs(3):
                time.sleep(0.4)
    """)
    run(
        script,
        ROCM_PATH=rocm,
        STANDIN_TICK_UJ=tick_uj,
        HIP_VISIBLE_DEVICES=0,
        SCALABILITY_PUBLISH=0,
    )
    study = Study.from_spool(SPOOL)
    point = study.summary().iloc[0]
    assert point.energy_wh_per_epoch * 3600 / point.epoch_time_s == approx(250, rel=0.05)
    assert point.gpu_utilization_pct == approx(80)
    assert any("disagrees with their power" in w for w in study.warnings) == doubted


def mi250(rocm, second_die="0", model="AMD Instinct MI250X", **more):
    """The environment of a node with four cards that draw 500 W each."""
    variables = {"STANDIN_SECOND_DIE": second_die, "STANDIN_MODEL": model, **more}
    return {"ROCM_PATH": rocm, "STANDIN_TICK_UJ": 15.25, "SCALABILITY_PUBLISH": 0, **variables}


def record_on(dies, environment):
    script = write_script(f"""
        import time
        from scalability_profiling import Recorder

        with Recorder("amd", gpus={dies}) as recorder:
            for _ in recorder.epochs(3):
                time.sleep(0.4)
    """)
    run(script, **environment)
    return Study.from_spool(SPOOL)


@pytest.mark.parametrize(
    "node",
    [
        {"second_die": "0"},
        {"second_die": "N/A", "model": "AMD INSTINCT MI200 (MCM) OAM LC MBA HPE C2"},
        {"second_die": "error", "model": "AMD Radeon Graphics", "STANDIN_DEVICE_ID": "740c"},
    ],
)
def test_a_card_of_two_dies_counts_once(rocm, node):
    study = record_on(list(range(8)), mi250(rocm, **node))
    point = study.summary().iloc[0]
    assert point.energy_wh_per_epoch * 3600 / point.epoch_time_s == approx(2000, rel=0.05)
    assert (point.gpus, point.gpu_utilization_pct) == (8, approx(80))
    assert not [warning for warning in study.warnings if "nergy" in warning]


def test_second_dies_alone_are_not_measured(rocm):
    study = record_on([1, 3], mi250(rocm))
    assert study.summary().energy_wh_per_epoch.isna().all()
    reason = "the second die of an MI250 or MI250X card reports no power"
    assert f"Energy was not measured: {reason}." in study.warnings


def gpu_check(**environment):
    checks = json.loads(scalability("doctor", "--json", **environment).stdout)["checks"]
    return next(check for check in checks if check["subject"] == "GPU energy")


@pytest.mark.parametrize(
    ("model", "ok"), [("AMD Instinct MI250X/MI250", True), ("AMD Instinct MI210", False)]
)
def test_doctor_expects_no_power_from_a_second_die(rocm, model, ok):
    check = gpu_check(**mi250(rocm, model=model))
    assert check["ok"] == ok
    assert check["found"].count("second die") == (4 if ok else 0)


def test_doctor_says_why_a_superchips_counter_is_not_used(nvml_folder):
    check = gpu_check(LD_LIBRARY_PATH=nvml_folder, STANDIN_CPU_W=150)
    assert check["ok"]
    assert check["found"].count("its energy counter includes the CPU") == 4


def test_cpu_packages_count_once_per_node_across_a_wrap(clock, monkeypatch):
    monkeypatch.setenv("SCALABILITY_POWERCAP", "powercap")
    zones = {"intel-rapl:0": "package-0", "intel-rapl:1": "package-1", "intel-rapl:0:0": "core"}
    zones.update({"intel-rapl:2": "psys", "intel-rapl-mmio:0": "package-0"})

    def show(seconds):
        for zone, name in zones.items():
            folder = Path("powercap", zone)
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "name").write_text(name + "\n")
            (folder / "max_energy_range_uj").write_text(str(2500 * 10**6))
            (folder / "next").write_text(str(seconds * 100 % 2500 * 10**6))
            (folder / "next").replace(folder / "energy_uj")

    monkeypatch.setattr("scalability_profiling.recording.gpus.EARLY_INTERVAL_S", 100)
    for rank in range(2):  # Both have local rank 0, as under --virtual-local-rank.
        show(0)
        with as_rank(rank, 2) as recorder:
            for epoch in recorder.epochs(4):
                clock.sleep(18)
                show(18 * (epoch + 1))
    point = Study.from_spool(SPOOL).summary().iloc[0]
    assert point.cpu_energy_wh_per_epoch == approx(2 * 100 * 18 / 3600)
    assert point.isna().energy_wh_per_epoch


def test_doctor_says_what_works_and_how_to_mend_the_rest(nvml_folder):
    Path("file").touch()
    environment = {"RANK": 1, "WORLD_SIZE": 4, "SCALABILITY_POWERCAP": "none"}
    done = scalability(
        "doctor", "--json", LD_LIBRARY_PATH=nvml_folder, SCALABILITY_SPOOL="file/x", **environment
    )
    checks = {check["subject"]: check for check in json.loads(done.stdout)["checks"]}
    lacking = {name for name, check in checks.items() if not check["ok"]}
    assert (len(checks), lacking) == (8, {"CPU energy", "Spool"})
    assert "SCALABILITY_SPOOL" in checks["Spool"]["remedy"]
    assert "NVML lists 4 GPUs" in checks["GPU energy"]["found"]
    assert "torchrun: rank 1 of 4" in checks["Launcher"]["found"]
    assert not Path("mlflow.db").exists()
