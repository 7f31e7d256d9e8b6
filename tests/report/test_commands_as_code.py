"""The commands that a document recommends are set as code, and other backticks stay as typed."""

import ast
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from pypdf import PdfReader

import scalability_report
from scalability_report.figures.fonts import Fonts
from scalability_report.render.document import Document, Item, Items, Paragraph, split_code
from scalability_report.render.html import as_html
from scalability_report.render.latex import document_as_latex
from scalability_report.render.markdown import document_as_markdown
from scalability_report.render.pdf import write_pdf

TEXT = "In run `a` b`c: try `sbatch --exclude=<i>#x_1` now."
DOCUMENT = Document("Title", "", (Paragraph(TEXT), Items((Item(TEXT),))))


def test_a_pdf_sets_a_command_in_a_fixed_width_font(tmp_path):
    write_pdf(DOCUMENT, Fonts(), tmp_path, tmp_path / "out.pdf")
    code = []

    def collect(text, _matrix, _text_matrix, font, _size):
        code.extend(text.split() if font and "Mono" in font["/BaseFont"] else [])

    text = PdfReader(tmp_path / "out.pdf").pages[0].extract_text(visitor_text=collect)
    assert code == ["sbatch", "--exclude=<i>#x_1"] * 2
    assert "".join(text.split()).count("Inrun`a`b`c:trysbatch--exclude=<i>#x_1now.") == 2


def test_html_markdown_and_latex_set_a_command_as_code_and_escape_it():
    expected = ">In run `a` b`c: try <code>sbatch --exclude=&lt;i&gt;#x_1</code> now.<"
    assert as_html(DOCUMENT, None).count(expected) == 2
    assert MarkdownIt().render(document_as_markdown(DOCUMENT)).count(expected) == 2
    expected = (
        r"\textasciigrave{}c: try \texttt{sbatch -{}-exclude=\textless{}i\textgreater{}\#x\_1}"
    )
    assert document_as_latex(DOCUMENT).count(expected) == 2


@pytest.mark.parametrize("folder", ["analysis", "report", "diagnosis/output"])
def test_every_command_in_our_own_sentences_is_recognised(folder):
    commands = []
    for path in (Path(scalability_report.__file__).parent / folder).rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                commands += re.findall("`[^`]+`", str(node.value))
    assert commands
    assert [command for command in commands if len(split_code(command)) == 1] == []
