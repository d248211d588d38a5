"""From a file to bytes, text and lines, within the limits on size."""

import io
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO, cast

import webencodings
from xopen import xopen

from accel_train.data.reading.sources import File
from accel_train.errors import UserError

CHUNK_BYTES = 1 << 16
MAX_RECORD_CHARACTERS = 1 << 27
MAX_EXPANSION = 500
"""Text packs about 4 to 1. The limit holds only past `FREE_BYTES`, so that a small repetitive file is read."""
FREE_BYTES = 32 << 20

Line = tuple[int, str]


class _Unnamed(io.RawIOBase):
    """A stream without its name, which `xopen` would trust over the content. It counts what is read."""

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
    """The content in chunks, decompressed."""
    with file.open() as opened, xopen(cast(BinaryIO, packed := _Unnamed(opened)), "rb", threads=0) as stream:
        size = 0
        while chunk := stream.read(CHUNK_BYTES):
            size += len(chunk)
            if size > max(FREE_BYTES, MAX_EXPANSION * packed.bytes_read):
                raise UserError(
                    f"{file.name} unpacks to over {MAX_EXPANSION} times its size, as a decompression bomb does. "
                    "If you trust it, unpack it first."
                )
            yield chunk


class Text:
    """A file's text, to be read once, as `chunks` or as `lines`."""

    def __init__(self, file: File, content: Iterable[bytes], encoding: str) -> None:
        self.name, self.suffix = file.name, file.suffix
        chunks = self._decode(content, encoding)
        self.head = next(chunks, "")
        self.chunks = chain([self.head], chunks)
        lone_returns = self.head.count("\r") - self.head.count("\r\n")
        self.newline = "\r" if lone_returns > self.head.count("\n") else "\n"

    def lines(self) -> Iterator[Line]:
        """Numbered and without `newline`. The CR of a CRLF stays, as inside a quoted cell it is text."""
        return enumerate(chain.from_iterable(self._split()), 1)

    def check_size(self, line: int, characters: int) -> None:
        if characters > MAX_RECORD_CHARACTERS:
            raise UserError(
                f"{self.name}:{line}: the record is over the limit of {MAX_RECORD_CHARACTERS:,} characters. "
                "Split it, or check data.format."
            )

    def _split(self) -> Iterator[list[str]]:
        # Not `splitlines`, which also splits at U+2028 and U+0085; tweets hold both.
        line, size, unfinished = 1, 0, []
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
        line = 1
        try:
            for chunk in webencodings.iter_decode(content, encoding, errors="strict")[0]:
                line += chunk.count("\n")
                yield chunk
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise UserError(
                f"{self.name}:{line}: byte {error.object[error.start]:#04x} is not {error.encoding} text. "
                "Save the file as UTF-8, or name its encoding: data.encoding=windows-1252 or shift_jis, say."
            ) from None
