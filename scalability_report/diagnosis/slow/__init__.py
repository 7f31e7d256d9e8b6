"""Find the ranks that slow a job down, and what they cost."""
