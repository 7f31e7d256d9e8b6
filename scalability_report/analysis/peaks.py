"""The peak FLOP/s of GPUs."""

from __future__ import annotations

import re

# TFLOP/s without sparsity, from the makers' data sheets, for one device as torch sees it: one die
# of an MI250X. The first pattern that a GPU's name matches decides. BF16 stands for FP16 too.
_H100_SXM = {"fp32": 67, "tf32": 494.7, "bf16": 989.4, "fp8": 1978.9}
_PEAKS_TFLOPS: dict[str, dict[str, float]] = {
    r"MIG|\+": {},  # A slice of a GPU, or a job on several models.
    r"V100 PCIE": {"fp32": 14, "fp16": 112},
    r"V100": {"fp32": 15.7, "fp16": 125},
    r"A100": {"fp32": 19.5, "tf32": 156, "bf16": 312},
    r"L40S": {"fp32": 91.6, "tf32": 183, "bf16": 362, "fp8": 733},
    r"H100 (\w+ )?PCIE": {"fp32": 51, "tf32": 378, "bf16": 756, "fp8": 1513},
    r"H[12]00 (\w+ )?NVL": {"fp32": 60, "tf32": 417.5, "bf16": 835.5, "fp8": 1670.5},
    r"H100|H200|GH200": _H100_SXM,
    r"GB200": {"fp32": 80, "tf32": 1250, "bf16": 2500, "fp8": 5000},
    r"B200": {"fp32": 80, "tf32": 1125, "bf16": 2250, "fp8": 4500},
    r"MI250X": {"fp32": 23.9, "bf16": 191.5},
    r"MI300A": {"fp32": 122.6, "tf32": 490.3, "bf16": 980.6, "fp8": 1961.2},
    r"MI300X|MI325X": {"fp32": 163.4, "tf32": 653.7, "bf16": 1307.4, "fp8": 2614.9},
}


def peak_tflops(gpu_model: str | None, precision: str | None) -> float | None:
    """Return a GPU's dense peak at a precision, or None if either is unknown."""
    name = re.sub(r"[-_\s]+", " ", (gpu_model or "").upper())
    for pattern, peaks in _PEAKS_TFLOPS.items():
        if re.search(rf"(?<![A-Z0-9])({pattern})(?![A-Z0-9])", name):
            return peaks.get(precision or "") or (
                peaks.get("bf16") if precision == "fp16" else None
            )
    return None
