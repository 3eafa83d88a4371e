"""Finding the build commands in a paste or a script."""

from __future__ import annotations

import re
from collections.abc import Iterator

from buildprof.schema.findings import Finding
from buildprof.util.errors import InputError
from buildprof.util.secrets import mask_secrets

from .invocation import TOOL_NAME, Invocation, Tool
from .onnxruntime.forms import find_provider_options
from .scripts.containers import as_shell_lines
from .scripts.python_script import follow_python
from .scripts.shell import DASHES, FLAG_START, Dialect, blanked, joined, split
from .scripts.statements import Script

_LONGEST_TEXT, _MOST_WORDS = 500_000, 5000
_LONGEST_ARRAY, _MOST_UNCLOSED = 200, 20  # in lines, and in values whose end is looked for in vain
_SUFFIXES: dict[str, Dialect] = {".sh": "sh", ".bat": "cmd", ".cmd": "cmd", ".ps1": "powershell"}
_TOOL = re.compile(
    rf"{TOOL_NAME.pattern}[}})%!]?(?P<quote>[\"'\u201d\u2019])?"
    rf"(?=[\s\\^`]+[\"'\u201c\u2018]?(?:{FLAG_START}|(?:convert|run)\s|-{{0,2}}\"?[$%!@{{]))",
    re.IGNORECASE,
)
_MODEL_FLAG = re.compile(rf"(?<!\S)[\"']?[-{DASHES}]{{1,2}}(?:(?P<trtexec>onnx)|onnxFile|modelType)=")
_BANNER = re.compile(r"^.*?&&&& (?:RUNNING|PASSED|FAILED) ([^#\n]*)#", re.MULTILINE)
_VERSION = re.compile(r"\[TensorRT v(\d{4}|\d{6})\]|TensorRT[-_](\d\d?\.\d\d?)\b")
_COMMENT = re.compile(r"\s*(?:#|::|@?rem\b)", re.IGNORECASE)
_PRINTS = re.compile(r"(?:^|[;&|])\s*@?(?:echo|printf|write-host|write-output)\s[^;&|]*$", re.IGNORECASE)
_SECOND_PROMPT = re.compile(rf"^\s*(?:>+|More\?)\s*(?={FLAG_START})")
_STARTS_WITH_FLAG = re.compile(rf"\s*[\\^`]?(?:(?:--|[{DASHES}]{{1,2}})[A-Za-z]|-[a-z]\s)")
_OPENS_A_VALUE = re.compile(r"""(?i)=\s*(?:@?\(|")|@\(|\bparam\s*\(""")


def find_invocations(text: str, suffix: str = "") -> list[Invocation]:
    if len(text) > _LONGEST_TEXT:
        raise InputError("This is too long for a command or a script. If it is a build log, use `buildprof log`.")
    text = re.sub("[\u200b-\u200d\u2060\ufeff\u00ad\x00]|\x1b\\[[0-9;?]*[A-Za-z]", "", text)
    text = _BANNER.sub(r"\1", re.sub(r"\r+\n|\r", "\n", text))
    dialect = _SUFFIXES.get(suffix.lower()) or _dialect_of(text)
    python = None if suffix.lower() in _SUFFIXES else follow_python(text)
    sessions = find_provider_options(text, python, dialect)
    run_by_python = _in_a_script("\n".join(python.command_lines()), "sh") if python else []
    if run_by_python or (python and sessions):
        return run_by_python + sessions
    if found := _in_a_script(as_shell_lines(text) if dialect == "sh" else text, dialect) + sessions:
        return found
    raise InputError(
        "There is no trtexec, `polygraphy convert`, `polygraphy run` or tensorRT_optimization command here, and no "
        "option of onnxruntime's TensorRT provider. Give one with its flags, in quotes, or name a script as @FILE."
    )


def _in_a_script(text: str, dialect: Dialect) -> list[Invocation]:
    if dialect == "powershell":
        text = re.sub(r"(?s)<#.*?(?:#>|\Z)", "", text)
    lines = [line.rstrip() for line in text.split("\n") if not line.lstrip().startswith("```")]
    live = [line for line in lines if not _COMMENT.match(line)]
    after_root_prompts = [] if text.startswith("#!") else [line.lstrip().removeprefix("#") for line in lines]
    for candidate, named in ((live, True), (after_root_prompts, True), (live, False)):
        if found := _invocations(candidate, dialect, named=named):
            # A function that passes its arguments on to the tool has the real ones where it is called.
            if named and all(set(it.words) <= set(it.unexpanded) for it in found):
                return _invocations(live, dialect, named=False) or found
            return found
    return []


def _dialect_of(text: str) -> Dialect:
    bare = re.sub(r"""("[^"\n]*")|'[^'\n]*'""", lambda it: it[1] or "''", text)
    if re.search(
        r"(?m)^PS .*>|[ \t]`[ \t]*$|^[ \t]*(?:\[[\w.\[\]]+\])?\$[\w:]+[ \t]*\+?=|\$env:|^[ \t]*& [\"'$.\w]"
        r"|(?i:^param[ \t]*\(|\bStart-Process )",
        bare,
    ):
        return "powershell"
    if re.search(r"(?mi)\^[ \t]*$|\^%|%[a-z_]\w*%|%~|^@echo|^set \"?\w+=|& rem |^[a-z]:\\[^>\n]*>", bare):
        return "cmd"
    return "sh"


