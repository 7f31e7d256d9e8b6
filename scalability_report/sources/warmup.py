"""Find the end of the warm-up among times that another program logged."""

from __future__ import annotations

import numpy as np

from scalability_profiling.shared.attribution.arrays import Floats
from scalability_profiling.shared.job.periods import first_settled

#: Times are capped at this multiple of their median, so that they fit into nanoseconds.
_MAX_TIME_RATIO = 1e6


def first_steady(times_s: Floats) -> int:
    """Return the index of the first steady time, by the recorder's rule.

    The median is scaled to a second, since a time per token is far below that rule's resolution.
    """
    capped = np.minimum(times_s / np.median(times_s), _MAX_TIME_RATIO)
    return first_settled((capped * 1e9).astype(np.int64))
