"""A document as one HTML file that needs no network and runs no script."""

from __future__ import annotations

import base64
from importlib import resources
from pathlib import Path

import jinja2

from scalability_report.render.document import Document, Picture
from scalability_report.wording import printable


def as_html(document: Document, workshop: Path | None, *, whole_page: bool = True) -> str:
    """`workshop` holds each picture as an SVG file.

    Pictures are embedded as images, in which an SVG's ids and styles stay its own.
    """
    pictures = {
        block.name: base64.b64encode((workshop / f"{block.name}.svg").read_bytes()).decode()
        for block in document.blocks
        if workshop and isinstance(block, Picture)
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
    return template.render(document.as_data(), pictures=pictures, whole_page=whole_page)


def write_html(document: Document, workshop: Path, target: Path) -> None:
    target.write_text(as_html(document, workshop), encoding="utf-8")
