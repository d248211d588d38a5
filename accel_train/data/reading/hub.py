"""The files of a data set on the Hub.

`datasets` says which files make up a split. It does not read them, as its CSV and JSON loaders alter text.
"""

from contextlib import suppress
from pathlib import Path

from accel_train.console import say, track
from accel_train.errors import UserError
from accel_train.files import fingerprint, read_json, write_json
from accel_train.urls import HUB_DATA


def download(entry: str, default_split: str) -> list[str]:
    """Local copies of the split's files: the Hub's current ones or, out of its reach, those fetched last."""
    import datasets
    from datasets.utils.file_utils import cached_path

    [(repository, revision, config, split)] = HUB_DATA.findall(entry)
    split = split or default_split
    memo = Path(datasets.config.HF_DATASETS_CACHE, "accel-train", fingerprint([repository, revision, config, split]))
    try:
        splits = datasets.load_dataset_builder(repository, config or None, revision=revision or None).config.data_files
        if not splits:  # Offline, `datasets` offers its own converted copy, which lists no files.
            raise ConnectionError("the Hub is out of reach")
    except ConnectionError:
        if not memo.exists():
            raise
        say(f"The Hub is out of reach, so {entry} is read as it was last downloaded.")
        return read_json(memo)
    if split not in splits:
        choices = ", ".join(map(str, splits))
        raise UserError(f"{entry} has no split named {split}. End it in :{config}:SPLIT, with one of {choices}.")
    paths = [cached_path(url) for url in track(splits[split], f"Downloading {repository}", len(splits[split]))]
    with suppress(OSError):  # a cache that is shared read-only still serves
        memo.parent.mkdir(parents=True, exist_ok=True)
        write_json(memo, paths)
    return paths
