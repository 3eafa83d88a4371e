"""The HTML report in real Chromium. Without one these tests skip, unless BUILDPROF_REQUIRE_BROWSER is set."""

import lzma
import os
import re
import shutil

import onnx
import pytest
from playwright.sync_api import expect, sync_playwright

import buildprof
from buildprof.api.log.entry import explain_log
from tests.report.records import HOSTILE, ROOT, drawn, rescued_record
from tests.support import mlp, model_of

HEADLINES = {
    "rescued": "Built an engine, ready after",
    "failed": "No engine: the model does not build.",
    "interrupted": "The run was interrupted",
    "log": "The build finished in",
}


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    if not path:
        (pytest.fail if os.environ.get("BUILDPROF_REQUIRE_BROWSER") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        yield playwright.chromium.launch(executable_path=path, args=offline)


@pytest.fixture(scope="module")
def runs(browser, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    record = rescued_record()
    drawn(root / "rescued", record)
    drawn(root / "interrupted", record[: record.index('{"event":"delivered"') + 30])

    proto = model_of(mlp, 2)
    proto.graph.node[2].name, proto.graph.node[2].op_type = HOSTILE, "NoSuchOp"
    onnx.save(proto, root / "model.onnx")
    buildprof.diagnose(root / "model.onnx", out=root / "failed", simplify=False)

    log = lzma.decompress((ROOT / "tests/data/asymformer_level0.tsv.xz").read_bytes()).decode()
    (root / "build.log").write_text(log.replace("/Decoder/", HOSTILE), encoding="utf-8")
    explain_log(root / "build.log", out=root / "log")
    return root


@pytest.fixture
def opened(browser, runs):
    """Opens a run's report, and afterwards requires that the page was quiet and kept to itself."""
    pages, problems = [], []

    def open_report(kind, **options):
        page, url = browser.new_page(**options), (runs / kind / "report.html").as_uri()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("request", lambda request: request.url == url or problems.append(request.url))
        page.goto(url)
        pages.append(page)
        return page

    yield open_report
    for page in pages:
        assert page.evaluate("[window.pwned, document.scripts.length, document.images.length]") == [None, 1, 0]
        page.context.close()
    assert problems == []


@pytest.mark.parametrize("kind", HEADLINES)
def test_every_kind_of_run_opens_and_its_controls_work(opened, kind):
    page = opened(kind, permissions=["clipboard-read", "clipboard-write"])
    expect(page.locator("h1")).to_contain_text(HEADLINES[kind])
    command = page.locator(".command").first
    expect(command).to_be_in_viewport()
    command.get_by_role("button").click()
    expect(command.get_by_role("button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == command.locator("pre").inner_text()

    page.locator("nav a").last.click()
    expect(page.locator("#setup")).to_be_in_viewport()
    page.locator("summary, button").evaluate_all("all => all.forEach(control => control.click())")
    assert "<img src=x onerror=window.pwned=1>" in page.locator("main").text_content()

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_table_is_searched_sorted_and_shown_in_full(opened):
    table = opened("log").locator('[data-what="layers"]')
    rows = table.locator("tbody tr")
    expect(rows).to_have_count(10)
    table.get_by_role("button", name="Show all").click()
    everything = rows.count()
    table.get_by_role("searchbox").fill("FOREIGNNODE")
    assert 10 < rows.count() < everything and all("ForeignNode" in text for text in rows.all_inner_texts())

    def seconds():
        return table.locator("td.share").evaluate_all("cells => cells.map(cell => +cell.dataset.value)")

    slowest_first = seconds()
    table.get_by_role("button", name="Build time").press("Enter")
    assert seconds() == sorted(slowest_first) != slowest_first


def test_the_flame_chart_zooms_by_mouse_and_by_keyboard(opened):
    page = opened("log")
    flame = page.locator(".flame")
    full = flame.locator(".lane").first.bounding_box()["width"]
    box = flame.locator(".box.compiler").first
    narrow = box.bounding_box()["width"]
    box.click()
    assert box.bounding_box()["width"] > 0.8 * full > 4 * narrow
    expect(flame.locator(".chosen")).to_contain_text("ForeignNode")
    flame.get_by_role("button", name="Reset").click()
    assert box.bounding_box()["width"] == narrow

    for key in ("ArrowRight", "Enter"):
        flame.locator(".lanes").press(key)
    expect(box).not_to_have_class(re.compile("current"))
    assert flame.locator(".current").bounding_box()["width"] > 0.8 * full
    flame.locator(".lanes").press("Escape")
    assert box.bounding_box()["width"] == narrow


def test_tabs_and_the_map_work_by_keyboard(opened):
    page = opened("rescued")
    expect(page.locator(".build:visible")).to_contain_text("as given: stopped")
    page.get_by_role("button", name="rewritten", exact=True).press("Enter")
    expect(page.locator(".build:visible")).to_contain_text("rewritten: built")
    encoder = page.locator(".tree > details").first
    expect(encoder.get_by_text("\u00d73")).to_be_hidden()
    encoder.locator("summary").first.press("Enter")
    expect(encoder.get_by_text("\u00d73").first).to_be_visible()


def test_it_follows_the_colour_scheme_and_prints_on_white(opened):
    page = opened("rescued", color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(media="print")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    expect(page.locator("nav")).to_be_hidden()
    assert page.locator(".build:visible").count() == page.locator(".build").count() > 1
