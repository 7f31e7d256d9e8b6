"""The files of `scalability proposal`, and LaTeX that compiles."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt
from pytest import approx

from scalability_report import Study
from scalability_report.cli import main
from scalability_report.render.document import Document, Paragraph
from scalability_report.render.latex import document_as_latex
from scalability_report.render.markdown import document_as_markdown
from scalability_report.render.pdf import count_pages
from tests.support.proposals import write_plan

AWKWARD = r"[a](b) <i>|*_ \input{x} 5% & $#~^-- Wałęsa λ"
OUT = Path("proposal")


def propose(*arguments):
    return CliRunner().invoke(main, ["proposal", "plan.toml", *arguments])


def write_six_kinds(**keys):
    """Six kinds of run, each with an awkward name and a strategy of its own."""
    rows = [f"{AWKWARD} {i},{n},{4000 / n + 9 + i},400" for i in range(6) for n in (4, 16, 64, 256)]
    kinds = [
        {"name": f"{AWKWARD} {i}", "strategy": f"{AWKWARD} {i}", "epochs": 900, "checkpoint_s": 5}
        for i in range(6)
    ]
    kinds[0] |= {"workers": 512, "startup_s": 100, "time_limit": "1 h"}
    table = "\n".join(["Strategy,GPUs,Epoch time (s),Energy (Wh)", *rows])
    write_plan(*kinds, table=table, title=AWKWARD, margin=0.2, grid_intensity=300, **keys)


def test_the_files_are_written_again_but_never_over_an_edited_one():
    write_plan({"name": "Runs", "count": 3, "epochs": 720}, margin=0.5)
    done = propose()
    assert "We request 504.0 GPU-hours for 3 runs" in done.stdout
    assert "Start-up, validation and checkpoints were not measured" in done.stderr
    written = json.loads((OUT / "proposal.json").read_text())
    assert (written["unit"], written["total"]) == ("gpu-hours", approx(504))
    expected = {"name": "Runs", "world_size": 16, "count": 3, "hours_per_run": 7, "total": 336}
    assert {key: written["rows"][0][key] for key in expected} == approx(expected)
    assert written["rows"][0]["seconds"]["startup"] is None
    assert re.search(rb"/MediaBox\s*\[0 0 595", (OUT / "proposal.pdf").read_bytes())

    write_plan({"epochs": 1}, table="GPUs,Epoch time (s)\n4,100\n")  # One size gives no figure.
    assert propose().exit_code == 0
    suffixes = ["html", "json", "md", "pdf", "tex"]
    assert sorted(path.name for path in OUT.iterdir()) == [f"proposal.{s}" for s in suffixes]

    (OUT / "proposal.tex").write_text("my own words")
    before = {path: path.read_bytes() for path in OUT.iterdir()}
    done = propose()
    assert (done.exit_code, "proposal.tex" in done.stderr) == (2, True)
    assert {path: path.read_bytes() for path in OUT.iterdir()} == before


@pytest.mark.parametrize("name", ["proposal.json", "proposal.pdf", "proposal-scaling.png"])
def test_a_file_of_someone_elses_is_not_replaced(name):
    write_plan({"epochs": 1})
    Path(name).write_text('{"unit": "hours", "total": 1, "rows": []}')
    done = propose("--out", ".")
    assert (done.exit_code, name in done.stderr) == (2, True)


def test_six_kinds_take_two_pages_and_their_names_stay_text():
    write_six_kinds(paper="a4")
    assert propose("--paper", "letter", "--axes", "linear").exit_code == 0
    assert count_pages(OUT / "proposal.pdf") == 2
    assert re.search(rb"/MediaBox\s*\[0 0 612 792", (OUT / "proposal.pdf").read_bytes())
    markdown = MarkdownIt().enable("table").render((OUT / "proposal.md").read_text("utf-8"))
    for page in (markdown, (OUT / "proposal.html").read_text("utf-8")):
        assert "<i>" not in page
        assert f">{AWKWARD} 5</td>" in html.unescape(page)
        assert "on linear axes" in page
    assert r"\input" not in (OUT / "proposal.tex").read_text("utf-8")
    assert json.loads((OUT / "proposal.json").read_bytes())["rows"][5]["name"] == f"{AWKWARD} 5"


@pytest.mark.parametrize("text", ["1. First", "- one", "+ one", "---", "2) b", "3.5 hours"])
def test_a_paragraph_stays_one_in_markdown(text):
    markdown = document_as_markdown(Document("Title", "", (Paragraph(text),)))
    assert MarkdownIt().render(markdown) == f"<h1>Title</h1>\n<p>{text}</p>\n"


@pytest.mark.integration
def test_an_experiment_is_read_from_a_store_beside_the_plan(tmp_path, monkeypatch):
    write_plan({"epochs": 720}, source=None, experiment="e", tracking_uri="sqlite:///runs.db")
    study = Study.from_files("times.csv", experiment="e")
    study.report("report", publish=True, tracking_uri="runs.db")
    monkeypatch.chdir("report")
    done = CliRunner().invoke(main, ["proposal", str(tmp_path / "plan.toml")])
    assert "We request 112.0 GPU-hours" in done.stdout


def compile_latex(path):
    """Return pdfLaTeX's log, in which TeX's own fonts are made inside the test's folder."""
    if not shutil.which("pdflatex"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("pdflatex is not installed")
    done = subprocess.run(
        ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", path.name],
        cwd=path.parent,
        env={**os.environ, "TEXMFVAR": str(Path("texmf").absolute())},
        capture_output=True,
        timeout=120,
    )
    log = done.stdout.decode(errors="replace")
    assert done.returncode == 0, log[-2000:]
    return log


@pytest.mark.integration
@pytest.mark.parametrize("paper", ["a4", "letter"])
def test_the_proposals_latex_compiles_to_two_pages(paper):
    write_six_kinds(paper=paper, authors=["[Ærø] 模型", '"Q" 🙂'])
    assert propose().exit_code == 0
    log = compile_latex(OUT / "proposal.tex")
    assert "(2 pages" in log
    assert "Overfull" not in log


@pytest.mark.integration
def test_a_reports_tables_compile_with_booktabs_alone():
    write_six_kinds()
    Study.from_files("times.csv").report("report", epochs=10, gpus_per_node=4, grid_intensity=300)
    main_file = Path("report/main.tex")
    main_file.write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{tables}\end{document}"
    )
    compile_latex(main_file)


@pytest.mark.integration
@pytest.mark.parametrize("has_lmodern", [True, False])
def test_no_character_stops_pdflatex(has_lmodern):
    characters = [chr(n) for n in (*range(0x500), *range(0x2000, 0x2300), 0x6A21, 0x1F642)]
    lines = ["".join(characters[i : i + 30]) for i in range(0, len(characters), 30)]
    source = document_as_latex(Document("All", "", tuple(map(Paragraph, lines))))
    path = Path("all.tex")
    path.write_text(source if has_lmodern else source.replace("lmodern.sty", "absent.sty"), "utf-8")
    compile_latex(path)
