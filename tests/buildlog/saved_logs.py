"""Logs as other programs save them, made from our recorded builds or from a few lines."""

import datetime

from buildprof.api.log.entry import explain_log
from tests.buildlog.logs import recorded

BANNER = "&&&& RUNNING TensorRT.trtexec [TensorRT v8600] # trtexec --onnx=bert.onnx --fp16 --verbose"
PASSED = BANNER.replace("RUNNING", "PASSED")
NOON = datetime.datetime(2024, 5, 6, 12)


def trtexec_prefix(moment, severity):
    return f"[{moment:%m/%d/%Y-%H:%M:%S}] [{severity}] [TRT] "


def stamped(entries, prefix=trtexec_prefix, start=NOON):
    return [prefix(start + datetime.timedelta(seconds=at), severity) + message for at, severity, message in entries]


def said(*messages, severity="I"):
    return stamped((at * 10, severity, message) for at, message in enumerate(messages))


def message_of(report, code):
    return next(finding["message"] for finding in report["findings"] if finding["code"] == code)


def short_bert():
    """The recorded build, less most of the parser's lines."""
    entries = recorded("bert_level3")
    return [*entries[:140], *entries[-90:]]


def trtexec_log(**options):
    return [BANNER, *stamped([*short_bert(), (123, "I", "Engine built in 122.9 sec.")], **options), PASSED]


def explained(folder, lines, **options):
    data = lines if isinstance(lines, bytes) else "".join(f"{line}\n" for line in lines).encode()
    (folder / "build.log").write_bytes(data)
    return explain_log(folder / "build.log", **options)
