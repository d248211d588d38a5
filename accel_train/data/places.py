"""Says where a cached record is now. The cache goes by content, so it may remember another copy of the file."""

from collections import Counter
from collections.abc import Callable
from pathlib import PurePath

from accel_train.data.corpus import Corpus
from accel_train.data.data_files import Split


def current_places(corpus: Corpus, split: Split) -> Callable[[str], str]:
    """Returns what turns a `file:line` into that line of the split's only file, or of its only one of that name."""
    sources = corpus.sources("train" if corpus.is_held_out(split) else split)
    files = [file.name for source in sources for file in source.files]
    counts = Counter(PurePath(file).name for file in files)
    by_name = {name: file for file in files if counts[name := PurePath(file).name] == 1}

    def place(cached: str) -> str:
        file, _, line = cached.rpartition(":")
        current = files[0] if len(files) == 1 else by_name.get(PurePath(file).name, file)
        return f"{current}:{line}" if line.isdecimal() else cached

    return place
