"""Defines the task of summarization with a decoder, and its options."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from accel_train.config.settings import PositiveCount, TaskOptions
from accel_train.data.batch import Batch
from accel_train.data.corpus import Corpus
from accel_train.data.examples import WholeRecords
from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged
from accel_train.data.records import Column, Record
from accel_train.data.tokens.cache import TokenCache
from accel_train.generation.prompt import Prompt
from accel_train.metrics.scorers import Scorer, load_metric
from accel_train.models.kinds import ModelKind
from accel_train.registry import TASKS
from accel_train.tasks.base import Task

if TYPE_CHECKING:
    from accel_train.generation.predictor import Predictor

START, DELIMITER, END, ARTICLE, SUMMARY = TOKENS = ("_start_", "_delimiter_", "_classify_", "_article_", "_summary_")

_USAGE = """\
Positions restart at the summary, which Transformers' `generate` cannot do. This searches greedily:

```python
import torch

@torch.no_grad()
def summarize(article, max_new_tokens={target_length}):
    left = [{start}, *tokenizer.encode(article, add_special_tokens=False)][:{length}]
    right = [{delimiter}]
    for _ in range(max_new_tokens):
        inputs = dict(
            input_ids=left + right,
            attention_mask=[1] * len(left + right),
            position_ids=[*range(len(left)), *range(len(right))],{sides}
        )
        logits = model(**{{key: torch.tensor([row]) for key, row in inputs.items()}}).logits[0, -1]
        logits[{banned}] = -torch.inf
        if logits.argmax() == {end}:
            break
        right.append(int(logits.argmax()))
    return tokenizer.decode(right[1:], skip_special_tokens=True).strip()
```

The stock model may refuse more than {positions} tokens in all, whatever their positions. `accel-train generate` has no
such limit."""


class SummarizationOptions(TaskOptions):
    """Holds the options of `task.name=summarization`."""

    source_embeddings: bool = True
    """Adds a learned vector to each token, for article or summary. A model without token types, such as Llama, needs
    `false`."""
    loss_on: Literal["summary", "all"] = "summary"
    """Trains on the summary alone, or on the article too. Validation always scores the summary."""
    loss_average: Literal["token", "example"] = "token"
    """Averages the loss over tokens, or over each example's mean."""
    rouge_max_words: PositiveCount | None = 110
    """Outputs and references are cut to this many words before ROUGE."""


@TASKS.register("summarization")
class Summarization(Task[SummarizationOptions, WholeRecords]):
    """Trains a decoder to read an article and go on with its summary, after Hoang et al. 2019."""

    Options = SummarizationOptions
    kind = ModelKind.CAUSAL
    schema = (Column("source", ("text", "article", "document")), Column("target", ("summary", "highlights")))
    sample = "summaries.jsonl"
    reference = "target"
    validation_options = {"loss_on": "summary", "loss_average": "token"}  # noqa: RUF012

    def customise(self, corpus: Corpus | None) -> None:
        self.refuse_unread_text(corpus)
        self.tokenizer.add_tokens(list(TOKENS), special_tokens=True)
        self.set_special_tokens({"bos_token": START, "eos_token": END})

    def markers(self) -> list[int]:
        return list(map(self._id, TOKENS if self.options.source_embeddings else (START, DELIMITER, END)))

    def positions(self) -> dict[str, int]:
        return {"data.max_length": self.data.max_length, "data.max_target_length": self.data.max_target_length + 1}

    def model_arguments(self) -> dict[str, str]:
        sides = {"token_type_ids": "Add task.source_embeddings=false."} if self.options.source_embeddings else {}
        return {"position_ids": "Choose another model.name.", **sides}

    def encode(self, records: Sequence[Record]) -> dict[str, Ragged]:
        return {name: self._column(records, name) for name in ("source", "target")}

    def examples(self, cache: TokenCache) -> WholeRecords:
        sides = {
            "source": self.side("max_length", ["source"], 1),
            "target": self.side("max_target_length", ["target"], 1),
        }
        return self.whole_records(cache, sides, joining=1)

    def collate(self, examples: WholeRecords, indices: Ints, key: int) -> Batch:
        summaries = Ragged.joined(examples.rows(indices, "target"), [self._id(END)])
        tokens, positions, in_summary = self._laid_out(examples.rows(indices, "source"), summaries)
        predicted = np.flatnonzero((positions.values > 0) & (in_summary | (self.options.loss_on == "all")))
        weights = None
        if self.options.loss_average == "example":
            example = tokens.row[predicted]
            weights = (1 / np.bincount(example)[example]).astype(np.float32)
        return Batch(
            tokens, predicted - 1, tokens.values[predicted], weights, positions.values, self._sides(in_summary)
        )

    def scorers(self) -> list[Scorer]:
        return [load_metric("rouge", max_words=self.options.rouge_max_words)]

    def judged_by(self, metrics: Collection[str]) -> Sequence[str]:
        return [name for name in ("loss", "rougeL") if name in metrics]

    def trivial_outputs(self, inputs: Sequence[Record]) -> dict[str, list[str]]:
        return self.copies(inputs, "source")

    def predict(self, predictor: Predictor, inputs: Sequence[Record]) -> list[str]:
        articles = predictor.cut(predictor.once(self._column, inputs, "source"), self.data.max_length - 1)
        tokens, positions, in_summary = self._laid_out(articles, Ragged.repeated([], len(inputs)))
        sides = self._sides(in_summary)
        types = [None] * len(inputs) if sides is None else tokens.like(sides).tolist()
        prompts = list(map(Prompt, tokens.tolist(), positions.tolist(), types))
        outputs = predictor.generate(prompts, [self._id(END)], [self._id(each) for each in TOKENS if each != END])
        return [self.encoder.text(ids).strip() for ids in outputs]

    def usage(self) -> str:
        sides = f"\n            token_type_ids=[{self._id(ARTICLE)}] * len(left) + [{self._id(SUMMARY)}] * len(right),"
        return _USAGE.format(
            start=self._id(START),
            delimiter=self._id(DELIMITER),
            end=self._id(END),
            banned=[self._id(each) for each in TOKENS if each != END],
            length=self.data.max_length,
            target_length=self.data.max_target_length,
            sides=sides if self.options.source_embeddings else "",
            positions=self.config.max_position_embeddings,
        )

    def _column(self, records: Sequence[Record], name: str) -> Ragged:
        own = map(self._id, (START, DELIMITER, END))
        return self.encoder.column(records, name, markers={*own, *self.encoder.frame().markers})

    def _laid_out(self, articles: Ragged, summaries: Ragged) -> tuple[Ragged, Ragged, np.ndarray]:
        """Returns the tokens, their positions, and whether each is on the summary's side."""
        left, right = Ragged.joined([self._id(START)], articles), Ragged.joined([self._id(DELIMITER)], summaries)
        positions = Ragged.joined(left.like(left.column), right.like(right.column))
        return Ragged.joined(left, right), positions, Ragged.joined(left.like(0), right.like(1)).values == 1

    def _sides(self, in_summary: np.ndarray) -> Ints | None:
        return np.where(in_summary, self._id(SUMMARY), self._id(ARTICLE)) if self.options.source_embeddings else None

    def _id(self, token: str) -> int:
        return self.tokenizer.convert_tokens_to_ids(token)
