"""Real pipelines on gloo, whose stages sleep for known times."""

import json
import re
from pathlib import Path

import pytest
from pytest import approx

from scalability_profiling.shared.spool.reader import find_jobs, read_header
from scalability_report import Study
from tests.support.processes import scalability, torchrun
from tests.support.recording import SPOOL

pytestmark = pytest.mark.integration

CASES = Path(__file__).with_name("pipeline_cases.py")
#: An epoch has 4 steps of 4 micro-batches, each of which keeps a rank for 30 ms.
WORK_S = 4 * 4 * 0.03


def reported(name):
    Study.from_spool(SPOOL, experiment=name).report(name)
    report = json.loads(Path(name, "report.json").read_text())
    # Four ranks on a small machine share cores, which is no matter of the pipeline's.
    findings = [one for one in report["findings"] if one["kind"] != "oversubscribed"]
    return report["points"][0], findings


def test_bubbles_stages_and_slow_ranks_are_told_apart(monkeypatch):
    monkeypatch.setenv("SCALABILITY_PUBLISH", "0")
    torchrun(4, CASES, "healthy", "1f1b", "interleaved", "unbalanced", "slow")
    for name, bubble_share in (("healthy", 3 / 4), ("1f1b", 1 / 4), ("interleaved", 1 / 8)):
        point, findings = reported(name)
        pipeline = point["pipeline"]
        assert not findings, name
        # The schedule's own code adds a few milliseconds to each pass.
        work_s = point["breakdown_s"]["compute"]
        assert 0.9 * WORK_S < work_s < 2 * WORK_S, name
        assert pipeline["implied_bubble_s"] == approx(bubble_share * work_s, rel=0.15), name
        assert pipeline["bubble_s"] == approx(pipeline["implied_bubble_s"], rel=0.5), name
        assert pipeline["bubble_s"] <= point["breakdown_s"]["waiting"], name

    _, (finding,) = reported("unbalanced")
    assert (finding["kind"], finding["ranks"]) == ("unbalanced_stage", [1, 3])
    # Even stages would each have half as much again, of which the bubble takes a quarter back.
    assert finding["cost_s"] == approx(WORK_S / 2 * 3 / 4, rel=0.25)

    _, findings = reported("slow")
    assert (findings[0]["kind"], findings[0]["ranks"]) == ("straggler", [2])
    assert "unbalanced_stage" not in [one["kind"] for one in findings]

    page = Path("healthy/report.html").read_text()
    assert re.search(r"4 ranks in a row and 4 micro-batches, GPipe implies 4\d", page)
    assert "bucket" not in page
    folders = {read_header(folder).experiment: folder for folder in find_jobs(SPOOL)}
    assert "Slow: rank 2" in scalability("diagnose", folders["slow"]).stdout
    verdict = scalability("diagnose", folders["unbalanced"]).stdout
    assert "Slow:" not in verdict
    assert "Stage 1 (ranks 1 and 3) has the most work" in verdict
