"""Reads parallel files, such as `train.en` and `train.de`: line for line, one has sources and the other targets."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product, zip_longest

from accel_train.data.reading.fields import FieldMap
from accel_train.data.reading.formats.stream import TextStream
from accel_train.data.reading.selection import SkipReason
from accel_train.data.reading.sources import Source
from accel_train.data.reading.stores import COMPRESSION_SUFFIX, File, info_of, reading, uncompressed
from accel_train.data.records import Row
from accel_train.errors import UserError

_SAID_BY_EXTENSION = (("source", "target"), ("src", "tgt"), ("src", "trg"))
_ENDING = rf"(\.txt)?({COMPRESSION_SUFFIX})?(\?.*)?$"
_LANGUAGE = r"(?!txt|csv|tsv|tab|dat|gz|xz|bz2|zst)[a-z]{2,3}(?:[_-][A-Z][A-Za-z]{1,3})?"


def paired(sources: Sequence[Source], fields: FieldMap) -> list[Source]:
    """Replaces each side of a pair by the pair. A source that only holds the other sides of earlier ones is dropped."""
    if not _reads_pairs(fields):
        return list(sources)
    pool = {_key(file.path): file for source in sources for file in source.files}
    found_by: dict[File, File] = {}
    result = []
    for source in sources:
        pairs = {file: _pair(file, pool, fields) or file for file in source.files}
        files = tuple(pair for file, pair in pairs.items() if found_by.setdefault(pair, file) == file)
        if files or not source.files:
            result.append(_without_other_languages(replace(source, files=files)))
    return result


def read_pairs(source: TextStream, target: TextStream, fields: FieldMap) -> Iterator[Row]:
    keys = [fields.given.get(name, name) for name in ("source", "target")]
    for first, second in zip_longest(source.lines(), target.lines()):
        if first and second:
            yield first[0], {keys[0]: first[1].rstrip("\r"), keys[1]: second[1].rstrip("\r")}
        elif (extra := first or second) and extra[1].strip():
            longer, shorter = (source, target) if first else (target, source)
            raise UserError(
                f"{longer.name}:{extra[0]}: {shorter.name} has no such line, so the two are out of step, "
                "perhaps from far above. Align them again."
            )


def refuse_lone_side(file: File, fields: FieldMap) -> None:
    """Refuses a file of plain lines that is named for a language, and has not been paired."""
    if not (_reads_pairs(fields) and (own := _tag(file.path, _LANGUAGE))):
        return
    for source, target in _directions(fields):
        if own["tag"] in (source, target):
            other = _retagged(own, target if own["tag"] == source else source)
            raise UserError(f"{file.name} has no {posixpath.basename(_key(other))} beside it. Add that file.")
    siblings: list[str] = []
    with suppress(Exception):  # it only makes the message more exact
        siblings = file.fs.ls(posixpath.dirname(file.path) or ".", detail=False)
    matches = filter(None, (_tag(path, _LANGUAGE) for path in sorted(siblings)))
    others = (match["tag"] for match in matches if _stem(match) == _stem(own) and match["tag"] != own["tag"])
    if other_tag := next(others, "LANGUAGE" if len(own["tag"]) == 2 else None):
        raise UserError(
            f"{file.name} is one side of parallel files, whose names do not say which is the source. Set "
            f"data.source_field={own['tag']} data.target_field={other_tag}, or the two the other way round."
        )


def _reads_pairs(fields: FieldMap) -> bool:
    return [column.name for column in fields.required] == ["source", "target"]


def _directions(fields: FieldMap) -> list[tuple[str, str]]:
    names = [fields.given[name].split(",") if name in fields.given else [] for name in ("source", "target")]
    return [(source, target) for source, target in product(*names) if source != target and not source.isdecimal()]


def _pair(file: File, pool: dict[str, File], fields: FieldMap) -> File | None:
    by_extension = [each for each in _SAID_BY_EXTENSION if file.suffix[1:] in each]
    for direction in [*_directions(fields), *by_extension]:
        if own := _tag(file.path, "|".join(map(re.escape, direction))):
            source, target = (
                file if tag == own["tag"] else _find(file, _retagged(own, tag), pool) for tag in direction
            )
            if source and target:
                return replace(source, target=target)
    return None


def _find(beside: File, path: str, pool: dict[str, File]) -> File | None:
    """Looks for a file among those that were named, which may each have their own signature, then in the folder."""
    if _key(path) in pool:
        return pool[_key(path)]
    with reading(File(beside.fs, path).name, path), suppress(FileNotFoundError):
        return File.described(beside.fs, path, info_of(beside.fs, path))
    return None


def _without_other_languages(source: Source) -> Source:
    def stem(file: File) -> str | None:
        return (match := _tag(file.path, _LANGUAGE)) and file.path[: match.start("tag")]

    stems = {stem(file) for file in source.files if file.target} - {None}
    return source.without(
        (file for file in source.files if not file.target and stem(file) in stems), SkipReason.LANGUAGE
    )


def _tag(path: str, tags: str) -> re.Match[str] | None:
    return re.search(rf"(?<![^/._-])(?P<tag>{tags}){_ENDING}", path)


def _retagged(match: re.Match[str], tag: str) -> str:
    return match.string[: match.start("tag")] + tag + match.string[match.end("tag") :]


def _stem(match: re.Match[str]) -> str:
    return posixpath.basename(match.string[: match.start("tag")])


def _key(path: str) -> str:
    return uncompressed(path.partition("?")[0])
