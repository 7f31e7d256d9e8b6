"""A document or a table as plain text."""

from __future__ import annotations

import textwrap

from rich.cells import cell_len

from scalability_profiling.shared.wording import printable
from scalability_report.render.document import Document, Heading, Items, Paragraph, TextTable

#: The characters at which text wraps, and the fewest at which a table's caption does.
_WIDTH, _MIN_CAPTION_WIDTH = 100, 60


def format_document(document: Document) -> str:
    """Return the document as wrapped text, with its title on one line and no pictures."""
    parts = [f"{printable(document.title)}\n{_fill(document.subtitle)}".rstrip()]
    for block in document.blocks:
        if isinstance(block, Heading):
            parts.append(f"== {printable(block.text)} ==")
        elif isinstance(block, Paragraph):
            parts.append(_fill(block.text))
        elif isinstance(block, Items):
            parts.append("\n".join(_fill(f"{i.lead} {i.text}".strip(), "- ") for i in block.items))
        elif isinstance(block, TextTable):
            parts.append(format_table(block))
    return "\n\n".join(parts)


def _fill(text: str, bullet: str = "") -> str:
    """Wrap text to the width, keeping each path or name whole so that it can be copied."""
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )


def format_table(table: TextTable) -> str:
    """Return the table as aligned text. To fit a terminal, it drops columns of only dashes."""
    table = table.narrowed()
    rows = [row for group in table.groups for row in group.rows]
    heads = [tuple(c.title for c in table.columns), tuple(c.unit for c in table.columns)]
    widths = [
        max(cell_len(printable(cell)) for cell in cells)
        for cells in zip(*heads, *rows, strict=True)
    ]

    def line(row: tuple[str, ...]) -> str:
        cells = []
        for text, column, width in zip(map(printable, row), table.columns, widths, strict=True):
            padding = " " * (width - cell_len(text))
            cells.append(padding + text if column.numeric else text + padding)
        return "  ".join(cells).rstrip()

    full_width = sum(widths) + 2 * (len(widths) - 1)
    lines = [*filter(None, map(line, heads)), "-" * full_width]
    for group in table.groups:
        if group.title:
            lines.append(printable(": ".join(filter(None, [group.title, group.remark]))))
        lines += map(line, group.rows)
    return "\n".join(
        [
            *lines,
            "-" * full_width,
            textwrap.fill(table.caption, max(full_width, _MIN_CAPTION_WIDTH)),
        ]
    )
