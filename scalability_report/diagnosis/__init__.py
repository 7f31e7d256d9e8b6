"""Find the rank behind a hang or a slowdown. See docs/diagnosis.md."""
