"""Opens files on a disk or in a remote store. A store's transient errors are retried, and its others explained."""

import io
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import unquote

import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from accel_train.errors import UserError
from accel_train.files import fingerprint
from accel_train.urls import HIDDEN, bare, lasting_query, redacted

T = TypeVar("T")
Info = dict[str, Any]

LOCAL = fsspec.filesystem("file")
COMPRESSION_SUFFIX = r"\.(gz|bz2|xz|zst)"
BLOCK_BYTES = 8 << 20
PIECE_BYTES = 32 << 20
RETRY_SECONDS = (0.5, 1, 2, 4, 8)
LONGEST_WAIT = 60
"""A server's `Retry-After` is granted this many seconds at most."""

_COMPRESSION = re.compile(rf"{COMPRESSION_SUFFIX}$", re.IGNORECASE)
_VERSION_KEYS = ("ETag", "etag", "blob_id", "LastModified", "Last-Modified", "mtime")
_BROKEN_CONNECTIONS = {
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "httpx": ("TransportError",),
    "httpx2": ("TransportError",),
}


@dataclass(frozen=True)
class File:
    """This is a data file, on a disk or in a remote store."""

    fs: AbstractFileSystem
    path: str = field(repr=False)
    version: str | None = None
    """A remote store changes this along with the content."""
    media_type: str | None = None
    """This is what an HTTP server says that the file is."""
    target: "File | None" = None
    """In the source side of parallel files, this is the file that has each line's target."""
    id_bytes: int | None = None
    """A file of token ids has this: the size of each as `data.format` gives it, or 0."""
    companions: tuple["File", ...] = ()
    """These lie beside a file of token ids, and describe it."""
    listed_size: int | None = field(default=None, compare=False)
    fetch: Callable[[], Path] | None = field(default=None, compare=False, repr=False)
    """This gives a copy of a remote file on a disk, which is read in its place."""
    on_read: Callable[[int], object] = field(default=bool, compare=False, repr=False)
    """A reader tells this how many more of the file's bytes it has got through."""

    @classmethod
    def described(cls, fs: AbstractFileSystem, path: str, info: Info) -> Self:
        mark = next((info[key] for key in _VERSION_KEYS if info.get(key)), None)
        version = None if fs is LOCAL or not mark else f"{info['size']} {mark}"
        return cls(fs, path, version, info.get("mimetype"), listed_size=info.get("size"))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def holds_ids(self) -> bool:
        return self.id_bytes is not None

    @property
    def size(self) -> int | None:
        """Gives its bytes as it was listed. A web server need not say."""
        if self.listed_size is None and self.is_local:
            with reading(self.name, self.path):
                return os.path.getsize(self.path)  # noqa: PTH202
        return self.listed_size

    @property
    def name(self) -> str:
        return name_of(self.fs, self.path)

    @property
    def place(self) -> str:
        """Gives the file's whole URL, however it was named, without credentials."""
        return redacted(self.fs.unstrip_protocol(self.path))

    @property
    def key(self) -> str:
        """Identifies the file under any signature. A query that chooses it counts, hashed in case it is secret."""
        place, _, query = self.fs.unstrip_protocol(self.path).partition("?")
        lasting = lasting_query(self.path) if query else []
        return redacted(place) + (f"?{fingerprint(lasting)}" if lasting else "")

    @property
    def suffix(self) -> str:
        """Gives the only part of the name that bears on how the file is read: `.csv` for `A.CSV.gz`."""
        return PurePosixPath(uncompressed(bare(self.path).lower())).suffix

    @property
    def sides(self) -> tuple["File", ...]:
        return (self, self.target) if self.target else (self, *self.companions)

    @contextmanager
    def open(self) -> Iterator[Any]:
        path = self.path if self.is_local else self.fetch and str(self.fetch())
        with reading(self.name, self.path), LOCAL.open(path, "rb") if path else _RetryingStream(self) as stream:
            yield stream


class Piece(NamedTuple):
    """A piece is a part of a large file that can be read on its own: whole lines, or whole row groups of Parquet."""

    start: int
    end: int
    """The two count bytes, or row groups."""
    line: int
    """This is the number of its first line, or row."""
    size: int
    sha256: str
    """This digest covers the file at least up to the piece's end."""


