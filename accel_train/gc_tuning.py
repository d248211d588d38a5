"""Keeps Python's collector out of work that makes many objects and no cycles worth collecting."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def reduced_gc() -> Iterator[None]:
    """Collects rarely inside the block only: in training, a cycle that waits may hold a device's memory."""
    gc.freeze()  # or each collection walks all of torch's objects again
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()
