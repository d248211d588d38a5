"""Finds a task's columns among a file's, and checks the values that stand in them."""

import re
import reprlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice
from math import isfinite
from typing import Any

from accel_train.config.settings import ReadingSettings
from accel_train.data.records import BadRecord, Column, Record, Row, Schema, Value

_GROUP = Column("group", kind="label")
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,17})(?:\.0)?")
_ROWS_REVIEWED = 1000


class FieldMap:
    """Maps a schema onto one file's keys, under the `data.*_field` settings. It keeps to the first keys it finds."""

    def __init__(self, schema: Schema, settings: ReadingSettings, *, all_text: bool = False) -> None:
        self.all_text = all_text
        """If this is set, a format that reads only the columns in use reads every column of text as well."""
        self.label_names: Sequence[str] = ()
        """These are the names that the file gives to the numbers in its column of labels."""
        group = (_GROUP,) if settings.group_field else ()
        self.given: dict[str, str] = {
            each.name: name for each in (*schema, *group) if (name := getattr(settings, f"{each.name}_field", None))
        }
        self.schema = _narrowed(schema, self.given)
        self.columns = (*self.schema, *group)
        self.required = tuple(column for column in self.columns if column.required)
        self.bare = self.required[0].name if [column.kind for column in self.required] == ["text"] else None
        """This is the column that a text on its own fills, if one is enough."""
        self.reads_tags = any(column.are_tags for column in self.required)
        self._stand_in = next((column for column in self.schema if column.instead_of), None)
        self._paths: dict[str, list[str]] = {column.name: [] for column in self.columns}
        self._seen: set[str] = set()
        self._in_use: list[tuple[Column, list[str]]] = [(column, []) for column in self.required]
        """These are the columns that are required or have been found, with their paths."""
        self._ignored = set(map(spelling, settings.ignore_columns))

    def find(self, column: Column, keys: Collection[str]) -> list[str]:
        """Returns the key that holds `column` and any keys nested under it, or nothing."""
        by_spelling = {spelling(key): key for key in keys}
        for name in self._names(column):
            for first, *rest in ([name], name.split(".")):
                if (key := first if first in keys else by_spelling.get(spelling(first))) and not self.ignores(key):
                    return [key, *rest]
        return []

    def ignores(self, key: str) -> bool:
        return spelling(key) in self._ignored

    def review(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Passes the rows on, once the first have shown which columns only share a name with one of the schema."""
        doubted = [(each, each.unless) for each in self.columns if each.unless and each.name not in self.given]
        if not doubted:
            return rows
        first = list(islice(rows, _ROWS_REVIEWED))
        objects = [row for _, row in first if isinstance(row, dict)]
        keys = {key for row in objects for key in row}
        namesakes = [
            column
            for column, unless in doubted
            if (path := self.find(column, keys)) and any(unless(_at(path, row)) for row in objects)
        ]
        self.columns = tuple(column for column in self.columns if column not in namesakes)
        return chain(first, rows)

    def settle(self, row: dict[str, Any]) -> bool:
        """Takes a file's first row, and tells whether no other row can change which keys are read."""
        self._seek_among(row)
        return all(self._paths[column.name] and not column.unless for column in self.columns)

    def all_in(self, keys: Collection[str]) -> bool:
        return not self._absent(keys)

    def missing(self, keys: Collection[str]) -> BadRecord:
        absent = self._absent(keys)
        names = " or ".join(self._names(column)[0] for column in absent)
        settings = " and ".join(f"data.{column.name}_field" for column in absent)
        if self._stand_in and any(column.name in self._stand_in.instead_of for column in absent):
            names += f" (nor {self._names(self._stand_in)[0]})"
            settings += f", or data.{self._stand_in.name}_field"
        found = ", ".join(reprlib.repr(key) for key in list(keys)[:50])
        remedy = f"Name the right one with {settings} (as a,b if the files differ)"
        return BadRecord(
            f"there is no column {names} among {found}", remedy if all(map(_has_setting, absent)) else "Rename it"
        )

    def record(self, row: dict[str, Any], place: str) -> Record:
        values: dict[str, Value] = {}
        if not self._seen.issuperset(row):
            self._seek_among(row)
        replaced = self._replaced_in(row) if self._stand_in else ()
        for column, path in self._in_use:
            if column.name in replaced:
                continue
            value = row.get(path[0]) if len(path) == 1 else _at(path, row)
            # A name may be usual for two columns. It is then the first one's.
            is_absent = value in (None, "") and not column.all_or_none
            if not column.required and (is_absent or any(self._paths[name] == path for name in values)):
                continue
            if value is None:
                raise BadRecord(f"{'.'.join(path)} is missing or null") if path else self.missing(row)
            if not column.read:
                is_text = type(value) is str and column.kind == "text"
                values[column.name] = value if is_text else _value(column, value, path)
            elif (value := _read(column, value, path, values)) is not None:
                values[column.name] = value
        group = str(values.pop("group")) if self.columns[-1] is _GROUP else None
        if self.label_names and isinstance(labels := values.get("label"), list):
            values["label"] = [self._label_name(each) or each for each in labels]
        return Record(values, place, group, self._label_name(values.get("label")) if self.label_names else None)

    def _label_name(self, label: Value | None) -> str | None:
        return self.label_names[label] if isinstance(label, int) and 0 <= label < len(self.label_names) else None

    def _seek_among(self, keys: Collection[str]) -> None:
        self._seen.update(keys)
        self._paths = {each.name: self._paths[each.name] or self.find(each, keys) for each in self.columns}
        self._in_use = [(each, path) for each in self.columns if (path := self._paths[each.name]) or each.required]

    def _replaced_in(self, row: dict[str, Any]) -> tuple[str, ...]:
        assert self._stand_in is not None
        if _at(path := self._paths[self._stand_in.name], row) not in (None, ""):
            return self._stand_in.instead_of
        if path and path[0] in row and not all(self.find(column, row) for column in self.required):
            raise BadRecord(f"{'.'.join(path)} is empty or null")
        return ()

    def _absent(self, keys: Collection[str]) -> list[Column]:
        replaced = self._stand_in.instead_of if self._stand_in and self.find(self._stand_in, keys) else ()
        return [column for column in self.required if column.name not in replaced and not self.find(column, keys)]

    def _names(self, column: Column) -> list[str]:
        if column.name in self.given:
            return [self.given[column.name], *self.given[column.name].split(",")]  # files may differ in their names
        aliases = [alias for alias in column.aliases if alias not in self.given.values()]
        return aliases if column.name in aliases else [column.name, *aliases]


def _at(path: list[str], row: dict[str, Any]) -> Any:
    value: Any = row if path else None
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _has_setting(column: Column) -> bool:
    return f"{column.name}_field" in ReadingSettings.model_fields


def _narrowed(schema: Schema, named: Collection[str]) -> Schema:
    """Where one column stands in for others and the settings name only one side, keeps that side alone."""
    for column in schema:
        others_named = any(name in named for name in column.instead_of)
        if others_named and column.name not in named:
            return tuple(each for each in schema if not each.instead_of)
        if column.instead_of and column.name in named and not others_named:
            kept = (each for each in schema if each.name not in column.instead_of)
            return tuple(replace(each, required=True, instead_of=()) if each.instead_of else each for each in kept)
    return schema


@lru_cache(maxsize=1024)
def spelling(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _read(column: Column, value: Any, path: list[str], earlier: dict[str, Value]) -> Value | None:
    assert column.read is not None
    try:
        return column.read(value, earlier)
    except BadRecord as bad:
        way_out = "" if column.required else f", or leave the column unread with data.ignore_columns={path[0]}"
        raise BadRecord(f"in the column {'.'.join(path)}, {bad.reason}", bad.remedy + way_out) from None


def _value(column: Column, value: Any, path: list[str]) -> Value:
    if callable(column.kind):
        return column.kind(value)
    if column.kind == "text":
        if isinstance(value, list) and all(type(token) is int and token >= 0 for token in value):
            return value
    elif column.kind == "labels" and isinstance(value, list) and None not in value:
        return [_value(replace(column, kind="label"), each, path) for each in value]
    elif not isinstance(value, list | dict):
        # A label is the same in every format: CSV has only strings, and pandas writes 1 as 1.0.
        label = str(value).lower() if isinstance(value, bool) else str(value).strip()
        if number := _WHOLE_NUMBER.fullmatch(label):
            return int(number[1])
        if label and (not isinstance(value, float) or isfinite(value)):
            return label
    key = ".".join(path)
    wanted = "text or a list of token ids" if column.kind == "text" else "a name or a number"
    other = f"{key}.KEY" if isinstance(value, dict) else "COLUMN"
    remedy = f"set data.{column.name}_field={other}" if _has_setting(column) else "rename the column"
    if column.kind == "labels" and value == "":
        remedy = "write [] if a record may have any number of labels and this has none"
    raise BadRecord(f"{key} is {reprlib.repr(value)}, not {wanted}", f"Correct it, or {remedy}")
