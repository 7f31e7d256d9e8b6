"""Reduce a PyTorch profiler trace to where its time went."""

#: The recorder's mark around each profiled step, before `#` and the step's index.
STEP_MARK = "scalability::step"
#: The step before those, which pays for the profiler's start.
LEAD_MARK = "scalability::lead"
#: Around a named section, which is no part of the step that holds it.
SECTION_MARK = "scalability::section"
#: Just before a collective is issued, before `#` and its index in the window.
CALL_MARK = "scalability::call"
