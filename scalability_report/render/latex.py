"""A document, or only its tables, as LaTeX that pdfLaTeX compiles. Text stays text."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from scalability_profiling.shared.wording import printable
from scalability_report.render.document import (
    Document,
    Heading,
    Items,
    Paragraph,
    TextTable,
    split_code,
)

_GREEK = dict(
    zip(
        "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ",
        re.findall(
            r"\w+",
            "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho "
            "sigma tau upsilon varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi "
            "Omega",
        ),
        strict=True,
    )
)
_COMMANDS = {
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
    "√": r"$\surd$",
    "ᵏ": r"\textsuperscript{k}",
    "₀": r"\textsubscript{0}",
    "₂": r"\textsubscript{2}",
    "\u00a0": "~",
    "`": r"\textasciigrave{}",
    **{letter: f"$\\{name}$" for letter, name in _GREEK.items()},
    # LaTeX's default encoding lacks these, and a table may be pasted into a document that uses it.
    **{one: rf"{{\fontencoding{{T1}}\selectfont {one}}}" for one in '"«»„ÐðÞþĄąĐđĘęĮįŊŋŲų'},
}
#: Any character that pdfLaTeX does not know: all but most Latin letters and the usual signs.
_UNKNOWN = re.compile("[ĦħĸĿŀŉŦŧ]|[^ -žȘ-ț–—\u2018\u2019“”†‡•…€™→]")
#: The characters of a table that fit across our own page, and across LaTeX's standard article.
_PAGE_CHARACTERS, _ARTICLE_CHARACTERS = 115, 85
#: The space between columns, in characters.
_GAP = 1
#: Only a text column of more characters than this wraps, and it keeps this share of the line.
_MAX_UNWRAPPED, _MIN_WRAPPED_SHARE = 16, 0.15
#: A group's title wraps from this length, which nearly fills a line.
_MAX_TITLE = 80
#: A word breaks after this many characters, so that it cannot run into the next column.
_LONG_WORD = re.compile(r"\S{20}(?=\S{5})")
#: LaTeX's font is wider than the PDF's, so its text is smaller, to take no more pages. Tables and
#: captions are smaller again.
_TEXT_SCALE, _SMALL_SCALE, _LINE_HEIGHT = 0.9, 0.92, 1.17
#: A picture's share of the line for each point of text. Its labels then match a table's.
_WIDTH_PER_PT = 0.088

_PREAMBLE = r"""\usepackage[hmargin=1.8cm,top=1.5cm,bottom=1.8cm,footskip=0.8cm]{geometry}
\IfFileExists{lmodern.sty}{\usepackage[T1]{fontenc}\usepackage{lmodern}}{\usepackage{fix-cm}}
\usepackage{booktabs,float,graphicx}
\usepackage[font=footnotesize,labelfont=bf,labelsep=period,singlelinecheck=false,skip=3pt]{caption}
\makeatletter
\renewcommand\section{\@startsection{section}{1}{0pt}{-7pt}{2pt}{\normalsize\bfseries}}
\renewcommand\@listi{\leftmargin=1.2em \topsep=1pt \parsep=0pt \itemsep=1pt}
\let\@listI\@listi
\makeatother
\setlength\parindent{0pt}
\setlength\parskip{2pt}
\setlength\intextsep{5pt}
\frenchspacing
\sloppy"""


def tables_as_latex(document: Document) -> str:
    """Return the document's tables, and nothing else, for a document that loads booktabs."""
    preamble = "% These tables need \\usepackage{booktabs}."
    tables = (_table(table, "htbp", _ARTICLE_CHARACTERS) for table in document.tables)
    return "\n\n".join([preamble, *tables]) + "\n"


