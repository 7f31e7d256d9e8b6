"""Read the tables of a Markdown document as plain text, each with the words above it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from markdown_it import MarkdownIt
from markdown_it.token import Token

_HAS_TABLE = re.compile(r"^(?=[^\n]*\|)[ \t>|:]*-[ \t|:-]*\r?$", re.MULTILINE)
_FOOTNOTE = re.compile(r"\[\^[^\]\s]{1,40}\]|(?<=\S) ?\[\d{1,2}\]$|[*†‡]{1,4}$")
#: Stands for a line break until the characters on both sides of it are known.
_BREAK = "\n"


@dataclass
class MarkdownTable:
    """A table's cells, and the text that introduces it."""

    #: The nearest heading above the table.
    heading: str
    #: The paragraph directly above the table, if there is one.
    paragraph: str
    #: Every heading that the table stands under, the outermost first.
    outline: str
    #: Each row with its line in the file, the header first.
    rows: list[tuple[int, list[str]]] = field(default_factory=list)


def markdown_tables(text: str) -> Iterator[MarkdownTable]:
    """Yield the tables of a document. Those inside code blocks are not Markdown, and are left."""
    if "|" not in text or not _HAS_TABLE.search(text):
        return
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    headings: dict[str, str] = {}
    paragraph, table = "", MarkdownTable("", "", "")
    for opening, token in zip([Token("", "", 0), *tokens], tokens, strict=False):
        if token.type == "table_open":
            heading = headings[max(headings)] if headings else ""
            table = MarkdownTable(heading, paragraph, ", ".join(headings.values()))
        elif token.type == "tr_open" and token.map:
            table.rows.append((token.map[0] + 1, []))
        elif token.type == "inline" and opening.tag in ("th", "td"):
            table.rows[-1][1].append(_plain_text(token))
        elif token.type == "inline" and opening.type == "heading_open":
            headings = {tag: words for tag, words in headings.items() if tag < opening.tag}
            headings[opening.tag], paragraph = _plain_text(token), ""
        elif token.type == "inline":
            paragraph = "" if opening.level else _plain_text(token)
        elif token.type in ("fence", "code_block", "table_close"):
            paragraph = ""
        if token.type == "table_close":
            yield table


def _plain_text(inline: Token) -> str:
    """Return the text that a reader sees, without footnote marks and what is struck out."""
    parts: list[str] = []
    is_hidden = False
    for child in inline.children or ():
        tag = child.content.casefold() if child.type == "html_inline" else ""
        if tag == "<sup>" and parts and re.search(r"(?<![\d.,])(10|2)$", parts[-1]):
            parts.append("^")  # It may be a power, which must not be read as its base.
        elif child.type == "s_open" or tag in ("<sup>", "<s>", "<del>"):
            is_hidden = True
        elif child.type == "s_close" or tag in ("</sup>", "</s>", "</del>"):
            is_hidden = False
        elif child.type.endswith("break") or tag.startswith("<br"):
            parts.append(_BREAK)
        elif child.type in ("text", "code_inline") and not is_hidden:
            parts.append(child.content)
    lines = (" ".join(line.split()) for line in "".join(parts).split(_BREAK))
    # Two numbers with only a space between them would be read as one, such as 100 200.
    text = re.sub(rf"(?<=\d){_BREAK}(?=\d)", "; ", _BREAK.join(filter(None, lines)))
    return _FOOTNOTE.sub("", text.replace(_BREAK, " ")).strip()
