"""Following a script's assignments, branches and loops, a line at a time. Nothing is run."""

from __future__ import annotations

import re
from collections.abc import Iterator

from buildprof.util.errors import InputError

from .conditions import arm_is_taken, holds
from .shell import REFERENCES, Dialect, blanked, cut, joined, split
from .variables import Value, Variables

_SEPARATORS: dict[Dialect, re.Pattern[str]] = {
    "sh": re.compile(r";;?|&&|\|\||(?<!\S)[{}](?![^\s;])|(?<!\S)#.*"),
    "powershell": re.compile(r"[;{}]|(?<!\S)#.*"),
    "cmd": re.compile(r"(?<!>)&&?|\|\|"),
}
_SH_KEYWORD = re.compile(
    r"\s*(?:(?:(?P<word>if|elif|else|fi|for|while|until|done|esac|then|do)|case\s(?P<case_word>.*?)\sin)(?!\S)"
    r"|\(?(?P<patterns>[^\s()=|]+(?:\s*\|\s*[^\s()=|]+)*)\))"
)
_SH_DECLARATION = re.compile(r"(?:\$ |RUN )?\s*(?:(?:export|local|readonly|declare|typeset|ENV|ARG)\s+(?:-\w+\s+)*)?")
_SH_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)")
_CMD_ASSIGNMENT = re.compile(r'@?set\s+(?:/(?P<switch>[ap])\s+)?(?P<quote>"?)(?P<name>\w+)\s?=(?P<value>.*)', re.I)
_POWERSHELL_TYPE = r"(?:\[[\w.\[\]]+\]\s*)"
_POWERSHELL_ASSIGNMENT = re.compile(rf"{_POWERSHELL_TYPE}?\$(?:env:|script:|global:)?(\w+)\s*(\+?)=(.*)", re.I)
_POWERSHELL_ADD = re.compile(r"(?:\[void\]\s*|\$null\s*=\s*)?\$(\w+)\.Add(?:Range)?(\(.*\))(?:\s*\|.*)?", re.I)
_POWERSHELL_BRANCH = re.compile(r"(?i)(?:if|elseif|else|switch|foreach|for|while|catch)\b")
_DEEPEST = 20


