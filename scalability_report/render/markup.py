"""A document's tables as Markdown and LaTeX, to paste into a proposal. Text stays text."""

from __future__ import annotations

import re

from scalability_profiling.shared.wording import printable
from scalability_report.render.document import Column, Document, RowGroup, TextTable

_MARKDOWN = re.compile(r"[\\`*_\[\]<>|~&$#!@]|(?<=www)\.|:(?=\S)")
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these would be read as options of the line break before it.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    # pdfLaTeX lacks these, or joins them into other signs.
    "≈": r"$\approx$",
    "−": "$-$",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "₀": r"\textsubscript{0}",
    "₂": r"\textsubscript{2}",
    "\u00a0": "~",
    "`": r"\textasciigrave{}",
}


def as_markdown(document: Document) -> str:
    """Return the document's tables, and nothing else, as Markdown."""
    return "\n\n".join(map(_markdown_table, _tables(document))) + "\n"


def as_latex(document: Document) -> str:
    """Return the document's tables, and nothing else, as LaTeX for the booktabs package."""
    preamble = "% These tables need \\usepackage{booktabs}."
    return "\n\n".join([preamble, *map(_latex_table, _tables(document))]) + "\n"


def _tables(document: Document) -> list[TextTable]:
    return [block for block in document.blocks if isinstance(block, TextTable)]


def _head(column: Column) -> str:
    return f"{column.title} ({column.unit})" if column.unit else column.title


def _title(group: RowGroup) -> str:
    return f"{group.title} ({group.remark})" if group.remark else group.title


def _markdown(text: str) -> str:
    return _MARKDOWN.sub(lambda match: f"\\{match[0]}", printable(text))


def _markdown_table(table: TextTable) -> str:
    """Return a table as Markdown. Its cells cannot span a row, so group titles get a column."""
    named = any(group.title for group in table.groups)
    columns = (Column("Series", numeric=False), *table.columns) if named else table.columns
    heads = [_markdown(_head(column)) for column in columns]
    rules = ["--:" if column.numeric else ":--" for column in columns]
    rows = [
        ([_markdown(group.title if index else _title(group))] if named else [])
        + list(map(_markdown, row))
        for group in table.groups
        for index, row in enumerate(group.rows)
    ]
    lines = [f"| {' | '.join(cells)} |" for cells in (heads, rules, *rows)]
    return "\n".join([f"**Table.** {_markdown(table.caption)}", "", *lines])


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in printable(text))
    return re.sub("-(?=-)", "-{}", escaped)


def _latex_table(table: TextTable) -> str:
    def row(cells: list[str] | tuple[str, ...]) -> str:
        return " & ".join(map(_latex, cells)) + r" \\"

    lines = [
        r"\begin{table}[htbp]",
        r"\centering\small",
        rf"\caption{{{_latex(table.caption)}}}",
        rf"\begin{{tabular}}{{{''.join('r' if c.numeric else 'l' for c in table.columns)}}}",
        r"\toprule",
        row([column.title for column in table.columns]),
        *([row([c.unit for c in table.columns])] if any(c.unit for c in table.columns) else []),
    ]
    for group in table.groups:
        lines.append(r"\midrule")
        if group.title:
            title = rf"\textbf{{{_latex(group.title)}}} {_latex(group.remark)}".strip()
            lines.append(rf"\multicolumn{{{len(table.columns)}}}{{l}}{{{title}}} \\")
        lines += map(row, group.rows)
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}"])
