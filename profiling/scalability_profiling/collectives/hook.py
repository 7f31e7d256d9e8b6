"""Put a kernel on torch's `c10d` operators, for as long as anyone listens.

DDP, FSDP, DTensor and compiled graphs all reach a backend through these operators. Our kernel sits
at the last dispatch key before the backend's, notes the call and passes it on unchanged. That
leans on private names, so it is tried on a group without peers before it is trusted.
"""

from __future__ import annotations

import atexit
import contextlib
import threading
from collections.abc import Callable
from time import perf_counter_ns, sleep
from typing import Any

from scalability_profiling.collectives.calls import Call, Listener
from scalability_profiling.collectives.operators import OPERATORS, Operator, measure
from scalability_profiling.collectives.tracker import Tracker
from scalability_profiling.errors import ScalabilityError
from scalability_profiling.shared.bandwidth import operation_of
from scalability_profiling.shared.error_text import describe_error

#: How long pending calls are waited for when a listener stops or reports.
SETTLE_S = 2.0
#: How long gloo's threads are given to release their last tensors before Python exits.
GLOO_EXIT_WAIT_S = 0.1

_lock = threading.RLock()
_hook: _Hook | None = None


def listen(listener: Listener, *, time_devices: bool) -> Tracker:
    """Tell the listener of every collective from now on, and return the process's tracker.

    Raises ScalabilityError where this torch cannot be hooked.
    """
    global _hook
    with _lock:
        if _hook is None:
            _hook = _install()
            atexit.unregister(_let_threads_finish)
            atexit.register(_let_threads_finish)
            atexit.register(_remove)
        # Replaced whole, since other threads may be going through them.
        _hook.tracker.listeners = {**_hook.tracker.listeners, listener: time_devices}
        return _hook.tracker


def stop_listening(listener: Listener) -> None:
    """Remove a listener and wait briefly for pending calls. The last one unhooks torch."""
    with _lock:
        if _hook is None or listener not in _hook.tracker.listeners:
            return
        tracker = _hook.tracker
        tracker.listeners = {key: v for key, v in tracker.listeners.items() if key != listener}
        if tracker.listeners:
            tracker.settle(SETTLE_S)
        else:
            _remove()


def _let_threads_finish() -> None:
    """Pause at exit: torch aborts if a gloo thread still has a tensor to release then."""
    sleep(GLOO_EXIT_WAIT_S)


def _install() -> _Hook:
    undo = contextlib.ExitStack()
    try:
        import torch

        hook = _Hook(torch, undo)
        hook.try_out()
    except Exception as error:
        undo.close()
        raise ScalabilityError(
            f"collectives cannot be captured with this build of torch ({describe_error(error)})"
        ) from None
    return hook


def _remove() -> None:
    global _hook
    hook, _hook = _hook, None
    atexit.unregister(_remove)
    if hook is not None:
        hook.undo.close()
        hook.tracker.settle(SETTLE_S)
        for call in list(hook.tracker.pending):
            hook.tracker.end(call, None)


