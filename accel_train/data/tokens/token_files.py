"""Reads the token files of Megatron, llm.c, nanoGPT, datatrove and NumPy where they lie."""

import struct
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged
from accel_train.data.reading.id_files import LLM_C, NUMPY
from accel_train.data.reading.stores import File, reading
from accel_train.data.records import Record
from accel_train.data.tokens.cache import TokenColumn
from accel_train.data.tokens.stream import StoredArray, Stream, mapped
from accel_train.errors import UserError

RECORD_TOKENS = 1024
"""Where records are counted or shown, each run of this many ids stands for one."""
CHECKED_TOKENS = 1 << 28
"""Up to this many ids are all checked before a run, and of more a sample. Each is checked again as it is read."""

_SAMPLES, _TOKENS_AT_ONCE = 1024, 1 << 22
_LLM_C_HEADER = 1024
_MEGATRON = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class Megatron(NamedTuple):
    """This is an `.idx` file. It is mapped only while it is searched."""

    path: Path
    name: str

    def tables(self) -> tuple[np.dtype[Any], Ints, Ints, Ints]:
        """Returns the ids' type, each sequence's length and byte offset, and each document's first sequence."""
        content, start = mapped(self.path), _MEGATRON.size
        magic, version, code, sequences, documents = _MEGATRON.unpack(content[:start].ljust(start, b"\0"))
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
            raise UserError(f"{self.name} is not a Megatron index of token ids. Copy it again, or move it away.")
        if len(content) < (expected := start + 12 * sequences + 8 * documents):
            raise UserError(f"{self.name} is cut short: it has {len(content):,} bytes of {expected:,}. Copy it again.")
        return (
            np.dtype(_MEGATRON_TYPES[code]),
            np.frombuffer(content, "<i4", sequences, start),
            np.frombuffer(content, "<i8", sequences, start + 4 * sequences),
            np.frombuffer(content, "<i8", documents, start + 12 * sequences),
        )

    def starts(self, start: int, end: int) -> Ints:
        """Returns where the documents between two places begin. NumPy would copy these unaligned tables to search."""
        dtype, _, pointers, firsts = self.tables()
        low, high = (bisect_left(firsts, bisect_left(pointers, each * dtype.itemsize)) for each in (start, end))
        return np.array([pointers[each] for each in firsts[low:high].tolist()], np.int64) // dtype.itemsize


class Datatrove(NamedTuple):
    """This is a `.ds.index` file, which has each document's end."""

    path: Path

    def starts(self, start: int, end: int) -> Ints:
        ends = np.frombuffer(mapped(self.path), "<i8")
        return ends[np.searchsorted(ends, start) : np.searchsorted(ends, end)]


