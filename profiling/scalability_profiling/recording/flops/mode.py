"""Show each operator call to a tally. Import this only once the script has imported torch."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch._dynamo  # Else torch imports it within an operator, where that could fail.
from torch.utils._python_dispatch import TorchDispatchMode

from scalability_profiling.recording.flops.tally import Tally


class _Observer(TorchDispatchMode):
    """Runs each operator as it is. Unlike torch's counter, it decomposes none."""

    supports_higher_order_operators = True
    tally: Tally | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Compiled code then runs compiled, and shows the operators that it calls.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (tally := self.tally) is not None:
            tally.see(func, args, result)
        return result


_observer = _Observer()  # type: ignore[no-untyped-call]


def start(tally: Tally) -> bool:
    """Begin to observe this thread and its backward passes. Returns False inside another mode."""
    if torch._C._len_torch_dispatch_stack():
        return False  # On leaving, that mode would take ours off the stack in place of itself.
    _observer.tally = tally
    # Not `with`, whose global flags go wrong unless the script's own modes nest with ours.
    torch._C._push_on_torch_dispatch_stack(_observer)
    return True


def stop() -> None:
    """Stop observing. Modes that the script has entered since stay as they are."""
    _observer.tally = None
    depths = range(torch._C._len_torch_dispatch_stack())
    modes: list[Any] = [torch._C._get_dispatch_stack_at(depth) for depth in depths]
    if _observer in modes:
        above = modes[modes.index(_observer) + 1 :]
        for _ in range(len(above) + 1):
            torch._C._pop_torch_dispatch_stack(None)
        for mode in above:
            torch._C._push_on_torch_dispatch_stack(mode)


os.register_at_fork(after_in_child=stop)  # A loader's worker would keep the observer for good.
