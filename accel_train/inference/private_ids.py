"""Takes the ids of private Hub repositories out of a model that is to be public."""

import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import HfApi, constants, metadata_save

from accel_train.config.keys import dotted
from accel_train.config.privacy import MODEL_KEYS, WITHHELD, is_public_name
from accel_train.console import say
from accel_train.data.reading.sources import short_names
from accel_train.data.reading.stores import retried
from accel_train.files import write_text
from accel_train.models.vocabulary import VOCABULARY_FILES
from accel_train.runs.integrity import CARD_FILE, DIGESTS_FILE, files_in
from accel_train.training.model_card import card_metadata

_CARD_FIELDS = {"base_model": "model", "datasets": "dataset"}
_IN_REPOSITORY = re.compile(r"hf://(?:(dataset|space)s/)?([^/:@]+/[^/:@]+)")
_NOT_PROSE = (".safetensors", "tokenizer.json", DIGESTS_FILE, *VOCABULARY_FILES)


class _Repository(NamedTuple):
    id: str
    kind: str


def withhold_private_ids(folder: Path, settings: Mapping[str, Any]) -> None:
    """Replaces, in every text file, each id in `settings` or in the card that the Hub does not call public."""
    metadata = card_metadata(folder)
    named = list(_repositories(settings, metadata))
    with ThreadPoolExecutor() as threads:  # so that an outage is waited out once
        private = {each.id for each, public in zip(named, threads.map(_is_public, named), strict=True) if not public}
    if not private:
        return
    say(f"The Hub does not say that these are public, so their names are withheld: {', '.join(sorted(private))}")
    if metadata:  # the Hub refuses a card whose `base_model` is no id
        metadata_save(folder / CARD_FILE, _without(metadata, private))
    ids, sources = _mentions(private), _source_names(settings, private)
    for name, path in files_in(folder).items():
        if not name.endswith(_NOT_PROSE) and (text := _text(path)):
            withheld = ids.sub(f"{WITHHELD}private", text)
            for number, source in enumerate(sources, 1):
                withheld = re.sub(rf"\b(eval|test)/{re.escape(source)}/", rf"\1/private-{number}/", withheld)
            if withheld != text:
                write_text(path, withheld)


def _repositories(settings: Mapping[str, Any], metadata: Mapping[str, Any]) -> set[_Repository]:
    """Returns the Hub repositories that are named. A name with no owner is one of the Hub's own, or a module's."""
    values = dotted(settings)
    named = [(values.get(key), "model") for key in MODEL_KEYS]
    named += [found for split in _splits(settings) for found in map(_holder, split) if found]
    named += [(name, "space") for name in _listed(settings.get("eval", {}).get("metrics"))]
    named += [(name, kind) for field, kind in _CARD_FIELDS.items() for name in _listed(metadata.get(field))]
    return {_Repository(name, kind) for name, kind in named if name and "/" in name and is_public_name(name)}


def _holder(source: str) -> _Repository | None:
    """Returns the repository that a source is, or whose files it names."""
    match = _IN_REPOSITORY.match(source)
    return _Repository(match[2], match[1] or "model") if match else None


def _is_public(repository: _Repository) -> bool:
    if constants.HF_HUB_OFFLINE:
        return False
    try:
        return retried(lambda: HfApi().repo_info(repository.id, repo_type=repository.kind, timeout=10)).private is False
    except Exception:  # whatever keeps the Hub from saying so
        return False


def _without(metadata: Mapping[str, Any], private: set[str]) -> dict[str, Any]:
    kept = dict(metadata)
    for field in _CARD_FIELDS:
        if private.intersection(names := _listed(kept.get(field))):
            kept[field] = [name for name in names if name not in private]
    return {field: value for field, value in kept.items() if value != []}


def _mentions(ids: set[str]) -> re.Pattern[str]:
    """Returns a pattern for the ids, also as Markdown escapes them or with an `hf://` revision, config and split."""
    names = "|".join(re.escape(each).replace("_", r"\\?_") for each in sorted(ids))
    whole = rf"(?:{names})(?!\w|[.-]\w)"
    return re.compile(rf"""hf://datasets/{whole}[^\s,"'`]*|(?<![\w.-]){whole}""", re.IGNORECASE)


def _source_names(settings: Mapping[str, Any], private: set[str]) -> list[str]:
    """Returns the names that a mixture's metrics give its private data sets."""
    return [
        name
        for split in _splits(settings)
        for entry, name in zip(split, short_names(split), strict=True)
        if (holder := _holder(entry)) and holder.id in private
    ]


def _splits(settings: Mapping[str, Any]) -> list[list[str]]:
    return [_listed(settings.get("data", {}).get(split)) for split in ("train", "validation", "test")]


def _listed(value: Any) -> list[str]:
    return [str(each) for each in value] if isinstance(value, list) else [str(value)] if value else []


def _text(path: Path) -> str | None:
    try:
        return path.read_text("utf-8")
    except UnicodeDecodeError:
        return None