def document_as_latex(document: Document) -> str:
    """Return the whole document. It includes each picture as a PDF file beside it."""
    size_pt = (document.compact_pt or 10) * _TEXT_SCALE
    parts = [
        f"\\documentclass[{document.paper}paper]{{article}}\n{_PREAMBLE}",
        rf"\renewcommand\footnotesize{{{_font(size_pt * _SMALL_SCALE)}}}",
        rf"\begin{{document}}{_font(size_pt)}",
        rf"{{\Large\bfseries {_escape(document.title)}\par}}",
        _escape(document.subtitle),
    ]
    for block in document.blocks:
        if isinstance(block, Heading):
            parts.append(rf"\section{{{_escape(block.text)}}}")
        elif isinstance(block, Paragraph):
            parts.append(_prose(block.text))
        elif isinstance(block, Items):
            items = [rf"\item {_bold(i.lead)} {_prose(i.text)}" for i in block.items]
            parts.append("\n".join([r"\begin{itemize}", *items, r"\end{itemize}"]))
        elif isinstance(block, TextTable):
            parts.append(_table(block, "H", _PAGE_CHARACTERS))
        else:
            width = rf"width={size_pt * _WIDTH_PER_PT:.2f}\linewidth"
            picture = rf"\centering\includegraphics[{width}]{{{block.name}.pdf}}"
            caption = rf"\caption{{{_escape(block.caption)}}}"
            parts.append("\n".join([r"\begin{figure}[!ht]", picture, caption, r"\end{figure}"]))
    return "\n\n".join([*filter(None, parts), r"\end{document}"]) + "\n"


def _font(size_pt: float) -> str:
    return rf"\fontsize{{{size_pt:.1f}}}{{{size_pt * _LINE_HEIGHT:.1f}}}\selectfont"


def _escape(text: str) -> str:
    text = unicodedata.normalize("NFC", printable(text))
    breaks = {match.end() for match in _LONG_WORD.finditer(text)}
    pieces = (r"\allowbreak{}" * (i in breaks) + _character(one) for i, one in enumerate(text))
    return re.sub(r"([-,'])(?=\1)", r"\1{}", "".join(pieces))


def _prose(text: str) -> str:
    """Escape a paragraph's or an item's text, and set its commands as code."""
    pieces = [_escape(piece) for piece in split_code(text)]
    pieces[1::2] = [rf"\texttt{{{code}}}" for code in pieces[1::2]]
    return "".join(pieces)


def _character(character: str) -> str:
    """Return one character as LaTeX.

    One that would stop pdfLaTeX is left to XeLaTeX and LuaLaTeX, and pdfLaTeX prints its number.
    """
    if character not in _COMMANDS and _UNKNOWN.match(character):
        return rf"\ifdefined\Umathchar {character}\else(U+{ord(character):04X})\allowbreak\fi{{}}"
    return _COMMANDS.get(character, character)


def _bold(text: str) -> str:
    return rf"\textbf{{{_escape(text)}}}" if text else ""


def _alignments(table: TextTable, line_characters: int) -> str:
    """Return the columns' alignments. If a line is too short, long texts wrap in what is left."""
    rows = [row for group in table.groups for row in group.rows]
    widths = [
        _GAP + max(map(len, (column.title, column.unit, *(row[index] for row in rows))))
        for index, column in enumerate(table.columns)
    ]
    alignments = ["r" if column.numeric else "l" for column in table.columns]
    long = [i for i, width in enumerate(widths) if alignments[i] == "l" and width > _MAX_UNWRAPPED]
    if sum(widths) > line_characters:
        long_width = sum(widths[index] for index in long)
        left = 1 - (sum(widths) - long_width) / line_characters
        for index in long:
            share = max(left * widths[index] / long_width, _MIN_WRAPPED_SHARE)
            alignments[index] = rf"p{{{share:.2f}\linewidth}}"
    return "".join(alignments)


def _table(table: TextTable, placement: str, line_characters: int) -> str:
    def row(cells: Sequence[str], *, bold: bool = False) -> str:
        return " & ".join(map(_bold if bold else _escape, cells)) + r" \\"

    alignments = rf"@{{\extracolsep{{\fill}}}}{_alignments(table, line_characters)}@{{}}"
    lines = [
        rf"\begin{{table}}[{placement}]",
        r"\centering\footnotesize\setlength\tabcolsep{2pt}",
        rf"\caption{{{_escape(table.caption)}}}",
        rf"\begin{{tabular*}}{{\linewidth}}{{{alignments}}}",
        r"\toprule",
        row([column.title for column in table.columns]),
        *([row([c.unit for c in table.columns])] if any(c.unit for c in table.columns) else []),
    ]
    for group in table.groups:
        lines.append(r"\midrule")
        if group.title:
            title = f"{_bold(group.title)} {_escape(group.remark)}".strip()
            kind = r"p{0.97\linewidth}" if len(group.title + group.remark) > _MAX_TITLE else "l"
            lines.append(rf"\multicolumn{{{len(table.columns)}}}{{@{{}}{kind}}}{{{title}}} \\")
        lines += [row(one, bold=group.is_total and one is group.rows[-1]) for one in group.rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular*}", r"\end{table}"])
