"""Reads back the file in which the W&B client records a run. The client has no reader, and never resumes offline."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_HEADER = struct.Struct("<IHB")  # LevelDB's log format: a checksum, a length, and which part of a record follows
_BLOCK = 32768
_WHOLE, _LAST = 1, 4


def records(path: Path) -> Iterator[Any]:
    """Its protocol buffers, up to where a kill cut it short."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, parts = path.read_bytes(), _HEADER.size, b""  # the file's own header is as long as a record's
    while at + _HEADER.size <= len(content):
        _, length, part = _HEADER.unpack_from(content, at)
        start, at = at + _HEADER.size, at + _HEADER.size + length
        if at > len(content):
            return
        parts += content[start:at]
        if part in (_WHOLE, _LAST):
            yield Record.FromString(parts)
            parts = b""
        if (left := -at % _BLOCK) < _HEADER.size:
            at += left


def history(path: Path) -> Iterator[dict[str, Any]]:
    """The rows that were logged."""
    for record in records(path):
        if items := record.history.item:
            yield {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
