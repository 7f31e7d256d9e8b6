"""Each folder in `formats/` is one job as a format version stored it. None is ever rewritten."""

import json
import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient
from pytest import approx

from scalability_profiling.outside.publisher.sync import sync_spool
from scalability_profiling.shared.schema import FORMAT_VERSION
from scalability_report import Study
from tests.faults.jobs import only_run, sync

SAMPLES = Path(__file__).with_name("formats")


@pytest.mark.parametrize("source", ["spool", "run", "spool published today"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_is_read_with_the_same_figures(version, source, tmp_path):
    sample = shutil.copytree(SAMPLES / str(version), tmp_path / "sample")
    if source == "spool":
        study = Study.from_spool(sample / "spool")
    else:
        uri = str(sample / "store" if source == "run" else tmp_path / "new")
        if source != "run":
            sync(sample / "spool", uri)
        study = Study.from_mlflow("sample", tracking_uri=uri)
    assert study.excluded == []
    expected = json.loads((sample / "figures.json").read_text())
    (point,) = study.summary().to_dict("records")
    assert {name: point[name] for name in expected} == approx(expected, rel=1e-6)


def test_a_run_in_a_later_format_is_not_overwritten(store, tmp_path):
    spool = shutil.copytree(SAMPLES / "1" / "spool", tmp_path / "spool")
    sync(spool, store)
    run_id = only_run(store, "sample").info.run_id
    MlflowClient(store).set_tag(run_id, "scalability.format_version", FORMAT_VERSION + 1)
    (outcome,) = sync_spool(spool, store)
    assert "upgrade" in outcome.message
