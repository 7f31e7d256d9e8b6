"""A document or a table as plain text."""

from __future__ import annotations

import textwrap

from rich.cells import cell_len

from scalability_report.render.document import Document, Heading, Items, Paragraph, TextTable
from scalability_report.wording import NOT_MEASURED, printable

_WIDTH = 100


def format_document(document: Document) -> str:
    """The title stays on one line. Pictures are left out."""
    parts = [f"{printable(document.title)}\n{_fill(document.subtitle)}".rstrip()]
    for block in document.blocks:
        if isinstance(block, Heading):
            parts.append(f"== {printable(block.text)} ==")
        elif isinstance(block, Paragraph):
            parts.append(_fill(block.text))
        elif isinstance(block, Items):
            parts.append(format_items(block))
        elif isinstance(block, TextTable):
            parts.append(format_table(block))
    return "\n\n".join(parts)


def format_items(block: Items) -> str:
    return "\n".join(_fill(f"{item.lead} {item.text}".strip(), "- ") for item in block.items)


def _fill(text: str, bullet: str = "") -> str:
    """A path or a name stays whole, so that it can be copied."""
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )


def format_table(table: TextTable) -> str:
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
