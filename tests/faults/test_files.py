"""Files that are the user's own, folders that may not be read, and input of absurd sizes."""

import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure

from scalability_profiling.shared.spool.reader import find_jobs
from scalability_report import InputError, Study
from scalability_report.cli import main
from tests.support.absurd import ABSURD
from tests.support.log_lines import megatrace_run
from tests.support.recording import SPOOL, record_job

pytestmark = pytest.mark.faults

TABLE = "gpus,epoch_time_s\n1,100\n2,55\n4,30\n"


def command(*arguments):
    done = CliRunner().invoke(main, list(map(str, arguments)))
    return done.exit_code, " ".join(done.stderr.split())


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture(scope="module")
def earlier_report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    (folder / "runs.csv").write_text(TABLE)
    Study.from_csv(folder / "runs.csv").report(folder / "results", formats=["png", "svg", "pdf"])
    return folder / "results"


@pytest.fixture
def results(earlier_report):
    Path("runs.csv").write_text(TABLE.replace("30", "40"))
    return Path(shutil.copytree(earlier_report, "results"))


@pytest.mark.parametrize("named", ["results/summary.csv", "link.csv"])
def test_a_report_does_not_replace_the_table_that_it_reads(results, named):
    Path("link.csv").symlink_to("results/summary.csv")
    before = contents(results)
    status, message = command("report", "--csv", named, "--out", results)
    assert (status, contents(results)) == (2, before)
    assert "summary.csv is an input" in message


@pytest.mark.parametrize(
    "name", ["report.pdf", "report.html", "report.json", "summary.csv", "tables.md", "tables.tex"]
)
def test_a_document_that_we_did_not_write_stays(name):
    Path("runs.csv").write_text(TABLE)
    Path("results").mkdir()
    if name.endswith(".pdf"):
        Figure().savefig(Path("results", name))
    else:
        Path("results", name).write_text('{"points": []}')
    before = contents("results")
    status, message = command("report", "--csv", "runs.csv", "--out", "results")
    assert (status, contents("results")) == (2, before)
    assert f"{name}. Move it away" in message


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_a_users_figure_with_the_name_of_ours_stays(results, suffix):
    figure = next(path for path in results.glob(f"*.{suffix}") if path.stem != "report")
    Figure().savefig(figure)
    before = contents(results)
    with pytest.raises(InputError, match=figure.name):
        Study.from_csv("runs.csv").report(results, formats=[suffix])
    assert contents(results) == before


@pytest.mark.parametrize("name", ["tables.tex", "report.html"])
def test_a_document_that_the_user_edited_stays(results, name):
    with (results / name).open("a") as file:
        file.write("my caption\n")
    with pytest.raises(InputError, match=name):
        Study.from_csv("runs.csv").report(results)


def test_an_edited_figure_is_not_removed_as_outdated(results):
    with (results / "efficiency_plot.svg").open("a") as file:
        file.write("<!-- my arrow -->")
    Study.from_csv("runs.csv").report(results, formats=["png"])
    assert [path.name for path in results.glob("*.svg")] == ["efficiency_plot.svg"]


@pytest.mark.parametrize("has_digests", [True, False], ids=["this release", "the first release"])
def test_an_earlier_report_is_replaced_and_its_neighbours_stay(results, has_digests):
    if not has_digests:
        report = json.loads((results / "report.json").read_text())
        del report["sha256"]
        (results / "report.json").write_text(json.dumps(report))
    (results / "notes.svg").write_text("mine")
    Study.from_csv("runs.csv").report(results, formats=["png"])
    assert json.loads((results / "report.json").read_text())["points"][-1]["epoch_time_s"] == 40
    assert [path.name for path in results.glob("*.svg")] == ["notes.svg"]


def test_a_study_refuses_before_it_spends_a_job():
    Path("train.py").write_text("")
    Path("study").mkdir()
    Path("study/report.pdf").write_text("mine")
    options = ["--experiment=x", "--workers=1", "--out=study"]
    status, message = command("study", *options, "--", "train.py")
    assert (status, contents("study")) == (2, {"report.pdf": b"mine"})
    assert "report.pdf" in message


def test_a_diagnosis_replaces_only_its_own_page():
    Path("job.log").write_text("".join(megatrace_run(rank) for rank in range(2)))
    assert [command("diagnose", "job.log", "--out=page")[0] for _ in range(2)] == [0, 0]
    Path("page/diagnosis.html").write_text("mine")
    assert command("diagnose", "job.log", "--out=page")[0] == 2
    assert Path("page/diagnosis.html").read_text() == "mine"


def test_a_job_that_may_not_be_listed_is_named_and_fails_sync(clock, store):
    record_job(clock, 2)
    (hidden,) = find_jobs(SPOOL)
    record_job(clock, 1)
    hidden.chmod(0)
    # In a namespace of its own, even root is bound by a folder's permissions.
    start = ["unshare", "--user"] if os.geteuid() == 0 else []
    start += [sys.executable, "-m", "scalability_report"]
    try:
        sync, report = (
            subprocess.run([*start, *words], capture_output=True, text=True, check=False)
            for words in (["sync"], ["report", "--spool", SPOOL, "--out", "out"])
        )
    finally:
        hidden.chmod(0o700)
    assert (sync.returncode != 0, report.returncode) == (True, 0), sync.stderr + report.stderr
    assert "Permission denied" in sync.stderr
    assert "published to" in sync.stdout
    (excluded,) = json.loads(Path("out/report.json").read_text())["excluded"]
    assert hidden.name in excluded["reason"]


@pytest.mark.parametrize("kind", ABSURD)
def test_absurd_input_is_refused_within_a_gigabyte(kind):
    words, name, content = ABSURD[kind]
    Path(name).write_text(content())
    done = subprocess.run(
        [sys.executable, "-m", "scalability_report", *words.split(), name],
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stderr.count("Error:")) == (2, 1), done.stderr[-2000:]
    assert "limit" in done.stderr
    assert len(done.stderr) < 500
