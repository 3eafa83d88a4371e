"""Hiding the passwords, tokens and keys that commands and configuration files carry, since reports get passed around.

Models have keys and tokens too. So a name that may be a tensor's hides its value only where it is plainly a setting.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

MASK = "***"
_HINT = re.compile(r"key|token|secret|pass|pwd|credential|://|sig|-k|authorization")
_VALUE = r"""(?:"(?:[^"\\\n]|\\.)*"|'[^'\n]*'|\\"[^"\n]*"|["']?[^\s"']+)"""
# Each keeps its first group and masks the rest.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        r"(://[^\s/:@]*:)(?!\d+[/?])\S+(?=@)",  # ssh://user:password@host, as in trtexec's --remoteAutoTuningConfig
        r"(https?://)[\w-]{16,}(?=@)",  # a token in place of the user
        r"([?&](?:[\w-]*signature|sig|key)=)[^\s&\"']+",
        r"(Authorization\\?[\"']?[:=] *\\?[\"']?\w+ +)[^\s\"'\\]+",
        rf"(^[ \t]*-k +){_VALUE}(?= *\\?$)",  # one line of a longer command
    )
]
_OF_TAO = re.compile(r"(?<![a-z])(?:tao|e?tlt)(?![a-z])", re.IGNORECASE)
_TAO_KEY = re.compile(rf"""((?<![\w-])-k(?:=|["'], *|(?:\s|\\\n)+|(?=\w{{6}})))(?!-){_VALUE}""")

