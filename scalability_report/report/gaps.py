"""The one line that says what a study did not measure."""

from __future__ import annotations

from scalability_profiling.shared.wording import listing
from scalability_report.analysis.cautions import not_measured
from scalability_report.analysis.results import Results
from scalability_report.analysis.series import group_by
from scalability_report.render.document import Item


def gaps(results: Results) -> tuple[Item | None, set[str]]:
    """Return the line, and the warnings that it stands for: those that hold for all runs."""
    runs = results.runs
    whole = [gap for gap in not_measured(runs) if gap.everywhere]
    pairs = [(gap.subject, gap.reason) for gap in whole]
    if not any(m.ranks for steady in runs for m in steady.counted):
        pairs.append(("where the time went", "only recorded jobs show it"))
    if not any(steady.run.wall for steady in runs):
        pairs.append(("start-up", ""))
    parts = [
        listing(subject for subject, _ in same) + (f" ({reason})" if reason else "")
        for reason, same in group_by(pairs, lambda pair: pair[1]).items()
    ]
    line = Item(f"{'; '.join(parts)}.", "Not measured:") if parts else None
    return line, {gap.sentence for gap in whole}
