"""`trackstop demo` in an empty folder, and its runs in `trackstop ui`, seen through Chromium."""

import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import TimeoutError as PlaywrightTimeout
from playwright.sync_api import expect, sync_playwright
from support.registry import Shelf

import trackstop as ts
from trackstop.reports.ui import prepare_links
from trackstop.store import names
from trackstop.store.connection import connect
from trackstop.store.uris import sqlite_uri

pytestmark = pytest.mark.long

NAME = "digits-demo"
TRACKSTOP = [sys.executable, "-m", "trackstop"]
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
OUTCOME = ["Run Name", "best_val_loss", "best_epoch", names.STOP_REASON]
DEMO_COLUMNS = [*OUTCOME, "dropout", "hidden", "images", "noise"]
expect.set_options(timeout=60_000)


def demo(folder):
    done = subprocess.run([*TRACKSTOP, "demo"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("demo")


@pytest.fixture(scope="module")
def output(folder):
    return demo(folder)


@pytest.fixture(scope="module")
def uri(folder, output):
    return sqlite_uri(folder / "mlflow.db")


@pytest.fixture(scope="module")
def runs(uri):
    return ts.compare(NAME, tracking_uri=uri)


@pytest.fixture(scope="module")
def ui(folder, output):
    """The process of `trackstop ui`, and the address that it printed."""
    command = [*TRACKSTOP, "ui", "--no-browser", "--port", "0"]
    with (
        (folder / "terminal.txt").open("w") as terminal,
        psutil.Popen(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=terminal, text=True
        ) as process,
    ):
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def tab(ui):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no Chromium on PATH")
    root = ui[1].partition("#")[0]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(60_000)
        # MLflow's assistant may look for language models elsewhere.
        page.route(
            lambda url: not url.startswith(root) or "/assistant/" in url, lambda r: r.abort()
        )
        config = {"providers": {}, "projects": {}}  # Enough for its panel to open by itself.
        page.route("**/assistant/config", lambda route: route.fulfill(json=config))
        yield page
        browser.close()


@pytest.fixture
def page(tab, ui):
    tab.goto("about:blank")
    tab.goto(ui[1])
    return tab


def column(page, key, rows=4):
    """The cells of a column of the runs table, from the top; a name comes after its colour."""
    cells = page.locator(f'.ag-cell[col-id="{key}"]')
    expect(cells).to_have_count(rows)
    ordered = sorted(cells.all(), key=lambda cell: cell.bounding_box()["y"])
    return [cell.inner_text().split()[-1] for cell in ordered]


def expect_in_sight(page, columns):
    """Expect these chosen columns, from the left, to be those that show without scrolling."""
    in_sight = """() => {
        const right = document.querySelector(".ag-root")?.getBoundingClientRect().right;
        return [...document.querySelectorAll(".ag-header-cell[col-id*='`']")]
            .map(header => [header.getAttribute("col-id"), header.getBoundingClientRect()])
            .filter(([_, box]) => box.right <= right)
            .sort((a, b) => a[1].x - b[1].x)
            .map(([key]) => key.split("`")[1]);
    }"""
    with suppress(PlaywrightTimeout):  # The columns arrive one after another.
        page.wait_for_function(f"columns => ({in_sight})().join() == columns.join()", arg=columns)
    assert page.evaluate(in_sight) == columns


def first_charts(page):
    expect(page.locator(".js-plotly-plot .js-line").first).to_be_visible()
    titles = page.get_by_role("heading", name=re.compile("loss|patience|accuracy|epoch")).all()
    titles.sort(key=lambda title: (title.bounding_box()["y"], title.bounding_box()["x"]))
    return [title.inner_text() for title in titles[:2]]


def test_the_demo_promotes_the_winner_and_a_second_process_loads_it(output, runs, uri):
    champion = connect(uri).get_model_version_by_alias(NAME, "champion")
    assert champion.run_id == runs["run_id"][0]
    assert all(name in output for name in runs["name"])
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]) > 95


def test_one_run_of_the_demo_overfits_and_is_stopped(runs, uri):
    run = runs.set_index("name").loc["overfit"]
    last = connect(uri).get_run(run["run_id"]).data.metrics
    assert run["reason"] == "patience"
    assert last["val_loss"] > 1.1 * run["best_value"] > last["train_loss"]


def test_the_demo_shows_the_average_beside_the_same_network_without_one(output):
    found = re.findall(r"^(\w+) +(\d+) epochs, test loss ([\d.]+)$", output, re.MULTILINE)
    (plain, epochs, loss), (averaged, fewer_epochs, lower_loss) = found
    assert (plain, averaged) == ("dropout", "averaged")
    assert int(fewer_epochs) < int(epochs) and float(lower_loss) < float(loss)


def test_the_ui_opens_on_the_ranking(page, runs):
    values = column(page, "metrics.`best_val_loss`")
    assert [float(text.rstrip(".")) for text in values] == pytest.approx(runs["best_value"], 1e-3)
    assert column(page, "attributes.`Run Name`") == list(runs["name"])
    assert column(page, "metrics.`best_epoch`") == list(runs["best_epoch"].astype(str))
    assert column(page, "tags.`trackstop.stop_reason`") == list(runs["reason"])
    assert column(page, "params.`hidden`") == list(runs["hidden"])


