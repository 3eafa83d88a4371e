import re
import shutil
from html.parser import HTMLParser

import pytest
from msgspec.structs import replace

from buildprof.api.report import write_reports
from buildprof.schema import events
from buildprof.schema.engine_checks import EngineCheck
from buildprof.schema.findings import Bottleneck, Finding
from buildprof.schema.timeline import Forecast, LayerTime, Timeline
from tests.report.records import HOSTILE, ROOT, delivered, drawn, rescued_record, started, trial


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.links, self.sections, self.text = [], [], [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))
        self.text = re.sub(r"\s+", " ", self.text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]
        self.sections += [dict(attributes)["id"]] if tag == "section" else []

    def handle_data(self, data):
        self.text += data


def test_a_rescue_has_every_section_and_stands_alone(tmp_path):
    page = Page(drawn(tmp_path, rescued_record()))
    assert page.sections == ["culprit", "map", "trials", "builds", "ops", "engines", "simplification", "setup"]
    assert page.tags.count("script") == 1 and HOSTILE in page.text
    assert all(link.startswith(("#", "data:")) for link in page.links)


def test_sections_with_nothing_to_say_are_left_out(tmp_path):
    assert Page(drawn(tmp_path, [started()])).sections == ["setup"]


@pytest.mark.parametrize("folder", ["tests/data/format-1/run", "tests/data/format-2/refitted"])
def test_earlier_records_still_draw(tmp_path, folder):
    shutil.copy(ROOT / folder / "events.jsonl", tmp_path)
    report = write_reports(tmp_path).report
    assert report["summary"] in Page(tmp_path).text


def test_engines_are_plotted_and_the_cure_s_cost_is_stated(tmp_path):
    plain = EngineCheck(label=HOSTILE[:24], status="matches", build_seconds=90, latency_ms=2.0)
    quick = EngineCheck(label="level 0", status="matches", build_seconds=20, latency_ms=3.0, error=1e-4, tolerance=0.01)
    wrong = EngineCheck(label="level 1", status="differs", build_seconds=30, latency_ms=1.0)
    record = [
        started(),
        *trial(1, "level 0", "built", 20),
        *map(events.Checked, (plain, quick, wrong)),
        *delivered(1, 20, check=quick, warm_timing_cache=True, cold_seconds=45, commands={"trtexec": ("trtexec -x",)}),
    ]
    page = Page(drawn(tmp_path, record))
    assert "It runs in 3 ms. Its outputs match the model's (error 0.0001, tolerance 0.01)." in page.text
    assert "Its latency is 1.50 times that of" in page.text  # a wrong engine is no yardstick
    assert "with an empty one, 32.5 to 67.5 s" in page.text and "trtexec -x" in page.text
    assert "latency (ms)" in page.text and page.text.count(plain.label) == 3  # the cost, the plot and the table
    assert "buildprof run" not in page.text


@pytest.mark.parametrize(("status", "partial"), [("timeout", True), ("built", False)])
def test_layers_of_a_stopped_build_are_said_to_be_part_of_it(tmp_path, status, partial):
    record = [started(), *trial(1, "as given", status, 20), events.Blamed(Bottleneck("layers", trial=1))]
    assert ("covers only the 20 s before the build was stopped" in Page(drawn(tmp_path, record)).text) == partial


def test_a_warm_cache_that_saved_nothing_is_not_said_to_be_needed(tmp_path):
    record = [started(), *trial(1, "level 1", "built", 20), *delivered(1, 20, warm_timing_cache=True, cold_seconds=20)]
    text = Page(drawn(tmp_path, record)).text
    assert "saved little" in text and "relies on" not in text


@pytest.mark.parametrize(("work", "shown"), [("convolution", "over 100 s"), ("compiler", "over 60 s")])
def test_a_forecast_is_trusted_unless_time_ran_out_in_a_foreign_node(tmp_path, work, shown):
    begun, ended = trial(1, "as given", "timeout", 60)
    timeline = Timeline(layers=(LayerTime("last", work, 60, 1, False),), forecast=Forecast(300, 100, 0.2, {}))
    ended.result = replace(ended.result, timeline=timeline)
    assert f"As given{shown}" in Page(drawn(tmp_path, [started(), begun, ended])).text


def test_an_interrupted_run_says_where_the_time_went_so_far(tmp_path):
    page = Page(drawn(tmp_path, [started(), *trial(1, "as given", "stopped", 9)]))
    assert "So far, 100% of the first build's time went into timing convolution tactics." in page.text


def test_a_log_with_no_times_shows_none(tmp_path):
    page = Page(drawn(tmp_path, [started("log", 0), *trial(1, "build 1", "built", 0), events.RunFinished("built")]))
    assert "The layers with the most tactics" in page.text and "Build time" not in page.text


def test_an_engine_that_was_not_run_says_so(tmp_path):
    report = write_reports(drawn(tmp_path, [started(), *trial(1, "as given", "built", 5), *delivered(1, 5)])).report
    assert report["result"]["check"]["status"] == "not_run"
    assert "Not run." in Page(tmp_path).text and "buildprof run" in Page(tmp_path).text


def test_no_report_shows_a_secret(tmp_path):
    command = "trtexec --remoteAutoTuningConfig=ssh://me:hunter2@board:22"
    record = [
        started("log", 0, command_line=command),
        *trial(1, "build 1", "failed", 5, layers=(command,), error=command),
        events.Found(Finding("failed", command, "error")),
        events.Advised("Next:", command),
        events.RunFinished("failed"),
    ]
    drawn(tmp_path, record)
    for name in ("report.html", "report.json", "report.md", "layers.csv", "trace.json"):
        text = (tmp_path / name).read_text(encoding="utf-8")
        assert "hunter2" not in text and "ssh://me:***@board" in text, name


def test_a_chain_of_twins_shows_the_inside_of_its_compiles_and_not_of_its_refits(tmp_path):
    shutil.copy(ROOT / "reports/llama3b/events.jsonl", tmp_path)
    write_reports(tmp_path)
    tabs = re.findall(r'aria-controls="trial-\d+">([^<]*)', (tmp_path / "report.html").read_text(encoding="utf-8"))
    assert tabs[:2] == ["as given", "blocks shared: one block for 28"] and len(tabs) == 4
