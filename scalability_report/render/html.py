"""A document as one HTML file that needs no network and runs no script."""

from __future__ import annotations

import base64
from importlib import resources
from pathlib import Path

import jinja2

from scalability_profiling.shared.wording import printable
from scalability_report.render.document import Document, Picture, split_code


def as_html(document: Document, stage: Path | None, *, whole_page: bool = True) -> str:
    """Return the document as an HTML page or, without `whole_page`, as a fragment.

    `stage` is the folder that holds each picture as an SVG file. Pictures are embedded as images,
    so that one SVG's ids and styles cannot affect another's.
    """
    pictures = {
        block.name: base64.b64encode((stage / f"{block.name}.svg").read_bytes()).decode()
        for block in document.blocks
        if stage and isinstance(block, Picture)
    }
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = environment.from_string(source)
    return template.render(
        document.as_data(), pictures=pictures, whole_page=whole_page, split_code=split_code
    )


def write_html(document: Document, stage: Path, target: Path) -> None:
    """Write the document as one HTML page, embedding its pictures from SVG files in `stage`."""
    target.write_text(as_html(document, stage), encoding="utf-8")
