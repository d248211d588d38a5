import datasets
import pyarrow as pa
import pytest
from pyarrow import parquet
from support import write_lines

from accel_train.config.settings import ReadingSettings
from accel_train.data.reading.reader import read_records
from accel_train.data.reading.sources import find_source
from accel_train.data.records import Column

ROWS = [{"calls": [{"arguments": {"room": "hall"}}]}, {"calls": [{"id": 1, "arguments": {"degrees": [180]}}]}]


def read(name):
    schema = (Column("calls", kind=list),)
    return [each.values for each in read_records(find_source(name, "data.train"), schema, ReadingSettings(), print)]


@pytest.mark.parametrize("writer", ["pyarrow", "datasets"])
def test_nested_values_are_those_that_were_saved(writer):
    if writer == "pyarrow":
        parquet.write_table(pa.Table.from_pylist(ROWS), "a.parquet")
    else:
        datasets.Dataset.from_json(write_lines("a.jsonl", ROWS), cache_dir="cache").to_parquet("a.parquet")
    assert read("a.parquet") == ROWS


def test_a_map_is_an_object():
    calls = pa.array([[[("room", "hall")]]], pa.list_(pa.map_(pa.string(), pa.string())))
    parquet.write_table(pa.table({"calls": calls}), "a.parquet")
    assert read("a.parquet") == [{"calls": [{"room": "hall"}]}]
