"""A table as plain text."""

from __future__ import annotations

import textwrap

from rich.cells import cell_len

from scalability_report.document.model import Table
from scalability_report.wording import NOT_MEASURED, printable


def format_table(table: Table) -> str:
    """Columns in which nothing was measured are left out, so that it fits a terminal."""
    rows = [row for group in table.groups for row in group.rows]
    shown = [i for i in range(len(table.columns)) if any(row[i] != NOT_MEASURED for row in rows)]
    heads = [tuple(c.title for c in table.columns), tuple(c.unit for c in table.columns)]
    widths = {i: max(cell_len(printable(row[i])) for row in heads + rows) for i in shown}

    def line(row: tuple[str, ...]) -> str:
        cells = []
        for index, width in widths.items():
            text = printable(row[index])
            padding = " " * (width - cell_len(text))
            cells.append(padding + text if table.columns[index].numeric else text + padding)
        return "  ".join(cells).rstrip()

    full_width = sum(widths.values()) + 2 * (len(widths) - 1)
    lines = [*filter(None, map(line, heads)), "-" * full_width]
    for group in table.groups:
        if group.title:
            lines.append(printable(": ".join(filter(None, [group.title, group.remark]))))
        lines += map(line, group.rows)
    return "\n".join([*lines, "-" * full_width, textwrap.fill(table.caption, max(full_width, 60))])
