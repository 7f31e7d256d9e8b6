"""A document's parts. Strings are plain text, except for the code that `split_code` finds."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from scalability_profiling.shared.wording import NOT_MEASURED, printable

Paper = Literal["a4", "letter"]

#: How the commands and calls that our sentences recommend begin. A sentence may also hold a user's
#: name or a line of a job's output, and backticks around anything else are theirs.
_RECOMMENDED = (
    *("scalability", "mlflow", "python", "py-spy", "torchrun", "sbatch", "srun", "sacct"),
    *("nvidia-smi", "dmesg", "df", "ibstat", "ip", "timeout", "--shm-size", "--ipc"),
    *("torch", "loss", "init_process_group", "@record"),
)
_CODE = re.compile(rf"`((?:{'|'.join(_RECOMMENDED)})(?:[ .=][^`]*)?)`")


def split_code(text: str) -> list[str]:
    """Cut a paragraph's or an item's text into prose and code, in turn and starting with prose.

    Code is a command between backticks, and comes without them. Both are still to be escaped.
    """
    return _CODE.split(printable(text))


def with_spread(figure: str, spread: float) -> str:
    """Return a table's figure with its spread in as many decimals, such as "1.50 ± 0.02"."""
    return f"{figure} ± {spread:,.{len(figure.partition('.')[2])}f}"


@dataclass(frozen=True)
class Heading:
    text: str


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
    """A bulleted list."""

    items: tuple[Item, ...]


@dataclass(frozen=True)
class Column:
    """A table's column. A numeric one is aligned to the right."""

    title: str
    unit: str = ""
    numeric: bool = True


@dataclass(frozen=True)
class RowGroup:
    """Rows under a line that spans the table. Names can be long, so they get no column."""

    title: str
    remark: str
    rows: tuple[tuple[str, ...], ...]
    #: Whether the rows sum up those above. They get a rule above them, and the last one is bold.
    is_total: bool = False


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are already formatted as text."""

    caption: str
    columns: tuple[Column, ...]
    groups: tuple[RowGroup, ...]

    def narrowed(self, blank: tuple[str, ...] = (NOT_MEASURED,)) -> TextTable:
        """Return the table without the columns in which every cell is `blank`."""
        rows = [row for group in self.groups for row in group.rows]
        kept = [i for i in range(len(self.columns)) if any(row[i] not in blank for row in rows)]
        groups = tuple(
            replace(g, rows=tuple(tuple(row[i] for i in kept) for row in g.rows))
            for g in self.groups
        )
        return TextTable(self.caption, tuple(self.columns[i] for i in kept), groups)


@dataclass(frozen=True)
class Picture:
    """A figure and its caption."""

    #: The figure's file name, without its suffix.
    name: str
    caption: str


Block = Heading | Paragraph | Items | TextTable | Picture


@dataclass(frozen=True)
class Document:
    """A title and a sequence of blocks, in no particular output format."""

    title: str
    subtitle: str
    blocks: tuple[Block, ...]
    #: For a file's metadata. The subtitle shows them.
    authors: str = ""
    paper: Paper = "a4"
    #: Shown beside the number of each page.
    footer: str = "Scalability report"
    #: The size of the text in a compact layout, for a document with a page limit.
    compact_pt: float | None = None

    @property
    def tables(self) -> list[TextTable]:
        return [block for block in self.blocks if isinstance(block, TextTable)]

    def as_data(self) -> dict[str, Any]:
        """Return the document as plain data for a template. A block's class name is its `kind`."""
        blocks = [{"kind": type(block).__name__, **asdict(block)} for block in self.blocks]
        return {
            "title": self.title,
            "subtitle": self.subtitle,
            "authors": self.authors,
            "paper": self.paper,
            "footer": self.footer,
            "compact_pt": self.compact_pt,
            "blocks": blocks,
        }

    def texts(self) -> Iterator[str]:
        """Yield every string in the document, in no particular order."""
        pending: list[Any] = [self.as_data()]
        while pending:
            value = pending.pop()
            if isinstance(value, str):
                yield value
            elif isinstance(value, dict | list | tuple):
                pending += value.values() if isinstance(value, dict) else value
