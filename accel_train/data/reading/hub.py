"""Downloads the files of a data set on the Hub.

`datasets` says which files make up a split. It does not read them, as its CSV and JSON loaders alter text.
"""

from contextlib import suppress
from functools import partial
from json import JSONDecodeError
from pathlib import Path

from accel_train.console import say, track
from accel_train.data.reading.stores import is_transient, retried
from accel_train.errors import UserError
from accel_train.files import fingerprint, read_json, write_json
from accel_train.urls import HUB_DATA

TIMEOUT_SECONDS = 10

Sizes = dict[str, int | None]
"""This maps the local copies of a split's files, in order, to their sizes if those are known."""


def download(entry: str, default_split: str) -> list[str]:
    """Returns local copies of the split's files: the Hub's current ones or, during an outage, those fetched last."""
    import datasets

    [(repository, revision, config, split)] = HUB_DATA.findall(entry)
    split = split or default_split
    memo = Path(datasets.config.HF_DATASETS_CACHE, "accel-train", fingerprint([repository, revision, config, split]))
    last = _last_download(memo)
    can_serve = bool(last) and all(_is_whole(path, last) for path in last)
    fetch = partial(_fetch, repository, revision, config, split, last)
    try:
        sizes = fetch() if can_serve or datasets.config.HF_HUB_OFFLINE else retried(fetch)
    except Exception as error:
        if not (can_serve and (is_transient(error) or isinstance(error, JSONDecodeError))):  # a proxy's page, say
            raise
        say(f"The Hub is out of reach, so {entry} is read as it was last downloaded.")
        return list(last)
    with suppress(OSError):  # a cache that is shared read-only still serves
        memo.parent.mkdir(parents=True, exist_ok=True)
        write_json(memo, sizes)
    return list(sizes)


def _fetch(repository: str, revision: str, config: str, split: str, last: Sizes) -> Sizes:
    from datasets.utils.file_utils import cached_path

    splits = _splits(repository, revision, config)
    if split not in splits:
        choices = ", ".join(str(each) for each in splits if each != "train")
        remedy = f"End it in :{config}:SPLIT, with one of {choices}" if choices else "It has only training data"
        raise UserError(f"hf://datasets/{repository} has no split named {split}. {remedy}.")
    sizes: Sizes = {}
    for url in track(splits[split], f"Downloading {repository}", len(splits[split])):
        if not _is_whole(path := cached_path(url), last):
            path = cached_path(url, force_download=True)
        sizes[path] = Path(path).stat().st_size
    return sizes


def _splits(repository: str, revision: str, config: str) -> dict[str, list[str]]:
    """Returns the URLs of each split's files. `datasets` hides why the Hub failed it, so the Hub is asked too."""
    import datasets
    from huggingface_hub import HfApi

    if datasets.config.HF_HUB_OFFLINE:
        raise ConnectionError("the Hub is out of reach, as HF_HUB_OFFLINE is set")
    api = HfApi(datasets.config.HF_ENDPOINT)
    commit = api.dataset_info(repository, revision=revision or None, timeout=TIMEOUT_SECONDS).sha
    try:  # without the scheme, `datasets` prefers a local folder of that name
        builder = datasets.load_dataset_builder(f"hf://datasets/{repository}", config or None, revision=commit)
    except FileNotFoundError as error:  # which is also what it makes of a download or a listing that failed
        if cause := _buried_cause(error):
            raise cause from None
        next(iter(api.list_repo_tree(repository, repo_type="dataset", revision=commit)), None)
        raise
    if not builder.config.data_files:  # After any failure, it offers its own converted copy, which lists no files.
        raise ConnectionError("the Hub is out of reach")
    return builder.config.data_files


def _buried_cause(error: BaseException | None) -> BaseException | None:
    while error and not error.__cause__:
        error = error.__context__
    return error and error.__cause__


def _last_download(memo: Path) -> Sizes:
    try:
        noted = read_json(memo)
    except (OSError, ValueError):
        return {}
    sizes = noted if isinstance(noted, dict) else dict.fromkeys(noted)
    # Release 0.1 noted no sizes, and might note the files of a local folder that had the data set's name.
    return sizes if all("/snapshots/" in path for path in sizes) else {}


def _is_whole(path: str, last: Sizes) -> bool:
    return Path(path).is_file() and last.get(path) in (None, Path(path).stat().st_size)
