"""Causes that lie in the machines: the network, GPU clocks, and too few cores or GPUs."""

from __future__ import annotations

from dataclasses import replace
from statistics import fmean

from scalability_profiling.shared.job.machines import Host
from scalability_profiling.shared.wording import byte_size, counted, listing, number, percent
from scalability_report.analysis.communication import traffic_of
from scalability_report.analysis.findings.model import (
    Cause,
    each_run,
    hosts_of,
    mean_s,
    unexplained_waiting_s,
    who,
)
from scalability_report.analysis.findings.ranks import excess_work_s
from scalability_report.analysis.findings.remedies import fewer_transfers, larger_messages
from scalability_report.analysis.scaling import Point, Series

#: Below these sizes, a collective's time is mostly latency.
SMALL_BYTES_ON_GPUS, SMALL_BYTES_ON_CPUS = 2**20, 2**17
#: A GPU counts as throttled from the first share of the time. A power cap alone counts only on a
#: straggler whose clock is below the second share of an unthrottled GPU's.
_THROTTLED_SHARE, _SLOW_CLOCK_SHARE = 0.1, 0.9
#: Barriers are left out of the traffic unless a run has more calls than this.
_FEW_BARRIERS = 20
#: More threads than cores are blamed only if they keep more than this share of the cores busy.
_SATURATED_SHARE = 0.75


def communication(point: Point) -> Cause:
    """Return the cost of communication that computation does not hide, with a remedy.

    Waiting for a slower rank is that rank's cost, and no part of this one.
    """
    transfer_s = mean_s(
        point,
        lambda t, _: 0 if t.exposed_transfer_s is None else float(t.exposed_transfer_s.mean()),
    )
    cost_s = transfer_s + unexplained_waiting_s(point, as_jitter=False) if transfer_s else 0.0
    what = "Computation does not hide the communication."
    traffic = [
        one for one in traffic_of(point) if one.operation != "barrier" or one.calls > _FEW_BARRIERS
    ]
    if not traffic:
        return Cause("communication", cost_s, what, fewer_transfers(point))
    limit = SMALL_BYTES_ON_GPUS if point.runs[0].run.facts.gpus else SMALL_BYTES_ON_CPUS
    # Where calls were not timed, each counts as a latency plus its bytes.
    timed = all(one.transfer_s for one in traffic)
    weights = [t.calls * ((t.transfer_s or 0) if timed else limit + t.size_bytes) for t in traffic]
    small = sum(w for w, t in zip(weights, traffic, strict=True) if t.size_bytes < limit)
    is_small = small > sum(weights) / 2
    _, top = max(
        (
            pair
            for pair in zip(weights, traffic, strict=True)
            if (pair[1].size_bytes < limit) == is_small
        ),
        key=lambda pair: pair[0],
    )
    calls = (
        f"{top.operation} of {byte_size(top.size_bytes)}, called {top.calls:,.0f} times in a run"
    )
    if is_small:
        remedy = larger_messages(point)
        run = point.runs[0].run
        if not run.facts.gpus and any(
            0 < (h.cores or 0) <= len(h.ranks) for h in run.machines.hosts
        ):
            remedy += " The ranks also leave no core for gloo's threads, which slows every call."
        return Cause(
            "communication",
            cost_s,
            what,
            remedy,
            evidence=(f"Most of it is in small messages, which pay latency: above all {calls}.",),
            detail="small_messages",
        )
    rate = f", at {number(top.busbw_gb_s)} GB/s" if top.busbw_gb_s else ""
    return Cause(
        "communication",
        cost_s,
        what,
        f"{fewer_transfers(point)} --nccl-tests shows whether the fabric gives what it should.",
        evidence=(
            f"Most of it is in large messages, which need bandwidth: above all {calls}{rate}.",
        ),
        detail="bandwidth",
    )


