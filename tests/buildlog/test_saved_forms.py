"""However a log was saved, it reads the same; and no damage to one crashes the reader."""

import bz2
import datetime
import gzip
import io
import itertools
import json
import lzma
import random
import textwrap

import pytest
from rich.console import Console
from xopen import xopen

from buildprof.api.log.entry import LogJob, explain_log
from buildprof.buildlog.saved.source import LONGEST_LINE, Lines
from buildprof.report.log_json import log_data
from buildprof.report.log_terminal import print_account
from buildprof.util.errors import InputError
from tests.buildlog.logs import SHARED, network_of
from tests.buildlog.saved_logs import BANNER, explained, short_bert, stamped, trtexec_log
from tests.fuzzing import fuzz_test, seeds
from tests.support import codes

LINES = trtexec_log()
TEXT = "".join(f"{line}\n" for line in LINES)
LEVELS = {"V": "VERBOSE", "I": "INFO", "W": "WARNING"}


def prefixed(prefix):
    return [prefix + line for line in LINES]


def wrapped(lines, width):
    return [line[start : start + width] for line in lines for start in range(0, len(line), width)]


FORMS = {
    "gzip": gzip.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "bzip2": bz2.compress(TEXT.encode()),
    "bzip2 -1": bz2.compress(TEXT.encode(), 1),
    "wrapped at 120": wrapped(LINES, 120),
    "wrapped at 80, less trailing spaces": [line.rstrip() for line in wrapped(LINES, 80)],
    "run together": " ".join(LINES).encode(),
    "run together by repr": ["\\n".join(LINES)],
    "UTF-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": TEXT.encode("utf-16-be"),
    "BOM": TEXT.encode("utf-8-sig"),
    "CR": TEXT.replace("\n", "\r").encode(),
    "no-break spaces": TEXT.replace(" ", "\xa0").encode(),
    "colour": [f"\x1b[38;5;14m{line}\x1b[0m" for line in LINES],
    "cut-off last line": TEXT.encode() + b"[05/06/2024-12:0",
    "zeros after a crash": TEXT.encode() + bytes(5000),
    "Docker": prefixed("2031-01-01T00:00:00.123456789Z "),
    "Docker's JSON": [json.dumps({"log": f"{line}\n", "stream": "stdout"}) for line in LINES],
    "Compose": prefixed("builder-1  | "),
    "BuildKit": prefixed("#12 34.56 "),
    "Jenkins": prefixed("[2031-01-01T00:00:00.123Z] "),
    "syslog": prefixed("Jan  1 00:00:00 orin build[12]: "),
    "midnight on New Year's Eve": trtexec_log(start=datetime.datetime(2023, 12, 31, 23, 59)),
    "month 00": [line.replace("[05/06/", "[00/31/") for line in LINES],
    "months from 0, at midnight": [
        line.replace("[04/30/", "[03/30/").replace("[05/01/", "[04/01/")
        for line in trtexec_log(start=datetime.datetime(2020, 4, 30, 23, 59))
    ],
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_form_changes_nothing(tmp_path, form):
    clean = explained(tmp_path, LINES)
    assert clean["builds"][0]["layers"][0]["seconds"] == pytest.approx(87.2, abs=1)
    assert explained(tmp_path, form) == clean


def test_the_content_decides_how_a_log_is_unpacked(tmp_path):
    with xopen(tmp_path / "packed.gz", "w", format="zst", threads=0) as file:
        file.write(TEXT)
    (tmp_path / "plain.gz").write_text(TEXT, "utf-8")
    for name in ("packed.gz", "plain.gz"):
        assert explain_log(tmp_path / name)["builds"] == explained(tmp_path, LINES)["builds"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-32"])
def test_names_keep_their_accents(tmp_path, encoding):
    (build,) = explained(tmp_path, TEXT.replace("bert.onnx", "modèle.onnx").encode(encoding))["builds"]
    assert build["model"].endswith("modèle.onnx")


PREFIXES = {
    "python": lambda at, level: f"[{at:%m/%d/%Y-%H:%M:%S}] [TRT] [{level}] ",
    "onnxruntime": lambda at, level: (
        f"{at + datetime.timedelta(hours=3):%Y-%m-%d %H:%M:%S.%f} [W:onnxruntime:Default, provider.h:75 log] "
        f"[{at:%Y-%m-%d %H:%M:%S} {LEVELS[level]:>7}] "
    ),
    "torch_tensorrt": lambda at, level: (
        f"{at:%Y-%m-%d %H:%M:%S,%f}"[:-3] + f" - torch_tensorrt [TensorRT Conversion Context] - {LEVELS[level]} - "
    ),
}
UNSTAMPED = {"7": "[TensorRT] {long}: ", "Polygraphy": "[{short}] ", "jetson-inference": "[TRT]    ", "bare": ""}


@pytest.mark.parametrize("writer", PREFIXES)
def test_other_loggers(tmp_path, writer):
    (build,) = explained(tmp_path, stamped(short_bert(), PREFIXES[writer]))["builds"]
    assert (build["finished"], build["tensorrt_version"]) == (True, "8.6.0")
    assert build["tool"] == ("onnxruntime" if writer == "onnxruntime" else "python")
    assert (build["seconds"], build["layers"][0]["seconds"]) == pytest.approx((122.8, 87.2), abs=1)


@pytest.mark.parametrize("prefix", UNSTAMPED.values(), ids=UNSTAMPED)
def test_with_no_stamps_the_stated_times_are_used(tmp_path, prefix):
    report = explained(tmp_path, stamped(short_bert(), lambda _, it: prefix.format(long=LEVELS[it], short=it)))
    (build,) = report["builds"]
    assert (build["finished"], build["basis"], build["phases"]) == (True, "lower_bound", [])
    assert build["seconds"] == pytest.approx(89.076, abs=0.01)
    assert build["layers"][0]["seconds"] == pytest.approx(48.0767 + 39.1613, abs=0.01)
    assert "no_timestamps" in codes(report)


FRAMES = {
    "mpirun": lambda number, line: f"[1,0]<stdout>:{line}",
    "Buildkite": lambda number, line: f"\x1b_bk;t={1700000000000 + number}\x07{line}",
    "Ray": lambda number, line: f"(Builder pid=4242, ip=10.0.0.1) {line}",
    "line numbers": lambda number, line: f"{number:6}\t{line}",
    "glog": lambda number, line: f"I0506 12:00:00.{number:06} 1 logging.cc:{40 + number % 3}] {line}",
    "Docker": lambda number, line: f"2031-01-01T00:00:00.123456789Z {line}",
    "JSON": lambda number, line: json.dumps({"level": "info", "message": line, "line_number": number}),
    "logfmt": lambda number, line: f"level=info msg={json.dumps(line)} line={number}",
    "laid-out JSON": lambda number, line: json.dumps({"message": line, "n": number}, indent=1) + ",",
    "nested JSON": lambda number, line: json.dumps({"jsonPayload": {"output": line, "msg": line}}),
}
WRITERS = {
    "trtexec": LINES,
    "Polygraphy": stamped(short_bert(), lambda _, level: f"[{level}] "),
    "bare": [message for _, _, message in short_bert()],
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_the_message_is_found_inside_any_line(tmp_path, frame, writer):
    whole = WRITERS[writer]
    for lines in (whole, [*whole[:-60], "Killed"]):
        assert explained(tmp_path, itertools.starmap(frame, enumerate(lines))) == explained(tmp_path, lines)


def test_a_frame_s_time_serves_where_tensorrt_gives_none(tmp_path):
    lines = stamped(short_bert(), lambda at, level: f"{at.isoformat(timespec='milliseconds')}Z [{level}] ")
    (build,) = explained(tmp_path, lines)["builds"]
    assert (build["seconds"], build["layers"][0]["seconds"]) == pytest.approx((122.8, 87.2), abs=1)


def test_lines_wrapped_between_words(tmp_path):
    clean, report = (
        explained(tmp_path, it) for it in (LINES, [it for line in LINES for it in textwrap.wrap(line, 120)])
    )
    layers = [[(layer["name"], layer["seconds"]) for layer in it["builds"][0]["layers"]] for it in (clean, report)]
    assert layers[0] == layers[1] and "log_wrapped" in codes(report)


OTHER = [
    BANNER.replace("bert", "conv"),
    *stamped([(0, "I", "Input filename: conv.onnx"), *network_of([("Conv", 1, 0.5)])[:30]]),
    "Killed",
]


def interleaved(first, second):
    return [line for pair in itertools.zip_longest(first, second) for line in pair if line]


@pytest.mark.parametrize("tags", [("bert-1  | ", "conv-1  | "), ("[1,0]<stdout>:", "[1,1]<stdout>:"), ("0: ", "1: ")])
def test_two_writers_are_kept_apart(tmp_path, tags):
    apart = [explained(tmp_path, lines)["builds"][0] for lines in (LINES, OTHER)]
    report = explained(tmp_path, interleaved(prefixed(tags[0]), [tags[1] + line for line in OTHER]))
    assert report["builds"] == apart and "log_interleaved" not in codes(report)


def test_a_stamp_that_trtexec_wrote_twice_is_no_other_writer(tmp_path):
    lines = [line[:22] * (number % 5 == 1 and "[V]" in line) + line for number, line in enumerate(LINES)]
    assert explained(tmp_path, [f"[1,0]<stdout>:{line}" for line in lines]) == explained(tmp_path, LINES)


def test_another_service_s_troubles_are_not_the_build_s(tmp_path):
    database = ["db-1    | ERROR: out of memory", "db-1    | Killed"] * 20
    assert explained(tmp_path, interleaved(prefixed("bert-1  | "), database)) == explained(tmp_path, LINES)


def test_two_writers_with_no_names_are_said_to_be_ambiguous(tmp_path):
    other = [line.replace("bert", "gpt") for line in LINES]
    assert "log_interleaved" in codes(explained(tmp_path, interleaved(LINES, other)))
    assert "log_interleaved" in codes(explained(tmp_path, interleaved(LINES[1:-2], [""] * 9 + other[1:-2])))
    assert "log_interleaved" not in codes(explained(tmp_path, [*LINES[:-60], *other]))


@pytest.mark.parametrize(
    ("stamps", "seconds"),
    [
        (["01/01/1970-00:00:10", "01/01/1970-00:00:20", "05/06/2024-12:00:00", "05/06/2024-12:00:05"], 15),
        (["10/27/2024-02:59:50", "10/27/2024-02:59:59", "10/27/2024-02:00:01", "10/27/2024-02:00:11"], 19),
        (["05/06/2024-12:00:00", "05/06/2024-12:00:09", "05/06/2024-12:00:07", "05/06/2024-12:00:10"], 10),
        (["02/28/2024-12:00:00", "03/01/2024-12:00:00"], 2 * 86400),
    ],
    ids=["the date is learnt", "summer time ends", "streams overtake", "two silent days"],
)
def test_clock_changes(tmp_path, stamps, seconds):
    lines = [f"[{stamp}] [TRT] [V] --------------- Timing Runner: a (Cask)" for stamp in stamps]
    assert explained(tmp_path, lines)["builds"][0]["seconds"] == seconds


def test_a_compressed_log_that_is_cut_short_gives_its_start(tmp_path):
    packed = gzip.compress(TEXT.encode())
    report = explained(tmp_path, packed[: len(packed) * 2 // 3])
    assert "log_damaged" in codes(report) and not report["builds"][0]["finished"]


def test_a_line_is_bounded_and_the_next_is_read():
    lines = Lines(io.BufferedReader(io.BytesIO(b"x" * (5 * LONGEST_LINE) + b"\nnext\n")))
    long, following = (line for batch in lines for line in batch)
    assert len(long) <= LONGEST_LINE and following == "next"


NOISE = [
    b"9" * 400,
    b"-1",
    b"1e999",
    b"nan",
    b"\xff\xfe",
    b"\x00",
    b"[bold]",
    b"(",
    b"...",
    b"\r",
    "\u0663".encode(),
    b"",
]


@fuzz_test
def test_damaged_logs_are_explained_or_refused(tmp_path):
    samples = [TEXT.encode(), *(path.read_bytes() for path in sorted(SHARED.glob("public/*.log")))]
    samples = [[line for line in sample.split(b"\n") if b"Tactic" not in line[:50]] for sample in samples]
    samples = [[*lines[:250], *lines[250:][-120:]] for lines in samples]
    answered = 0
    for seed in seeds(60):
        chance = random.Random(seed)
        lines = list(chance.choice(samples))
        for _ in range(chance.choice((3, 30, 200))):
            at, other = chance.randrange(len(lines)), chance.choice(chance.choice(samples))
            line, cut = lines[at], chance.randrange(len(lines[at]) + 1)
            noisy = line[:cut] + chance.choice(NOISE) + line[cut + chance.randrange(3) :]
            lines[at] = chance.choice([line[:cut], other, line + b"\n" + other, line[:cut] + other, noisy, noisy])
        (tmp_path / "log").write_bytes(b"\n".join(lines[: chance.choice((None, chance.randrange(len(lines))))]))
        try:
            account = LogJob(tmp_path / "log", None).run()
        except InputError as error:
            assert "not a TensorRT build log" in str(error) or "no build" in str(error), seed
            continue
        print_account(Console(file=io.StringIO()), account)
        for build in json.loads(json.dumps(log_data(account), allow_nan=False))["builds"]:
            seconds = [layer["seconds"] for layer in build["layers"]]
            assert seconds == sorted(seconds, reverse=True) and min([*seconds, build["seconds"] or 0]) >= 0, seed
            assert not (build["finished"] and build["stuck_in"]), seed
        answered += 1
    assert answered > seed / 2
