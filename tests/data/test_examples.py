import numpy as np
import pytest
from support import cached

from accel_train.data import examples
from accel_train.data.ragged import Ragged
from accel_train.data.records import Record


@pytest.mark.parametrize("skip", [False, True])
def test_long_records_are_counted_and_skipped_a_span_at_a_time(skip, tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "_RECORDS_AT_ONCE", 7)
    lengths = np.random.default_rng(0).geometric(0.1, 300)
    records = [Record({"text": [1] * length}, "") for length in lengths]
    cache = cached(
        tmp_path, records, lambda chunk: {"text": Ragged.of([each.values["text"] for each in chunk])}, shards=3
    )
    whole = examples.WholeRecords(cache, {"": examples.LengthLimit(("text",), "key", 21, 1)}, skip=skip)
    over = lengths > 20
    assert whole.overflows == [("key", 21, over.sum(), over.argmax(), np.quantile(lengths, 0.99, method="higher") + 1)]
    assert whole.records[np.arange(len(whole))].tolist() == np.flatnonzero(~(over & skip)).tolist()
