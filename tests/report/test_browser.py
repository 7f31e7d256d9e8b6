"""report.html and MLflow's pages, as Chromium shows them. Screenshots go to the test's folder."""

from pathlib import Path

import psutil
import pytest

from scalability_profiling.outside.publisher.preview import PREVIEW_NAME
from scalability_profiling.outside.publisher.sync import sync_spool
from scalability_report import Study
from scalability_report.report.publishing import RUN_NAME, publish_report
from tests.support.browser import chromium, open_page
from tests.support.recording import SPOOL, as_rank, record_job
from tests.support.studies import make_run, make_study
from tests.support.ui import is_running, running_ui

pytestmark = pytest.mark.integration

MARKUP = "<b>x</b> **y** _z_ [a](b) `c` \\ &amp; ~~d~~"

_BROKEN_IMAGES = "images => images.filter(image => !image.naturalWidth).length"
_STICKING_OUT = """() => [...document.querySelectorAll('main :is(h1, h2, p, li, td, img)')]
    .filter(part => part.getBoundingClientRect().right > document.documentElement.clientWidth)
    .map(part => part.textContent || part.alt)"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as one:
        yield one


def test_the_page_stands_alone_and_fits_a_phone_and_a_desktop(browser, tmp_path):
    title = f"{MARKUP} <script>document.title = 'ran'</script> {'long' * 30}"
    runs = [
        make_run(size, 900 / size**0.9 + repeat, strategy, batch=32, dataset=10**6, energy_wh=70)
        for strategy in ("ddp", "deepspeed_zero_stage_3_with_parameter_and_optimizer_offload")
        for size in (1, 8, 64, 1024)
        for repeat in range(2)
    ]
    make_study(*runs, title=title).report("out", formats=[])
    address = Path("out/report.html").rename(tmp_path / "alone.html").as_uri()
    for width in (375, 1280):
        page, refused = open_page(browser, width, address, offline=True)
        page.goto(address)
        page.screenshot(path=f"report-{width}.png", full_page=True)
        assert (page.title(), page.inner_text("h1"), refused) == (title, title, [])
        assert page.locator("img").count() >= 4
        assert page.locator("img").evaluate_all(_BROKEN_IMAGES) == 0
        assert page.evaluate(_STICKING_OUT) == []
        page.locator("img").first.click()
        assert page.locator("img").first.bounding_box()["width"] > 600
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_mlflow_compares_sizes_and_shows_charts_descriptions_and_the_report(browser, clock, store):
    for size, epoch_s in [(2, 47.0), (16, 7.5), (1, 88.0)]:
        for rank in range(size):
            with as_rank(rank, size, run_name=f"size-{size}", strategy=MARKUP) as recorder:
                for epoch in recorder.epochs(3):  # The steady mean is not the last.
                    clock.sleep(epoch_s * [3, 0.8, 1.2][epoch])
    assert not any(outcome.fault for outcome in sync_spool(SPOOL, store))
    publish_report(Study.from_mlflow("synthetic").report("out").files, "synthetic", store)
    with running_ui("--experiment", "synthetic") as (process, url):
        page, _ = open_page(browser, 1920, url.partition("#")[0])
        page.goto(url)

        def cell(row, column):
            return page.locator(f'[row-index="{row}"] [col-id*="{column}"]').inner_text()

        shown = [(cell(row, "world_size"), cell(row, "epoch_time_s")) for row in range(3)]
        page.screenshot(path="table.png")
        assert shown == [("1", "88"), ("2", "47"), ("16", "7.5")]

        page.goto(f"{page.url}&compareRunsMode=CHART")
        chart = page.locator('[data-testid*="runs-card"]', has_text="epoch_time_s").first
        chart.scroll_into_view_if_needed()
        chart.locator(".scatterlayer .trace").nth(2).wait_for(state="attached")
        page.screenshot(path="charts.png")

        page.get_by_role("link", name="size-16").click()
        page.get_by_text(f"16 workers with {MARKUP}. 7.50 s per epoch").wait_for()
        page.screenshot(path="description.png")
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text(PREVIEW_NAME, exact=True).first.click()
        summary = page.frame_locator("iframe").locator("body")
        summary.get_by_text(f"16 workers with {MARKUP}. 7.50 s per epoch").wait_for()
        page.screenshot(path="summary.png")

        page.goto(url)
        page.get_by_role("link", name=RUN_NAME).click()
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("report.html", exact=True).click()
        frame = page.frame_locator("iframe")
        assert frame.locator("h1").inner_text() == "synthetic"
        frame.locator("img").first.scroll_into_view_if_needed()
        assert frame.locator("img").evaluate_all(_BROKEN_IMAGES) == 0
        page.screenshot(path="report.png")
        page.get_by_text("report.pdf", exact=True).click()
        page.locator(".react-pdf__Page canvas").wait_for()
        page.screenshot(path="pdf.png")
        family = psutil.Process(process.pid).children(recursive=True)
    assert (process.returncode, list(filter(is_running, family))) == (0, [])


def test_a_store_with_two_experiments_opens_at_the_runs_of_both(browser, clock, store):
    for name in ("first", "second"):
        record_job(clock, experiment=name, run_name=f"run of {name}")
    assert not any(outcome.fault for outcome in sync_spool(SPOOL, store))
    with running_ui() as (_, url):
        page, _ = open_page(browser, 1920, url.partition("#")[0])
        page.goto(url)
        runs = page.get_by_role("link", name="run of")
        runs.nth(1).wait_for()
        page.screenshot(path="runs.png")
        assert sorted(runs.all_inner_texts()) == ["run of first", "run of second"]
