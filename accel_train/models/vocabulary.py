"""Keeps the files that a tokenizer was made from, such as SentencePiece's model. Transformers 5 saves none of them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from tokenizers import Tokenizer

from accel_train.console import warn
from accel_train.files import expanded
from accel_train.runs.folder import RunFolder

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_SENTENCEPIECE = ("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model")
VOCABULARY_FILES = (*_SENTENCEPIECE, "vocab.txt", "vocab.json", "merges.txt")


def remember_vocabulary(tokenizer: PreTrainedTokenizerBase, location: str, revision: str | None) -> None:
    """Keeps the files on a tokenizer that was just read from `location`, which may be gone before it is saved."""
    if not Path(location).is_dir() and getattr(tokenizer.backend_tokenizer.model, "byte_fallback", False):
        _fetch("tokenizer.model", location, revision)  # Transformers does not fetch Gemma's
    tokenizer.vocabulary_files = _read(_finder(location, revision))


def save_vocabulary(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    _write(getattr(tokenizer, "vocabulary_files", {}), folder)


def restore_vocabulary(folder: Path, base: str, revision: str | None) -> None:
    """Gives a saved model that lacks the files those of its base, if that is on this machine and has its vocabulary."""
    run = RunFolder(expanded(base))
    find = _finder(str(run.model if run.exists() else run.path), revision)
    if any((folder / name).exists() for name in VOCABULARY_FILES) or not (files := _read(find)):
        return
    if (original := find("tokenizer.json")) and _tokens(original) == _tokens(folder / "tokenizer.json"):
        _write(files, folder)


def _fetch(name: str, repository: str, revision: str | None) -> None:
    """Downloads a file if it can. A run does not need it, so one that starts from the cache goes on without the Hub."""
    if try_to_load_from_cache(repository, name, revision=revision) is not None:  # it is there, or known not to exist
        return
    try:
        hf_hub_download(repository, name, revision=revision)
    except RemoteEntryNotFoundError:
        return
    except OSError:
        warn(f"The Hub did not send {name} of {repository}, so the model is saved without it. llama.cpp needs it.")


def _finder(location: str, revision: str | None) -> Callable[[str], Path | None]:
    """Returns a function that looks for a file in a folder or, for a Hub id, in the Hub's cache."""

    def find(name: str) -> Path | None:
        if Path(location).is_dir():
            return path if (path := Path(location, name)).is_file() else None
        with suppress(ValueError):  # a folder that is gone is no Hub id
            if isinstance(cached := try_to_load_from_cache(location, name, revision=revision), str):
                return Path(cached)
        return None

    return find


def _read(find: Callable[[str], Path | None]) -> dict[str, bytes]:
    return {name: path.read_bytes() for name in VOCABULARY_FILES if (path := find(name))}


def _write(files: dict[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _tokens(file: Path) -> dict[str, int]:
    return Tokenizer.from_file(str(file)).get_vocab(with_added_tokens=False)
