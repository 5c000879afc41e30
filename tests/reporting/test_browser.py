"""Tests of the HTML report and the printed MLflow link in Chromium."""

import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright

import headsweep.api
from commands import find_free_port, start_cli
from headsweep.reporting.pages import ReportData, render_report
from in_process import train_and_store_sweep
from samples import write_sweep
from simulation import ASHA, simulate_sweep

pytestmark = [pytest.mark.extended, pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH.")]
MARKUP = "<a href='x'>a</a><img src=x onerror=alert(1)></script>"
SPACE = {"epochs": 9, "x": {"min": 0, "max": 9}, "depth": {"values": [1, 2, 3]}, "label": {"values": ["b", MARKUP]}}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def report_data(tmp_path_factory):
    settings = {"method": "random", "run_cap": 40, "metric": ["dev_loss", "weights"], "early_terminate": ASHA}
    path = write_sweep(tmp_path_factory.mktemp("report"), description=MARKUP, parameters=SPACE, **settings)
    rows, _ = simulate_sweep(
        path, lambda trial, epoch: (trial.params["x"] - 3) ** 2 + 3 / trial.params["depth"] + 1 / epoch
    )
    directory = headsweep.api.locate_sweep(path)
    configurations_by_id = {configuration.id: configuration for configuration in directory.read_configurations()}
    return ReportData(
        MARKUP,
        directory.read_manifest(),
        rows,
        [configurations_by_id[row["trial"]] for row in rows],
        [MARKUP],
        "best.pt",
    )


@pytest.fixture
def report_opener(browser, tmp_path):
    """Yield a function that opens a report. Fail on a JavaScript error, a dialog or a network request."""
    page, unexpected_events = browser.new_page(), []
    page.on("pageerror", unexpected_events.append)
    page.on("dialog", unexpected_events.append)
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or unexpected_events.append(request))

    def open_report(subject, width=1200):
        (tmp_path / "report.html").write_text(render_report(subject))
        page.set_viewport_size({"width": width, "height": 1600})
        page.started = time.monotonic()
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield open_report
    page.close()
    assert unexpected_events == []


def locate_chart(page, title):
    return page.locator("figure").filter(has=page.locator("figcaption").get_by_text(title, exact=True))


def read_column(page, name):
    column_index = page.locator("#board th").all_inner_texts().index(name) + 1
    return page.locator(f"#board tbody tr:visible td:nth-child({column_index})").all_inner_texts()


def test_hover_shows_trial_id_and_user_text_is_escaped(report_opener, report_data):
    page, winner = report_opener(report_data), report_data.rows[0]
    for title in ("x", "Learning curves"):
        box = locate_chart(page, title).locator(".trace").last.locator(".point").last.bounding_box()
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=3)
        expect(locate_chart(page, title).locator(".hovertext")).to_contain_text(f"{winner['trial']} (completed)x: ")
    assert MARKUP in locate_chart(page, "label").locator(".xtick").all_text_contents()
    assert (page.locator("h1").inner_text(), page.locator("a, img").count()) == (MARKUP, 0)
    front = locate_chart(page, "dev_loss against weights").locator(".scatterlayer .trace").last.locator(".point")
    assert front.count() == sum(row["pareto"] for row in report_data.rows) > 1


def test_table_sorts_and_selection_filters_table_and_charts(report_opener, report_data):
    page = report_opener(report_data)
    page.get_by_role("button", name="x", exact=True).click()
    all_values = [float(x) for x in read_column(page, "x")]
    assert all_values == sorted(all_values) and len(all_values) == 40
    locate_chart(page, "x").scroll_into_view_if_needed()
    box = locate_chart(page, "x").locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] - 1, box["y"] + box["height"] / 2, steps=5)
    page.mouse.up()
    expect(page.locator("#chosen")).to_be_visible()
    selected_values = [float(x) for x in read_column(page, "x")]
    assert 5 < len(selected_values) < 35 and selected_values == all_values[-len(selected_values) :]
    assert locate_chart(page, "depth").locator(".point").count() == len(selected_values)
    page.get_by_role("button", name="Show all").click()
    assert len(read_column(page, "x")) == locate_chart(page, "depth").locator(".point").count() == 40


def test_mobile_viewport_has_no_horizontal_scroll_and_legible_labels(report_opener, report_data):
    page = report_opener(report_data, 375)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert locate_chart(page, "x").locator(".xtick text").first.bounding_box()["height"] >= 10


def test_report_renders_two_thousand_trials(report_opener, report_data):
    """Print the rendering time for docs/measurements.md. Run `pytest -s` to see the output."""
    page = report_opener(
        ReportData("many", report_data.manifest, report_data.rows * 50, report_data.configurations * 50, [], "best.pt")
    )
    assert locate_chart(page, "x").locator(".point").count() == 2000
    print(f"2,000 trials were rendered in {time.monotonic() - page.started:.1f} s")


def test_mlflow_link_shows_best_metrics_and_parameters(browser, tmp_path):
    path = write_sweep(tmp_path, parameters={"epochs": 2, "x": {"values": [0.25, 7.5]}})
    rows = headsweep.results(train_and_store_sweep(path, [{"x": 7.5}, {"x": 0.25}]).location)
    with start_cli("ui", "--port", find_free_port(), cwd=tmp_path) as ui:
        page = browser.new_page(viewport={"width": 1700, "height": 800})
        page.goto(ui.stdout.readline().split()[-1])
        for name, values in {"best_dev_loss": rows.dev_loss, "x": rows.x}.items():
            cells = page.locator(f".ag-row [col-id$='.`{name}`']")
            expect(cells).to_have_count(2, timeout=60_000)
            assert [float(x) for x in cells.all_inner_texts()] == pytest.approx(values.tolist(), rel=1e-3)
        expect(page.get_by_text("#2 x=0.25")).to_be_visible()
