"""The FLOPs of torch's operators. A multiplication and an addition are two."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from scalability_profiling.device import cuda

#: Matrix products, each with the position of its left operand.
_PRODUCTS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "matmul", "linear", "_scaled_mm"), 0),
    **dict.fromkeys(("_scaled_mm_v2", "_int_mm"), 0),
    **dict.fromkeys(("addmm", "addmv", "baddbmm", "addbmm", "_addmm_activation"), 1),
}
_CONVOLUTION = re.compile(r"_?convolution(_backward)?|conv[123]d")
_ATTENTION = re.compile(r"_?scaled_dot_product_(?!.*math)\w*attention\w*")
#: torch's other operators that do more than a few FLOPs for each element.
_HEAVY = re.compile(
    r"rnn|(lstm|gru)(?!_cell)|fft|mm(_|$)|matmul|linear(?!\dd)|conv(?!ert)|attention|transformer"
    r"|einsum|tensordot|dist(_|$)|linalg_(?!vector_norm|cross)|cholesky|solve"
)
#: Libraries whose operators move data, or work element by element.
_LIGHT_LIBRARY = re.compile(r"c10d|^(prims?|profiler|fsdp|_dtensor|inductor|streams|debug\w*)$")
#: Fused kernels of these kinds hold no matrix product, so no convention counts them.
LIGHT_KERNEL = re.compile(
    r"(?i)^(?!.*(linear|mlp|attn|attention|gemm|matmul))"
    r".*(norm|rope|rotary|softmax|entropy|[gsr][ei]?lu|dropout|adam)"
)
_PRECISIONS = {
    "float64": "fp64",
    "float32": "fp32",
    "bfloat16": "bf16",
    "float16": "fp16",
    "float8": "fp8",
}


class Product(NamedTuple):
    """One call of an operator that multiplies matrices."""

    #: "matrix", "convolution" or "attention".
    kind: str
    flops: int
    #: Of a matrix product: its rows, inner size and columns. Of attention: the queries' length.
    sizes: tuple[int, ...]
    #: Its main operands. The second is the weight, if there is one.
    left: Any
    right: Any


def is_counted(library: str, name: str) -> bool:
    """Return whether `measure` knows this operator."""
    known = name in _PRODUCTS or _CONVOLUTION.fullmatch(name) or _ATTENTION.fullmatch(name)
    return library == "aten" and bool(known)


def is_heavy(library: str, name: str) -> bool:
    """Return whether a count that lacks this operator may be far too low."""
    if library == "aten":
        return bool(_HEAVY.search(name))
    return not (_LIGHT_LIBRARY.search(library) or LIGHT_KERNEL.search(name))


def measure(name: str, arguments: Sequence[Any], result: Any) -> Product:
    """Return the work of a call. Raises ValueError if its shapes do not tell."""
    backward = name.endswith("_backward")
    first = _PRODUCTS.get(name, int(backward))  # A backward operator takes the gradient first.
    left, right = arguments[first : first + 2]
    if any(x.is_nested or "sparse" in f"{x.layout}{type(x)}".lower() for x in (left, right)):
        raise ValueError("sparse or nested operands")
    if name in _PRODUCTS:
        inner, outputs = left.shape[-1], result.numel()
        outputs *= left.shape[0] if name == "addbmm" else 1
        columns = result.shape[-1] if right.dim() > 1 else 1
        rows = outputs // max(columns, 1) if right.dim() < 3 else left.shape[-2]
        return Product("matrix", 2 * outputs * inner, (rows, inner, columns), left, right)
    if _ATTENTION.fullmatch(name):
        # Two products over the whole square, causal or not. What the kernel recomputes is left out.
        widths = left.shape[-1] + arguments[first + 2].shape[-1]
        flops = 2 * math.prod(left.shape[:-1]) * right.shape[-2] * widths
        return Product("attention", flops * (2 if backward else 1), (left.shape[-2],), left, right)
    transposed = "convolution" in name and arguments[7 if backward else 6]
    positions = left if transposed else arguments[0] if backward else result
    passes = sum(arguments[10][:2]) if backward else 1
    flops = 2 * positions.numel() * math.prod(right.shape[1:]) * passes
    return Product("convolution", flops, (), left, right)


def precision_of(dtype: object, device_type: str, *, convolution: bool = False) -> str | None:
    """Return the precision in which a device multiplies numbers of this type."""
    precision = _PRECISIONS.get(str(dtype).removeprefix("torch.").partition("_")[0])
    if precision != "fp32" or device_type != "cuda":
        return precision
    return "tf32" if cuda.allows_tf32(convolution=convolution) else "fp32"
