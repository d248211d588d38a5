"""Reads the values in a call to a tool out of a model's text, which may stop anywhere or be wrong."""

import ast
import json
import re
from typing import Any

_CUT_SHORT = re.compile(r"[\w.+\\-]*")
_SPACE = re.compile(r"\s*")
_QUOTED = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Unfinished(ValueError):
    """The text is right so far, and ends too soon. Any other `ValueError` means that it is wrong."""


def after_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    assert match
    return match.end()


def read_object(text: str, at: int) -> tuple[dict[str, Any], int]:
    """Returns the JSON object that stands at a place, and where it ends."""
    if text[at] != "{":
        raise ValueError("There is no object.")
    try:
        return json.JSONDecoder().raw_decode(text, at)
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated") or _CUT_SHORT.fullmatch(text, error.pos):
            raise Unfinished from None
        raise


def read_literal(text: str, at: int, quote: str = "") -> tuple[Any, int]:
    """Returns a value that is written as JSON, as Python, or with bare keys and a template's own `quote`."""
    own = f"{re.escape(quote)}.*?{re.escape(quote)}" if quote else "(?!)"
    token = re.compile(rf"\s*(?:(?P<quoted>{_QUOTED})|(?P<own>{own})|(?P<word>[\w.+-]+)|(?P<sign>[][{{}},:]))", re.S)
    parts, depth = list[str](), 0
    while depth > 0 or not parts:
        if not (match := token.match(text, at)):
            rest = text[at:].lstrip()
            raise Unfinished if quote.startswith(rest) or rest.startswith(("'", '"', quote or "'")) else ValueError
        part, at = match[0].lstrip(), match.end()
        if match["own"]:
            part = json.dumps(part[len(quote) : -len(quote)])
        elif part[0] == "'":
            part = json.dumps(_python_string(part))
        elif match["word"] and at == len(text) and depth:
            raise Unfinished
        elif match["word"]:
            part = json.dumps(part) if depth and text.startswith(":", at) else _PYTHON_WORDS.get(part, part)
        depth += (part in "[{") - (part in "]}")
        parts.append(part)
    try:
        return json.loads(" ".join(parts)), at
    except ValueError:
        if match and match["word"] and at == len(text):
            raise Unfinished from None
        raise


def typed(text: str, schema: Any) -> Any:
    """Gives a type to a value that a template writes without quotes. Only its schema can tell 5 from "5"."""
    options = [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else []
    declared = [each.get("type") for each in options if isinstance(each, dict)]
    kinds = [kind for each in declared for kind in (each if isinstance(each, list) else [each])]
    try:
        value, end = read_literal(text, 0)
    except ValueError:
        return text
    is_text = "string" in kinds and not (value is None and "null" in kinds)
    return text if is_text or isinstance(value, str) or text[end:].strip() else value


def _python_string(source: str) -> str:
    try:
        return ast.literal_eval(source)
    except SyntaxError as error:
        raise ValueError(error) from None
