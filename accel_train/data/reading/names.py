"""Makes short names for sources, as in `eval/<name>/loss`."""

import glob
import re
from collections.abc import Sequence

from accel_train.data.reading.stores import COMPRESSION_SUFFIX
from accel_train.urls import bare

_EXTENSIONS = re.compile(rf"(?<=.)(\.[a-z]\w{{0,6}})?({COMPRESSION_SUFFIX})?$", re.IGNORECASE)


def short_names(entries: Sequence[str]) -> list[str]:
    """Names each source for `eval/<name>/loss`: by its stem, with as many folders as it takes to be distinct."""
    paths = [_path(entry) for entry in entries]
    names = []
    for path in paths:
        others = [other for other in paths if other != path]
        depths = (depth for depth in range(1, len(path)) if all(other[-depth:] != path[-depth:] for other in others))
        names.append("-".join(path[-next(depths, len(path)) :]))
    return [f"{name}-{number}" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]


def _path(entry: str) -> list[str]:
    parts = bare(entry).split("/")
    if ":" not in parts[-1]:  # what follows a dot in a Hub config is no extension
        parts[-1] = _EXTENSIONS.sub("", parts[-1], count=1)
    # A dot would make a metric's name a path in W&B.
    words = (re.sub(r"[^\w-]+", "-", re.sub(r"\[.*?\]", "", part) if glob.has_magic(part) else part) for part in parts)
    return [word for each in words if (word := each.strip("-_"))] or ["data"]
