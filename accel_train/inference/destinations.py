"""Delivers an export to a folder, a store that fsspec reaches, or the Hub. Nothing is ever overwritten."""

import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import fsspec

from accel_train.console import track
from accel_train.data.reading.stores import retried
from accel_train.errors import UserError, explained
from accel_train.files import expanded, sync
from accel_train.runs.integrity import files_in
from accel_train.urls import redacted

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_CONFIG = "config.json"
"""Without this file, nothing takes a folder for a model."""
_MESSAGE = "Add the model"
_MAY_EXIST = (HTTPStatus.CONFLICT, HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
"""The Hub gives these for creating a repository that exists; the last two, to a token that may only write to it."""
_FILE_FORMATS = {
    (".gguf", ".ggml", ".llamafile"): "give that to llama.cpp's convert_hf_to_gguf.py",
    (".onnx",): "give that to `optimum-cli export onnx --model`",
    (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z"): "pack that with zip or tar",
    (".safetensors",): "take model.safetensors from it",
    (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".npz"): "save the tensors of its model.safetensors in that format",
    (".h5", ".keras", ".tflite", ".mlmodel", ".mlpackage", ".engine"): "give that to the format's converter",
}
"""This maps extensions that name a single file to advice on getting such a file from an export."""


class Destination(ABC):
    """Receives an exported model, which is first built in a staging folder."""

    is_local = False

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """Yields a path at which to build the model's folder."""
        with TemporaryDirectory() as scratch:
            yield Path(scratch, "model")

    @abstractmethod
    def deliver(self, staged: Path) -> str:
        """Moves or uploads the staged model, and returns where it now is."""


def find_destination(address: str, *, public: bool, inputs: Collection[Path] = ()) -> Destination:
    """Returns the destination that `address` names. The export must stay out of the folders in `inputs`."""
    for extensions, remedy in _FILE_FORMATS.items():
        if address.lower().endswith(extensions):
            raise UserError(
                f"{address} names a file, and an export is a folder for Transformers. Export to a folder, and "
                f"{remedy}. For a folder of this very name, end it with a slash."
            )
    if address.startswith("hf://"):
        return _Hub(address, public)
    if "://" not in address or address.startswith(("file://", "local://")):
        return _Folder(expanded(address.split("://", 1)[-1]), inputs)
    if public:
        raise UserError(f"--public cannot set who may read {address}. Remove it, and set that in the store.")
    return _Store(address)


class _Folder(Destination):
    """Builds the model beside the folder under a hidden name, and then renames it atomically."""

    is_local = True

    def __init__(self, path: Path, inputs: Collection[Path]) -> None:
        self._name, self._path = str(path), path.resolve()
        for folder in inputs:
            if self._path.is_relative_to(folder.resolve()):
                raise UserError(f"An export to {path} would change {folder}, where it comes from. Give another folder.")
        with self._writing():
            if self._path.exists() and (not self._path.is_dir() or any(self._path.iterdir())):
                raise UserError(f"{path} already exists, and nothing is overwritten. Give a new folder.")
        if self._path == Path.cwd() or os.path.ismount(self._path):
            raise UserError(f"{path} is in use, so it cannot be filled at one stroke. Give a new folder inside it.")

    @contextmanager
    def staging(self) -> Iterator[Path]:
        with self._writing():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=f".{self._path.name}.draft-", dir=self._path.parent) as scratch:
                yield Path(scratch, "model")

    def deliver(self, staged: Path) -> str:
        for each in [*staged.rglob("*"), staged]:
            sync(each)
        staged.rename(self._path)  # which fails if anything has come there meanwhile
        sync(self._path.parent)
        return self._name

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"{self._name} cannot be written: {error}. Give another folder.") from None


