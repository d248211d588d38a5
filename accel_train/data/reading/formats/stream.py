"""Streams a file as bytes, text or lines, within the limits on size."""

import codecs
import io
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import Any, BinaryIO, cast

import webencodings
from xopen import xopen

from accel_train.data.reading.stores import File, Piece
from accel_train.errors import UserError

CHUNK_BYTES = 1 << 16
MAX_RECORD_CHARACTERS = 1 << 27
MAX_EXPANSION = 500
"""Text packs about 4 to 1. The limit holds only past `FREE_BYTES`, so that a small repetitive file is read."""
FREE_BYTES = 32 << 20

Line = tuple[int, str]


class _CountingStream(io.RawIOBase):
    """Hides a stream's name, which `xopen` would trust over the content, and counts what is read."""

    def __init__(self, stream: Any) -> None:
        self.stream = io.BufferedReader(stream)
        self.peek = self.stream.peek
        self.bytes_read = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # Short reads keep a decompressor from reading far ahead, which would hide a bomb for 250 MB.
        count = self.stream.readinto(memoryview(buffer)[:CHUNK_BYTES])
        self.bytes_read += count
        return count


def read_bytes(file: File) -> Iterator[bytes]:
    """Yields the content in chunks, decompressed."""
    with file.open() as opened, xopen(cast(BinaryIO, packed := _CountingStream(opened)), "rb", threads=0) as stream:
        size = told = 0
        while chunk := stream.read(CHUNK_BYTES):
            file.on_read(packed.bytes_read - told)
            size, told = size + len(chunk), packed.bytes_read
            if size > max(FREE_BYTES, MAX_EXPANSION * packed.bytes_read):
                raise UserError(
                    f"{file.name} unpacks to over {MAX_EXPANSION} times its size, as a decompression bomb does. "
                    "If you trust it, unpack it first."
                )
            yield chunk


def _read_range(file: File, start: int, end: int) -> Iterator[bytes]:
    with file.open() as stream:
        stream.seek(start)
        while chunk := stream.read(min(CHUNK_BYTES, end - stream.tell())):
            file.on_read(len(chunk))
            yield chunk


class TextStream:
    """This is a file's decoded text, to be read once, as `chunks` or as `lines`."""

    def __init__(self, file: File, content: Iterable[bytes], encoding: str) -> None:
        self.name, self.suffix, self._first_line = file.name, file.suffix, 1
        chunks = self._decode(content, encoding)
        self.head = next(chunks, "")
        self._refuse_nuls()
        self.chunks: Iterator[str] = chain([self.head], chunks)
        lone_returns = self.head.count("\r") - self.head.count("\r\n")
        self.newline = "\r" if lone_returns > self.head.count("\n") else "\n"

    def narrow(self, file: File, piece: Piece) -> None:
        """From now on gives only a piece of the file, which is plain UTF-8. `head` stays the whole file's."""

        def decoded() -> Iterator[str]:
            line, is_ascii = piece.line, self.head.isascii()
            try:
                for chunk in codecs.iterdecode(_read_range(file, piece.start, piece.end), "utf-8"):
                    line, is_ascii = line + chunk.count("\n"), is_ascii and chunk.isascii()
                    yield chunk
            except UnicodeDecodeError as error:
                raise self._undecodable(error, line, is_ascii) from None

        self.chunks, self._first_line = decoded(), piece.line

    def lines(self) -> Iterator[Line]:
        """Yields numbered lines without `newline`. The CR of a CRLF stays, as inside a quoted cell it is text."""
        lines = chain.from_iterable(self._split())
        unmarked = map(str.removeprefix, lines, repeat("\ufeff"))  # files that were joined keep their marks
        return enumerate(unmarked, self._first_line)

    def check_size(self, line: int, characters: int) -> None:
        if characters > MAX_RECORD_CHARACTERS:
            raise UserError(
                f"{self.name}:{line}: the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters. "
                "Split it, or check data.format."
            )

    def _refuse_nuls(self) -> None:
        even, odd = self.head[::2].count("\0"), self.head[1::2].count("\0")
        if even + odd > 1 + len(self.head) // 10:
            remedy = "It is not text, or was damaged. Fetch it again"
            if min(even, odd) < max(even, odd) / 4:
                remedy = f"If it is text, save it as UTF-8, or set data.encoding=utf-16{'le' if odd > even else 'be'}"
            raise UserError(f"{self.name} is full of NUL bytes. {remedy}.")

    def _split(self) -> Iterator[list[str]]:
        # Not `splitlines`, which also splits at U+2028 and U+0085; tweets hold both.
        line, size, unfinished = self._first_line, 0, []
        for chunk in self.chunks:
            first, *rest = chunk.split(self.newline)
            unfinished.append(first)
            size += len(first)
            self.check_size(line, size)
            if rest:
                whole, unfinished = ["".join(unfinished), *rest[:-1]], rest[-1:]
                line, size = line + len(whole), len(rest[-1])
                yield whole
        if size:
            yield ["".join(unfinished)]

    def _decode(self, content: Iterable[bytes], encoding: str) -> Iterator[str]:
        line, is_ascii = 1, True
        try:
            for chunk in webencodings.iter_decode(self._unless_utf8(content, encoding), encoding, errors="strict")[0]:
                line, is_ascii = line + chunk.count("\n"), is_ascii and chunk.isascii()
                yield chunk
        except UnicodeDecodeError as error:
            raise self._undecodable(error, line, is_ascii) from None

    def _undecodable(self, error: UnicodeDecodeError, line: int, was_ascii: bool) -> UserError:
        before = error.object[: error.start]
        breaks = before.count(b"\n")
        remedy = "Save the file as UTF-8, or name its encoding: data.encoding=windows-1252 or shift_jis, say"
        if error.encoding == "utf-8" and (not was_ascii or _has_utf8_lines(before)):
            remedy = "The text above it is, so another encoding would garble that. Mend this line"
        place = f"{self.name}:{line + breaks}"
        return UserError(f"{place}: byte {error.object[error.start]:#04x} is not {error.encoding} text. {remedy}.")

    def _unless_utf8(self, content: Iterable[bytes], encoding: str) -> Iterator[bytes]:
        """Refuses a UTF-8 file under another `data.encoding`, which holds for all files and would garble it."""
        chunks = iter(content)
        for chunk in chunks if encoding != "utf-8" else ():
            if chunk.isascii() and not encoding.startswith("utf-16"):
                yield chunk
                continue
            if not chunk.startswith(codecs.BOM_UTF8) and _is_utf8(chunk):
                raise UserError(
                    f"{self.name} is UTF-8, which data.encoding={encoding} would garble. "
                    "Save all the run's files as UTF-8, and unset that."
                )
            yield chunk
            break
        yield from chunks


def _has_utf8_lines(decodable: bytes) -> bool:
    """Tells whether whole lines hold more than ASCII. A character or two of another encoding may pass for UTF-8."""
    return not decodable.rpartition(b"\n")[0].isascii()


def _is_utf8(chunk: bytes) -> bool:
    """Tells whether a chunk is UTF-8, though it may end in the middle of a character."""
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(chunk)
    except UnicodeDecodeError:
        return False
    return "\0" not in text and (chunk.isascii() or not text.isascii())
