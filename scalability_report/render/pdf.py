"""Typeset a document with Typst."""

from __future__ import annotations

import json
import re
from importlib import resources
from pathlib import Path
from typing import Any

import typst

from scalability_profiling.errors import ScalabilityError
from scalability_profiling.shared.wording import printable
from scalability_report.figures.fonts import Fonts
from scalability_report.render.document import Document, split_code


def write_pdf(document: Document, fonts: Fonts, stage: Path, target: Path) -> None:
    """Typeset the document, and write the PDF to `target`.

    `stage` is a scratch folder that holds each picture as an SVG file.
    """
    data = _printable({**document.as_data(), "fonts": fonts.families})
    for block in data["blocks"]:
        for part in [block] if block["kind"] == "Paragraph" else block.get("items", ()):
            part["pieces"] = split_code(part["text"])
    (stage / "document.json").write_text(json.dumps(data))
    template = stage / "report.typ"
    template.write_bytes(resources.files(__package__).joinpath(template.name).read_bytes())
    try:
        pdf = typst.compile(
            str(template),
            root=str(stage),
            font_paths=[str(folder) for folder in fonts.folders],
            ignore_system_fonts=True,  # So that the report looks the same on every machine.
        )
    except typst.TypstError as error:
        raise ScalabilityError(f"The PDF could not be typeset: {error}") from None
    assert isinstance(pdf, bytes)
    target.write_bytes(pdf)


def count_pages(path: Path) -> int:
    """Return the number of pages of a PDF that `write_pdf` wrote."""
    return len(re.findall(rb"/Type\s*/Page\b", path.read_bytes()))


def _printable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _printable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_printable(item) for item in value]
    return printable(value) if isinstance(value, str) else value
