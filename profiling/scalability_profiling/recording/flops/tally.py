"""Add up one step's model FLOPs from the operators that it calls."""

from __future__ import annotations

import functools
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from scalability_profiling.recording.flops import operators
from scalability_profiling.recording.flops.operators import Product
from scalability_profiling.recording.model import Model
from scalability_profiling.recording.tokens import StepSample

#: The functions through which torch, DeepSpeed and Megatron run a forward pass again.
_RECOMPUTING = {"backward", "recompute_fn", "checkpoint_unpack", "_call_impl"}
#: Autograd functions of these packages launch no kernels of their own.
_PLAIN_FUNCTIONS = ("torch.", "deepspeed.runtime.", "megatron.core.tensor_parallel.")
#: How a result is made that code outside torch then fills in.
_ALLOCATION = re.compile(r"(new_)?empty.*|zeros_like|lift_fresh")
#: Inductor pads a product's sizes up to a multiple of this, in one pass and not in the other.
_PADDED_TO = 8


@dataclass
class _Alike:
    """The FLOPs of the products of one size. A product's gradients have its own three sizes."""

    forward: float = 0
    #: The part of `forward` that tensor-parallel peers repeat.
    repeated: float = 0
    backward: float = 0
    #: A compiled backward pass, where recomputation looks like any other product.
    compiled_backward: float = 0


