"""Reduce a PyTorch profiler trace to where its time went."""

#: The recorder's mark around each profiled step, before `#` and the step's index.
STEP_MARK = "scalability::step"
#: The step before those, which pays for the profiler's start.
LEAD_MARK = "scalability::lead"