_SETTING = re.compile(
    r"(?<![\w.-])(?P<name>[\w.-]{0,100}(?:key|token|secret|pass(?:w(?:or)?d|phrase)?|pwd|credential)s?"
    r"(?:[_-]?(?:\d+|base|b64|hex))?)"
    r"""(?P<quote>\\?["']\]?)?(?P<sign>[ \t]*(?::=|=(?!=)|:)[ \t]*|,\s*(?=\\?["'])|(?:[ \t]|\\\r?\n)+)""",
    re.IGNORECASE,
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
# These three read a name's words, in lower case and joined by spaces.
_ALWAYS_SECRET = re.compile(
    r"(?:secrets?|passw(?:or)?ds?|passphrase|credentials?|(?:db|user|ssh|proxy|smtp) ?(?:pass|pwd)"
    r"|(?:api|access|private|secret|licen[cs]e|(?:en|de)c(?:rypt(?:ion)?|ode)?|model|ngc|tlt|tao|auth|aes|signing"
    r"|master|hf|hub|github|bearer|refresh|session) ?(?:key|token))(?: (?:\d+|base|b 64|hex))?$"
)
_MAYBE_SECRET = re.compile(r"(?:\bkey|token)(?: (?:\d+|base|b 64|hex))?$")
_OF_A_MODEL = re.compile(
    r"\b(?:past|present|cached?|kv|attn|attention|query|cross|layers?|blocks?|sort"
    r"|[be]os|pad|cls|sep|unk|mask|start|end|stop|first|next|last|new|max|min|num|per|\d+ (?:key|token))\b"
)
_NOT_ONE_VALUE = tuple("[({|>")
_OF_A_TENSOR = re.compile(
    r"""\\?["']?(?:\d{1,3}(?:x-?\d+)*|\d+(?:x-?\d+)+|-1(?:x-?\d+)*|scalar|(?:u?int|b?float|fp)\d*|double|bool|half|none|null|true|false)"""
    r"(?![\w+=-])",
    re.IGNORECASE,
)
_SHAPE = re.compile(r"""\\?["']?\d+(?:x\d+)+\b""")
_ONE_VALUE, _IN_A_URL = re.compile(_VALUE), re.compile(r"""[^\s&"']+""")
_REST_OF_THE_LINE = re.compile(r"[^\r\n]*")
_END_OF_AN_ENTRY = re.compile(r"[ \t]*(?:$|[\r\n#,}])")
_START_OF_AN_ENTRY = re.compile(r"(?:^|[\n{,\]])[ \t]*(?:- +)?$")
_START_OF_A_LINE = re.compile(r"(?:^|\n)[ \t]*(?:- +)?$")
_LONGEST_INDENT = 80
_AFTER_A_FLAG_IN_A_SENTENCE = ("is", "uses", "needs", "and", "or")
_HOMES = r"(?<![\w.])/(?:home|Users)/[^/\s]+|\b[A-Za-z]:[/\\]+(?!/)(?:Users[/\\]+[^/\\\n]+|[\w.]+)"


def mask_secrets(text: str) -> str:
    if not _HINT.search(text.lower()):
        return text
    of_tao = "-k" in text and _OF_TAO.search(text)
    for pattern in [*_PATTERNS, _TAO_KEY] if of_tao else _PATTERNS:
        text = pattern.sub(rf"\1{MASK}", text)
    parts, done = [], 0
    for start, end in _secret_values(text):
        parts += [text[done:start], MASK]
        done = end
    return "".join([*parts, text[done:]])


def names_a_secret(flag: str) -> bool:
    """Of a flag, an option or a variable, which no tensor can be taken for."""
    words = _words(flag)
    return bool(_ALWAYS_SECRET.search(words) or (_MAYBE_SECRET.search(words) and not _OF_A_MODEL.search(words)))


def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


def _secret_values(text: str) -> Iterator[tuple[int, int]]:
    end = 0
    while setting := _SETTING.search(text, end):
        start = end = setting.end()
        if not names_a_secret(setting["name"]):
            continue
        before = text[max(0, setting.start() - _LONGEST_INDENT) : setting.start()]
        value = (_IN_A_URL if before.endswith(("?", "&")) else _ONE_VALUE).match(text, start)
        if not value or not _is_secret(setting, before, value):
            continue
        end, sign = value.end(), setting["sign"]
        quote = next((it for it in ('"', "'", '\\"') if value[0].startswith(it) and value[0][1:].endswith(it)), "")
        if quote and (setting["quote"] or ":" in sign):  # JSON and YAML stay readable
            yield start + len(quote), end - len(quote)
        elif not quote and sign.strip() and sign.endswith(" ") and _START_OF_A_LINE.search(before):
            rest = _REST_OF_THE_LINE.match(text, start)  # in YAML and INI, a value may hold spaces
            end = rest.end() if rest else end
            yield start, end
        else:
            yield start, end if quote else start + len(value[0].rstrip(",;})") or value[0])


def _is_secret(setting: re.Match[str], before: str, value: re.Match[str]) -> bool:
    name, sign, text = setting["name"], setting["sign"].strip(" \t\r\n\\"), value.string
    if name.startswith("-"):
        if sign == "=" or value[0].lstrip("\\\"'").startswith("-"):  # the next flag is no value
            return sign == "="
        is_in_a_list = bool(setting["quote"]) and sign in (",", ":")
        return is_in_a_list or not (sign or setting["quote"] or value[0] in _AFTER_A_FLAG_IN_A_SENTENCE)
    if sign in ("", ","):
        return not sign and name.isupper() and before.endswith(("ENV ", "setenv ", "setx "))
    if sign != ":" and name.isupper():
        return True
    if value[0].startswith(_NOT_ONE_VALUE):
        return False
    is_certain = bool(_ALWAYS_SECRET.search(_words(name)))
    if (_SHAPE if is_certain else _OF_A_TENSOR).match(value[0]):
        return False
    if sign != ":":
        return is_certain or not (before.endswith("/") and name.lower().endswith("key"))  # an attention's node
    if before.endswith("/") or (not setting["quote"] and setting["sign"] == ":" and value[0].split(",")[0].isdigit()):
        return False  # a node's path, or TensorFlow's name for a tensor
    if is_certain:
        return True
    # TensorRT's messages begin with a layer's name and a colon too, but go on with a sentence.
    is_whole_entry = value[0].endswith((",", "}")) or bool(_END_OF_AN_ENTRY.match(text, value.end()))
    is_an_entry = bool(setting["quote"]) or (setting["sign"] != ":" and bool(_START_OF_AN_ENTRY.search(before)))
    return is_an_entry and (is_whole_entry or value[0].startswith(('"', "'", '\\"')))


def without_folders(text: str, folders: Iterable[Path] = ()) -> str:
    """Each path in `folders`, or in anyone's home or on a Windows drive, cut down to its last name.

    Not every text with slashes will do, as exporters name nodes like /encoder/layer.0/MatMul.
    """
    if "/" not in text and "\\" not in text:
        return text
    own = {form for it in folders if it.parent != it for form in (str(it), it.as_posix())}
    starts = "|".join([*map(re.escape, sorted(own, key=len, reverse=True)), _HOMES])
    return re.sub(rf"(?:{starts})(?![\w-])(?:[^\s\"':]*[/\\])?", "", text)


def masked(data: Any) -> Any:
    """JSON-like data with every text in it masked."""
    if isinstance(data, str):
        return mask_secrets(data)
    if isinstance(data, dict):
        return {key: masked(value) for key, value in data.items()}
    return [masked(item) for item in data] if isinstance(data, list | tuple) else data