def _with_values_whole(lines: list[str], dialect: Dialect) -> Iterator[str]:
    """An array or a quoted value that runs over several lines becomes one line."""
    at = unclosed = 0
    while at < len(lines):
        line, taken = lines[at], 1
        opens = _OPENS_A_VALUE.search(line) or (dialect == "powershell" and line.endswith((",", "(")))
        if opens and dialect != "cmd" and unclosed < _MOST_UNCLOSED:
            whole, unclosed = "", unclosed + 1
            for count, part in enumerate(lines[at : at + _LONGEST_ARRAY], 1):
                # In a PowerShell array a new line separates, as a comma does.
                continues = whole.endswith(("(", ",", "+", "]", "`")) or part.lstrip().startswith(")")
                gap = "," if dialect == "powershell" and not continues else " "
                whole = whole.removesuffix("`").removesuffix("\\") + gap + part if whole else part
                bare = blanked(whole, dialect)
                if '"' not in bare and (comment := re.search(r"(?<!\S)#", bare)):
                    whole, bare = whole[: comment.start()].rstrip(), bare[: comment.start()].rstrip()
                if bare.count("(") <= bare.count(")") and '"' not in bare and not bare.endswith(","):
                    line, taken, unclosed = whole if count > 1 else line, count, unclosed - 1
                    break
                if len(whole) > _MOST_WORDS:
                    break
        yield line
        at += taken


def _logical_lines(lines: Iterator[str], dialect: Dialect) -> Iterator[tuple[str, bool]]:
    """Each line with those that continue it, and whether a continuation mark was missing."""
    parts: list[str] = []
    mark_missing = False
    for line in filter(None, (_SECOND_PROMPT.sub("", line) for line in lines)):
        last, flag = parts[-1] if parts else "", _STARTS_WITH_FLAG.match(line)
        marked = last.endswith(("^", " `", " \\")) or (last.endswith("\\") and dialect == "sh")
        if marked or (flag and last.endswith(("\\", "`"))):
            parts[-1] = last[:-1] + (" " if flag else "")
        elif flag and parts:
            parts[-1], mark_missing = re.sub(r"[\\^`]?\s#.*", "", last) + " ", True
        elif parts:
            yield "".join(parts), mark_missing
            parts, mark_missing = [], False
        parts.append(line)
    yield "".join(parts), mark_missing


def _invocations(lines: list[str], dialect: Dialect, *, named: bool) -> list[Invocation]:
    script = Script(dialect)
    found: list[Invocation] = []
    for raw, mark_missing in _logical_lines(_with_values_whole(lines, dialect), dialect):
        line, conditional = script.follow(raw)
        found += _on_a_line(line, script, tuple(_remarks(conditional, mark_missing=mark_missing)), named=named)
    if found or named:
        return found
    for value in script.variables.values.values():  # a command that is kept, and never run
        line = value if isinstance(value, str) else joined(value, dialect)
        found += list(_on_a_line(line, script, (), named=True)) or _on_a_line(line, script, (), named=False)
    return found


def _remarks(conditional: list[str], *, mark_missing: bool) -> Iterator[Finding]:
    if mark_missing:
        message = "Some lines have no continuation mark, so a shell would end the command early. All were read."
        yield Finding("continuation_missing", message, "note")
    if conditional:
        message = f"Left out, since the script adds it only under a condition: {' '.join(conditional)[:300]}."
        yield Finding("variable_unknown", mask_secrets(f"{message} Where that holds, write it into the command."))


def _on_a_line(line: str, script: Script, findings: tuple[Finding, ...], *, named: bool) -> Iterator[Invocation]:
    at = 0
    while start := _next_command(line, at, named=named):
        tool, before, after = start
        if re.search(r"\s#", before) or _PRINTS.search(before[-500:]):
            break
        found = split(_within_quotes(line, before, after), script.variables.dialect, after)
        if len(found.words) > _MOST_WORDS:
            raise InputError(f"The command has {len(found.words):,} words. Give only the tool and its flags.")
        version = _VERSION.search(before)
        yield Invocation(
            tool,
            tuple(re.sub(rf"^(?:[{DASHES}][-{DASHES}]?|-[{DASHES}])(?=[A-Za-z])", "--", it) for it in found.words),
            tuple(dict.fromkeys(found.unexpanded)),
            (version[1] or version[2]) if version else None,
            script.variables.texts | dict(re.findall(r"\b([A-Z_]+)=\"?([\w,-]+)", before)),
            findings,
        )
        at = max(found.end, after + 1)
        if line[found.end : found.end + 1] == "#":
            break


def _next_command(line: str, at: int, *, named: bool) -> tuple[Tool, str, int] | None:
    """The tool, the text before its arguments, and where those start."""
    if named and (match := _TOOL.search(line, at)):
        tools: dict[str, Tool] = {"trtexec": "trtexec", "tensorrt_rtx": "tensorrt_rtx", "polygraphy": "polygraphy"}
        return tools.get(match["tool"].lower(), "driveworks"), line[at : match.end()], match.end()
    if not named and (match := _MODEL_FLAG.search(line, at)):
        first = re.compile(rf"(?<!\S)[\"']?{FLAG_START}").search(line, at) or match
        return "trtexec" if match["trtexec"] else "driveworks", line[at : first.start()], first.start()
    return None


def _within_quotes(line: str, before: str, start: int) -> str:
    """The line up to the end of the quotes that the command is in, as in bash -c "..." or in Markdown."""
    for quote in "\"'`":
        opened = before.count(quote) % 2 and not before[: before.rfind(quote)][-1:].isalpha()
        if opened and (end := line.rfind(quote, start)) >= 0:
            return line[:end]
    return line
