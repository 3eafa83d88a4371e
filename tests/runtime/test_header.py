"""The C++ runtime and the manual's sample, on a fake TensorRT and CUDA."""

import json
import shutil
import struct
import subprocess
from pathlib import Path

import pytest

from buildprof.runtime import buildprof_runtime
from tests.runtime.manual import sample

HERE = Path(__file__).parent
ODD = 'past."1"\n\u00e9\U0001f642'


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    (folder := tmp_path_factory.mktemp("header")).joinpath("sample.hpp").write_text(sample("cpp"))
    includes = (f"-I{it}" for it in (folder, HERE / "fake", Path(buildprof_runtime.__file__).parent))
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", *includes]
    subprocess.run(["c++", *flags, HERE / "header_cases.cpp", "-o", folder / "cases"], check=True)
    return folder / "cases"


def piece(engine, inputs, outputs, **more):
    sides = {"inputs": inputs, "outputs": outputs}
    bindings = {side: [{"name": name, "tensor": to} for name, to in names.items()] for side, names in sides.items()}
    return {"engine": f"engines/{engine}.engine", **bindings, **more}


def twin(number, given, past, result):
    gain = {"name": "gain", "file": "weights/gains.bin", "offset": 4 * number, "bytes": 4}
    return piece("twin", {"in": given, "past": past}, {"out": result, "present": f"present.{number}"}, weights=[gain])


DECODER = [
    piece("head", {"input_ids": "input_ids"}, {"h": "h", "size": "size"}),
    twin(0, "h", "past.0", "g"),
    twin(1, "g", ODD, "last"),
    piece("tail", {"last": "last", "size": "size"}, {"logits": "logits"}),
]
IN_PLACE = [
    piece("scatter", {"cache": "cache"}, {"updated": "updated"}, in_place={"updated": "cache"}),
    piece("positives", {"updated": "updated"}, {"kept": "kept"}),
]


def ship(folder, pieces, outputs):
    files = {it["engine"]: f"{Path(it['engine']).stem} and some more of a plan".encode() for it in pieces}
    for name, content in (files := files | {"weights/gains.bin": struct.pack("2f", 2, 3)}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    manifest = {"schema": 2, "outputs": [{"name": it} for it in outputs], "pieces": pieces, "unused_inputs": ["unused"]}
    manifest["files"] = {name: buildprof_runtime.stamp_of(folder / name) for name in files}
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1))


@pytest.fixture
def case(program, tmp_path):
    ship(tmp_path / "run", DECODER, ["logits", "present.0", "present.1"])

    def run(name):
        done = subprocess.run([program, name], cwd=tmp_path, capture_output=True, text=True, check=True)
        return [line.strip() for line in done.stdout.splitlines()]

    return run


def test_a_graph_replays_on_new_values_until_an_address_or_a_shape_changes(case):
    replays = ["6 8", "20 8", "22 8", "2 launches, 1 wait"]
    assert case("replay") == [*replays, "10 12", "28 12 14 16 18 20", "3 engines, 1 scratch"]


def test_a_shape_that_one_engine_hands_to_another_is_known_before_any_address(case):
    assert case("shapes") == ["1x5x50", "1x2x50", "6 8"]


def test_a_cache_is_updated_in_place_and_an_output_grows_with_the_data(case, tmp_path):
    ship(tmp_path / "run", IN_PLACE, ["updated", "kept"])
    assert case("in place") == ["5", "1 5", "1 5"]
    assert case("elsewhere") == ["'updated' updates 'cache' in place: give it that address, or none"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("too long", "head.engine takes 'input_ids' from 1x0 to 1x4, not 1x65; or 'input_ids' from 1x0 to 1x64"),
        ("no address", "'input_ids' has no address"),
        ("no shape", "'past.0' has no shape"),
        ("misspelt", "no input or output 'ids'"),
        ("fed back", "'past.0' lies where 'present.0' is written next"),
    ],
)
def test_a_wrong_call_is_refused(case, name, message):
    assert message in case(name)[0]


@pytest.mark.parametrize("file", ["engines/twin.engine", "weights/gains.bin"])
def test_a_missing_cut_or_foreign_file_is_refused_by_name(case, tmp_path, file):
    content = (path := tmp_path / "run" / file).read_bytes()
    path.write_bytes(content[:-1] + b"!")
    assert case("run")[0].startswith(f"{file} is not the file") and case("unverified") == ["6 8"]
    path.write_bytes(content[:3])
    assert case("run")[0].startswith(f"{file} is cut short") and case("unverified")[0].startswith(file)
    path.unlink()
    assert case("run")[0].startswith(f"{file} is missing")


def test_a_damaged_manifest_is_refused(case, tmp_path):
    text = (path := tmp_path / "run/manifest.json").read_text()
    for damaged in (*(text[:end] for end in range(0, len(text), 97)), "[" * 9999, "{}"):
        path.write_text(damaged)
        assert case("run")[0].startswith("manifest.json is damaged")
    path.write_text(text.replace("engines/head", "../head"))
    assert "outside its folder" in case("run")[0]
    path.write_text(text.replace('"schema": 2', '"schema": 3'))
    assert "newer than this runtime" in case("run")[0]


def test_a_size_from_the_data_is_unknown_before_a_run_and_never_replayed(case, tmp_path):
    ship(tmp_path / "run", [*DECODER[:3], DECODER[3] | {"data_sizes": ["size"]}], ["logits", "present.0", "present.1"])
    assert "-1" in case("shapes")[0] and case("replay")[3].startswith("0 launches")