class Script:
    def __init__(self, dialect: Dialect) -> None:
        self.variables = Variables(dialect)
        self._dialect = dialect
        self._previous = ""
        self._case_words: list[str] = []  # of each case that is open

    def follow(self, line: str) -> tuple[str, list[str]]:
        """The line's commands with their variables filled in, and the words that a condition may add to them."""
        variables, parts, conditional, chained = self.variables, [], [], 0
        follow = {"sh": self._sh, "cmd": self._cmd, "powershell": self._powershell}[self._dialect]
        for statement, separator in self._statements(line):
            variables.conditional = []
            try:
                command = follow(statement, separator)
            except InputError:  # an unclosed quote, which matters only in a build command
                command = statement
            if command is not None:
                parts.append(variables.expand(command))
                conditional += variables.conditional
            if variables.too_large:
                raise InputError("The script's variables grow too long. Give the command with its values written out.")
            parts.append(" ; " if separator in ("{", "}") else separator)
            if separator not in ("&&", "||"):
                for _ in range(chained):
                    variables.close_block()
                chained = 0
            elif command is not None and not re.match(r"\s*(?:RUN )?(?:cd|mkdir|source)\s", command):
                test = None if chained else holds(statement, variables)
                variables.open_block(statement, test if test is None else test == (separator == "&&"))
                chained += 1
        return "".join(parts), list(dict.fromkeys(conditional))

    def _statements(self, line: str) -> Iterator[tuple[str, str]]:
        start = 0
        for match in _SEPARATORS[self._dialect].finditer(blanked(line, self._dialect)):
            yield line[start : match.start()], line[match.start() : match.end()]
            start = match.end()
        yield line[start:], ""

    # Each of these three gives what is left of a statement to be run, or None for an assignment.

    def _sh(self, statement: str, separator: str) -> str | None:
        variables = self.variables
        while keyword := _SH_KEYWORD.match(statement):
            statement = statement[keyword.end() :]
            # After && or ||, this is only the start of the condition.
            self._sh_keyword(keyword, statement, whole=separator not in ("&&", "||"))
        declaration = _SH_DECLARATION.match(statement.strip())
        words = cut(statement.strip()[declaration.end() if declaration else 0 :], r"\s", "sh")
        assignments = [match for word in words if (match := _SH_ASSIGNMENT.fullmatch(word))]
        if words and len(assignments) == len(words):
            for name, more, text in (it.groups() for it in assignments):
                is_array = text.startswith("(") and text.endswith(")")
                value = tuple(variables.words(text[1:-1])) if is_array else " ".join(variables.words(text))
                variables.set(name, value, append=bool(more))
            return None
        if words[:1] == ["read"]:
            for name in filter(str.isidentifier, words[1:]):
                variables.set(name, None)
        return statement

    def _sh_keyword(self, keyword: re.Match[str], rest: str, *, whole: bool) -> None:
        variables, word = self.variables, keyword["word"]
        if keyword["case_word"]:
            self._case_words.append(keyword["case_word"])
            variables.open_block("", False)
        elif keyword["patterns"] and self._case_words:
            variables.close_block()
            variables.open_block("", arm_is_taken(self._case_words[-1], keyword["patterns"], variables), otherwise=True)
        elif word in ("elif", "else"):
            variables.close_block()
            test = holds(rest, variables) if word == "elif" and whole else None
            variables.open_block(rest, True if word == "else" else test, otherwise=True)
        elif word in ("fi", "done", "esac"):
            variables.close_block()
            if word == "esac" and self._case_words:
                self._case_words.pop()
        elif word in ("if", "for", "while", "until"):
            variables.open_block(rest, holds(rest, variables) if word == "if" and whole else None)
            if word == "for" and (loop := re.match(r"[\s(]*(\w+)", rest)):
                variables.set(loop[1], None)

    def _cmd(self, statement: str, _: str) -> str | None:
        variables, text = self.variables, statement.strip()
        if not re.match(r"(?i)@?(?:if|for)\b|\)", text):
            return None if self._cmd_assignment(text) else statement
        if text.startswith(")"):
            variables.close_block()
        for at, branch in enumerate(re.split(r"(?i)\)\s*else\b", text)):
            clause = re.search(r'(?i)\bset\s+(?:"[^"]*"|[^)]*)', branch)
            if clause or branch.endswith("("):
                is_else = at > 0 and branch.lstrip().startswith("(")
                variables.open_block(branch, True if is_else else holds(branch, variables), otherwise=at > 0)
            if clause:
                self._cmd_assignment(clause[0])
                variables.close_block()
        return None if re.search(r"(?i)\bset\s", text) else re.sub(r"(?i)(\bdo\s*)\((.*)\)$", r"\1\2", text)

    def _cmd_assignment(self, text: str) -> bool:
        if match := _CMD_ASSIGNMENT.match(text):
            value = match["value"].rpartition('"')[0] if match["quote"] else match["value"]
            switch, variables = (match["switch"] or "").lower(), self.variables
            known = variables.calculate(value) if switch == "a" else None if switch else variables.expand(value)
            variables.set(match["name"], known)
        return bool(match)

    def _powershell(self, statement: str, separator: str) -> str | None:
        variables, text = self.variables, statement.strip()
        heading = self._previous = text or self._previous  # a brace may have its own line
        command = None
        if added := _POWERSHELL_ADD.fullmatch(text):
            variables.set(added[1], self._expression(f"@{added[2]}"), append=True)
        elif (assignment := _POWERSHELL_ASSIGNMENT.fullmatch(text)) and not re.match(
            r"(?i)\s*(?:&|Start-Process\b|\S*trtexec(?:\.exe)?\s)", assignment[3]
        ):
            variables.set(assignment[1], self._expression(assignment[3]), append=bool(assignment[2]))
        elif parameters := re.fullmatch(r"(?i)(?:param|function\s+[\w-]+)\s*\((.*)\)", text):
            for parameter in cut(parameters[1], ",", "powershell"):
                if default := re.search(r"\$(\w+)\s*=([^\]]*)$", parameter):
                    variables.set(default[1], self._expression(default[2]))
        else:
            command = self._started(text) or self._with_arrays_spread(statement)
        if separator == "{":
            is_arm = heading[:1] in "\"'" or heading.lower() == "default"
            always = heading.lower() == "else" or not (is_arm or _POWERSHELL_BRANCH.match(heading))
            variables.open_block(heading, always or holds(heading, variables), otherwise=heading[:4].lower() == "else")
            if loop := re.match(r"(?i)for(?:each)?\s*\(\s*\$(\w+)", heading):
                variables.set(loop[1], None)
        elif separator == "}":
            variables.close_block()
        return command

    def _started(self, text: str) -> str | None:
        """The command that Start-Process runs. It joins its arguments with no quotes."""
        if not (start := re.search(r"(?i)\bStart-Process\s", text)):
            return None
        parts = cut(f" {text[start.end() :]}", r"\s-(?=[A-Za-z])", "powershell")
        named = {name.lower(): value for name, _, value in (part.partition(" ") for part in parts)}
        program, *rest = cut(named.get("filepath") or "".join(parts[:1]), r"\s", "powershell") or [""]
        arguments = self._expression(named.get("argumentlist") or named.get("args") or " ".join(rest)) or ""
        return f"{program} {arguments if isinstance(arguments, str) else ' '.join(arguments)}"

    def _with_arrays_spread(self, statement: str) -> str:
        words = cut(statement, r"\s", "powershell")
        if not any(word.startswith(("@(", "(")) for word in words):
            return statement
        for at, word in enumerate(words):
            if word.startswith(("@(", "(")) and (value := self._expression(word)) is not None:
                words[at] = joined([value] if isinstance(value, str) else value, "powershell")
        return " ".join(words)

    def _expression(self, text: str, depth: int = 0) -> Value | None:
        """The value of PowerShell's arrays, texts, sums and Join-Path."""
        text, variables = re.sub(rf"^{_POWERSHELL_TYPE}(?=[@($])", "", text.strip()), self.variables
        if depth > _DEEPEST:
            return None

        def element(part: str) -> tuple[str, ...]:
            value = self._expression(part, depth + 1)
            unknown = "$(" + re.sub(r"""[()"']""", "", part)[:60] + ")"
            return value if isinstance(value, tuple) else (unknown if value is None else value,)

        if len(parts := cut(text, ",", "powershell")) > 1 and not re.search(r"\s-f\s", blanked(text, "powershell")):
            return tuple(word for part in parts for word in element(part))
        if '"' not in text and "'" not in text and (number := variables.calculate(text)):
            return number
        if len(parts := cut(text, r"\+", "powershell")) > 1:
            words = tuple(word for part in parts for word in element(part))
            return words if isinstance(self._expression(parts[0], depth + 1), tuple) else "".join(words)
        words_written = cut(text, r"\s", "powershell")
        if len(words_written) == 1 and (inner := re.fullmatch(r"(@?)\((.*)\)", text)):
            if not inner[1]:
                return self._expression(inner[2], depth + 1)
            return tuple(word for part in cut(inner[2], ",", "powershell") for word in element(part))
        if text.lower().startswith("join-path "):
            paths = (it for it in words_written[1:] if not it.startswith("-"))
            return "/".join(it if re.fullmatch(r"[\w./\\-]+", it) else "".join(element(it)) for it in paths)
        if REFERENCES["powershell"].fullmatch(text):
            value = variables.value_of(text)
            return text if value is None else value
        if len(words_written) == 1 and text[0] in "\"'" and text[-1] == text[0]:
            return "".join(split(variables.expand(text), "powershell").words)
        return None
