"""Writes a shard's tokens: one thread reads and writes while others tokenise."""

import shutil
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from rich.filesize import decimal

from accel_train.data.progress import Meter
from accel_train.data.ragged import Ragged
from accel_train.data.records import CHUNK_CHARACTERS, BadRecord, Chunk, Record
from accel_train.data.tokens.cache import RECORDS, SKIPS_SHOWN, ColumnWriter, RecordWriter
from accel_train.errors import RunError
from accel_train.files import write_json

Encode = Callable[[Sequence[Record]], Mapping[str, Ragged]]
_Outcome = tuple[Sequence[Record], Mapping[str, Ragged] | BadRecord]
T = TypeVar("T")

_THREADS = 2
"""The tokenizer spreads a chunk over all cores. A second keeps them busy while Python handles the first."""
_thread = threading.local()


@dataclass(frozen=True)
class Encoding:
    """This says how records become a shard's columns. It is sent to every process that makes shards."""

    encode: Encode
    vocab_size: int
    key: object = None
    """This changes whenever the columns could."""
    purpose: str = ""
    skip: bool = False
    """If it is true, bad records are left out."""
    keep_records: bool = False


def write_shard(folder: Path, chunks: Iterable[Chunk], encoding: Encoding, meter: Meter) -> None:
    dtype = "<u2" if encoding.vocab_size <= 2**16 else "<u4"
    columns: dict[str, ColumnWriter] = {}
    kept = RecordWriter(folder) if encoding.keep_records else None
    done, skipped, first_skips = 0, list[int](), list[str]()

    def append(encoded: Mapping[str, Ragged]) -> None:
        for name, rows in encoded.items():
            if name not in columns:
                columns[name] = ColumnWriter(folder, name, dtype)
            columns[name].append(rows)
        meter.add_tokens(max((len(rows.values) for rows in encoded.values()), default=0))

    encode = partial(_encode_bisecting, encoding.encode, encoding.skip)
    for number, (chunk, outcomes) in enumerate(_encode_in_threads(chunks, encode)):
        for some, outcome in outcomes:
            if isinstance(outcome, BadRecord):
                skipped.append(done)
                first_skips = [*first_skips, f"{some[0].place}: {outcome.reason}"][:SKIPS_SHOWN]
            else:
                append(outcome)
                if kept:
                    kept.append(some)
            done += len(some)
        if number == 0 and meter.ahead and chunk.characters > CHUNK_CHARACTERS / 100:  # less says little of the rest
            _check_room(folder, max(1, meter.bytes) / meter.ahead)
    if skipped and not columns:
        with suppress(Exception):  # a task need not take no records, and another shard may well give the columns
            append(encoding.encode([]))
    dtypes = {name: column.dtype for name, column in columns.items()} | ({RECORDS: "u1"} if kept and columns else {})
    write_json(
        folder / "shard.json", {"records": done, "columns": dtypes, "skipped": skipped, "first_skips": first_skips}
    )


@contextmanager
def encode_lock_released() -> Iterator[None]:
    """Lets another thread run the task's `encode` meanwhile. Only the tokenizer's own work is safe inside."""
    if lock := getattr(_thread, "lock", None):
        lock.release()
    try:
        yield
    finally:
        if lock:
            lock.acquire()


def _encode_bisecting(encode: Encode, skip: bool, records: Sequence[Record]) -> list[_Outcome]:
    """Returns runs of good records with their rows, and bad ones with their faults. Halving spares tasks the search."""
    try:
        return [(records, encode(records))]
    except BadRecord as bad:
        if len(records) == 1:
            if not skip:
                raise bad.unskipped(records[0].place) from None
            return [(records, bad.with_traceback(None))]
    half = len(records) // 2
    return _encode_bisecting(encode, skip, records[:half]) + _encode_bisecting(encode, skip, records[half:])


def _encode_in_threads(chunks: Iterable[Chunk], encode: Callable[[Sequence[Record]], T]) -> Iterator[tuple[Chunk, T]]:
    """Encodes chunks in order. The first runs alone, as its fault or its size may end the build; so does a huge one."""
    pending: deque[tuple[Chunk, Future[T]]] = deque()
    lock = threading.Lock()

    def locked(chunk: Chunk) -> T:
        with lock:  # a task need not be thread-safe; Transformers' chat templates are not
            _thread.lock = lock
            return encode(chunk.records)

    def finished(left: int) -> Iterator[tuple[Chunk, T]]:
        while len(pending) > left:
            chunk, future = pending.popleft()
            yield chunk, future.result()

    with ThreadPoolExecutor(_THREADS, "tokenising") as threads:
        for number, chunk in enumerate(chunks):
            if number == 0 or chunk.characters > 8 * CHUNK_CHARACTERS:
                yield from finished(0)
                yield chunk, encode(chunk.records)
            else:
                pending.append((chunk, threads.submit(locked, chunk)))
                yield from finished(_THREADS)
        yield from finished(0)


def _check_room(folder: Path, share_done: float) -> None:
    written = sum(path.stat().st_size for path in folder.iterdir())
    needed, free = int(written / share_done) - written, shutil.disk_usage(folder).free
    if needed > free:
        raise RunError(
            f"The tokens need about {decimal(needed)} in {folder.parent}, and its disk has {decimal(free)} free. "
            "Give another data.cache_dir, or make room: `accel-train cache` lists what is there."
        )
