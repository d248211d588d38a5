"""Reads JSON: an object a line, an array of objects, or the X archive's array behind a JavaScript assignment."""

import json
import re
from collections.abc import Iterator
from xml.sax.saxutils import unescape

from pydantic_core import from_json

from accel_train.data.reading.formats.stream import TextStream
from accel_train.data.records import BadRecord, Row
from accel_train.errors import UserError

ARCHIVE = re.compile(r"\s*window\.YTD\.[\w.]+\s*=")
_SPACE = re.compile(r"[\s,\ufeff]*")
_DECODER = json.JSONDecoder(parse_int=str)  # It only finds where a value ends, and `int` refuses long numbers.


def read_jsonl(text: TextStream) -> Iterator[Row]:
    remedy = _remedy(text)
    return ((number, _parse(line, remedy)) for number, line in text.lines() if line and not line.isspace())


def read_json(text: TextStream) -> Iterator[Row]:
    """Yields the items of arrays, and objects that follow one another, however they are laid out."""
    archive = ARCHIVE.match(text.head)
    for line, source in _items(text, archive.end() if archive else 0):
        yield line, _tweet(_parse(source)) if archive else _parse(source)


def _remedy(text: TextStream) -> str:
    """Suggests another format only for what is unlike JSON, or JSON with one fault would be trained on as text."""
    if ARCHIVE.match(text.head) or re.search(r'[{\[]\s*["{]', text.head):
        return "Correct it"
    return "If the file is not JSON, rename it to end in .txt, .csv or .tsv"


def _parse(source: str, remedy: str = "Correct it") -> object:
    # Faster than `json`, and it refuses half a surrogate pair (on which tokenizers crash) and nesting past 200.
    try:
        return from_json(source, cache_strings="keys")
    except ValueError as error:
        return BadRecord(f"this is not valid JSON ({str(error).replace('line 1 column', 'column')})", remedy)


def _tweet(entry: object) -> object:
    tweet = entry.get("tweet", entry) if isinstance(entry, dict) else entry
    if isinstance(tweet, dict) and isinstance(tweet.get("full_text"), str):
        tweet["text"] = tweet["full_text"] = unescape(tweet["full_text"])
    return tweet


def _items(text: TextStream, at: int) -> Iterator[tuple[int, str]]:
    """Yields the line and source of each item from `at` on, holding little more than one item in memory."""
    buffer, in_array, ended = next(text.chunks), False, False
    line = 1 + buffer.count(text.newline, 0, at)
    while True:
        start = _SPACE.match(buffer, at).end()  # type: ignore[union-attr]
        line += buffer.count(text.newline, at, start)
        if buffer.startswith("]" if in_array else "[", start):
            at, in_array = start + 1, not in_array
        elif ended and start == len(buffer) and not in_array:
            return
        elif at := _end_of_value(text, buffer, start, line, ended):
            yield line, buffer[start:at]
            line += buffer.count(text.newline, start, at)
        else:
            buffer = buffer[start:]
            text.check_size(line, len(buffer))
            more = _take(text.chunks, len(buffer))  # Doubling keeps the repeated parses of a long item linear.
            buffer, ended = buffer + more, not more


def _end_of_value(text: TextStream, buffer: str, start: int, line: int, ended: bool) -> int:
    """Returns where the value at `start` ends, or 0 if it may go on past the buffer."""
    try:
        end = _DECODER.raw_decode(buffer, start)[1]
    except RecursionError:
        raise UserError(f"{text.name}:{line}: the record is nested over 200 levels deep. Flatten it.") from None
    except json.JSONDecodeError as error:
        # A cut inside `false` or an escape is reported a few characters back, and one in a string at its start.
        if not ended and (len(buffer) - error.pos < 16 or error.msg.startswith("Unterminated")):
            return 0
        line += buffer.count(text.newline, start, error.pos)
        cause = error.msg if error.pos < len(buffer) else "it ends too soon"
        raise UserError(f"{text.name}:{line}: this is not valid JSON ({cause}). {_remedy(text)}.") from None
    return end if ended or end < len(buffer) else 0


def _take(chunks: Iterator[str], characters: int) -> str:
    """Joins chunks until they have over that many characters, or none is left."""
    taken = []
    while characters >= 0 and (chunk := next(chunks, "")):
        taken.append(chunk)
        characters -= len(chunk)
    return "".join(taken)