class TokenFile(NamedTuple):
    """This is a file of ids, as its header or its index describes it."""

    name: str
    array: StoredArray
    tokens: int
    documents: Megatron | Datatrove | None = None
    """This is its index, which says where the documents begin."""

    @classmethod
    def of(cls, file: File) -> Self:
        path, beside = _on_disk(file), {each.suffix: _on_disk(each) for each in file.companions}
        with reading(file.name, file.path):
            size = path.stat().st_size
            dtype, offset, tokens = _layout(file, path, size, beside)
        if dtype.kind not in "iu":
            raise UserError(f"{file.name} holds {dtype.name}, and token ids are whole numbers. Give other data.")
        tokens = -(-size // dtype.itemsize) if tokens is None else tokens
        if size != (expected := offset + tokens * dtype.itemsize):
            fault = "is cut short" if size < expected else "is longer than it is said to be"
            raise UserError(
                f"{file.name} {fault}: it has {size:,} bytes, and {tokens:,} ids of {dtype.name} need {expected:,}. "
                "Copy it again, with any index that belongs to it."
            )
        index: Megatron | Datatrove | None = Megatron(beside[".idx"], file.name) if ".idx" in beside else None
        index = Datatrove(beside[".index"]) if ".index" in beside else index
        return cls(file.name, StoredArray(str(path), dtype, offset), tokens, index)


@dataclass(frozen=True)
class TokenFiles(Sequence[Record]):
    """Holds some files' ids end to end, as a start and a count in each. As a sequence, it has their records."""

    spans: tuple[tuple[TokenFile, int, int], ...]

    @classmethod
    def of(cls, files: Sequence[File], name: str) -> Self:
        spans = tuple((each, 0, each.tokens) for each in map(TokenFile.of, files) if each.tokens)
        if not spans:
            raise UserError(f"{name} holds no token ids. Check that it was saved whole.")
        return cls(spans)

    @property
    def tokens(self) -> int:
        return int(self._bounds[-1])

    def between(self, start: int, end: int) -> Self:
        low, high = self._bounds[:-1].clip(start, end), self._bounds[1:].clip(start, end)
        parts = zip(self.spans, (low - self._bounds[:-1]).tolist(), (high - low).tolist(), strict=True)
        return replace(self, spans=tuple((file, at + more, count) for (file, at, _), more, count in parts if count))

    def __len__(self) -> int:
        return -(-self.tokens // RECORD_TOKENS)

    def __getitem__(self, index: Any) -> Any:
        start = range(0, self.tokens, RECORD_TOKENS)[index]
        ids = self.stream.read(np.array([start]), np.array([min(RECORD_TOKENS, self.tokens - start)]))
        return Record({"text": ids.tolist()}, self.place(start))

    def place(self, position: int) -> str:
        [(number, start, _)] = self.stream.spans(np.array([position]), np.array([1]))
        return f"{self.spans[number][0].name}, token {start + 1:,}"

    @cached_property
    def stream(self) -> Stream:
        origins = np.array([(number, start) for number, (_, start, _) in enumerate(self.spans)]).reshape(-1, 2)
        return Stream([file.array for file, _, _ in self.spans], self._bounds, origins, np.int64, kept=False)

    @cached_property
    def _bounds(self) -> Ints:
        return np.cumsum([0, *(count for _, _, count in self.spans)])


class TokenFileColumn(TokenColumn):
    """This is the column `text` of token files. It is only a stream, and has a single row."""

    def __init__(self, files: TokenFiles, vocab_size: int, opener: int | None, closer: int | None) -> None:
        """In a file without an index, a document begins with `opener`, or after `closer`."""
        super().__init__(files.stream, np.array([0, files.tokens], "<i8").tobytes())
        self._files, self._vocab_size, self._opener, self._closer = files, vocab_size, opener, closer

    def cut(self, starts: Ints, lengths: Ints) -> Ragged:
        rows = super().cut(starts, lengths)
        if len(rows.values) and not 0 <= rows.values.min() <= rows.values.max() < self._vocab_size:
            at = ((rows.values < 0) | (rows.values >= self._vocab_size)).argmax()
            raise UserError(
                f"{self._files.place(starts[rows.row[at]] + rows.column[at])}: the id {rows.values[at]} is outside the "
                f"vocabulary of {self._vocab_size:,}. Give the tokenizer that made the file, and for bare ids the "
                "data.format that they have."
            )
        return rows

    def check(self) -> None:
        total = len(self.stream)
        if total > CHECKED_TOKENS:
            starts = np.linspace(0, total - RECORD_TOKENS, _SAMPLES, dtype=np.int64)
            self.cut(starts, np.full(_SAMPLES, RECORD_TOKENS))
            return
        for start in range(0, total, _TOKENS_AT_ONCE):
            self.cut(np.array([start]), np.array([min(_TOKENS_AT_ONCE, total - start)]))

    def row_starts(self, starts: Ints, lengths: Ints) -> NDArray[np.bool_]:
        flags, done = np.zeros(lengths.sum(), bool), 0
        for number, start, count in self.stream.spans(starts, lengths):
            file, own = self._files.spans[number][0], flags[done : done + count]
            if file.documents:
                own[file.documents.starts(start, start + count) - start] = True
            else:
                self._mark_by_ids(file, start, own)
            own[0] |= start == 0
            done += count
        return flags

    def _mark_by_ids(self, file: TokenFile, start: int, flags: NDArray[np.bool_]) -> None:
        path, dtype, offset = file.array
        lead = min(start, 1)
        ids = np.fromfile(path, dtype, lead + len(flags), offset=offset + (start - lead) * dtype.itemsize)
        flags[1 - lead :] = ids[:-1] == self._closer
        if self._opener != self._closer:
            flags |= ids[lead:] == self._opener


def needs_records(name: str) -> UserError:
    return UserError(
        f"{name} is one stream of token ids, and this task needs records. Give it those, or choose one that pretrains."
    )


def _on_disk(file: File) -> Path:
    return file.fetch() if file.fetch else Path(file.path).absolute()


def _layout(file: File, path: Path, size: int, beside: dict[str, Path]) -> tuple[np.dtype[Any], int, int | None]:
    """Returns the ids' type, the byte at which they start, and their number if anything but the size tells it."""
    if ".idx" in beside:
        dtype, lengths, pointers, _ = Megatron(beside[".idx"], file.companions[0].name).tables()
        return dtype, 0, int(pointers[-1]) // dtype.itemsize + int(lengths[-1]) if len(lengths) else 0
    if beside:
        return _datatrove_layout(file, size, beside)
    with path.open("rb") as stream:
        head = stream.read(12)
        if head.startswith(NUMPY):
            stream.seek(0)
            version = np.lib.format.read_magic(stream)
            read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
            shape, is_by_column, dtype = read(stream)
            if is_by_column and sum(each > 1 for each in shape) > 1:
                raise UserError(f"{file.name} is stored column by column. Save np.ascontiguousarray of it.")
            return dtype, stream.tell(), int(np.prod(shape))
    if head[:8] in LLM_C:
        return np.dtype(LLM_C[head[:8]]), _LLM_C_HEADER, int.from_bytes(head[8:], "little")
    halves = np.fromfile(path, "<u2", RECORD_TOKENS)
    if file.id_bytes == 2 and len(halves) > 32 and halves[1::2].max() < 4 <= halves[::2].max():
        raise UserError(f"Every second id of {file.name} is about 0, as in a file of uint32. Add data.format=uint32.")
    return np.dtype(f"<u{file.id_bytes}"), 0, None


def _datatrove_layout(file: File, size: int, beside: dict[str, Path]) -> tuple[np.dtype[Any], int, int | None]:
    tokens, id_bytes = None, file.id_bytes
    if metadata := beside.get(".metadata"):
        first, second, *_ = [*metadata.read_text("utf-8").split("\n"), ""]
        id_bytes = int(first.rpartition("|")[2]) if "|" in first else 2  # its early releases had no other size
        tokens = int(second) if second.strip().isdecimal() else None
    if index := beside.get(".index"):
        if len(content := mapped(index)) % 8:
            raise UserError(f"{file.companions[0].name} is cut short. Copy it again.")
        last = int.from_bytes(content[-8:], "little")
        if tokens is not None and last < tokens:
            raise UserError(f"{file.companions[0].name} is cut short: it ends at token {last:,}. Copy it again.")
        tokens = last
    return np.dtype(f"<u{id_bytes or (4 if size == 4 * (tokens or 0) else 2)}"), 0, tokens
