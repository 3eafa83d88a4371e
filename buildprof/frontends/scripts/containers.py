"""Commands as Dockerfiles, Compose, Kubernetes, editors and Makefiles keep them, turned into lines of sh."""

from __future__ import annotations

import re

from ..invocation import TOOL_NAME
from .python_values import constant
from .shell import QUOTED, joined

_ITEM = rf"""{QUOTED}|[^\s,\[\]"'\\#]+"""
_GAP = r"(?:[\s\\]|#[^\n]*\n)*"
_KEY = r"""(?<![\w-])["']?(?:entrypoint|program|command|cmd|args|arguments|run)["']?"""
_ARGUMENTS = re.compile(
    rf"(?:{_KEY}:?[ \t]*{_GAP})?(?<![\w:\[])\[(?P<flow>{_GAP}(?:(?:{_ITEM}){_GAP},{_GAP})*(?:(?:{_ITEM}){_GAP})?)\]"
    rf"|{_KEY}:[ \t]*\n(?P<block>(?:[ \t]*(?:-[ \t]+(?![ \t]|[|>]|\w+: )[^\n]*|#[^\n]*)(?:\n|\Z))+)"
    rf"""|{_KEY}:?[ \t]+["']?(?P<program>[^\s"']*{TOOL_NAME.pattern})["']?,?[ \t]*$""",
    re.IGNORECASE | re.MULTILINE,
)
_MAKE_RULE = re.compile(
    r"(?m)^(?P<target>[^\s#:=]+)[ \t]*:(?!=)[ \t]*(?P<first>[^\s#]*)[^\n]*\n(?P<recipe>(?:\t.*\n?)+)"
)
_MAKE_ASSIGNMENT = re.compile(r"(?m)^(?:export )?(\w+)[ \t]*([:?+]?)=[ \t]*([^#\n]*)")


def as_shell_lines(text: str) -> str:
    """Any other text stays as it is."""
    text = re.sub(r"(?m)^ENV[ \t]+(\w+)[ \t]+([^\n=]+)$", lambda it: f'{it[1]}="{it[2].strip(chr(34))}"', text)
    return _from_lists(_from_makefile(text))


def _from_lists(text: str) -> str:
    """A list of bare arguments, such as a Dockerfile's CMD, goes with the program in the list nearest before it."""
    found = [(match, _words(match)) for match in _ARGUMENTS.finditer(text)]
    programs = [(match, words) for match, words in found if any(map(TOOL_NAME.search, words)) and words[0][:1] != "-"]
    lines = dict(programs)
    for match, words in found:
        if match not in lines and any(word.startswith("--") for word in words):
            before = [it for it in programs if it[0].start() < match.start()]
            lines[match] = words
            for place, program in before[-1:] or programs[:1]:
                lines[match], lines[place] = program + words, []
    for match in sorted(lines, key=lambda it: -it.start()):
        # A word with a command in it is the argument of sh -c.
        scripts = [word for word in lines[match] if TOOL_NAME.search(word) and re.search(r"\s--", word)]
        line = scripts[0] if scripts else joined(lines[match])
        text = f"{text[: match.start()]}\n:\n{line}\n:\n{text[match.end() :]}"
    return text


def _words(match: re.Match[str]) -> list[str]:
    if match["program"]:
        return [match["program"]]
    if match["block"]:
        items = re.findall(rf"(?m)^[ \t]*-[ \t]+({QUOTED}|\S+(?:[ \t]+[^\s#]\S*)*)", match["block"])
    else:
        items = [it for it in re.findall(rf"#[^\n]*|{_ITEM}", match["flow"]) if it[0] != "#"]
    return [str(constant(it) or it[1:-1]) if it[0] == '"' else it.strip("'") for it in items]


def _from_makefile(text: str) -> str:
    if not (_MAKE_RULE.search(text) and re.search(r"\$[(<@]", text)) or text.startswith("#!"):
        return text

    def assignment(match: re.Match[str]) -> str:
        name, kind, value = match[1], match[2], match[3].strip().replace('"', "")
        return f'{name}+=" {value}"' if kind == "+" else f'{name}="{value}"'

    def recipe(match: re.Match[str]) -> str:
        lines = re.sub(r"(?m)^\t[@-](?!-)", "\t", match["recipe"])
        if "%" in match["target"]:  # a pattern rule
            return lines
        return re.sub(r"\$[<^]", lambda _: match["first"], lines).replace("$@", match["target"])

    text = re.sub(r"\$\((\w+)\)", r"${\1}", re.sub(r"\\\n\s*", " ", text))
    return _MAKE_RULE.sub(recipe, _MAKE_ASSIGNMENT.sub(assignment, text)).replace("$$", "$")
