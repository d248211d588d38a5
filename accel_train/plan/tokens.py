"""Gives a task its tokens: from its own `encode`, in whichever process makes a shard, or from token files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from accel_train.config.settings import Settings
from accel_train.data.cache_folder import cached_folder, code_key, hold, note_parts
from accel_train.data.corpus import Corpus, Split
from accel_train.data.examples import Blocks
from accel_train.data.ragged import Ragged
from accel_train.data.records import Record
from accel_train.data.tokens.building import Encoding
from accel_train.data.tokens.cache import TokenCache
from accel_train.data.tokens.encoding import restore_scores
from accel_train.data.tokens.token_files import TokenFileColumn, TokenFiles, needs_records
from accel_train.errors import UserError
from accel_train.tasks.base import Task


def encoding_of(task: Task, settings: Settings, split: Split) -> Encoding:
    key = [task.encoder.key, task.options.name, task.encoding_options(), code_key(type(task))]
    purpose, skip = f"{split}, for {task.options.name}", task.data.on_bad_record == "skip"
    return Encoding(_PortableEncode(task, settings), task.encoder.vocab_size, key, purpose, skip)


def token_file_cache(task: Task, corpus: Corpus, split: Split, source: int | None) -> TokenCache | None:
    """Returns the ids of one source or, with None, of all. It is None if they hold records."""
    numbers = range(len(corpus.names(split))) if source is None else [source]
    found = list(zip(corpus.names(split, source), (corpus.token_files(split, each) for each in numbers), strict=True))
    with_ids = [name for name, each in found if each is not None]
    if not with_ids:
        return None
    if with_records := [name for name, each in found if each is None]:
        raise UserError(
            f"{with_ids[0]} holds token ids and {with_records[0]} holds records, so they cannot be concatenated. "
            "Add data.weights, with a share for each source, to mix them."
        )
    files = TokenFiles(tuple(span for _, each in found if each for span in each.spans))
    tokenizer = task.tokenizer
    closer = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    column = TokenFileColumn(files, task.encoder.vocab_size, tokenizer.bos_token_id, closer)
    cache = TokenCache(Path(files.spans[0][0].array.path if files else ""), {"text": column}, files)
    columns = task.encode([Record({"text": [0]}, with_ids[0])])
    if columns.keys() != {"text"} or not isinstance(task.examples(cache), Blocks):
        raise needs_records(with_ids[0])
    corpus.remembered(["ids checked", corpus.key(split, source), task.encoder.vocab_size], column.check)
    sources = corpus.sources("train" if corpus.is_held_out(split) else split)
    sides = (side for each in numbers for side in sources[each].sides)
    if downloads := [side.fetch().parent for side in sides if side.fetch]:  # they are opened anew for each read
        key, note = [each.name for each in downloads], partial(note_parts, parts=downloads, needed=True)
        hold(cached_folder(corpus.cache, "tokens", key, ", ".join(with_ids), note), cache)
    return cache


@dataclass(frozen=True)
class _PortableEncode:
    """Calls a task's `encode`. Another process makes the task anew, since it may hold what cannot be pickled."""

    task: Task
    settings: Settings

    def __call__(self, records: Sequence[Record]) -> Mapping[str, Ragged]:
        return self.task.encode(records)

    def __reduce__(self) -> tuple[Any, ...]:
        task = self.task
        groups = dict(self.settings) | {"task": task.options}  # the class of the whole is made at run time
        return _rebuilt, (type(task), groups, task.tokenizer, task.tokenizer.backend_tokenizer.to_str(), task.config)


def _rebuilt(cls: type[Task], groups: dict[str, Any], tokenizer: Any, definition: str, config: Any) -> _PortableEncode:
    restore_scores(tokenizer.backend_tokenizer, json.loads(definition))
    settings = Settings.model_construct(**groups)
    return _PortableEncode(cls(settings, tokenizer, config), settings)
