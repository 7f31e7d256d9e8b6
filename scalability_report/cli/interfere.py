"""`scalability interfere`."""

from __future__ import annotations

import sys
import time

import click

from scalability_profiling.shared.wording import counted, number
from scalability_report.cli.console import interruptible, result, tell


@click.command()
@click.option("--device", required=True, metavar="N|cpu", help="A GPU's index for CUDA, or cpu.")
@click.option("--duration", default=60.0, metavar="SECONDS", show_default=True, help="Up to a day.")
@click.option(
    "--workers", type=int, metavar="N", help="Processes.  [default: 1; for cpu, one per core]"
)
@click.option(
    "--matrix-size", type=int, metavar="N", help="Rows of each.  [default: 4096; for cpu, 512]"
)
def interfere(device: str, duration: float, workers: int | None, matrix_size: int | None) -> None:
    """Load a device with matrix products for a bounded time, to rehearse a slow rank.

    It takes at most half of the free memory. To load only some cores, start it under taskset.
    """
    from scalability_report.interference import apply_load
    from scalability_report.interference.load import CPU, plan_load

    load = plan_load(device, duration, workers, matrix_size)
    name = "the CPU" if load.device == CPU else f"GPU {load.device}"

    def announce() -> None:
        until = time.strftime("%H:%M:%S", time.localtime(time.time() + duration))
        tell(f"Loading {name} with {counted(load.workers, 'worker')} until {until}.")

    with interruptible("No worker is left.") as exit_status:
        done = apply_load(load, announce)
    size, seconds = load.matrix_size, max(done.duration_s, 1e-9)
    work = f"{counted(done.products, 'product')} of {size} × {size} matrices"
    rate = f"{number(2 * size**3 * done.products / seconds / 1e9)} GFLOP/s"
    parts = [work, rate] if done.products else [f"no product of {size} × {size} matrices finished"]
    parts += [f"{done.cpu_s / seconds:.1f} cores busy"] if load.device == CPU else []
    early = " (stopped early)" if done.interrupted else ""
    result(f"Loaded {name} for {done.duration_s:.1f} s{early}: {', '.join(parts)}.")
    if done.interrupted:
        sys.exit(exit_status())
