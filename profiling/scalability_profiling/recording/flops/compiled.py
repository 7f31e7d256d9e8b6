"""What `torch.compile` has made in this process, and which of it hides products from a count."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path

#: Kernels that Inductor generated or inlined, and that multiply without calling an operator.
_HIDDEN_KERNELS = {
    "flex_attention": re.compile(r"(cpp|triton)_\w*flex_(attention|decoding)|kv_num_blocks"),
    "max-autotune's matrix kernels": re.compile(r"triton_tem_|micro_gemm|cutlass_|cutedsl_"),
    "the script's Triton kernels": re.compile(r"triton_heuristics\.user_autotune"),
}


def _counted_by_dynamo(group: str) -> bool:
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return any(counters.get(group, {}).values())


def has_compiled() -> bool:
    """Return whether `torch.compile` has traced anything."""
    return _counted_by_dynamo("stats") or _counted_by_dynamo("frames")


def why_uncountable() -> str | None:
    """Return why compiled code rules a count out, as part of a sentence, or None."""
    if not has_compiled():
        return None
    mode = sys.modules["torch.utils._python_dispatch"].TorchDispatchMode
    if not hasattr(mode, "ignore_compile_internals"):
        return "with this release of torch, counting would leave the compiled model eager"
    if _counted_by_dynamo("compiled_autograd"):
        return "compiled autograd hides which products are recomputed"
    trees = getattr(sys.modules.get("torch._inductor.cudagraph_trees"), "local", None)
    if getattr(trees, "tree_manager_containers", None):
        return "CUDA graphs hide the step's operators"
    hidden: set[str] = set()
    for source in _sources():
        hidden.update(name for name, pattern in _HIDDEN_KERNELS.items() if pattern.search(source))
    return f"the count would lack {', '.join(sorted(hidden))}" if hidden else None


def narrowest_dtype() -> str | None:
    """Return the narrowest floating-point type in Inductor's code, which its products use."""
    found = {name for source in _sources() for name in re.findall(r"torch\.(b?float\d+)", source)}
    return next((n for n in ("float8", "bfloat16", "float16", "float32") if n in found), None)


def _sources() -> Iterator[str]:
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    for module in getattr(cache, "modules", None) or getattr(cache, "cache", {}).values():
        yield Path(module.__file__).read_text(errors="replace")
