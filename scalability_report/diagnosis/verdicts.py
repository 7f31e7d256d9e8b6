"""The verdict, in sentences."""

from __future__ import annotations

import numpy as np

from scalability_profiling.job.data import format_numbers
from scalability_report.diagnosis.evidence import RECORDING
from scalability_report.diagnosis.examination import Examination, Timing
from scalability_report.diagnosis.hangs.verdict import named
from scalability_report.diagnosis.slow import SlowRank
from scalability_report.wording import counted, number, printable


def headline(found: Examination) -> str:
    timing = found.timing
    if found.test == "parallel":
        return layout_sentence(found)
    if found.hang:
        return found.hang.headline
    if timing and len(timing.slow_ranks) == 1:
        (slow,) = timing.slow_ranks
        return f"Slow: {_who(slow, timing)}, {_when(slow, timing)}, cost {_cost(slow)}."
    if timing and timing.slow_ranks:
        worst = timing.slow_ranks[0]
        ranks = named([slow.rank for slow in timing.slow_ranks])
        return f"Slow: {ranks}. The costliest, {_who(worst, timing)}, cost {_cost(worst)}."
    if timing and timing.inseparable:
        ranks = named(timing.inseparable)
        return f"Slow, but not enough evidence to name a rank: {ranks} were late together."
    if found.test == "hang":
        return "No hang."
    if timing is None:
        return "No hang. " * (found.test == "all") + "Not enough evidence to look for slow ranks."
    verdict = "No hang, and no slow rank." if found.test == "all" else "No slow rank."
    if (patterns := timing.patterns) is not None:
        long = np.flatnonzero(patterns.step_s > 1.4 * np.nanquantile(patterns.step_s, 0.25))
        if len(long) >= 3 and np.mean(np.diff(long) == 1) > 0.7:
            verdict += f" Yet steps {format_numbers(long.tolist(), 3)} took longer than the rest."
    return verdict


def layout_sentence(found: Examination) -> str:
    if found.layout is None:
        return "Not enough evidence for a layout of TP, PP and DP."
    return f"Layout: {found.layout}, {'as given' if found.layout_given else 'inferred'}."


def slow_sentence(slow: SlowRank, timing: Timing) -> str:
    unit = "step" if timing.patterns and timing.windows.steps[0] == 1 else "window"
    basis = "by which steps were longer then" if slow.from_step_times else "that peers waited"
    chance = "p < 1e-12" if slow.p_value < 1e-12 else f"p = {slow.p_value:.0e}"
    text = (
        f"R{_who(slow, timing)[1:]} was slow {_when(slow, timing)}. Its own work made it "
        f"{number(slow.late_s)} s late, against at most {number(slow.others_late_s, 2)} s for any "
        f"healthy rank, and it stood out in {slow.hits} of {counted(slow.windows, unit)} "
        f"({chance}). Its cost is the {number(slow.lost_s)} s {basis}"
    )
    exact = slow.from_step_times or timing.arrivals.topology.evidence.format == RECORDING
    text += "." if exact else ", and more if hosts ran ahead of their devices."
    if slow.delayed:
        text += f" It delayed {named(slow.delayed)}, which only passed that on."
    return printable(text)


def _who(slow: SlowRank, timing: Timing) -> str:
    host = timing.arrivals.topology.evidence.ranks[slow.rank].host
    return printable(f"rank {slow.rank}" + (f" on {host}" if host else ""))


def _when(slow: SlowRank, timing: Timing) -> str:
    bounds_s = timing.windows.bounds_s
    throughout = slow.until_s - slow.from_s > 0.95 * (bounds_s[-1] - bounds_s[0])
    decimals = 1 if slow.until_s - slow.from_s > 2 else 3
    span = f"from {slow.from_s:,.{decimals}f} s to {slow.until_s:,.{decimals}f} s"
    return f"throughout, {span}" if throughout else f"{span} after the first call"


def _cost(slow: SlowRank) -> str:
    return f"{'about' if slow.from_step_times else 'an estimated'} {number(slow.lost_s)} s"
