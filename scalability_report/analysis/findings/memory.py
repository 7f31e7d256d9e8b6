"""Memory that grows as training goes on."""

from __future__ import annotations

from scalability_profiling.shared.wording import byte_size, named, number
from scalability_report.analysis.findings.model import Cause, who
from scalability_report.analysis.scaling import Point

_HOUR_S = 3600


def growth(point: Point) -> Cause | None:
    """Return a cause if a rank's memory grows steadily after the warm-up."""
    found = [one for steady in point.runs for one in steady.run.memory.growth]
    if not found:
        return None
    worst = max(found, key=lambda one: (one.on_gpu, one.bytes_per_step))
    alike = [one for one in found if one.on_gpu == worst.on_gpu]
    ranks = sorted({one.rank for one in alike})
    what = (
        f"{who([worst.rank], [worst.host] if worst.host else [])} takes "
        f"{byte_size(worst.bytes_per_step)} more {'GPU' if worst.on_gpu else 'host'} memory with "
        f"each step"
    )
    if (left := worst.steps_until_full) is not None:
        left_s = left * worst.bytes_per_step / worst.bytes_per_s
        wait = f"{number(left_s / _HOUR_S, 2)} h" if left_s >= _HOUR_S else f"{left_s:,.0f} s"
        what += f", so its GPU would be full about {left:,.0f} steps ({wait}) after this run's end"
    evidence = [f"It grew steadily from step {worst.first_step:,} to step {worst.last_step:,}."]
    if others := [rank for rank in ranks if rank != worst.rank]:
        evidence.append(f"The memory of {named(others)} grew too.")
    return Cause(
        "memory_growth",
        None,
        f"{what}.",
        "Look for what each step adds to a list, a sum or a cache. Keep `loss.item()` or "
        "`loss.detach()`, since a loss holds on to its whole graph.",
        ranks=tuple(ranks),
        hosts=tuple(dict.fromkeys(one.host for one in alike if one.host)),
        detail="gpu" if worst.on_gpu else "host",
        evidence=tuple(evidence),
    )