class _RetryingStream(io.RawIOBase):
    """Reads a remote file, and goes on from where it stood after a transient error."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0
        self._stream: Any = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return retried(lambda: self._moving(lambda stream: stream.readinto(buffer)))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        retried(lambda: self._moving(lambda stream: stream.seek(offset, whence)))
        return self._position

    def tell(self) -> int:
        return self._position

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()
        super().close()

    def _moving(self, move: Callable[[Any], T]) -> T:
        stream, self._stream = self._stream, None  # one that fails is not used again
        if stream is None:
            stream = self._file.fs.open(self._file.path, "rb", block_size=BLOCK_BYTES)
            stream.seek(self._position)
        result = move(stream)
        self._stream, self._position = stream, stream.tell()
        return result


def name_of(fs: AbstractFileSystem, path: str) -> str:
    """Names a file for messages and the cache, and so without credentials."""
    return path if isinstance(fs, LocalFileSystem) else redacted(fs.unstrip_protocol(path))


def uncompressed(name: str) -> str:
    return _COMPRESSION.sub("", name)


def info_of(fs: AbstractFileSystem, path: str) -> Info:
    """Describes a file. It raises `FileNotFoundError` only if the store says that there is no such file."""
    return retried(lambda: fs.info(path))


def retried(call: Callable[[], T]) -> T:
    for seconds in RETRY_SECONDS:
        try:
            return _unmasked(call)
        except Exception as error:
            if not is_transient(error):
                raise
            time.sleep(max(seconds, _asked_wait(error)))
    return _unmasked(call)


def is_transient(error: BaseException) -> bool:
    """Tells whether an error is an outage: a server that is busy or broken, a timeout, or a connection that failed."""
    if status := _status(error):
        return status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500
    clients = [(sys.modules[name], kinds) for name, kinds in _BROKEN_CONNECTIONS.items() if name in sys.modules]
    broken = (ConnectionError, TimeoutError, *(getattr(client, kind) for client, kinds in clients for kind in kinds))
    return any(isinstance(each, broken) for each in _causes(error))


@contextmanager
def reading(name: str, location: str) -> Iterator[None]:
    """Turns any error inside into a `UserError`, which holds none of the credentials in `location`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        status = _status(error)
        cause = " ".join(f"{f'HTTP {status}, ' if status else ''}{type(error).__name__}: {error}".split())
        for secret in _secrets(location):  # a library may quote them out of their URL
            cause = cause.replace(secret, HIDDEN)
        raise UserError(redacted(f"{name} cannot be read ({cause}). {_remedy(error, '://' in name)}")) from None


def _remedy(error: Exception, is_remote: bool) -> str:
    if _status(error) in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return "Access is denied: check your credentials, or renew the URL's signature."
    if is_transient(error):
        return "The server is busy or out of reach: check the address and the connection, or try again later."
    access = "the address, the connection, your credentials" if is_remote else "the path, its permissions"
    return f"Check {access}, and that the data is whole."


def _secrets(location: str) -> set[str]:
    """Returns a URL's password and its query, as typed and decoded."""
    found = [*re.findall(r"://[^/:@]*:(\S+)@", location), *re.findall(r"://[^?]*\?(\S+=\S+)", location)]
    return {*found, *map(unquote, found)}


def _unmasked(call: Callable[[], T]) -> T:
    """Calls it and raises the true error, since fsspec's HTTP client and `datasets` make any a `FileNotFoundError`."""
    try:
        return call()
    except FileNotFoundError as error:
        if error.__cause__ and (is_transient(error) or _status(error) not in (None, HTTPStatus.NOT_FOUND)):
            raise error.__cause__ from None
        raise


def _status(error: BaseException) -> int | None:
    """Returns the HTTP status, where aiohttp, httpx or botocore keeps it."""
    for each in _causes(error):
        response = getattr(each, "response", None)
        of_boto = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        status = getattr(each, "status", None) or getattr(response, "status_code", None) or of_boto
        if isinstance(status, int) and status >= 400:
            return status
    return None


def _asked_wait(error: Exception) -> int:
    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    seconds = headers.get("Retry-After", "")
    return min(int(seconds), LONGEST_WAIT) if seconds.isdecimal() else 0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
