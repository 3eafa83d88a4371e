"""Putting an error together again: TensorRT gives the node on one line, and the reason on one before or after it.

The parser's forms are those of onnx-tensorrt's ModelImporter.cpp, and of `str(parser.get_error(i))` in Python.
"""

from __future__ import annotations

import re

from buildprof.schema.logs import RefusedNode, Stated

from . import milestones
from .prefixes import UNMARKED
from .statements import quotable

_MOST_REFUSED, _MOST_REMARKS, _MOST_REASON_LINES = 200, 3, 4
_REACH = 2000
_HEADING = re.compile(r'While parsing node number -?\d+ \[(?P<op>[^\s\]]+)(?: -> "(?P<output>.*)")?\]')
_FIELD = re.compile(r'\b(name|op_type): "([^"]*)"')
_NODE_NAME = "Node name: "  # all that a parser built with protobuf-lite prints of a node
_IN_NODE = re.compile(
    r"In node -?\d+ (?:with name: (?P<name>.*?) ?and operator: (?P<op>\S*) ?)?"
    r"\((?:(?:import|check)(?P<importer>[A-Z]\w*)|[\w:()]*)\): (?:[A-Z_]+: ?)?(?P<reason>.*)"
)
_IN_FUNCTION = re.compile(r"\S:\d+ In function (?:(?:import|check)(?P<importer>[A-Z]\w*)|\S+):(?P<rest>.*)")
_NUMBERED = re.compile(r"\s*\[\d\d?\] (.*)")
_INVALID_NODE = re.compile(r"(?:Invalid Node|Exception occurred in) - ?(.*?)(?:\\n(.*))?$")
# The parser's other functions whose names start with `import`.
_NOT_OPS = ("Model", "Input", "Initializer", "Local", "Fallback", "Plugin", "Node")
_SAYS_WHY = re.compile(
    r"(?i)not (?:currently |yet )?(?:support|implement|allow|found|available)|unsupported|only support|\bmust\b|cannot"
    r"|could not|can't|\bno [\w -]{0,40}(?:kernel|tactic|format|rule)|exceed|insufficient|invalid|mismatch|incompatible"
    r"|\bfail(?:ing|ed|ure)\b|\berror\b"
)
# What a program says after any failure, and warnings that builds which succeed print too.
_SAYS_NOTHING = re.compile(
    r"Traceback |File \"|raise |assert |&&&& |FAILED \||buildprof: |--- (?:Begin|End) node|.{0,60}empty engine"
    r"|.{0,200}(?:engine != nullptr|'NoneType' object|INT64 (?:weights|binding)|lazy loading|TF32|deprecated)"
    r"|.{0,40}catchCudaError.*cudaError 35"  # RTX needs no GPU to build, and then adds this to its errors
)


class ErrorLines:
    def __init__(self, stated: Stated) -> None:
        self._stated = stated
        self._node = RefusedNode()
        self._in_node_text = False  # between "--- Begin node ---" and the op type, where `name` is the node's own
        self._skips_node_text = False
        self._reason_lines = 0  # how many more lines may belong to the node's reason
        self._lines_after_failure = 0

    def read(self, severity: str, message: str, *, failed: bool) -> None:
        """`severity` is the line's own, which the later lines of a message lack. `failed`: before this line."""
        if severity in "VI" and not _NUMBERED.match(message):
            self._reason_lines, self._skips_node_text = 0, False
        elif not self._read_refusal(severity, message[:_REACH]):
            self._note_remark(severity, message[:_REACH], failed=failed)

    def _read_refusal(self, severity: str, message: str) -> bool:
        if "--- Begin node" in message:
            self._in_node_text = self._skips_node_text = True
            if self._node.reason or self._node.name or not self._stated.refused:
                self._start(RefusedNode())
        if heading := _HEADING.search(message):
            self._start(RefusedNode(op_type=heading["op"], output=quotable(heading["output"] or "")))
        elif found := _IN_NODE.search(message):
            self._start(RefusedNode(quotable(found["name"] or ""), found["op"] or _op_of(found["importer"])))
            self._add_reason(found["reason"])
        elif found := _IN_FUNCTION.search(message):
            if self._node.reason or not self._stated.refused:
                self._start(RefusedNode())
            self._node.op_type = self._node.op_type or _op_of(found["importer"])
            self._reason_lines, self._skips_node_text = _MOST_REASON_LINES, False
            self._add_reason(found["rest"])
        elif self._skips_node_text:
            self._read_node_text(message)
        elif self._reason_lines and self._continues(severity, message):
            self._add_reason(message)
        elif _INVALID_NODE.search(message):
            self._start(RefusedNode())
            self._add_reason(message)
        else:
            self._reason_lines = 0
            return False
        return True

    def _start(self, node: RefusedNode) -> None:
        self._node, self._reason_lines = node, _MOST_REASON_LINES
        if len(self._stated.refused) < _MOST_REFUSED:
            self._stated.refused.append(node)

    def _read_node_text(self, message: str) -> None:
        if message.startswith(_NODE_NAME):
            self._node.name = quotable(message.removeprefix(_NODE_NAME))
        for field, value in _FIELD.findall(message):
            if self._in_node_text:
                setattr(self._node, field, quotable(value))
                self._in_node_text = field != "op_type"
        self._skips_node_text = "--- End node" not in message

    def _continues(self, severity: str, message: str) -> bool:
        if not self._node.reason and (_NUMBERED.match(message) or _INVALID_NODE.search(message)):
            return not (self._node.name and _INVALID_NODE.match(message))
        if severity != UNMARKED or _is_routine(message) or _INVALID_NODE.search(message):
            return False
        return not self._node.reason or bool(_SAYS_WHY.search(message) and not milestones.EXCEPTION.match(message))

    def _add_reason(self, text: str) -> None:
        node = self._node
        if numbered := _NUMBERED.match(text):
            text = numbered[1]
        if invalid := _INVALID_NODE.search(text):
            node.name, text = node.name or quotable(invalid[1]), invalid[2] or ""
        node.reason = quotable(f"{node.reason} {text}")
        self._reason_lines -= 1

    def _note_remark(self, severity: str, message: str, *, failed: bool) -> None:
        remarks = self._stated.remarks
        self._lines_after_failure += failed
        if self._lines_after_failure > _MOST_REMARKS or _is_routine(message):
            return
        if (severity in "EF" or _SAYS_WHY.search(message)) and quotable(message) not in remarks:
            remarks.append(quotable(message))
            if not failed:
                del remarks[:-_MOST_REMARKS]


def _is_routine(message: str) -> bool:
    routine = _SAYS_NOTHING.match(message) or milestones.ABOUT_A_TACTIC.search(message)
    return bool(routine or milestones.GAVE_UP.search(message) or milestones.KILLED.search(message))


def _op_of(importer: str | None) -> str:
    return importer if importer and not importer.startswith(_NOT_OPS) else ""
