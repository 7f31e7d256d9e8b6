import csv
import itertools
import json
import re
import sys
from pathlib import Path

import matplotlib
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from pypdf import PdfReader

from scalability_report import InputError, ScalabilityError
from scalability_report.figures.charts import plan_charts
from scalability_report.figures.fonts import Fonts
from scalability_report.figures.style import styled
from tests.support.studies import make_run, make_study

NAMES = ["_a $b$ #c <d>", "=1+1", "étude", '*x* "y" --z @w \\n ]', "fi-" + "long" * 20]
FIGURES = {
    "time_vs_cost_plot",
    "forecast_plot",
    "absolute_epoch_time",
    "relative_epoch_time_speedup",
    "efficiency_plot",
    "gpu_energy_plot",
    "utilization_plot",
    "computation_vs_communication_plot",
    "computation_vs_other_plot",
}


def full_run(size, strategy="ddp", **fields):
    fractions = {"computation_fraction": 0.9, "computation_vs_other": 0.7}
    return make_run(size, 1 + 99 / size, strategy, energy_wh=20 + size, **fractions, **fields)


def pdf_text(path):
    return "".join("".join(page.extract_text() for page in PdfReader(path).pages).split())


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in Path(folder).iterdir()}


def test_a_report_has_every_file_and_a_pdf_in_order():
    settings = dict(matplotlib.rcParams)
    runs = [
        full_run(1, gpu="A100"),
        full_run(2, gpu="A100"),
        full_run(4, name="oom", status="FAILED"),
    ]
    report = make_study(*runs).report("out", formats="png,.SVG,pdf")
    figures = {f"{name}.{suffix}" for name in FIGURES for suffix in ("png", "svg", "pdf")}
    documents = {"report.pdf", "report.html", "report.json", "summary.csv"}
    documents |= {"tables.md", "tables.tex"}
    assert set(contents("out")) == figures | documents
    text = pdf_text(report.pdf)
    parts = [
        "Whattoaskfor",
        "Figure1",
        "speedupof1.98",
        "Figure2",
        "Method",
        "A100",
        "oom:itsstatusisFAILED",
    ]
    assert [text.rindex(part) for part in parts] == sorted(text.rindex(part) for part in parts)
    assert re.findall(r"Figure(\d+)\.", text) == ["1", "2"]  # Two sizes make no trend.
    assert report.html.read_text().count("<img") == len(FIGURES)
    assert not any(page.images for page in PdfReader(report.pdf).pages)
    assert dict(matplotlib.rcParams) == settings


def test_what_was_not_measured_is_null_has_a_reason_and_leaves_no_old_figure():
    make_study(full_run(1)).report("out")
    Path("out/mine.png").touch()
    report = make_study(make_run(1, 5, energy_reason="the job used no GPU")).report("out")
    (point,) = json.loads(Path("out/report.json").read_text())["points"]
    assert point["energy_wh_per_epoch"] is point["computation_fraction"] is None
    assert "Notmeasured:energy(thejobusednoGPU)" in pdf_text(report.pdf)
    assert not Path("out/gpu_energy_plot.png").exists()
    assert Path("out/mine.png").exists()


def test_names_come_out_as_typed_and_stay_text():
    study = make_study(*(full_run(2, name) for name in NAMES), title="#panic() $x$")
    report = study.report("out")
    for name in [*NAMES, "#panic() $x$"]:
        assert "".join(name.split()) in pdf_text(report.pdf)
    assert all(name in str(study) for name in NAMES)
    points = json.loads(Path("out/report.json").read_text())["points"]
    assert {point["strategy"] for point in points} == set(NAMES)
    with Path("out/summary.csv").open(encoding="utf-8-sig") as file:
        written = {row["strategy"] for row in csv.DictReader(file)}
    assert written == set(NAMES) - {"=1+1"} | {"'=1+1"}
    with styled(Fonts()):
        figure, _ = plan_charts(study._results)[0].draw()
    labels = {text.get_text().replace("\n", ""): text for text in figure.legends[0].get_texts()}
    assert set(labels) == set(NAMES)
    assert not any(text.get_parse_math() for text in labels.values())
    assert not any("glyph" in warning for warning in report.warnings)


def test_a_missing_glyph_is_one_warning_and_control_characters_do_no_harm(recwarn):
    study = make_study(make_run(1, 5, "a\U0010fffd\x1b[31m\n"))
    assert sum("U+10FFFD" in warning for warning in study.report("out").warnings) == 1
    assert "\x1b" not in str(study)
    assert not recwarn.list


@pytest.mark.parametrize("strategies", [1, 8])
@pytest.mark.parametrize("sizes", [[4], [1, 2, 4, 8, 16, 32, 48, 56, 64, 128, 512, 1024]])
def test_no_label_overlaps_another_or_leaves_the_figure(strategies, sizes):
    combinations = enumerate(itertools.product(range(strategies), sizes))
    runs = [full_run(size, f"strategy-{s}") for i, (s, size) in combinations if i % 13 != 5]
    for chart in plan_charts(make_study(*runs)._results):
        with styled(Fonts()):
            figure, _ = chart.draw()
            FigureCanvasAgg(figure).draw()
            ticks = [label for axes in figure.axes for label in axes.get_xticklabels()]
            texts = [*figure.legends[0].get_texts(), *(t for a in figure.axes for t in a.texts)]
            boxes = [text.get_window_extent() for text in texts]
        assert {int(tick.get_text()) for tick in ticks} == {run.world_size for run in runs}
        assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2)), chart.name
        assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_the_speedup_figure_is_log_log_with_the_ideal():
    study = make_study(make_run(2, 12), make_run(8, 4))
    with styled(Fonts()):
        _, axes = plan_charts(study._results)[0].draw()
    assert (axes.get_xscale(), axes.get_yscale()) == ("log", "log")
    assert [line.get_xydata().tolist() for line in axes.lines] == [
        [[2, 1], [8, 3]],
        [[2, 1], [8, 4]],
    ]


@pytest.mark.parametrize("failing", ["typesetting", "moving"])
def test_a_failed_report_leaves_the_previous_one_whole(monkeypatch, failing):
    make_study(make_run(1, 5)).report("out")
    before, replace = contents("out"), Path.replace

    def fail(source, *arguments, **keywords):
        if failing == "typesetting" or (Path(source).name, source.parent.name[0]) == (
            "summary.csv",
            ".",
        ):
            raise OSError(28, "No space left on device")
        return replace(source, *arguments)

    if failing == "typesetting":
        monkeypatch.setattr(sys.modules["typst"], "compile", fail)
    else:
        monkeypatch.setattr(Path, "replace", fail)
    with pytest.raises(ScalabilityError, match="No space left"):
        make_study(make_run(1, 7)).report("out")
    assert contents("out") == before


def test_an_unknown_format_is_refused_before_anything_is_written():
    with pytest.raises(InputError, match="jpeg"):
        make_study(make_run(1, 5)).report("out", formats=["jpeg"])
    assert not Path("out").exists()
