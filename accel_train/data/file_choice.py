"""Chooses the files that a budget in tokens needs, so that the rest of a large corpus is never read."""

import posixpath
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple, Self

from accel_train.config.settings import Settings
from accel_train.data.reading.sources import Source
from accel_train.data.reading.stores import File
from accel_train.data.records import Schema
from accel_train.files import fingerprint
from accel_train.urls import bare

CHARACTERS_A_TOKEN = 7
"""The choice precedes the tokenizer, which may be trained on it. English has 4 to 5, so this leaves a margin."""
SMALL_CORPUS = 10**9
"""A run that can be extended takes all of so few bytes, since a longer budget would choose others."""


class Budget(NamedTuple):
    """This is what a run asks of its training sources."""

    tokens: float
    shares: list[float] | None
    """In a mixture, each source gives at most this share of the tokens."""
    seed: int | None
    """Without one, the first files are chosen."""
    can_grow: bool = False

    @classmethod
    def of(cls, settings: Settings, schema: Schema) -> Self | None:
        """Returns None where all the files are needed, or the text does not tell how many tokens it will give."""
        data = settings.data
        weights = [settings.in_stage(stage).data.weights for stage in settings.active_stages.values()]
        if not (settings.train.tokens and is_running_text(schema)) or data.all_files or data.max_records:
            return None
        if any(weights) and not all(weights):  # those without go by the sources' whole sizes
            return None
        shares = [max(own[source] / sum(own) for own in weights) for source in range(len(weights[0]))]
        tokens = settings.train.tokens / (1 if data.validation else 1 - data.validation_fraction)
        return cls(tokens, shares or None, settings.seed if data.shuffle else None, settings.schedule.name == "wsd")


def is_running_text(schema: Schema) -> bool:
    return [column.kind for column in schema] == ["text"]


def choose_files(sources: Sequence[Source], budget: Budget, characters: Callable[[Source], int]) -> list[Source]:
    """Returns the sources with only the files that are needed. One file of each is read, to see what its bytes hold."""
    if budget.can_grow and sum(total_bytes(each.files) for each in sources) < SMALL_CORPUS:
        return list(sources)
    can_choose = [len(each.files) > 1 and not each.holds_ids and all(map(_has_size, each.files)) for each in sources]
    if not (any if budget.shares else all)(can_choose):  # sources that are concatenated have to keep their proportions
        return list(sources)
    orders = {each: _order(sources[each], budget.seed) for each in range(len(sources)) if can_choose[each]}
    tokens = {each: _estimated_tokens(sources[each], order, characters) for each, order in orders.items()}
    if budget.shares:
        parts = {each: budget.shares[each] * budget.tokens / max(1, tokens[each]) for each in orders}
    else:
        least = max(total_bytes(order[:1]) / max(1, total_bytes(order)) for order in orders.values())
        parts = dict.fromkeys(orders, max(least, budget.tokens / max(1, sum(tokens.values()))))
    return [
        _part(source, orders[each], parts[each]) if each in orders else source for each, source in enumerate(sources)
    ]


def _order(source: Source, seed: int | None) -> list[File]:
    """A file's turn follows from the seed and its name within the source, so a copy elsewhere has the same order."""
    if seed is None:
        return list(source.files)
    names = {file: file.path if file.is_local else bare(file.path) for file in source.files}
    root = posixpath.commonpath(list(names.values()))
    return sorted(source.files, key=lambda file: fingerprint([seed, posixpath.relpath(names[file], root or ".")]))


def _estimated_tokens(source: Source, order: list[File], characters: Callable[[Source], int]) -> float:
    for count, file in enumerate(order, 1):
        if found := characters(replace(source, files=(file,))):
            return found / CHARACTERS_A_TOKEN * total_bytes(order) / total_bytes(order[:count])
    return 0


def _part(source: Source, order: list[File], share: float) -> Source:
    wanted, totals = int(share * total_bytes(order)), accumulate(file.size or 0 for file in order)
    count = next((count for count, total in enumerate(totals, 1) if total >= max(1, wanted)), len(order))
    chosen = set(order[:count])
    return replace(source, files=tuple(file for file in source.files if file in chosen))


def _has_size(file: File) -> bool:
    return file.size is not None


def total_bytes(files: Sequence[File]) -> int:
    return sum(file.size or 0 for file in files)
