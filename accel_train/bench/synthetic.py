"""A made-up language with a token for each word, so that records have exactly the lengths that are asked for."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from accel_train.bench.workloads import Lengths
from accel_train.data.cache_folder import stored
from accel_train.data.schema import Schema
from accel_train.models.kinds import ModelKind

_SPECIAL = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "unk", "cls", "sep", "mask")}
_TEMPLATES = {ModelKind.SEQ2SEQ: "$A <eos>", ModelKind.CLASSIFIER: "<cls> $A <sep>"}


def synthetic_data(
    cache: Path, schema: Schema, lengths: Mapping[str, Lengths], kind: ModelKind, size: int, records: int
) -> Path:
    """A folder with `records.jsonl`, and a tokenizer of `size` entries."""

    def write(folder: Path) -> None:
        _tokenizer(kind, size).save_pretrained(folder)
        random = np.random.default_rng(0)
        columns = {
            column.name: _texts(lengths[column.name], size - len(_SPECIAL), records, random)
            if column.kind == "text"
            else random.integers(2, size=records).tolist()
            for column in schema
            if column.required
        }
        rows = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
        (folder / "records.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    return stored(cache, "synthetic", [lengths, kind.name, size, records], "accel-train bench", write)


def _tokenizer(kind: ModelKind, size: int) -> PreTrainedTokenizerFast:
    words = [*_SPECIAL.values(), *map(str, range(size - len(_SPECIAL)))]
    vocabulary = {word: number for number, word in enumerate(words)}
    backend = Tokenizer(models.WordLevel(vocabulary, _SPECIAL["unk_token"]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        _TEMPLATES.get(kind, "$A"), special_tokens=[(token, vocabulary[token]) for token in _SPECIAL.values()]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, **_SPECIAL)


def _texts(lengths: Lengths, words: int, records: int, random: np.random.Generator) -> list[str]:
    """A word's frequency falls with its rank, as in real text."""
    counts = np.maximum(1, random.lognormal(np.log(lengths.median), lengths.sigma, records).round()).astype(int)
    return [" ".join(map(str, (words ** random.random(count)).astype(int).tolist())) for count in counts]
