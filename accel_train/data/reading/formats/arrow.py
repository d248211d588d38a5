"""Reads Parquet, and Arrow as a file or as a stream. A row's number stands for its line."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from accel_train.data.reading import stores
from accel_train.data.reading.fields import FieldMap
from accel_train.data.reading.stores import File, Piece
from accel_train.data.records import Row

if TYPE_CHECKING:
    from pyarrow import DataType, RecordBatch, Schema

PARQUET, ARROW_FILE, ARROW_STREAM = SIGNATURES = (b"PAR1\x15", b"ARROW1\0\0", b"\xff\xff\xff\xff")
BATCH_ROWS = 256


def read_arrow(file: File, head: bytes, fields: FieldMap, piece: Piece | None = None) -> Iterator[Row]:
    import pyarrow.ipc
    import pyarrow.parquet

    def counted(batch: RecordBatch) -> RecordBatch:
        file.on_read(round(row_bytes * len(batch)) or batch.nbytes)
        return batch

    row_bytes = 0.0
    with file.open() as stream:
        if head.startswith(PARQUET):
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            schema = table.schema_arrow
            groups, row_bytes = (
                piece and range(piece.start, piece.end),
                (file.size or 0) / (table.metadata.num_rows or 1),
            )
            batches = table.iter_batches(BATCH_ROWS, groups, _wanted(schema, fields), use_threads=False)
        elif head.startswith(ARROW_FILE):
            table = pyarrow.ipc.open_file(stream)
            schema, batches = table.schema, map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)
            schema = batches.schema
        fields.label_names = _label_names(schema, fields)
        # Other columns may hold images, so they are not read. They are still named, for messages.
        wanted, unread = _wanted(schema, fields), dict.fromkeys(schema.names, ...)
        typed = {each.name: each.type for each in schema if each.name in wanted and _differs_from_json(each.type)}
        rows = (
            unread | row | {name: _as_json(row[name], kind) for name, kind in typed.items()}
            for batch in map(counted, batches)
            for start in range(0, len(batch), BATCH_ROWS)
            for row in batch.select(wanted).slice(start, BATCH_ROWS).to_pylist()
        )
        yield from enumerate(rows, piece.line if piece else 1)


def parquet_pieces(file: File, sha256: str) -> list[Piece]:
    import pyarrow.parquet

    with file.open() as stream:
        metadata = pyarrow.parquet.ParquetFile(stream).metadata
    pieces, start, line, rows, row_bytes = [], 0, 1, 0, (file.size or 0) / (metadata.num_rows or 1)
    for end in range(1, metadata.num_row_groups + 1):
        rows += metadata.row_group(end - 1).num_rows
        if rows * row_bytes >= stores.PIECE_BYTES or end == metadata.num_row_groups:
            pieces.append(Piece(start, end, line, round(rows * row_bytes), sha256))
            start, line, rows = end, line + rows, 0
    return pieces


def _wanted(schema: Schema, fields: FieldMap) -> list[str]:
    used = {key for column in fields.columns for key in fields.find(column, schema.names)[:1]}
    texts = {each.name for each in schema if fields.all_text and "string" in str(each.type)}
    return sorted(used | texts)


def _label_names(schema: Schema, fields: FieldMap) -> list[str]:
    """Returns the names of a `ClassLabel`, which `datasets` keeps in the file's metadata."""
    path = next(
        (fields.find(column, schema.names) for column in fields.schema if column.name in ("label", "score")), []
    )
    feature = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
    for key in path:
        feature = feature.get(key) if isinstance(feature, dict) else None
    if isinstance(feature, dict) and "feature" in feature:  # a list of them
        feature = feature["feature"]
    return feature.get("names") or [] if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" else []


def _as_json(value: Any, kind: DataType) -> Any:
    """Returns the value as it was before Arrow gave it a type."""
    if value is None:
        return None
    if _is_json(kind):
        return json.loads(value)
    if isinstance(value, dict):  # a struct has the members of every row's, the others' as nulls
        return {name: _as_json(each, kind.field(name).type) for name, each in value.items() if each is not None}
    if hasattr(kind, "item_type"):  # a map
        return {key: _as_json(each, kind.item_type) for key, each in value}
    if isinstance(value, list) and _differs_from_json(kind):
        return [_as_json(each, kind.value_type) for each in value]
    return value


def _differs_from_json(kind: DataType) -> bool:
    """Tells whether a type needs `_as_json`. A list of numbers does not, and is too long to go through in vain."""
    if kind.num_fields and hasattr(kind, "value_type"):
        return _differs_from_json(kind.value_type)
    return _is_json(kind) or kind.num_fields > 0


def _is_json(kind: DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"