class Tally:
    """Is told of each operator that a step calls, after the call."""

    def __init__(self, model: Model, sample: StepSample, *, compiled: bool) -> None:
        self._torch = sys.modules["torch"]
        self._model, self._sample, self._compiled = model, sample, compiled
        self._products: defaultdict[object, _Alike] = defaultdict(_Alike)
        self._holes: set[str] = set()
        #: Custom autograd functions that allocated a result, and those that showed their work.
        self._allocating: set[str] = set()
        self._transparent: set[str] = set()
        self._in_split_region = self._recomputes_compiled = False
        self._last_compiled_call: FrameType | None = None
        self.flops_by_precision: Counter[Any] = Counter()
        self.calls = 0

    def see(self, operator: Any, arguments: Sequence[Any], result: Any) -> None:
        """Count a call. It never raises: a call that cannot be counted is a hole."""
        self.calls += 1
        try:
            # Compiled code calls a recomputed operator that may draw random numbers through these.
            if operator.name() == "run_and_save_rng_state":
                operator, arguments, result = arguments[0], arguments[1:], result[1]
            elif operator.name() == "run_with_rng_state":
                operator, arguments = arguments[1], arguments[2:]
            if not self._sample.suspended:
                self._see(*_identify(operator), arguments, result)
        except Exception:
            self._holes.add(str(operator))

    def holes(self) -> list[str]:
        """Return the names of what the count lacks."""
        holes = self._holes | (self._allocating - self._transparent)
        if self._recomputes_compiled and self._model.has_frozen:
            holes.add("the gradients of a partly frozen model that compiled code recomputes")
        return sorted(holes)

    def totals(self) -> tuple[float, float]:
        """Return the FLOPs that are the rank's own, and those that tensor-parallel peers repeat."""
        own = repeated = 0.0
        for alike in self._products.values():
            compiled = alike.compiled_backward
            if 0 < 2 * alike.forward < compiled:  # A product has two gradients at most.
                compiled, self._recomputes_compiled = 2 * alike.forward, True
            flops = alike.forward + alike.backward + compiled
            share = alike.repeated / alike.forward if alike.forward else 0
            own, repeated = own + flops * (1 - share), repeated + flops * share
        return own, repeated

    def _see(self, library: str, name: str, role: str, args: Sequence[Any], result: Any) -> None:
        node = self._torch._C._current_autograd_node()
        if node is not None and (function := _custom_function(node)):
            if role == "allocation":
                self._allocating.add(function)
            elif role or "c10d" in library:
                self._transparent.add(function)
        if library == "_c10d_functional" and name.startswith("all_gather"):
            self._in_split_region = False
        if role in ("", "allocation") or not self._is_model_work(node):
            return
        if role == "heavy":
            self._holes.add(f"{library}::{name.removesuffix('_backward')}")
        elif role == "product":
            self._add(operators.measure(name, args, result), name, node)
        elif self._compiled and node is None:  # In eager steps, a module hook finds the tokens.
            caller = next((f for f in _frames() if f.f_code.co_name == "_call_impl"), None)
            self._sample.see_ids(caller and caller.f_locals.get("self"), args[1])

    def _is_model_work(self, node: Any) -> bool:
        """Return False for recomputation, validation, the optimizer and the compiler's trials."""
        torch = self._torch
        if torch._guards.TracingContext.try_get() or torch._guards.CompileContext.try_get():
            return False
        is_training_forward = is_training_pass()
        if node is not None:
            # Gradients are also enabled under `create_graph`, but then no Python code calls.
            names = (frame.f_code.co_name for frame in _frames())
            return not (is_training_forward and _RECOMPUTING.intersection(names))
        if is_training_forward:
            self._sample.evaluating = False
            return True
        in_module = any(frame.f_code.co_name == "_call_impl" for frame in _frames())
        return in_module and not self._sample.evaluating

    def _add(self, product: Product, name: str, node: Any) -> None:
        left, flops = product.left, float(product.flops)
        if product.sizes[1:2] == (1,) and node is None and not is_training_pass():
            return  # An outer product, such as the angles of a rotary embedding.
        mesh = getattr(left, "device_mesh", None) or getattr(product.right, "device_mesh", None)
        if mesh is not None:  # A DTensor's shapes are those of the whole mesh.
            flops /= mesh.size()
        is_convolution = product.kind == "convolution"
        precision = operators.precision_of(left.dtype, left.device.type, convolution=is_convolution)
        self.flops_by_precision[precision] += round(flops)
        sizes = sorted(-(-size // _PADDED_TO) for size in product.sizes)
        alike = self._products[(product.kind, mesh is None, *sizes)]
        if node is None:
            alike.forward += flops
            if self._is_repeated(product) and mesh is None:
                alike.repeated += flops
            self._note_forward(product)
        elif not node.name().startswith("CompiledFunction"):
            alike.backward += flops
        elif product.kind == "matrix":
            alike.compiled_backward += flops
        elif name.endswith("_backward"):
            alike.backward += flops
        else:
            self._recomputes_compiled = True

    def _is_repeated(self, product: Product) -> bool:
        """Return whether tensor-parallel peers compute this same forward product.

        They do if its weight is not split. Attention has none, and follows the product before it.
        """
        model, weight = self._model, product.right
        if not model.split_shapes or product.kind == "convolution":
            return True
        shape = tuple(sorted(product.sizes[1:]))
        if product.kind == "attention" or weight.dim() != 2:
            pass
        elif hasattr(weight, "placements"):
            self._in_split_region = not all(p.is_replicate() for p in weight.placements)
        elif shape not in model.whole_shapes:
            self._in_split_region |= shape in model.split_shapes
        elif shape not in model.split_shapes:
            self._in_split_region = False
        else:
            self._in_split_region = weight.data_ptr() in model.split_addresses
            is_known = self._in_split_region or weight.data_ptr() in model.whole_addresses
            # A copy that was cast or gathered has another address. An eager DTensor stays one.
            if not is_known and (self._compiled or not model.has_dtensors):
                self._holes.add(f"products with a {shape} weight that may or may not be split")
        return not self._in_split_region

    def _note_forward(self, product: Product) -> None:
        """Pass on what a forward product shows of the step's tokens."""
        self._sample.widths.update(product.sizes[2:])
        if product.kind == "attention":
            self._sample.attention_lengths.add(product.sizes[0])
        if not (self._compiled and self._model.tables):
            return
        # Compiled code looks tokens up in a fused kernel, so they are sought among its arguments.
        calls = [frame for frame in _frames() if frame.f_code.co_name == "compile_wrapper"]
        if calls and calls[-1] is not self._last_compiled_call:
            given = calls[-1].f_locals
            if self._sample.see_compiled_call([given.get("kwargs"), given.get("args")]):
                self._last_compiled_call = calls[-1]


def is_training_pass() -> bool:
    """Return whether gradients are recorded, or this is the forward of an autograd function."""
    torch = sys.modules["torch"]
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return bool(torch.is_grad_enabled() or in_function)


@functools.cache
def _identify(operator: Any) -> tuple[str, str, str]:
    """Return an operator's library, its name, and its role in a count ("" for none)."""
    library, _, name = operator.name().partition(".")[0].rpartition("::")
    library, name = library or "higher_order", name.removesuffix("_")
    if operators.is_counted(library, name):
        return library, name, "product"
    if library == "aten" and name == "embedding":
        return library, name, "embedding"
    if library == "aten" and _ALLOCATION.fullmatch(name):
        return library, name, "allocation"
    return library, name, "heavy" if operators.is_heavy(library, name) else ""


def _custom_function(node: Any) -> str | None:
    """Return the name of a node's autograd function, if that may launch a kernel of its own."""
    function = getattr(node, "_forward_cls", None)
    if function is None:
        name = node.name() if "CppNode" in node.name() else None
    else:
        name = None if function.__module__.startswith(_PLAIN_FUNCTIONS) else function.__name__
    return None if name is None or operators.LIGHT_KERNEL.search(name) else name


def _frames() -> Iterator[FrameType]:
    """Yield the callers, innermost first, as far as the start of a backward pass."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        yield frame
        frame = frame.f_back
