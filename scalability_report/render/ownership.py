"""Tell the files that we wrote, which may be replaced, from everyone else's.

A report's files are known by their digests in its report.json, so that an edited one is spared. Any
other file, and a report of a release that noted no digests, is known by traits of its content. A
proposal's files are known only by their digests in its proposal.json.
"""

from __future__ import annotations

import contextlib
import gzip
import hashlib
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from scalability_profiling.errors import InputError
from scalability_profiling.shared.nesting import load_json
from scalability_profiling.shared.wording import listing

DOCUMENTS = ("report.pdf", "report.html", "report.json", "summary.csv", "tables.md", "tables.tex")
PROPOSAL_DOCUMENTS = tuple(f"proposal.{kind}" for kind in ("pdf", "tex", "md", "html", "json"))
#: The figure that proposal.tex includes, and the one that proposal.md does.
PROPOSAL_FIGURES = ("proposal-scaling.pdf", "proposal-scaling.png")

#: Far above a report of thousands of runs. A larger file is not even read.
_MAX_BYTES = 2**28
#: Every figure is 7 inches wide, and is saved at 160 dots an inch.
_WIDTH_PIXELS, _DOTS_PER_INCH = 1120, 160
_REPORT_KEYS = frozenset({"schema_version", "experiment", "points", "runs", "figures"})
_PROPOSAL_KEYS = frozenset({"schema_version", "unit", "total", "rows", "sha256"})


def check_replaceable(folder: Path, names: Iterable[str], inputs: Sequence[Path] = ()) -> None:
    """Raise InputError unless each name is free in `folder`, or is a file of ours and no input."""
    taken = [name for name in names if os.path.lexists(folder / name)]
    for name in taken:
        if is_input(folder / name, inputs):
            raise InputError(
                f"{folder / name} is an input, and would be replaced. Write to another folder, or "
                "read a copy that lies elsewhere."
            )
    report = _read_report(folder) if taken else {}
    if foreign := [name for name in taken if not is_ours(folder / name, report)]:
        raise InputError(
            f"Writing to {folder} would replace what scalability did not write, or what has been "
            f"changed since: {listing(_with_kind(folder / name) for name in foreign)}. Move it "
            "away, or name another folder."
        )


def is_input(path: Path, inputs: Iterable[Path]) -> bool:
    """Return whether `path` is the same file as one of `inputs`, under whatever name or link."""
    for other in inputs:
        with contextlib.suppress(OSError):
            if path.samefile(other):
                return True
    return False


def is_ours(path: Path, report: dict[str, Any] | None = None) -> bool:
    """Return whether `path` is a file as we write it under this name. A link never is.

    `report` is the content of the folder's report.json, if the caller has read it already.
    """
    try:
        data = _read_plain_file(path)
        if path.name in (*PROPOSAL_DOCUMENTS, *PROPOSAL_FIGURES):
            return _is_of_proposal(path, data)
        digests = (_read_report(path.parent) if report is None else report).get("sha256")
        if isinstance(digests, dict) and path.name in digests:
            return bool(digests[path.name] == digest(data))
        if path.name in _TRAITS:
            return bool(_TRAITS[path.name](data))
        return _is_figure(path, data)
    except (OSError, ValueError, EOFError, zlib.error):
        return False


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def earlier_figures(folder: Path) -> list[str]:
    """Return the file names of the figures that the report in `folder` lists."""
    listed = _read_report(folder).get("figures")
    names = map(str, listed) if isinstance(listed, list) else ()
    return [name for name in names if re.fullmatch(r"\w+\.(png|svg|pdf)", name)]


def _with_kind(path: Path) -> str:
    if path.is_symlink():
        return f"{path.name} (it is a link)"
    return f"{path.name} (it is a folder)" if path.is_dir() else path.name


def _read_plain_file(path: Path) -> bytes:
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_BYTES:
        raise ValueError("it is no file that we would write")
    return path.read_bytes()


def _read_report(folder: Path) -> dict[str, Any]:
    """Return the content of the folder's report.json, or an empty dict unless it is ours."""
    try:
        return _parse_report(_read_plain_file(folder / "report.json"))
    except (OSError, ValueError):
        return {}