class _Hook:
    """The kernels and patches that are installed in torch. Closing `undo` removes them."""

    def __init__(self, torch: Any, undo: contextlib.ExitStack) -> None:
        self._torch, self.undo = torch, undo
        self.tracker = Tracker(torch)
        self._after = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        self._sees_functional_waits = False
        for name, operator in OPERATORS.items():
            if hasattr(torch.ops.c10d, name):
                overload = getattr(torch.ops.c10d, name).default
                self._register("c10d", name, self._kernel(overload, operator))
        base = torch.distributed.Work
        for work in (base, *base.__subclasses__()):
            if "wait" in vars(work):
                undo.callback(setattr, work, "wait", vars(work)["wait"])
                work.wait = self._hide_from_compiler(self.tracker.host.wrap_wait(work.wait))
        device, group = self.tracker.device, torch.distributed.ProcessGroup
        start, end = group._start_coalescing, group._end_coalescing
        for name, wrapped in (
            ("_start_coalescing", device.wrap_batch_start(start)),
            ("_end_coalescing", device.wrap_batch_end(end, self.tracker.complain)),
        ):
            undo.callback(setattr, group, name, vars(group)[name])
            setattr(group, name, self._hide_from_compiler(wrapped))

    def try_out(self) -> None:
        """Run an all-reduce on a group without peers, and raise unless the hook sees it."""
        torch, dist, seen = self._torch, self._torch.distributed, list[Call]()
        fake = torch._C._distributed_c10d.FakeProcessGroup
        kind = dist.ProcessGroup.BackendType.CUSTOM
        if hasattr(dist.ProcessGroup, "_set_default_backend"):
            group = dist.ProcessGroup(dist.HashStore(), 0, 1)
            group._set_default_backend(kind)
        else:  # Older releases of torch.
            group = dist.ProcessGroup(dist.HashStore(), 0, 1, dist.ProcessGroup.Options("fake"))
        backend = getattr(fake, "_create_internal", fake)(0, 1)
        group._register_backend(torch.device("cpu"), kind, backend)
        group._set_group_name("scalability-trial")
        self.tracker.listeners = {lambda call: seen.append: False}
        group.allreduce([torch.zeros(3, dtype=torch.float32, device="cpu")]).wait()
        self.tracker.listeners = {}
        self.tracker.groups.clear()
        if [(call.operation, call.size_bytes) for call in seen] != [("all_reduce", 12)]:
            raise RuntimeError(self.tracker.fault or "a trial all-reduce was not seen")

    def _register(self, namespace: str, name: str, kernel: Callable[..., Any]) -> None:
        library = self._torch.library.Library(namespace, "IMPL")
        self.undo.callback(library._destroy)
        library.impl(name, self._hide_from_compiler(kernel), "BackendSelect", with_keyset=True)

    def _hide_from_compiler(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return the function, marked so that torch.compile does not trace it.

        It would be traced after a graph break. `compiler.disable` would import too much.
        """
        frames = self._torch._C._dynamo.eval_frame
        if hasattr(frames, "_FrameAction"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        else:  # Older releases of torch.
            frames.skip_code(function.__code__)
        return function

    def _kernel(self, overload: Any, operator: Operator) -> Callable[..., Any]:
        """Return a kernel for one operator, which tracks each call and passes it on."""
        tracker, after, redispatch = self.tracker, self._after, overload.redispatch
        dist, operation = self._torch.distributed, operation_of(operator.function) or "unknown"
        unbox_group, unbox_work = dist.ProcessGroup.unbox, dist.Work.unbox
        names = [argument.name for argument in overload._schema.arguments]
        # Trailing arguments that have their default are not passed, and async_op's is True.
        async_at = names.index("async_op") if "async_op" in names else len(names)
        blocks = not overload._schema.returns
        functional = overload.__name__.startswith("reduce_scatter_tensor_coalesced")

        def kernel(keyset: Any, *arguments: Any, **keywords: Any) -> Any:
            call = begun = None
            try:
                size_bytes, tensor = measure(arguments[operator.payload])
                if tensor is not None and not tensor.is_meta:  # Meta tensors come from tracing.
                    group = unbox_group(arguments[operator.group])
                    peer = -1 if operator.peer is None else arguments[operator.peer]
                    size_bytes = 0 if operation == "barrier" else size_bytes
                    on_host = tensor.is_cpu or _runs_on_gloo(group, tensor)
                    call = tracker.begin(operator, operation, group, size_bytes, peer, not on_host)
                    if not on_host and tensor.is_cuda and any(tracker.listeners.values()):
                        begun = tracker.device.begin(call, group, tensor, arguments[0])
            except Exception as error:
                tracker.complain(error)
            if call is None:
                return redispatch(keyset & after, *arguments, **keywords)
            try:
                result = redispatch(keyset & after, *arguments, **keywords)
            except BaseException:
                call.failed = True
                if blocks:
                    tracker.end(call, None)
                else:
                    tracker.withdraw(call)
                raise
            try:
                if blocks:
                    tracker.end(call, perf_counter_ns() - call.start_ns)
                elif not on_host and begun is None:
                    tracker.end(call, None)
                else:
                    work = unbox_work(result[-1] if type(result) is tuple else result)
                    synchronous = len(arguments) > async_at and not arguments[async_at]
                    if begun is not None:
                        tracker.device.follow(begun, work, synchronous=synchronous)
                    elif work is None:
                        tracker.end(
                            call, perf_counter_ns() - call.start_ns if synchronous else None
                        )
                    else:
                        output = self._functional_output(arguments[0]) if functional else None
                        tracker.host.follow(call, work, synchronous, output)
            except Exception as error:
                tracker.complain(error)
                tracker.end(call, None)
            return result

        return kernel

    def _functional_output(self, outputs: list[Any]) -> Any:
        """Return the tensor that a functional collective's caller waits on, and hook that wait.

        DTensor waits in C++. Only gloo's reduce-scatter needs that wait seen, so it is hooked late.
        """
        if not self._sees_functional_waits:
            self._sees_functional_waits = True
            wait = self._torch.ops._c10d_functional.wait_tensor.default.redispatch

            def kernel(keyset: Any, tensor: Any) -> Any:
                if tensor.is_meta:
                    return wait(keyset & self._after, tensor)
                return self.tracker.host.wait_for_output(wait, keyset & self._after, tensor)

            self._register("_c10d_functional", "wait_tensor", kernel)
        return outputs[0]


def _runs_on_gloo(process_group: Any, tensor: Any) -> bool:
    return type(process_group._get_backend(tensor.device)).__name__ == "ProcessGroupGloo"
