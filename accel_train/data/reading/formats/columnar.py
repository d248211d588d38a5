"""Parquet, and Arrow as a file or as a stream. A row's number stands for its line."""

from collections.abc import Iterator

from accel_train.data.reading.fields import Fields
from accel_train.data.reading.sources import File
from accel_train.data.schema import Row

PARQUET, ARROW_FILE, ARROW_STREAM = SIGNATURES = (b"PAR1\x15", b"ARROW1\0\0", b"\xff\xff\xff\xff")
BATCH_ROWS = 256


def read_table(file: File, head: bytes, fields: Fields) -> Iterator[Row]:
    import pyarrow.ipc
    import pyarrow.parquet

    with file.open() as stream:
        if head.startswith(PARQUET):
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            names = table.schema_arrow.names
            batches = table.iter_batches(BATCH_ROWS, columns=_wanted(names, fields), use_threads=False)
        elif head.startswith(ARROW_FILE):
            table = pyarrow.ipc.open_file(stream)
            names, batches = table.schema.names, map(table.get_batch, range(table.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(stream)
            names = batches.schema.names
        # Other columns may hold images, so they are not read. They are still named, for messages.
        wanted, unread = _wanted(names, fields), dict.fromkeys(names, ...)
        rows = (
            unread | row
            for batch in batches
            for start in range(0, len(batch), BATCH_ROWS)
            for row in batch.select(wanted).slice(start, BATCH_ROWS).to_pylist()
        )
        yield from enumerate(rows, 1)


def _wanted(names: list[str], fields: Fields) -> list[str]:
    return sorted({key for column in fields.columns for key in fields.find(column, names)[:1]})
