"""Findings of real gloo jobs. benchmarks/findings.py has more causes, and checks their costs."""

import json
from pathlib import Path

import pytest

from scalability_report import Study
from tests.support.processes import torchrun

EXPECTED = {
    "slow_input": ("straggler", [1]),
    "data_loading": ("data_loading", []),
    "checkpoint": ("serial", [0]),
    "small_messages": ("communication", []),
}


@pytest.mark.integration
def test_the_injected_cause_is_the_top_finding():
    cases = json.dumps([(cause, cause, 1.2) for cause in EXPECTED])
    torchrun(2, Path(__file__).with_name("causes.py"), cases, SCALABILITY_PUBLISH=0)
    for cause, expected in EXPECTED.items():
        top = Study.from_spool("scalability-spool", experiment=cause).findings().iloc[0]
        assert (top.kind, top.ranks) == expected