class _Store(Destination):
    """Uploads the config last, so that half an upload does not open. A store cannot rename a folder."""

    _REMEDY = "Check the address, that its bucket exists, the connection and your credentials."

    def __init__(self, address: str) -> None:
        self._address = address
        with explained(f"{address} cannot be written", self._REMEDY):
            self._fs, self._root = fsspec.url_to_fs(address)
            self._refuse_if_taken()

    def deliver(self, staged: Path) -> str:
        files, begun = files_in(staged), []
        with explained(f"{self._address} cannot be written", self._REMEDY):
            self._refuse_if_taken()
            try:
                for name in track(sorted(files, key=lambda name: name == _CONFIG), "Uploading", len(files)):
                    begun.append(path := posixpath.join(self._root, name))
                    retried(partial(self._put, files[name], path))
            except BaseException:
                for path in reversed(begun):
                    with suppress(Exception):
                        self._fs.rm_file(path)
                raise
        return redacted(self._address)

    def _put(self, file: Path, path: str) -> None:
        if "s3" not in self._fs.protocol:  # which needs no folders, and would create a mistyped bucket
            self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
        self._fs.put_file(str(file), path)

    def _files(self) -> list[str]:
        self._fs.invalidate_cache()
        # Unless told otherwise, fsspec takes a folder that it cannot list for an empty one. S3's own `find` does not.
        strictly = {} if "s3" in self._fs.protocol else {"on_error": "raise"}
        try:
            return self._fs.find(self._root, **strictly)
        except FileNotFoundError:
            return []

    def _refuse_if_taken(self) -> None:
        # S3 consoles mark a folder with an empty key that ends in a slash.
        if any(not path.endswith("/") for path in retried(self._files)):
            raise UserError(
                f"{self._address} already holds files, and nothing is overwritten. Give a new prefix. "
                f"If they are of an export that was killed, {_CONFIG} is not among them, and they can be deleted."
            )


class _Hub(Destination):
    """Uploads the model in one commit."""

    def __init__(self, address: str, public: bool) -> None:
        match = re.fullmatch(r"hf://((?!datasets/|spaces/)[\w.-]+/[\w.-]+)/?", address)
        if match is None:
            raise UserError(f"{address} does not name a model on the Hub. Write hf://user/name.")
        self._address, self._repository, self._public = address, match[1], public

    def deliver(self, staged: Path) -> str:
        from huggingface_hub import CommitOperationAdd, HfApi

        api, remedy = HfApi(), "Check the name, and that HF_TOKEN or `hf auth login` lets you write there."
        with explained(f"{self._address} cannot be written", remedy):
            parent = retried(lambda: self._create_or_find(api))
            # Not `upload_folder`, which may make several commits. A second try leaves out what has arrived.
            files = [CommitOperationAdd(name, path) for name, path in files_in(staged).items()]
            retried(lambda: api.create_commit(self._repository, files, commit_message=_MESSAGE, parent_commit=parent))
        return f"{api.endpoint}/{self._repository}"

    def _create_or_find(self, api: "HfApi") -> str | None:
        """Returns the last commit of a repository that was there already."""
        from huggingface_hub.errors import HfHubHTTPError

        try:
            api.create_repo(self._repository, private=not self._public)
        except HfHubHTTPError as refusal:
            if refusal.response.status_code not in _MAY_EXIST:
                raise
            try:
                found = api.model_info(self._repository)
            except HfHubHTTPError as error:
                raise refusal if error.response.status_code == HTTPStatus.NOT_FOUND else error from None
            self._check_existing({each.rfilename for each in found.siblings or ()}, public=not found.private)
            return found.sha
        return None

    def _check_existing(self, files: set[str], *, public: bool) -> None:
        """Refuses a repository that has files or the wrong visibility. An interrupted export leaves one that passes."""
        if files - {".gitattributes"}:
            raise UserError(f"{self._address} already holds files, and nothing is overwritten. Give a new name.")
        if public != self._public:
            state, remedy = ("public", "Add") if public else ("private", "Remove")
            raise UserError(f"{self._address} exists, and is {state}. {remedy} --public, or give a new name.")
