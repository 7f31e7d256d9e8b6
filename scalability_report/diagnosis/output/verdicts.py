"""The verdict, in sentences."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from scalability_profiling.shared.attribution.arrivals import SlowRank
from scalability_profiling.shared.attribution.repeats import whole_hosts
from scalability_profiling.shared.wording import (
    counted,
    format_numbers,
    listing,
    named,
    number,
    printable,
)
from scalability_report.diagnosis.evidence import RECORDING
from scalability_report.diagnosis.examination import Examination
from scalability_report.diagnosis.slow.timing import Timing
from scalability_report.endings import Failure

#: A step is long if it takes this many times the lower quartile. Long steps are mentioned if there
#: are this many, and more than this share of them directly follow another.
_LONG_RATIO, _MIN_LONG_STEPS, _CONSECUTIVE_SHARE = 1.4, 3, 0.7
#: A rank was slow throughout if it was for more than this share of the run.
_THROUGHOUT_SHARE = 0.95


def leading_failure(found: Examination) -> Failure | None:
    """Return the failure if it is the verdict. It is not if a hang came first."""
    failure = found.ending.failure
    if found.topologies and found.test in ("slow", "parallel"):
        return None
    return failure if failure and (failure.explains_waits or not found.hang) else None


def headline(found: Examination) -> str:
    """Return the verdict with which a diagnosis opens."""
    if found.ending.was_killed and found.test != "parallel":
        return f"The job was killed before its end. {_verdict(found)}"
    return _verdict(found)


def _verdict(found: Examination) -> str:
    timing = found.timing
    if failure := leading_failure(found):
        return f"Failed: {failure.summary}."
    if found.hang:
        return found.hang.headline
    if not found.topologies:
        if found.ending.ended_well:
            if found.ending.has_diverged:
                return "The job ran to its end, but its last loss is not a finite number."
            return "The job ended well."
        return "No failure and no hang is in the output, which does not say that the job has ended."
    if found.test == "parallel":
        return layout_sentence(found)
    if timing and timing.slow_ranks:
        return _slow_headline(timing)
    if timing and timing.inseparable:
        ranks = named(timing.inseparable)
        return f"Slow, but not enough evidence to name a rank: {ranks} were late together."
    if found.test == "hang":
        return "No hang."
    no_hang = "No hang. " if found.test == "all" else ""
    if found.blind_spots:
        return f"{no_hang}Slow ranks were not measured. {' '.join(found.blind_spots)}"
    if timing is None:
        return f"{no_hang}Not enough evidence to look for slow ranks."
    verdict = "No hang, and no slow rank." if found.test == "all" else "No slow rank."
    if (patterns := timing.patterns) is not None:
        limit_s = _LONG_RATIO * np.nanquantile(patterns.step_s, 0.25)
        long = patterns.numbers_of(patterns.step_s > limit_s)
        if len(long) >= _MIN_LONG_STEPS and np.mean(np.diff(long) == 1) > _CONSECUTIVE_SHARE:
            verdict += f" Yet steps {format_numbers(long, 3)} took longer than the rest."
    return verdict


def _slow_headline(timing: Timing) -> str:
    worst, ranks = timing.slow_ranks[0], [slow.rank for slow in timing.slow_ranks]
    if len(ranks) == 1:
        return f"Slow: {_who(worst, timing)}, {_when(worst, timing)}, cost {_cost(worst, timing)}."
    group = named(ranks)
    if hosts := slow_hosts(timing):
        group += printable(f", with every rank on {listing(hosts, 3)}")
    if timing.joint_cost_s is None:
        return f"Slow: {group}. The costliest, {_who(worst, timing)}, cost {_cost(worst, timing)}."
    together = replace(worst, lost_s=timing.joint_cost_s)
    return f"Slow: {group}. Together they cost {_cost(together, timing)}."


def slow_hosts(timing: Timing) -> list[str]:
    """Return the hosts that have several ranks, all of them slow."""
    ranks_of = defaultdict(list)
    for rank, state in timing.topology.evidence.ranks.items():
        if state.host:
            ranks_of[state.host].append(rank)
    return whole_hosts({slow.rank for slow in timing.slow_ranks}, ranks_of)


def layout_sentence(found: Examination) -> str:
    """Return a sentence that gives the parallel layout, and whether it was given or inferred."""
    if found.layout is None:
        return "Not enough evidence for a layout of TP, PP and DP."
    return f"Layout: {found.layout}, {'as given' if found.layout_given else 'inferred'}."


def slow_sentence(slow: SlowRank, timing: Timing) -> str:
    """Return the sentences on one slow rank: when it was slow, the evidence, and its cost."""
    unit = "step" if timing.patterns and timing.windows.steps[0] == 1 else "window"
    if (pace := timing.topology.evidence.pace) and pace.by_profile(slow.rank):
        unit = "profiled step"
    is_recording = timing.topology.evidence.format == RECORDING
    # A recording compares the ranks' own work, even where no collective makes them wait.
    basis = "by which it lengthened the job" if is_recording else "that peers waited"
    if slow.from_step_times:
        basis = "by which steps were longer then"
    limit = "at most " if timing.at_most else ""
    chance = "p < 1e-12" if slow.p_value < 1e-12 else f"p = {slow.p_value:.0e}"
    text = (
        f"R{_who(slow, timing)[1:]} was slow {_when(slow, timing)}. Its own work made it "
        f"{number(slow.late_s)} s late, against at most {number(slow.others_late_s, 2)} s for any "
        f"rank not named, and it stood out in {slow.hits} of {counted(slow.windows, unit)} "
        f"({chance}). Its cost is {limit}the {number(slow.lost_s)} s {basis}"
    )
    exact = slow.from_step_times or is_recording
    text += "." if exact else ", and more if hosts ran ahead of their devices."
    if slow.delayed:
        text += f" It delayed {named(slow.delayed)}, which only passed that on."
    return printable(text)


def _who(slow: SlowRank, timing: Timing) -> str:
    host = timing.topology.evidence.ranks[slow.rank].host
    return printable(f"rank {slow.rank}" + (f" on {host}" if host else ""))


def _when(slow: SlowRank, timing: Timing) -> str:
    bounds_s = timing.windows.bounds_s
    throughout = slow.until_s - slow.from_s > _THROUGHOUT_SHARE * (bounds_s[-1] - bounds_s[0])
    decimals = 1 if slow.until_s - slow.from_s > 2 else 3
    span = f"from {slow.from_s:,.{decimals}f} s to {slow.until_s:,.{decimals}f} s"
    if throughout and (pace := timing.topology.evidence.pace) and pace.by_profile(slow.rank):
        return f"in the profiled steps and presumably throughout, {span}"
    return f"throughout, {span}" if throughout else f"{span} after {timing.origin}"


def _cost(slow: SlowRank, timing: Timing) -> str:
    if timing.at_most:
        return f"at most {number(slow.lost_s)} s"
    return f"{'about' if slow.from_step_times else 'an estimated'} {number(slow.lost_s)} s"
