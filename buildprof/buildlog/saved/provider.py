"""What onnxruntime's TensorRT provider says of its sessions. The wording is that of tensorrt_execution_provider.cc."""

from __future__ import annotations

import re

from buildprof.schema.logs import ProviderSession

from ..grammar import any_of

PROVIDER_LINE = any_of(
    options=r"\[TensorRT EP\] TensorRT provider options: ",
    whole=r"\[TensorRT EP\] Whole graph will run",
    subgraphs=r"\[TensorRT EP\] Graph is partitioned and number of subgraphs .{1,60} is (?=\d)"
    r"|\W{0,4}(?:Node\(s\)|All nodes) placed on \[TensorrtExecutionProvider\]\. Number of nodes: (?=\d)",
    unused=r"\[TensorRT EP\] No graph will run",
    ready=r"Session successfully initialized",
)
_OPTION = re.compile(r"(trt_\w{1,60}): (.{0,4000}?)(?=, \w+: |,?$)")
_ENGINE = re.compile(r"(?:build for |[\\/ ])([^\\/ ]{1,400}?)(?:_fp16|_int8|_dlacore\d+|_sm\w{1,6})*(?: took|\.engine)")
_MOST_SESSIONS = 1000


def engine_named_in(message: str) -> str:
    """The subgraph that a line about its build or its cache file names."""
    match = _ENGINE.search(message)
    return match[1] if match else ""


class ProviderSessions:
    def __init__(self) -> None:
        self.current = ProviderSession()
        self.ended: list[ProviderSession] = []

    def read(self, kind: str, text: str) -> None:
        session = self.current
        if kind == "ready":
            session.ready = True
            return
        # The count is stated twice, before and after the engines of fixed shape are built.
        again = session.subgraphs is not None and (kind == "options" or session.ready)
        if again and len(self.ended) < _MOST_SESSIONS:
            self.ended.append(session)
            session = self.current = ProviderSession()
        if kind == "options":
            session.options = dict(_OPTION.findall(text))
        elif session.subgraphs is None:
            session.subgraphs = {"whole": 1, "unused": 0}.get(kind, int(re.split(r"\D", f"0{text[:6]}")[0]))
