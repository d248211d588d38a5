"""Which of a file's columns a task reads, and what may stand in them."""

import re
import reprlib
from collections.abc import Collection
from typing import Any

from accel_train.config.reading import ReadingSettings
from accel_train.data.schema import BadRecord, Column, Record, Schema, Value

_GROUP = Column("group", kind="label")
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,17})(?:\.0)?")


class Fields:
    """A schema under the `data.*_field` settings. One serves one file, as it keeps to the keys that it finds first."""

    def __init__(self, schema: Schema, settings: ReadingSettings) -> None:
        self.schema = schema
        self.columns = (*schema, _GROUP) if settings.group_field else schema
        self.required = tuple(column for column in self.columns if column.required)
        self.given: dict[str, str] = {
            column.name: name for column in self.columns if (name := getattr(settings, f"{column.name}_field", None))
        }
        self.bare = self.required[0].name if len(self.required) == 1 else None
        """The column that a text on its own fills, if one is enough."""
        self._paths: dict[str, list[str]] = {}

    def find(self, column: Column, keys: Collection[str]) -> list[str]:
        """The key that holds `column` and any keys nested under it, or nothing."""
        by_spelling = {_spelling(key): key for key in keys}
        for name in self._names(column):
            for first, *rest in ([name], name.split(".")):
                if key := first if first in keys else by_spelling.get(_spelling(first)):
                    return [key, *rest]
        return []

    def all_in(self, keys: Collection[str]) -> bool:
        return all(self.find(column, keys) for column in self.required)

    def missing(self, keys: Collection[str]) -> BadRecord:
        absent = [column for column in self.required if not self.find(column, keys)]
        names = " or ".join(self._names(column)[0] for column in absent)
        settings = " and ".join(f"data.{column.name}_field" for column in absent)
        found = ", ".join(reprlib.repr(key) for key in list(keys)[:50])
        return BadRecord(f"there is no column {names} among {found}", f"Name the right one with {settings}")

    def record(self, row: dict[str, Any], place: str) -> Record:
        values: dict[str, Value] = {}
        for column in self.columns:
            path = self._paths.get(column.name)
            if not path:
                path = self._paths[column.name] = self.find(column, row)
            value: Any = row if path else None
            for key in path:
                value = value.get(key) if isinstance(value, dict) else None
            if not column.required and value in (None, ""):
                continue
            if value is None:
                raise BadRecord(f"{'.'.join(path)} is missing or null") if path else self.missing(row)
            values[column.name] = value if type(value) is str and column.kind == "text" else _value(column, value, path)
        return Record(values, place, str(values.pop("group")) if self.columns[-1] is _GROUP else None)

    def _names(self, column: Column) -> list[str]:
        if column.name in self.given:
            return [self.given[column.name]]
        return [column.name, *(alias for alias in column.aliases if alias not in self.given.values())]


def _spelling(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _value(column: Column, value: Any, path: list[str]) -> Value:
    if callable(column.kind):
        return column.kind(value)
    if column.kind == "text":
        if isinstance(value, list) and all(type(token) is int and token >= 0 for token in value):
            return value
    elif not isinstance(value, list | dict):
        # A label is the same in every format: CSV has only strings, and pandas writes 1 as 1.0.
        label = str(value).lower() if isinstance(value, bool) else str(value).strip()
        if number := _WHOLE_NUMBER.fullmatch(label):
            return int(number[1])
        if label and not isinstance(value, float):
            return label
    key = ".".join(path)
    wanted = "text or a list of token ids" if column.kind == "text" else "a name or a whole number"
    other = f"{key}.KEY" if isinstance(value, dict) else "COLUMN"
    raise BadRecord(
        f"{key} is {reprlib.repr(value)}, not {wanted}", f"Correct it, or set data.{column.name}_field={other}"
    )
