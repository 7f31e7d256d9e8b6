"""A document's parts. All strings are plain text: no renderer may read markup in them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Heading:
    text: str
    #: In a PDF, what comes before it has the first page to itself.
    ends_first_page: bool = False


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Item:
    text: str
    #: Set in bold before the text.
    lead: str = ""


@dataclass(frozen=True)
class Items:
    items: tuple[Item, ...]


@dataclass(frozen=True)
class Column:
    title: str
    unit: str = ""
    numeric: bool = True


@dataclass(frozen=True)
class RowGroup:
    """Rows under a line that spans the table. Names can be long, so they get no column."""

    title: str
    remark: str
    rows: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class TextTable:
    caption: str
    columns: tuple[Column, ...]
    groups: tuple[RowGroup, ...]


@dataclass(frozen=True)
class Picture:
    #: The figure's file name, without its suffix.
    name: str
    caption: str


Block = Heading | Paragraph | Items | TextTable | Picture


@dataclass(frozen=True)
class Document:
    title: str
    subtitle: str
    blocks: tuple[Block, ...]
    #: For a file's metadata. The subtitle shows them.
    authors: str = ""

    def as_data(self) -> dict[str, Any]:
        blocks = [{"kind": type(block).__name__, **asdict(block)} for block in self.blocks]
        head = {"title": self.title, "subtitle": self.subtitle, "authors": self.authors}
        return {**head, "blocks": blocks}

    def texts(self) -> Iterator[str]:
        pending: list[Any] = [self.as_data()]
        while pending:
            value = pending.pop()
            if isinstance(value, str):
                yield value
            elif isinstance(value, dict | list | tuple):
                pending += value.values() if isinstance(value, dict) else value
