"""`trackstop demo` in an empty folder, and its runs in `trackstop ui`, seen through Chromium."""

import re
import shutil
import subprocess
import sys
import urllib.request

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

import trackstop as ts
from trackstop.store import names
from trackstop.store.connection import connect
from trackstop.store.uris import sqlite_uri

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
    with psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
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
        page = browser.new_page(viewport={"width": 2000, "height": 1400})
        page.set_default_timeout(60_000)
        # MLflow's assistant may look for language models elsewhere.
        page.route(
            lambda url: not url.startswith(root) or "/assistant/" in url, lambda r: r.abort()
        )
        yield page
        browser.close()


@pytest.fixture
def page(tab, ui):
    tab.goto("about:blank")
    tab.goto(ui[1])
    return tab


def column(page, key):
    """The cells of a column of the runs table, from the top; a name comes after its colour."""
    cells = page.locator(f'.ag-cell[col-id="{key}"]')
    expect(cells).to_have_count(4)
    ordered = sorted(cells.all(), key=lambda cell: cell.bounding_box()["y"])
    return [cell.inner_text().split()[-1] for cell in ordered]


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


def test_the_ui_opens_on_the_ranking(page, runs):
    values = column(page, "metrics.`best_val_loss`")
    assert [float(text.rstrip(".")) for text in values] == pytest.approx(runs["best_value"], 1e-3)
    assert column(page, "attributes.`Run Name`") == list(runs["name"])
    assert column(page, "metrics.`best_epoch`") == list(runs["best_epoch"].astype(str))
    assert column(page, "tags.`trackstop.stop_reason`") == list(runs["reason"])
    assert column(page, "params.`hidden`") == list(runs["hidden"])


def test_a_run_shows_why_it_ended_its_patience_chart_and_its_figure(page):
    page.get_by_role("link", name="overfit", exact=True).click()
    expect(page.get_by_text(re.compile("val_loss.* 7 checks")).first).to_be_visible()
    page.get_by_role("tab", name="Model metrics").click()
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
    page.locator(f"a[href$='/models/{NAME}/versions/{runs['version'][0]}']").first.click()
    expect(page.get_by_text(re.compile(r"@\s*champion")).first).to_be_visible()


def test_the_ui_is_one_process_on_loopback(ui):
    process, address = ui
    root = address.partition("#")[0]
    with urllib.request.urlopen(f"{root}health") as answer:
        assert answer.status == 200
    assert root.startswith("http://127.0.0.1:")
    assert process.children() == []


def test_the_demo_can_be_run_again(folder, runs):
    again = demo(folder)  # Last in the file, as it adds runs.
    assert f"@champion stays with version {runs['version'][0]}" in again
    assert "Test accuracy" in again
