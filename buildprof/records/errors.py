from __future__ import annotations

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Something that the user supplied, or their machine, cannot work. The message gives the cause and the remedy."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that points from a mistyped word to the valid ones."""
    choices = list(known)
    if close := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean '{close[0]}'?"
    more = ", ..." if len(choices) > 12 else "."
    return f"Choose from: {', '.join(choices[:12])}{more}"