def test_a_new_user_sees_the_settings_and_keeps_them_after_a_refresh_and_back(page, ui):
    expect_in_sight(page, DEMO_COLUMNS)
    expect(page.get_by_text("saved view")).to_have_count(0)
    assert page.evaluate("localStorage['mlflow.assistant.panelOpen_v1']") != "true"
    page.get_by_role("link", name="wide", exact=True).click()
    expect(page.get_by_text("Logged models (1)")).to_be_visible()
    page.go_back()
    expect_in_sight(page, DEMO_COLUMNS)
    page.reload()
    expect_in_sight(page, DEMO_COLUMNS)
    page.goto(ui[1].partition("?")[0])
    expect_in_sight(page, DEMO_COLUMNS)


def test_the_charts_start_with_the_monitor_and_patience_in_distinct_colours(tab, ui):
    tab.goto("about:blank")
    tab.goto(f"{ui[1]}&compareRunsMode=CHART")
    assert first_charts(tab) == ["val_loss", "patience_counter"]
    lines = tab.locator(".js-plotly-plot").first.locator(".scatterlayer .js-line")
    expect(lines.nth(3)).to_be_attached()
    assert len(set(lines.evaluate_all("lines => lines.map(line => line.style.stroke)"))) == 4


def test_a_run_shows_why_it_ended_its_patience_chart_and_its_figure(page):
    page.get_by_role("link", name="overfit", exact=True).click()
    expect(page.get_by_text(re.compile("val_loss.* 7 checks")).first).to_be_visible()
    page.get_by_role("tab", name="Model metrics").click()
    assert first_charts(page) == ["val_loss", "patience_counter"]
    page.get_by_placeholder("Search metric charts").fill("patience_counter")
    expect(page.get_by_role("heading", name="patience_counter")).to_be_visible()
    expect(page.locator(".js-plotly-plot .js-line").first).to_be_visible()
    page.get_by_role("tab", name="Artifacts").click()
    page.locator(f"[aria-label='{names.NOTES}']").click()
    page.get_by_text("training.png", exact=True).first.click()
    image = page.locator("img[src^='blob:']").first
    expect(image).to_be_visible()
    expect(image).to_have_js_property("naturalWidth", 800)


def test_the_best_run_leads_to_its_model_and_the_champion_alias(page, runs):
    page.get_by_role("link", name=runs["name"][0], exact=True).click()
    expect(page.get_by_text("Logged models (1)")).to_be_visible()
    expect(page.locator("a[href*='/models/m-']").first).to_have_text(NAME)
    page.locator(f"a[href$='/models/{NAME}/versions/{runs['version'][0]}']").first.click()
    expect(page.get_by_text(re.compile(r"@\s*champion")).first).to_be_visible()


def test_the_ui_is_one_process_on_loopback(ui):
    process, address = ui
    root = address.partition("#")[0]
    with urllib.request.urlopen(f"{root}health") as answer:
        assert answer.status == 200
    assert root.startswith("http://127.0.0.1:")
    assert process.children() == []


def test_another_group_stays_apart_and_shows_its_live_run_and_a_small_rate(page, ui, uri):
    expect_in_sight(page, DEMO_COLUMNS)
    shelf = Shelf(connect(uri), NAME)
    for value, rate, reason in [(0.001, 9.87654321e-05, None), (0.002, 0.1, "patience")]:
        options = {"dataset": "easy", "reason": reason, "register": False}
        params = {"lr": rate, "optimizer.lr": rate}
        shelf.add(value, params=params, metrics={"epoch": 7, "patience_counter": 2}, **options)
    page.reload()
    expect_in_sight(page, DEMO_COLUMNS)
    assert float(column(page, "metrics.`best_val_loss`")[0]) > 0.01

    _, link = prepare_links(shelf.client, NAME).others.values()
    page.goto(ui[1].partition("/#")[0] + link)
    assert column(page, "params.`lr`", rows=2) == ["9.87654321e-05", "0.1"]
    expect_in_sight(
        page, ["Run Name", "best_val_loss", names.STOP_REASON, "epoch", "patience_counter", "lr"]
    )
    assert column(page, "metrics.`patience_counter`", rows=2) == ["2", "2"]
    expect(page.get_by_text("optimizer.lr")).to_have_count(0)
    rate = page.locator(".ag-cell", has_text="e-05")
    assert rate.evaluate(
        "c => [c, ...c.querySelectorAll('*')].every(e => e.scrollWidth <= e.clientWidth)"
    )
    page.go_back()
    assert column(page, "params.`hidden`")
    expect_in_sight(page, DEMO_COLUMNS)


def test_the_servers_tracebacks_go_to_a_log_and_leave_the_address_in_sight(ui, folder, runs):
    query = f"run_id={runs['run_id'][0]}&metric_key=val_loss&max_results=many"
    failing = f"ajax-api/2.0/mlflow/metrics/get-history-bulk?{query}"
    with pytest.raises(urllib.error.HTTPError):
        urllib.request.urlopen(ui[1].partition("#")[0] + failing)
    (line,) = (folder / "terminal.txt").read_text().splitlines()
    log = Path(re.search(r"its log in (.*)\. Press", line)[1])
    assert "Traceback" in log.read_text()


def test_the_demo_can_be_run_again(folder, runs):
    again = demo(folder)  # Last in the file, as it adds runs.
    assert f"@champion stays with version {runs['version'][0]}" in again
    assert "Test accuracy" in again
