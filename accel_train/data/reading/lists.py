"""Reads a list that a table's cell holds as text, as JSON, Python or NumPy writes it."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+\.?\d*"""
_WITHOUT_COMMAS = re.compile(rf"\[\s*(?:(?:{_ITEM})\s+)+(?:{_ITEM})\s*\]")
"""Python would take NumPy's `['a' 'b']` for a list of one text."""


def read_list(text: str) -> list[Any] | None:
    """Returns None if the text is no list."""
    if (text := text.strip())[:1] + text[-1:] not in ("[]", "()", "{}"):
        return None
    if _WITHOUT_COMMAS.fullmatch(text):
        text = f"[{','.join(re.findall(_ITEM, text))}]"
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(items := parse(text), list | tuple | set):
                return sorted(items, key=str) if isinstance(items, set) else list(items)
    return None
