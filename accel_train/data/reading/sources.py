"""Finds the files that an entry of `data.train` stands for, and gives the entry a short name."""

import glob
import json
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from itertools import compress, takewhile
from typing import Self

import fsspec
from fsspec import AbstractFileSystem

from accel_train.console import abridged, say
from accel_train.data.reading import hub, selection
from accel_train.data.reading.selection import SkipReason
from accel_train.data.reading.stores import (
    COMPRESSION_SUFFIX,
    LOCAL,
    File,
    Info,
    info_of,
    name_of,
    reading,
    retried,
    uncompressed,
)
from accel_train.errors import UserError, suggest
from accel_train.urls import HIDDEN, HUB_DATA, bare, is_redacted, redacted

NAMES_SHOWN = 5
MOST_SCRIPTS = 10
"""With more scripts than this, and more of them than of other files, they may themselves be the data."""
_EXTENSIONS = re.compile(rf"(?<=.)(\.[a-z]\w{{0,6}})?({COMPRESSION_SUFFIX})?$", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """A source is one entry of a setting such as `data.train`, with the files that it stands for."""

    name: str
    """This is the entry as typed, without credentials."""
    files: tuple[File, ...]
    is_named: bool = True
    """This tells whether the entry names its files outright, as against a folder or a glob."""
    left_out: Mapping[str, SkipReason] = field(default_factory=dict)

    @property
    def sides(self) -> list[File]:
        """Lists its files, with the target side of each pair of parallel ones."""
        return [side for file in self.files for side in file.sides]

    @property
    def holds_ids(self) -> bool:
        """Tells whether its files hold token ids. Either all of them do, or none."""
        return any(file.holds_ids for file in self.files[:1])

    def without(self, files: Iterable[File], reason: SkipReason) -> Self:
        gone = dict.fromkeys(files)
        left_out = {**self.left_out, **{side.name: reason for file in gone for side in file.sides}}
        return replace(self, files=tuple(file for file in self.files if file not in gone), left_out=left_out)

    def report(self, key: str) -> None:
        """Says what is left out, and refuses a source of which nothing remains."""
        listed = ""
        for reason in dict.fromkeys(self.left_out.values()):
            names = [name for name, each in self.left_out.items() if each is reason]
            listed += f"\n  {reason}: {abridged(names, NAMES_SHOWN)}"
        if not self.files:
            raise UserError(f"{key}={self.name} has no file to read. Give other data. These are left out:{listed}")
        if listed:
            say(f"{key}={self.name} leaves out these, which are read only if they are named outright:{listed}")


def find_source(entry: str, key: str) -> Source:
    """Returns the data files of one entry of the setting `key`, in order. A Hub data set is downloaded."""
    source = search(entry, key)
    source.report(key)
    return source


def search(entry: str, key: str, *, filtered: bool = True) -> Source:
    """Finds a source without reporting on it. Unless it is `filtered`, it leaves out only runs, models and caches."""
    split, name = key.rpartition(".")[2], redacted(entry) if "://" in entry else entry
    if is_redacted(entry):
        raise UserError(f"{key}={name} was saved without its secret. Type it again, with that in place of {HIDDEN}.")
    with reading(f"{key}={name}", entry):
        if HUB_DATA.fullmatch(entry):
            return Source(name, tuple(File(LOCAL, path) for path in hub.download(entry, split)))
        fs, path = fsspec.url_to_fs(entry) if "://" in entry else (LOCAL, os.path.expanduser(entry))  # noqa: PTH111
        fs.invalidate_cache()
        source = _Search(fs, path, split, filtered).source(name, folders_only=entry.endswith("/"))
    if not (source.files or source.left_out):
        raise UserError(f"{key}={name} matches no file. Check the path; hidden files in a folder do not count.")
    return source


def short_names(entries: Sequence[str]) -> list[str]:
    """Names each source for `eval/<name>/loss`: by its stem, with as many folders as it takes to be distinct."""
    paths = [_name_parts(entry) for entry in entries]
    names = []
    for path in paths:
        others = [other for other in paths if other != path]
        depths = (depth for depth in range(1, len(path)) if all(other[-depth:] != path[-depth:] for other in others))
        names.append("-".join(path[-next(depths, len(path)) :]))
    return [f"{name}-{number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]


class _Search:
    """Walks a folder or a glob for data files. It judges only the names that it finds, never those that were typed."""

    def __init__(self, fs: AbstractFileSystem, pattern: str, split: str, filtered: bool) -> None:
        self._fs, self._pattern, self._split, self._filtered = fs, pattern, split, filtered
        self._root = pattern
        self._typed: list[str] = []
        """These are the parts of a glob from its first wildcard on."""
        self._listings: dict[str, dict[str, Info]] = {}
        self._left_out: dict[str, SkipReason] = {}
        self._is_kept = cache(self._judge)  # a glob asks about a folder for each match in it

    def source(self, name: str, folders_only: bool) -> Source:
        info = self._existing()
        matches = {self._pattern: info} if info else self._matches(folders_only)
        found = (file for path in sorted(matches) if self._admits(path) for file in self._walk(path, matches[path]))
        files = tuple(dict.fromkeys(found))  # `**` matches a folder, and then its files again
        source = Source(name, files, bool(info and info["type"] == "file"), self._left_out)
        return self._chosen(source) if self._filtered and not source.is_named else source

    def _existing(self) -> Info | None:
        if self._fs is LOCAL:
            return LOCAL.info(self._pattern) if os.path.lexists(self._pattern) else None
        with suppress(FileNotFoundError):
            return info_of(self._fs, self._pattern)
        return None

    def _matches(self, folders_only: bool) -> dict[str, Info]:
        if not glob.has_magic(bare(self._pattern)):
            return {}
        pattern = re.sub("//+", "/", self._pattern) if self._fs is LOCAL else self._pattern  # as `glob` returns it
        parts = pattern.rstrip("/").split("/")
        fixed = list(takewhile(lambda part: not glob.has_magic(part), parts))
        self._root, self._typed = "".join(f"{part}/" for part in fixed), parts[len(fixed) :]
        if self._fs is LOCAL:  # fsspec's glob follows no links, and takes the working directory for part of a pattern.
            paths = glob.glob(pattern, recursive=True)  # noqa: PTH207
            return {path: {"islink": True} for path in paths}  # so each is looked at only if it is admitted
        found = dict(self._expand(self._root, self._typed))
        return {path: info for path, info in found.items() if info["type"] == "directory" or not folders_only}

    def _expand(self, folder: str, parts: Sequence[str]) -> Iterator[tuple[str, Info]]:
        """Expands a remote glob. fsspec's own takes a folder that it fails to list for an empty one."""
        part, *rest = parts
        if part == "**" and rest:
            yield from self._expand(folder, rest)
        for name, info in self._children(folder).items():
            path, is_folder = posixpath.join(folder, name), info["type"] == "directory"
            if fnmatchcase(name, part) and (name[0] != "." or part[0] == "."):
                if not rest:
                    yield path, info
                elif is_folder:
                    yield from self._expand(path, parts if part == "**" else rest)

    def _children(self, folder: str) -> dict[str, Info]:
        if (key := folder.rstrip("/")) not in self._listings:
            listed: list[Info] = []
            with suppress(FileNotFoundError):
                listed = retried(lambda: self._fs.ls(folder or ".", detail=True))
            # S3 consoles mark a folder with an empty key of its own name, and web servers end a folder's in a slash.
            named = ((child["name"].rstrip("/"), child) for child in listed)
            self._listings[key] = {posixpath.basename(path): child for path, child in named if path != key}
        return self._listings[key]

    def _admits(self, match: str) -> bool:
        """Tells whether every name on the way from the root to a glob's match may be data."""
        folder = self._root
        *folders, last = self._below_root(match).split("/")
        for name in folders:
            if not self._is_kept(folder, name, is_folder=True):
                return False
            folder = posixpath.join(folder, name)
        return not last or self._is_kept(folder, last, self._children(folder).get(last, {}).get("type") == "directory")

    def _below_root(self, path: str) -> str:
        return path.removeprefix(self._root).strip("/")

    def _judge(self, folder: str, name: str, is_folder: bool) -> bool:
        """Tells whether a name is kept, and notes the reason if it is not."""
        path = posixpath.join(folder, name)
        if name in self._typed:
            return True
        reason = selection.reason_by_name(name) or selection.reason_by_siblings(name, self._children(folder))
        if not reason and is_folder and selection.is_output(path, self._children(path)):
            reason = SkipReason.OUTPUT
        is_asked_for = any(selection.reason_by_name(each) is reason for each in self._typed_names())
        if not reason or is_asked_for or not (self._filtered or reason is SkipReason.OUTPUT):
            return True
        self._left_out[name_of(self._fs, path)] = reason
        return False

    def _typed_names(self) -> list[str]:
        """Returns names such as the glob asks for: `test-0.bak` for `test-*.bak`."""
        return [part.replace("*", "0").replace("?", "0") for part in self._typed]

    def _walk(self, path: str, info: Info) -> Iterator[File]:
        if info.get("islink"):
            info = self._fs.info(path)
        if info["type"] == "file":
            yield File.described(self._fs, path, info)
            return
        if info["type"] != "directory":
            raise UserError(f"{path} is a pipe or a device, which cannot be read twice. Save the data to a file.")
        children = self._children(path)
        for name in self._data_in(path, children):
            child = children.get(name) or info_of(self._fs, posixpath.join(path, name))
            if self._is_kept(path, name, child["type"] == "directory" or self._links_to_folder(child)):
                yield from self._walk(posixpath.join(path, name), child)

    def _links_to_folder(self, info: Info) -> bool:
        return bool(info.get("islink")) and self._fs.isdir(info["name"])

    def _data_in(self, folder: str, children: Mapping[str, Info]) -> list[str]:
        """Returns all the names that are not hidden, unless the program that saved the folder listed its data."""
        if "dataset_dict.json" in children:
            splits = self._json(folder, "dataset_dict.json")["splits"]
            if self._split not in splits:
                paths = [name_of(self._fs, posixpath.join(folder, each)) for each in splits if each != "train"]
                remedy = suggest(self._split, paths) if paths else "Give other data."
                raise UserError(f"{name_of(self._fs, folder)} has no split named {self._split}. {remedy}")
            return [self._split]
        if "state.json" in children and "dataset_info.json" in children:
            return [shard["filename"] for shard in self._json(folder, "state.json")["_data_files"]]
        if "_delta_log" in children and f"{1:020}.json" in self._children(posixpath.join(folder, "_delta_log")):
            raise UserError(
                f"{name_of(self._fs, folder)} is a Delta table, which also keeps the rows of its earlier versions. "
                "Export it as plain Parquet."
            )
        return sorted(name for name in children if name[0] != ".")

    def _json(self, folder: str, name: str) -> Info:
        return json.loads(retried(lambda: self._fs.cat_file(posixpath.join(folder, name))))

    def _chosen(self, source: Source) -> Source:
        """Leaves out what shows only beside the source's other files."""
        paths = {file.path for file in source.files}
        copies = (file for file in source.files if file.path != uncompressed(file.path) in paths)
        source = _without_scripts(source.without(copies, SkipReason.COMPRESSED))
        if self._split in ("train", "validation", "test") and not any(selection.splits_of(self._typed_names())):
            others = selection.of_other_splits([self._below_root(file.path) for file in source.files], self._split)
            source = source.without(compress(source.files, others), SkipReason.SPLIT)
        return source


def _without_scripts(source: Source) -> Source:
    """Leaves out scripts and pages, unless there is nothing else: then they are the data."""
    scripts = [file for file in source.files if selection.is_script(posixpath.basename(file.path))]
    others = len(source.files) - len(scripts)
    if others and len(scripts) > max(others, MOST_SCRIPTS):
        raise UserError(
            f"{source.name} holds {len(scripts):,} scripts or pages, such as {scripts[0].name}, beside {others:,} "
            f"other files. Say which are the data with a glob, such as '**/*{scripts[0].suffix}' or '**/*.txt'."
        )
    return source.without(scripts, SkipReason.SCRIPT) if others else source


def _name_parts(entry: str) -> list[str]:
    parts = bare(entry).split("/")
    if ":" not in parts[-1]:  # what follows a dot in a Hub config is no extension
        parts[-1] = _EXTENSIONS.sub("", parts[-1], count=1)
    # A dot would make a metric's name a path in W&B.
    words = (re.sub(r"[^\w-]+", "-", re.sub(r"\[.*?\]", "", part) if glob.has_magic(part) else part) for part in parts)
    return [word for each in words if (word := each.strip("-_"))] or ["data"]
