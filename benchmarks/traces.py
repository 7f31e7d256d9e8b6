"""The trace breakdown beside Holistic Trace Analysis on real traces, and on one of 1 GB."""

from __future__ import annotations

import gzip
import json
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

from common import SCALABILITY, SHARED, WORK, judge, measure, peer_python, typical

TRACES = SHARED / "data" / "traces" / "single"
# Each prints the CPU time of its work, without its imports.
TIMED = """
import os, sys, time
{imports}
def cpu_s():
    return time.process_time() + sum(os.times()[2:4])
start_s = cpu_s()
{work}
print(cpu_s() - start_s)
"""
PEER = TIMED.format(
    imports="from hta.trace_analysis import TraceAnalysis",
    work="analysis = TraceAnalysis(trace_dir=sys.argv[1])\n"
    "analysis.get_temporal_breakdown(visualize=False)\n"
    "analysis.get_comm_comp_overlap(visualize=False)",
)
OURS = TIMED.format(
    imports="from scalability_report import analyse_traces",
    work="analyse_traces(sys.argv[1]).to_dict()",
)
UNPACK = TIMED.format(
    imports="from isal import igzip",
    work="file = igzip.open(sys.argv[1])\nwhile file.read(2**20): pass",
)


def compare(name: str, python: str) -> bool:
    path = TRACES / f"{name}.json.gz"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, path.name).symlink_to(path)
        commands = [
            [python, "-c", PEER, folder],
            [sys.executable, "-c", OURS, path],
            [sys.executable, "-c", UNPACK, path],
            [*SCALABILITY, "trace", path, "--json"],
        ]
        rounds = [[measure(command) for command in commands] for _ in range(5)]
    peer, ours, unpack, whole = zip(*rounds, strict=True)
    peer_s, ours_s, unpack_s = (
        median(float(cost.output.split()[-1]) for cost in costs) for costs in (peer, ours, unpack)
    )
    theirs, own = typical(peer), typical(whole)
    print(f"{name}\n  HTA  {peer_s:.3f} s of CPU; as a process {theirs}")
    print(f"  ours {ours_s:.3f} s of CPU; as a process {own}")
    print(f"  decompression alone {unpack_s:.3f} s, so ours is {ours_s / unpack_s:.1f} times that")
    return all(
        [
            judge("  Times less CPU", peer_s / ours_s, least=20),
            judge("  Times faster as a process", theirs.wall_s / own.wall_s, least=6),
            judge("  Memory, as a share of HTA's", own.peak_mib / theirs.peak_mib, most=0.5),
        ]
    )


def write_large_trace(target: Path) -> None:
    """Synthetic: a real trace's events, again and again at later times."""
    events = json.loads(gzip.decompress((TRACES / "no-overlap-54mb.json.gz").read_bytes()))
    events = [event for event in events["traceEvents"] if "ts" in event]
    with target.open("w") as file:
        file.write('{"traceEvents": [{}')
        while file.tell() < 10**9:
            for event in events:
                event["ts"] += 10**7
                if "correlation" in event.get("args", ()):
                    event["args"]["correlation"] += 10**7
            file.write("," + json.dumps(events)[1:-1])
        file.write("]}")


def main() -> bool:
    python = peer_python("hta", ["HolisticTraceAnalysis", "pandas<3"])
    met = [compare(name, python) for name in ("no-overlap-54mb", "ddp-overlap-35mb")]
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        copies = [Path(folder, f"{index}.json.gz") for index in range(8)]
        for copy in copies:
            copy.write_bytes((TRACES / "no-overlap-54mb.json.gz").read_bytes())
        command = [*SCALABILITY, "trace", *copies, "--json"]
        cores = os.sched_getaffinity(0)
        pinned = ["taskset", "-c", min(cores), *command]
        one, every = (typical([measure(c) for _ in range(3)]) for c in (pinned, command))
        print(f"Eight files: {one.wall_s:.2f} s on one core, {every.wall_s:.2f} s on {len(cores)}")
        # In a process of its own, since a child starts with its parent's peak of memory.
        measure([sys.executable, __file__, Path(folder, "large.json")])
        large = measure([*SCALABILITY, "trace", Path(folder, "large.json"), "--json"])
    print(f"A synthetic trace of 1 GB: {large}")
    return all([*met, judge("  GB of memory", large.peak_mib * 2**20 / 1e9, most=3)])


if __name__ == "__main__":
    sys.exit(write_large_trace(Path(sys.argv[1])) if sys.argv[1:] else not main())
