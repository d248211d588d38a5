"""A recipe is measured on its full-size model with random weights, and on synthetic text of its usual lengths.

That text has a token for each word, so that records have exactly the lengths that are asked for.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from accel_train.data.cache_folder import cached_folder
from accel_train.data.records import Schema
from accel_train.models.kinds import ModelKind

_SPECIAL = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "unk", "cls", "sep", "mask")}
_TEMPLATES = {ModelKind.SEQ2SEQ: "$A <eos>", ModelKind.CLASSIFIER: "<cls> $A <sep>"}


class Lengths(NamedTuple):
    """Describes a log-normal distribution of lengths, in tokens."""

    median: int
    sigma: float


@dataclass(frozen=True)
class Workload:
    """Describes the model and the data on which a recipe is measured."""

    model_type: str | None = None
    """The model has this type's defaults in Transformers. None takes the recipe's own, whose config is downloaded."""
    batch_size: int = 8
    lengths: Mapping[str, Lengths] = field(default_factory=dict)
    """Each column of text has an entry. With none, the data is the built-in sample."""
    words: tuple[str, ...] = ()


# The lengths were fitted to Wikipedia paragraphs, news tweets, abstracts with their one-line summaries, and
# sentences with questions about them, each under its model's own tokenizer.
_PROSE = {"text": Lengths(100, 0.7)}
_BERT = Workload("bert", 16, _PROSE, ("data.max_length=128",))
_PAIRS = Workload("t5", 32, {"source": Lengths(45, 0.5), "target": Lengths(16, 0.33)})

WORKLOADS = {
    "bert_mlm": _BERT,
    "gpt2_tweets": Workload("gpt2", 32, {"text": Lengths(24, 0.13)}),
    "gpt_summarization": Workload(
        "openai-gpt",
        8,
        {"source": Lengths(208, 0.32), "target": Lengths(25, 0.42)},
        ("data.max_length=400",),  # the stock model takes 512 tokens in all
    ),
    "t5_denoising": _PAIRS,
    "causal_lm": Workload("gpt2", 8, _PROSE, ("data.max_length=1024",)),
    "mlm_continue": _BERT,
    "seq2seq": _PAIRS,
    "t5_span_corruption": Workload("t5", 8, _PROSE),
    "text_classification": Workload("bert", 32, {"text": Lengths(22, 0.5)}),
}
DEFAULT_RECIPES = ("bert_mlm", "gpt2_tweets", "gpt_summarization", "t5_denoising")


def synthetic_data(
    cache: Path, schema: Schema, lengths: Mapping[str, Lengths], kind: ModelKind, size: int, records: int
) -> Path:
    """Returns a folder that holds `records.jsonl`, and a tokenizer of `size` entries."""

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

    return cached_folder(cache, "synthetic", [lengths, kind.name, size, records], "accel-train bench", write)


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
    """Draws texts in which a word's frequency falls with its rank, as in real text."""
    counts = np.maximum(1, random.lognormal(np.log(lengths.median), lengths.sigma, records).round()).astype(int)
    return [" ".join(map(str, (words ** random.random(count)).astype(int).tolist())) for count in counts]
