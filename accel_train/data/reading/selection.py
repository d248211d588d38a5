"""Tells which of the names in a folder are data."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from typing import get_args

from accel_train.data.cache_folder import Kind
from accel_train.data.reading.stores import Info, uncompressed


class SkipReason(StrEnum):
    """These are the reasons for leaving a file or a folder out, as the user is told them."""

    LEFTOVER = "left behind by a program"
    BACKUP = "a backup"
    COMPRESSED = "a compressed copy"
    CARD = "about the data"
    SCRIPT = "a script, a setting, a log, a page or a picture"
    OUTPUT = "a run, a model or a cache"
    SPLIT = "of another split"
    LANGUAGE = "in another language"
    SCORED = "also scored"
    NOT_IDS = "not token ids"


_BY_NAME = {
    SkipReason.LEFTOVER: r"""(?ix)
        _(success|temporary|metadata|common_metadata|spark_metadata|delta_log|logs|(started|committed)_\w+)
        | __macosx | __pycache__ | node_modules | lost\+found | thumbs\.db | desktop\.ini | icon\r | nohup\.out
        | ~\$.* | .*_\$folder\$ | .*:zone\.identifier | (md5|sha\d+|check)sums?(\.txt)?
        | .*\.(crc|md5|sha\d+|lock|lck|swp|pyc|te?mp|gstmp|aria2|_copying_|incomplete|inprogress)
        | .*\.(part|partial|filepart|(cr|op)?download)""",
    SkipReason.BACKUP: r"(?i).*~|\#.*\#|backups?|.*\.(bak|backup|bkp|orig|old|rej|save)([._-]?\d[\d._-]*)?",
    SkipReason.CARD: r"""(?x)
        ( (?i:readme([._-]\w{2,5})?|licen[cs]es?|data(set)?[_-]?(card|sheet))
        | (README|LICEN[CS]E|COPYING)[._-][\w.-]+
        | COPYING|COPYRIGHT|NOTICE|CITATION|CHANGELOG|CHANGES|AUTHORS|CONTRIBUTING|CODE_OF_CONDUCT|SOURCE|MANIFEST
        ) (?i:\.(md|txt|rst|cff|bib|html|pdf))?
        | dataset[_-](infos?|metadata)\.json | (croissant|metadata)\.json | (requirements|vocab|merges)\.txt""",
    SkipReason.OUTPUT: r"(offline-)?run-\d{8}_\d{6}-\w+|events\.out\.tfevents\..*",
}
_SCRIPT = re.compile(
    r"(?i)makefile|dockerfile|.*\.(py|ipynb|sh|bash|bat|ps1|r|sql|ya?ml|toml|cfg|ini|dvc|log|html?|png|jpe?g|gif|svg)"
)
_COPY = re.compile(r"(?i)([ ._-]+(copy( \(?\d+\)?)?|bak|backup|old|orig))(?=\.|$)|^copy of ")
_AGAIN = re.compile(r" ?\(\d+\)(?=\.|$)|\.\d+$")
"""Browsers and wget add this to a second download. Parts are numbered so too, but have sizes of their own."""
_OF_A_RUN = {"run.json", "config.yaml", "metrics.jsonl", "samples.jsonl", "checkpoints", "tensorboard", "wandb"}
_CACHE_ENTRY = re.compile(r"[0-9a-f]{32}|v\d+-python[\w.]+")

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "devtest", "eval", "evaluation", "holdout", "heldout"], "test"),
}
_RUN_TOGETHER = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS)}) ?(?:data|set|dataset)(?![a-z])")
_FILLERS = {"set", "data", "dataset", "split", "part", "shard", "v"}
_SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?")


def reason_by_name(name: str) -> SkipReason | None:
    return next((reason for reason, pattern in _BY_NAME.items() if re.fullmatch(pattern, uncompressed(name))), None)


def reason_by_siblings(name: str, siblings: Mapping[str, Info]) -> SkipReason | None:
    """Returns a reason for leaving a name out that only the other names in its folder show."""
    if f"{name}.aria2" in siblings:  # aria2 downloads under the final name
        return SkipReason.LEFTOVER
    if (original := _COPY.sub("", name, count=1)) != name and original in siblings:
        return SkipReason.BACKUP
    if (original := _AGAIN.sub("", name, count=1)) != name and siblings.keys() >= {name, original}:
        return SkipReason.BACKUP if siblings[original].get("size") == siblings[name].get("size") else None
    return SkipReason.OUTPUT if name in _OF_A_RUN and _is_run(siblings) else None


def is_output(folder: str, names: Collection[str]) -> bool:
    """Tells whether the folder that holds `names` is a run, a model, an entry of the cache or a Python environment."""
    parent, name = posixpath.split(folder.rstrip("/"))
    is_cached = _CACHE_ENTRY.fullmatch(name) and posixpath.basename(parent) in (*get_args(Kind), "sample")
    is_model = any(each.endswith(".safetensors") for each in names) and any("config.json" in each for each in names)
    return bool(is_cached) or is_model or _is_run(names) or "pyvenv.cfg" in names or "latest-run" in names


def is_script(name: str) -> bool:
    return bool(_SCRIPT.fullmatch(uncompressed(name)))


def of_other_splits(paths: Sequence[str], split: str) -> list[bool]:
    """Tells, for each of a source's files, whether its path shows that it belongs to another split."""
    found = splits_of(paths)
    if split == "train":
        return [each not in (None, split) for each in found]
    if "train" in found:
        return [each != split for each in found]
    return [split in found and each not in (None, split) for each in found]


def splits_of(paths: Sequence[str]) -> list[str | None]:
    """Returns the split that each path names, as `dev/a.txt` does. `a.test.txt` needs `a.train.txt` or `a.txt` near."""
    names = {name: _words(name) for path in paths for name in path.split("/")}
    plain = {frozenset(words) for words in names.values() if words}
    trained = {frozenset(words).difference(_SPLITS) for words in names.values() if "train" in map(_SPLITS.get, words)}

    def split_of(name: str) -> str | None:
        keywords = {_SPLITS[word] for word in names[name] if word in _SPLITS}
        if not keywords:
            return None
        rest = frozenset(names[name]).difference(_SPLITS)
        is_meant = not rest or rest in plain or _SHARD.search(name) or any(each <= rest for each in trained)
        return min(keywords, key=["train", "validation", "test"].index) if is_meant else None

    splits = {name: split_of(name) for name in names}
    return [next(filter(None, map(splits.get, reversed(path.split("/")))), None) for path in paths]


def _is_run(names: Collection[str]) -> bool:
    return "run.json" in names and any(name in names for name in ("config.yaml", "metrics.jsonl", "checkpoints"))


def _words(name: str) -> list[str]:
    """Returns a name's words, without its numbers and its extension. A space parts no words, as it shows a title."""
    stem = _RUN_TOGETHER.sub(r"\1", _SHARD.sub("", uncompressed(name.lower())))
    stem = re.sub(r"(?<=.)(\.[a-z]{2}(-[a-z]{2})?)*(\.\w+)$", lambda end: end[0] if end[3][1:] in _SPLITS else "", stem)
    return [word for word in re.split(r"[\d._=-]+", stem) if word and word not in _FILLERS]
