"""Tells which of a source's files hold token ids, and finds the indices that lie beside them."""

import struct
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from accel_train.data.reading.selection import SkipReason
from accel_train.data.reading.sources import Source
from accel_train.data.reading.stores import File, info_of, reading, retried, uncompressed
from accel_train.errors import UserError
from accel_train.urls import bare

ID_BYTES = {"uint16": 2, "uint32": 4}
ID_SUFFIXES = (".bin", ".ds", ".npy")
NUMPY = b"\x93NUMPY"
LLM_C = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
"""A file of llm.c begins with one of these magic numbers and versions: GPT-2's, or Llama 3's."""

_COMPANIONS = {".bin": (".idx",), ".ds": (".ds.index", ".ds.metadata")}
_OF_RECORDS = (".txt", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow")


def with_ids_marked(source: Source, format: str) -> Source:
    """Returns the source as it is if it holds records, or else with only its files of ids, which are marked."""
    id_bytes, listed = ID_BYTES.get(format, 0), {file.path: file for file in source.files}
    named = [file for file in source.files if file.suffix in ID_SUFFIXES]
    if source.is_named and source.files[0].suffix == ".idx":
        named = list(_beside(source.files[0], ".bin", listed))
    if id_bytes and not named:
        named = [file for file in source.files if file.suffix not in _OF_RECORDS and not _is_text(file)]
    files = [each for file in named if (each := _marked(file, id_bytes, listed))]
    if not files:
        return source
    taken = {side.path for file in files for side in file.sides}
    others = [file for file in source.files if file.path not in taken]
    if others and not id_bytes:
        raise UserError(
            f"{source.name} holds token ids, such as {files[0].name}, and other files, such as {others[0].name}. "
            f"Say which are the data with a glob, such as '**/*{files[0].suffix}'."
        )
    return replace(source.without(others, SkipReason.NOT_IDS), files=tuple(files))


def _marked(file: File, id_bytes: int, listed: dict[str, File]) -> File | None:
    has_header = _head(file).startswith((NUMPY, *LLM_C))
    endings = () if has_header else _COMPANIONS.get(file.suffix, ())
    companions: tuple[File, ...] = ()
    with suppress(*[UserError] if id_bytes and "?" in file.path else ()):  # a link may be signed for its own file alone
        companions = tuple(each for ending in endings for each in _beside(file, ending, listed))
    if not (id_bytes or companions or has_header):
        return None
    if uncompressed(bare(file.path)) != bare(file.path):
        raise UserError(f"{file.name} is compressed, and token ids are read where they lie. Unpack it.")
    return replace(file, id_bytes=id_bytes, companions=companions)


def _beside(file: File, ending: str, listed: dict[str, File]) -> Iterator[File]:
    """Yields the file that has this ending in place of `file`'s suffix, if there is one."""
    name, mark, query = (file.path, "", "") if file.is_local else file.path.partition("?")
    path = uncompressed(name)[: -len(file.suffix)] + ending + mark + query
    if path in listed:
        yield listed[path]
        return
    with reading(File(file.fs, path).name, path), suppress(FileNotFoundError):
        yield File.described(file.fs, path, info_of(file.fs, path))


def _is_text(file: File) -> bool:
    """Any two letters would pass for an id. Among a thousand real ones, some are low enough to have a byte of zero."""
    head = _head(file, 4096)
    return b"\0" not in head or head.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) or uncompressed(file.path) != file.path


def _head(file: File, size: int = 8) -> bytes:
    with reading(file.name, file.path):
        return retried(lambda: file.fs.cat_file(file.path, 0, size))
