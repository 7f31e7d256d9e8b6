import time

from scalability_profiling.recording import stopwatch, window


class FakeClock:
    def __init__(self, monkeypatch):
        self.now_ns = 10**12
        for module in (time, stopwatch, window):
            monkeypatch.setattr(module, "perf_counter_ns", lambda: self.now_ns)

    def sleep(self, seconds):
        self.now_ns += round(seconds * 1e9)
