"""What a task asks of each record, and the record that a reader hands back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from accel_train.data.code import code_key

Value = str | int | list[Any]


@dataclass(frozen=True)
class Column:
    name: str
    """The key in `Record.values`. The setting `data.<name>_field` names the column in the user's files."""
    aliases: tuple[str, ...] = ()
    """Other names that it usually has, in order of preference. `name` comes first, unless it is among them."""
    kind: Literal["text", "label"] | Callable[[Any], Value] = "text"
    """Text is a string, or a list of token ids. A label is a string or a whole number.

    Anything else is a function from what the file holds to the value, which raises `BadRecord` if there is none.
    """
    required: bool = True
    instead_of: tuple[str, ...] = ()
    """For one optional column of a schema: those that are neither needed nor read in a record that has it."""

    @property
    def key(self) -> list[object]:
        """For the keys of caches."""
        return [self.name, self.aliases, code_key(self.kind), self.required, *self.instead_of]


Schema = tuple[Column, ...]


class Record(NamedTuple):
    values: dict[str, Value]
    """By column name; an optional column that the record lacks is absent."""
    place: str
    """`file:line`, for messages."""
    group: str | None = None
    """The value of `data.group_field`."""


class BadRecord(Exception):
    """Why one record cannot be read, where the records after it still can."""

    def __init__(self, reason: str, remedy: str = "Correct it") -> None:
        super().__init__(reason)
        self.reason = reason
        self.remedy = remedy


Row = tuple[int, object]
"""What a format finds at a line: a dict of columns, a bare text, or the `BadRecord` that stands in its place."""
