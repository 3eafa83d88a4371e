"""Other people's logs, against figures that were taken from them with grep and awk."""

import collections
import csv
import re

import pytest

from buildprof.api.log.entry import explain_log
from tests.buildlog.logs import SHARED, needs_shared
from tests.support import codes

PUBLIC = SHARED / "public"
TRUTH = list(csv.DictReader((PUBLIC / "TRUTH.tsv").read_text().splitlines(), delimiter="\t")) if SHARED.is_dir() else []
NOISE = 2
pytestmark = needs_shared


def stated(cell):
    return [] if cell == "-" else cell.split("|")


@pytest.mark.parametrize("truth", TRUTH, ids=lambda truth: truth["file"])
def test_it_agrees_with_the_truth(truth):
    builds = explain_log(PUBLIC / truth["file"])["builds"]
    count = re.fullmatch(r"yes x(\d+)", truth["finished"])
    expected = [True, False] if "last build no" in truth["finished"] else [truth["finished"].startswith("yes")]
    assert [build["finished"] for build in builds] == expected * int(count[1] if count else 1)
    assert {it["tensorrt_version"] for it in builds} == {None if "not stated" in truth["version"] else truth["version"]}
    for total in stated(truth["engine_built_s"]):
        assert builds[0]["seconds"] == float(total)
    generation = [seconds for build in builds for seconds in build["generation_seconds"]]
    assert generation == list(map(float, stated(truth["engine_generation_s"])))
    weights = [build["memory"]["weights_bytes"] for build in builds if build["memory"]["weights_bytes"]]
    assert set(weights) <= set(map(int, stated(truth["total_weights_bytes"])))
    assert bool(weights) == (truth["total_weights_bytes"] != "-")
    for counts in stated(truth["inputs/outputs"]):
        assert f"{builds[0]['inputs']}/{builds[0]['outputs']}" == counts.split()[0]
    for size in stated(truth["loaded_engine_size"]):
        assert builds[0]["memory"]["engine_bytes"] >> 20 == int(size.split()[0])
    for gap in stated(truth["longest_gap_s"]):
        seconds, *_, line = gap.split()
        before = (PUBLIC / truth["file"]).read_text().split("\n")[: int(line)]
        if int(seconds) > NOISE and not any("Engine built in" in it for it in before):  # else it is inference
            longest = max(it["seconds"] for build in builds for it in build["silences"])
            assert longest == pytest.approx(int(seconds), abs=1)

    by_layer = collections.Counter()
    for layer in (layer for build in builds for layer in build["layers"]):
        by_layer[layer["name"]] += layer["seconds"]
    for rank, cell in enumerate(stated(truth["top3_by_time_inside_blocks_s"])):
        seconds, name = cell.split("=", 1)
        assert by_layer[name] == pytest.approx(int(seconds), abs=1.5)
        assert int(seconds) <= NOISE or by_layer.most_common()[rank][0] == name


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("trt10.16_parse_failed", "parse_failed", "AddScalar"),
        ("python_trt10.16_verbose_noimpl", "no_implementation", "must have scalar block_size"),
        ("trt8.4_orin_verbose_aborted", "builder_crashed", "Unsupported type"),
        ("trt10.16_mnist_verbose_myelin", "tiny_workspace", "1024M"),
        ("polygraphy_trt8_vilbert", "outputs_differ", "was built"),
        ("trt10.3_orin_nonverbose", "not_verbose", "--verbose"),
    ],
)
def test_it_says_what_is_wrong(name, code, words):
    report = explain_log(PUBLIC / f"{name}.log")
    assert words in report["findings"][codes(report).index(code)]["message"]


@pytest.mark.parametrize("path", sorted(PUBLIC.glob("*.json")), ids=lambda path: path.name)
def test_a_layer_list_is_no_log(path):
    with pytest.raises(Exception, match="not a TensorRT build log"):
        explain_log(path)
