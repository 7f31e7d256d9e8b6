import time

from scalability_profiling.recording import lifetime, stopwatch, window
from scalability_profiling.shared import processes


class FakeClock:
    def __init__(self, monkeypatch):
        self.now_ns = 10**12
        for module in (time, stopwatch, window):
            monkeypatch.setattr(module, "perf_counter_ns", lambda: self.now_ns)
        self._monkeypatch = monkeypatch
        monkeypatch.setattr(processes, "age_ns", lambda pid: self.now_ns - self._born_ns)
        self.start_process()

    def start_process(self):
        """What is recorded from here on belongs to a process that starts now."""
        self._born_ns = self.now_ns
        self._monkeypatch.setattr(lifetime, "current", lifetime.Lifetime())

    def sleep(self, seconds):
        self.now_ns += round(seconds * 1e9)
