"""When a step time counts as known, on synthetic times."""

import random

from scalability_profiling.recording.stability import StepTimes


def mean_when_stable(times_s):
    series = StepTimes()
    for count, time_s in enumerate(times_s):
        series.add(time_s)
        if count % 10 == 0 and series.uncertainty() <= 0.01:
            return series.mean_s
    return None


def test_noisy_steps_give_their_mean_within_twice_the_precision():
    def noisy(rng):
        noise = 0.0
        for _ in range(20_000):
            noise = 0.5 * noise + rng.gauss(0, 0.05)
            yield 0.1 * (1 + noise)

    errors = [abs(mean_when_stable(noisy(random.Random(seed))) / 0.1 - 1) for seed in range(100)]
    assert sum(error <= 0.02 for error in errors) >= 95


def test_steps_that_keep_slowing_down_are_never_stable():
    assert mean_when_stable(0.1 * (1 + step / 500) for step in range(2000)) is None


def test_a_moment_of_equal_steps_is_not_enough():
    assert mean_when_stable([0.001] * 2000) is None
    assert mean_when_stable([10.0] * 15) is None