def throttling(point: Point, straggler: Cause | None) -> Cause | None:
    """Return the cause for GPUs that were throttled, or None if none was.

    If they include all of the straggler's ranks, throttling explains it and takes over its cost.
    """
    late = set(straggler.ranks) if straggler and straggler.detail == "compute" else set()
    runs = [steady.run.machines for steady in point.runs]
    free_mhz = max((machines.free_clock_mhz or 0 for machines in runs), default=0)
    found = [
        [
            one
            for one in machines.throttles
            if one.share >= _THROTTLED_SHARE
            and (
                not one.only_power_cap
                or (one.rank in late and (one.clock_mhz or free_mhz) < _SLOW_CLOCK_SHARE * free_mhz)
            )
        ]
        for machines in runs
    ]
    if not (throttles := [one for run in found for one in run]):
        return None
    ranks = tuple(sorted({one.rank for one in throttles}))
    hosts, clocks = hosts_of(point, ranks), [one.clock_mhz for one in throttles if one.clock_mhz]
    what = (
        f"{who(ranks, hosts)} had {'its GPU' if len(ranks) == 1 else 'their GPUs'} throttled by "
        f"{listing(dict.fromkeys(one.reason for one in throttles))} for "
        f"{percent(fmean(one.share for one in throttles), 0)} % of the time"
    )
    what += f", at {min(clocks):,.0f} MHz against {free_mhz:,.0f}." if clocks and free_mhz else "."
    remedy = "Have the cooling and power supply checked, and until then leave the host out."
    cause = Cause("throttling", None, what, remedy, ranks, hosts)
    if straggler and late and late <= set(ranks):
        return replace(cause, cost_s=straggler.cost_s, evidence=("The other ranks waited.",))
    if len(ranks) < point.world_size and each_run(point):
        return replace(cause, cost_s=0.0, evidence=("No other rank was seen to wait for that.",))
    if not (clocks and free_mhz and each_run(point)):
        return cause
    compute_s = mean_s(
        point,
        lambda t, d: min(
            d.usual_work_s, d.usual_work_s if t.compute_s is None else t.compute_s.mean()
        ),
    )
    cost_s = compute_s * max(1 - min(clocks) / free_mhz, 0) * fmean(map(bool, found))
    return replace(cause, cost_s=cost_s, evidence=("The cost is estimated from the clocks.",))


def oversubscribed(series: Series, point: Point) -> Cause | None:
    """Return the cost of ranks that share GPUs or cores, or None if that was not measured."""
    facts = point.runs[0].run.facts
    if facts.gpus and facts.gpus < point.world_size and each_run(point):
        work_s = mean_s(point, lambda _, delays: delays.usual_work_s)
        most_s = work_s * (1 - facts.gpus / point.world_size)
        base = series.baseline.runs[0].run
        compared = point is not series.baseline and base.facts.gpus == base.world_size
        return Cause(
            "oversubscribed",
            min(most_s, excess_work_s(series, point)) if compared else most_s,
            f"{point.world_size:,} ranks share {counted(facts.gpus, 'GPU')}.",
            "Start one rank per GPU, and call torch.cuda.set_device with the local rank.",
            detail="gpus",
        )
    worst = [max(hosts, key=_core_shortage) for s in point.runs if (hosts := s.run.machines.hosts)]
    if not worst or not (host := max(worst, key=_core_shortage)).cores or host.busy_cores is None:
        return None
    cost_s = fmean(map(_core_shortage, worst)) * point.time_s
    if not cost_s and host.threads > host.cores and host.busy_cores > _SATURATED_SHARE * host.cores:
        cost_s = excess_work_s(series, point)
    threads = f" with {host.threads:,} threads" if host.threads > len(host.ranks) else ""
    return Cause(
        "oversubscribed",
        cost_s,
        f"On {host.name}, {counted(len(host.ranks), 'rank')}{threads} share "
        f"{counted(host.cores, 'core')}, and keep {host.busy_cores:.1f} busy.",
        "Ask for at least a core per rank (--cpus-per-task in SLURM), and set OMP_NUM_THREADS to "
        "each rank's share.",
        hosts=tuple(dict.fromkeys(one.name for one in worst)),
        detail="cores",
    )


def _core_shortage(host: Host) -> float:
    """Return the share of the time that a core per rank would save, if ranks compute at once."""
    if not host.cores or host.busy_cores is None or len(host.ranks) <= host.cores:
        return 0.0
    return min(host.busy_cores / host.cores, 1) * (1 - host.cores / len(host.ranks))