def _parse_report(data: bytes) -> dict[str, Any]:
    report = load_json(data)
    return report if isinstance(report, dict) and report.keys() >= _REPORT_KEYS else {}


def _is_of_proposal(path: Path, data: bytes) -> bool:
    """Return whether the file is a proposal.json of ours, or has the digest that one notes."""
    index = load_json(_read_plain_file(path.with_name("proposal.json")))
    if not (isinstance(index, dict) and index.keys() >= _PROPOSAL_KEYS):
        return False
    digests = index["sha256"] if isinstance(index["sha256"], dict) else {}
    return path.name == "proposal.json" or digests.get(path.name) == digest(data)


def _is_unamended_pdf(data: bytes) -> bool:
    """Return whether the data is a PDF that no viewer has added to.

    A viewer saves notes and signatures by appending a section, with an end mark of its own.
    """
    return data.startswith(b"%PDF") and data.count(b"%%EOF") == 1


def _is_report_pdf(data: bytes) -> bool:
    marks = (rb"/Creator\s*\(Typst ", rb"/Title\s*\(1 What to ask for\)")
    return _is_unamended_pdf(data) and all(re.search(mark, data) for mark in marks)


def _is_page(data: bytes) -> bool:
    return data.startswith(b"<!doctype html>") and b'<main class="scalability">\n<header>' in data


#: For each document's name, a test of the content.
_TRAITS: dict[str, Callable[[bytes], object]] = {
    "report.pdf": _is_report_pdf,
    "report.html": _is_page,
    "diagnosis.html": _is_page,
    "report.json": _parse_report,
    "summary.csv": re.compile(
        rb"(\xef\xbb\xbf)?strategy,workload,world_size,runs,epoch_time_s,epoch_time_std_s,"
        rb".*,baseline_world_size,.*,size_unit,.*\r\n"
    ).match,
    "tables.md": re.compile(rb"\*\*Table\.\*\* .*\n\n\| ").match,
    "tables.tex": re.compile(rb"% These tables need \\usepackage\{booktabs\}\.\n").match,
    # What a study on SLURM keeps for the job that writes its report.
    "report.sbatch": re.compile(rb" -m scalability_report\.launch\.finish ").search,
    "report-order.json": re.compile(rb'\{\n "experiment": .*\n "jobs": \[').match,
}


def _is_figure(path: Path, data: bytes) -> bool:
    """Return whether Matplotlib drew the file at our width, which is 504 points."""
    if (kind := path.suffix.lower()) == ".svgz":
        with gzip.open(path) as file:
            data = file.read(2**16)
    if kind in (".svg", ".svgz"):
        undated = path.suffix != ".svg" or b"<dc:date>" not in data
        return undated and b"Matplotlib v" in data and b' width="504pt" ' in data[:1000]
    if kind == ".pdf":
        undated = path.suffix != ".pdf" or b"/CreationDate" not in data
        marks = (rb"/Creator\s*\(Matplotlib ", rb"/MediaBox\s*\[\s*0\s+0\s+504\s")
        return undated and _is_unamended_pdf(data) and all(re.search(m, data) for m in marks)
    if kind in (".eps", ".ps"):
        box = re.search(rb"%%HiResBoundingBox: (-?[\d.]+) \S+ (-?[\d.]+) ", data[:1000])
        width_pt = round(float(box[2]) - float(box[1])) if box else None
        return width_pt == 504 and b"%%Creator: Matplotlib" in data[:1000]
    return _is_raster_figure(path)


def _is_raster_figure(path: Path) -> bool:
    from PIL import Image  # Matplotlib writes these formats with it.

    try:
        with Image.open(path) as image:
            width, facts, is_png = image.width, image.info, image.format == "PNG"
    except Image.DecompressionBombError:
        return False
    if is_png and not facts.get("Software", "").startswith("Matplotlib"):
        return False
    # WebP, GIF and AVIF state no resolution.
    dots_per_inch = round(facts["dpi"][0]) if "dpi" in facts else _DOTS_PER_INCH
    return (width, dots_per_inch) == (_WIDTH_PIXELS, _DOTS_PER_INCH)
