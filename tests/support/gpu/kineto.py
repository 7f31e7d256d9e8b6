"""Kineto beneath torch's real profiler classes: it writes the simulated device's trace."""

import json
import os
from pathlib import Path
from unittest import mock

import torch


class Kineto:
    """Starting, running and stopping it costs the host time, as the real one does."""

    def __init__(self, node, start_s=0.3, stop_s=0.6, per_launch_s=20e-6):
        self.node, self.start_s, self.stop_s = node, start_s, stop_s
        self.per_launch_s = per_launch_s
        #: Its buffers are full after so many kernels.
        self.capacity = None
        #: Whether torch can ask it that, as recent releases can.
        self.tells_when_full = True
        #: When each profile began, and what TEARDOWN_CUPTI was as each ended.
        self.started_ns, self.teardowns = [], []
        self._first = self._marks = None
        self._metadata = {}

    def install(self, stack):
        module, kinds = torch.autograd.profiler, torch.profiler.ProfilerActivity
        for owner, name, stand_in in (
            (module, "_supported_activities", lambda: {kinds.CPU, kinds.CUDA}),
            (module, "_prepare_profiler", lambda *_, **__: None),
            (module, "_enable_profiler", lambda *_: self._start()),
            (module, "_disable_profiler", self._stop),
            (module.record_function, "__enter__", lambda mark: self._enter(mark)),
            (module.record_function, "__exit__", lambda mark, *_: self._exit(mark)),
            (torch.autograd, "_add_metadata_json", self._metadata.__setitem__),
            (torch.autograd, "_is_kineto_stopped", self._is_stopped),
        ):
            stack.enter_context(mock.patch.object(owner, name, stand_in))

    def _start(self):
        self.started_ns.append(self.node.now_ns)
        self.node.sleep(self.start_s)
        self.node.launch_overhead_s = self.per_launch_s
        self._first, self._marks = len(self.node.kernels), []

    def _is_stopped(self):
        if self.capacity is None or self._marks is None or not self.tells_when_full:
            return False
        return len(self.node.kernels) - self._first > self.capacity

    def _enter(self, mark):
        mark.began_ns = self.node.now_ns
        self.node.sleep(1e-6)
        return mark

    def _exit(self, mark):
        if self._marks is not None:
            self._marks.append((mark.name, mark.began_ns, self.node.now_ns))

    def _stop(self):
        events = [_event("user_annotation", *mark) for mark in self._marks]
        kernels = self.node.kernels[self._first :][: self.capacity]
        for number, kernel in enumerate(kernels):
            at_ns = kernel.launched_ns
            events.append(_event("cuda_runtime", "cudaLaunchKernel", at_ns - 5000, at_ns, number))
            if kernel.end_ns <= self.node.now_ns:
                times_ns = (kernel.start_ns, kernel.end_ns)
                events.append(_event("kernel", kernel.name, *times_ns, number, kernel.arguments))
        trace = {name: json.loads(text) for name, text in self._metadata.items()}
        self.teardowns.append(os.environ.get("TEARDOWN_CUPTI"))
        self.node.launch_overhead_s, self._marks = 0.0, None
        self.node.sleep(self.stop_s)
        result = mock.create_autospec(torch.autograd._ProfilerResult, instance=True)
        result.save = lambda path: Path(path).write_text(
            json.dumps({**trace, "traceEvents": events})
        )
        return result


def _event(category, name, start_ns, end_ns, correlation=None, arguments=()):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "ts": start_ns / 1000 - 5e8,  # The trace has a clock of its own.
        "dur": (end_ns - start_ns) / 1000,
        "args": {"correlation": correlation, **dict(arguments)},
    }
