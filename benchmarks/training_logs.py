"""How fast job output is read on one core, and in how much memory. The logs are synthetic.

One is all step lines, which is the slowest kind. The other is mostly NCCL's messages.
"""

from __future__ import annotations

import sys
from pathlib import Path

from common import ROOT, judge, kept, measure

sys.path.insert(0, str(ROOT))
from tests.support.training_logs import megatron, megatron_step

SIZES_BYTES = {"steps": 2 * 10**9, "chatter": 5 * 10**8}
CHATTER = "node17:4711:4890 [3] NCCL INFO Channel 07/0 : 3[3] -> 11[3] [send] via NET/IB/3/GDRDMA\n"
READ = "import sys; from scalability_report import Study; print(Study.from_files(sys.argv[1]))"
FLOOR = "import sys; f = open(sys.argv[1], 'rb')\nwhile block := f.read(2**20): block.count(b'\\n')"


def write(folder: Path) -> None:
    (folder / "tiny.out").write_text(megatron())
    for kind, size_bytes in SIZES_BYTES.items():
        between, step = CHATTER * 20 if kind == "chatter" else "", 0
        with (folder / f"{kind}.out").open("w") as file:
            file.write(megatron(steps=()))
            while file.tell() < size_bytes:
                numbers = range(step + 1, (step := step + 10_000) + 1)
                file.write("".join(f"{between}{megatron_step(n, 500 + n % 7)}\n" for n in numbers))


def main() -> bool:
    folder, met = kept("training-logs", write), []
    start_s = measure([sys.executable, "-c", READ, folder / "tiny.out"]).cpu_s
    for kind in SIZES_BYTES:
        path = folder / f"{kind}.out"
        floor, cost = (measure([sys.executable, "-c", code, path]) for code in (FLOOR, READ))
        assert "0.503" in cost.output, cost.output
        read_s, size_mb = cost.cpu_s - start_s, path.stat().st_size / 1e6
        print(f"{kind}: {size_mb:,.0f} MB, {read_s / floor.cpu_s:.1f} times counting its lines")
        met.append(judge("  MB a second of CPU time", size_mb / read_s, least=100))
        met.append(judge("  Peak memory, MB", cost.peak_mib * 2**20 / 1e6, most=300))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
