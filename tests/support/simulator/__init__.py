"""Synthetic Megatrace logs of 3D-parallel jobs, in which delay really propagates."""

from tests.support.simulator.scenario import (
    FAULTS,
    Scenario,
    like_the_real_log,
    random_scenario,
    sized_scenario,
)
from tests.support.simulator.simulated import Simulated, simulate

__all__ = [
    "FAULTS",
    "Scenario",
    "Simulated",
    "like_the_real_log",
    "random_scenario",
    "simulate",
    "sized_scenario",
]
