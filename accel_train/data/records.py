"""A task asks for columns, and a reader hands back records, which a pass takes a chunk at a time."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple
from zlib import crc32

import numpy as np

from accel_train.data.cache_folder import code_key
from accel_train.data.hashing import Bits
from accel_train.errors import UserError
from accel_train.gc_tuning import reduced_gc

Value = str | int | list[Any]
CHUNK_CHARACTERS = 1 << 20  # enough to keep the tokenizer's threads busy, at some 100 MB of its objects
CHUNK_RECORDS = 8192


@dataclass(frozen=True)
class Column:
    """A column is one value that a task reads from each record."""

    name: str
    """This is the key in `Record.values`. The setting `data.<name>_field` names the column in the user's files."""
    aliases: tuple[str, ...] = ()
    """These are the column's other usual names, in order of preference."""
    kind: Literal["text", "label", "labels"] | Callable[[Any], Value] = "text"
    """This is "text" for a string or a list of token ids, "label" for a whole number or a string, or "labels" for one
    label or a list. It may also be a function that parses the file's value, or raises `BadRecord`."""
    required: bool = True
    """If this is false, a record may lack the column."""
    instead_of: tuple[str, ...] = ()
    """A record that has this optional column needs none of the columns named here. Only one column may set this."""
    read: Callable[[Any, Mapping[str, Value]], Value | None] | None = None
    """`read(value, earlier_values)` replaces `kind` where the meaning depends on the columns before this one. It may
    return None to leave an optional column out. The reason of its `BadRecord` is shown after the column's name."""
    unless: Callable[[Any], bool] | None = None
    """If `unless(value)` is true for one of a file's first values, this optional column is left unread in that file."""
    all_or_none: bool = False
    """If this is true and a file has this optional column, every record needs a value in it."""
    are_tags: bool = False
    """If this is true, the column has a tag for each word of the column `text`, so CoNLL files are read."""

    @property
    def key(self) -> list[object]:
        """Describes the column for the keys of caches."""
        code = [code_key(each) for each in (self.read or self.kind, self.unless) if each]
        return [self.name, self.aliases, *code, self.required, *self.instead_of]


Schema = tuple[Column, ...]


class Record(NamedTuple):
    """A record is one item of a data set, such as a line or a row, as the task's columns read it."""

    values: dict[str, Value]
    """This dict has the value of each column, by name. It lacks an optional column that the record lacks."""
    place: str
    """This is `file:line`, for messages."""
    group: str | None = None
    """This is the value of `data.group_field`."""
    label_name: str | None = None
    """This is the name that the file gives to the number in the column `label`."""


class BadRecord(UserError):
    """Raise `BadRecord(reason, remedy)` for a record that cannot be used. The run stops at its line, or skips it."""

    def __init__(self, reason: str, remedy: str = "Correct it", place: str = "") -> None:
        """`place` is for where no record can be skipped: whoever can skip one knows which it is."""
        super().__init__(f"{place}: {reason}. {remedy}.".removeprefix(": "))
        self.reason = reason
        """This says what is wrong with the record."""
        self.remedy = remedy
        """This says what the user can do about it."""

    def unskipped(self, place: str) -> UserError:
        return UserError(f"{place}: {self.reason}. {self.remedy}, or skip it with data.on_bad_record=skip.")


Row = tuple[int, object]
"""A row is a line's number and what a format finds there: a dict of columns, a bare text, or a `BadRecord`."""


class Chunk(NamedTuple):
    """A chunk is a run of consecutive records that are handled together."""

    records: list[Record]
    characters: int

    def hashes(self, *, by_group: bool = False) -> Bits:
        """Hashes each record's content or, with `by_group`, its group if it has one."""
        return self._digests(by_group)[:, 0]

    def wide_hashes(self) -> Bits:  # [records, 2]
        """Gives 128 bits, with the columns' names in the second half. With 64, two of ten billion would be alike."""
        wide = self._digests(by_group=False)
        wide[:, 1] ^= np.array([crc32("\0".join(each.values).encode()) for each in self.records], np.uint64)
        return wide

    def _digests(self, by_group: bool) -> Bits:
        sha256, digests = hashlib.sha256, []
        for values, _, group, _ in self.records:
            try:
                text = group if by_group and group is not None else "\0".join(values.values())  # type: ignore[arg-type]
            except TypeError:  # trying first halves the time of plain text
                text = "\0".join(map(_spelled, values.values()))
            digests.append(sha256(text.encode("utf-8", "surrogatepass")).digest())
        return np.frombuffer(b"".join(digests), ">u8").reshape(-1, 4)[:, :2].astype(np.uint64)


def chunks(records: Iterable[Record]) -> Iterator[Chunk]:
    """Groups records into chunks of a bounded size. A record that fills a chunk has it to itself."""
    held: list[Record] = []
    total = 0
    with reduced_gc():  # which halves the time to read
        for record in records:
            size = 0
            for value in record.values.values():
                size += len(value if type(value) is str else _spelled(value))
            if held and (total + size > CHUNK_CHARACTERS or len(held) == CHUNK_RECORDS):
                yield Chunk(held, total)
                held, total = [], 0
            held.append(record)
            total += size
        if held:
            yield Chunk(held, total)


def _spelled(value: Value) -> str:
    return value if isinstance(value, str) else json.dumps(value)
