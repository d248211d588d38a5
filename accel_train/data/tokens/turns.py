"""Lets threads run code that was written for one: they take turns, and give way only inside the tokenizer."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_held = threading.local()


@contextmanager
def taking(turn: threading.Lock) -> Iterator[None]:
    with turn:
        _held.turn = turn
        try:
            yield
        finally:
            _held.turn = None


@contextmanager
def giving_way() -> Iterator[None]:
    """Another thread may have this one's turn meanwhile, if it has any."""
    if turn := getattr(_held, "turn", None):
        turn.release()
    try:
        yield
    finally:
        if turn:
            turn.acquire()
