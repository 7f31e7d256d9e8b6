"""A document, or only its tables, as Markdown. Text stays text."""

from __future__ import annotations

import re

from scalability_profiling.shared.wording import printable
from scalability_report.render.document import (
    Column,
    Document,
    Heading,
    Items,
    Paragraph,
    RowGroup,
    TextTable,
    split_code,
)

_SPECIAL = re.compile(r"[\\`*_\[\]<>|~&$#!@]|(?<=www)\.|:(?=\S)")
#: What makes a list or a rule of a line that starts with it.
_LINE_START = re.compile(r"^(\d+(?=[.)](?:\s|$))|(?=[-+=]))")


def tables_as_markdown(document: Document) -> str:
    """Return the document's tables, and nothing else."""
    return "\n\n".join(_table(table, "Table") for table in document.tables) + "\n"


def document_as_markdown(document: Document) -> str:
    """Return the whole document. It refers to each picture as a PNG file beside it."""
    parts = [f"# {_escape(document.title)}", _line(document.subtitle)]
    tables = pictures = 0
    for block in document.blocks:
        if isinstance(block, Heading):
            parts.append(f"## {_escape(block.text)}")
        elif isinstance(block, Paragraph):
            parts.append(_line(block.text))
        elif isinstance(block, Items):
            lines = (f"{_bold(_escape(i.lead))} {_line(i.text)}".strip() for i in block.items)
            parts.append("\n".join(f"- {line}" for line in lines))
        elif isinstance(block, TextTable):
            tables += 1
            parts.append(_table(block, f"Table {tables}"))
        else:
            pictures += 1
            parts.append(f"![Figure {pictures}]({block.name}.png)")
            parts.append(f"**Figure {pictures}.** {_escape(block.caption)}")
    return "\n\n".join(filter(None, parts)) + "\n"


def _escape(text: str) -> str:
    return _SPECIAL.sub(lambda match: f"\\{match[0]}", printable(text))


def _line(text: str) -> str:
    """Escape a text that starts a line, but keep its commands as code."""
    pieces = split_code(text)
    escaped = "`".join(p if index % 2 else _escape(p) for index, p in enumerate(pieces))
    return _LINE_START.sub(r"\1\\", escaped.strip(), count=1)


def _bold(escaped: str) -> str:
    return f"**{escaped.strip()}**" if escaped.strip() else ""


def _head(column: Column) -> str:
    return f"{column.title} ({column.unit})" if column.unit else column.title


def _title(group: RowGroup) -> str:
    return f"{group.title} ({group.remark})" if group.remark else group.title


def _table(table: TextTable, label: str) -> str:
    """Return a table under its caption. Cells cannot span a row, so group titles get a column."""
    named = any(group.title for group in table.groups)
    columns = (Column("Series", numeric=False), *table.columns) if named else table.columns
    rows = [
        [_escape(_head(column)) for column in columns],
        ["--:" if column.numeric else ":--" for column in columns],
    ]
    for group in table.groups:
        for index, row in enumerate(group.rows):
            title = [group.title if index else _title(group)] if named else []
            rows.append([_escape(cell) for cell in (*title, *row)])
        if group.is_total:
            rows[-1] = list(map(_bold, rows[-1]))
    lines = [f"| {' | '.join(cells)} |" for cells in rows]
    return "\n".join([f"**{label}.** {_escape(table.caption)}", "", *lines])
