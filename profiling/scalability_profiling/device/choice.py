"""Find the devices that a rank trains on."""

from __future__ import annotations

from scalability_profiling.device import cuda

#: A device with less than this share of the busiest one's allocations was only touched. A barrier
#: allocates one tensor and a checkpoint one per parameter, while every step allocates several.
LEAST_SHARE = 0.05
#: With fewer allocations for each step than this, steps replay a CUDA graph and leave no trace.
LEAST_ALLOCATIONS_PER_STEP = 0.5


class DeviceChoice:
    """Tells the devices that train from those only touched, by where allocations go on.

    The current device is no guide, since a script may move its model and never call `set_device`.
    Nor is memory enough: a barrier or `torch.load` leaves some on GPU 0 in every rank.
    """

    def __init__(self) -> None:
        self._allocations_before: dict[int, int] | None = None

    def look(self, steps: int) -> list[int]:
        """Return the devices in use after so many steps, the main one first.

        Memory alone decides at a first look, and where steps allocate nothing.
        """
        held_bytes = cuda.reserved_bytes()
        counts = {device: cuda.allocations(device) for device in held_bytes}
        if self._allocations_before is None:
            self._allocations_before = counts
        fresh = {d: count - self._allocations_before.get(d, 0) for d, count in counts.items()}
        if sum(fresh.values()) < LEAST_ALLOCATIONS_PER_STEP * steps:
            fresh = dict.fromkeys(fresh, 0)
        least = LEAST_SHARE * max(fresh.values(), default=0)
        used = [device for device in held_bytes if fresh[device] >= least]
        return sorted(used, key=lambda device: (-fresh[device], -held_bytes[device]))

    def restart(self) -> None:
        """Forget what was allocated so far, because training is only about to begin."""
        self._allocations_before = None
