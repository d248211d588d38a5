"""Defines the task of turning a text into a vector, and its options."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field, PositiveFloat

from accel_train.config.settings import INCIDENTAL, WHOLE_RUN, PositiveCount, Settings, TaskOptions
from accel_train.data.batch import Batch
from accel_train.data.corpus import Corpus
from accel_train.data.examples import GroupedRecords
from accel_train.data.hashing import Ints, hashed
from accel_train.data.ragged import Ragged
from accel_train.data.records import BadRecord, Record, Schema
from accel_train.data.text_pairs import TEXT_PAIRS, find_doubt, texts_of
from accel_train.data.tokens.cache import TokenCache
from accel_train.errors import UserError, suggest
from accel_train.metrics.priors import tf_idf
from accel_train.metrics.ranking import correlations, retrieval_scores
from accel_train.models.kinds import ModelKind
from accel_train.models.sentence_transformers import CONFIG_FIELD, Pooler, Pooling
from accel_train.registry import TASKS
from accel_train.tasks.base import Counts, Task
from accel_train.tasks.outputs import Output

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from accel_train.generation.predictor import Predictor
    from accel_train.models.networks.base import Inputs, Network

_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


class EmbeddingOptions(TaskOptions):
    """Holds the options of `task.name=embedding`."""

    pooling: Annotated[Pooling | None, WHOLE_RUN] = None
    """Chooses the pooling. The default is a sentence-transformers model's own, or else `mean` for an encoder and `last`
    for a decoder."""
    scale: PositiveFloat | None = None
    """Multiplies the cosines in the loss, as 1 / temperature. The default is 20, or 3 for scored pairs."""
    widths: list[PositiveCount] = Field(default=[])
    """Lists Matryoshka widths. A vector that is cut to one of these widths is trained to work on its own."""
    prompts: Annotated[dict[str, str], WHOLE_RUN] = Field(default={})
    """Sets prefixes for the texts. Anchors get `query`, positives and negatives get `document`, and scored pairs get
    none."""
    prompt: Annotated[str | None, INCIDENTAL] = None
    """Names the prefix, such as `query`, that `generate` and `serve` put before a single text."""


@dataclass(frozen=True)
class _Compared(Output):
    """Its text is the cosine of a record's anchor and positive."""

    vectors: np.ndarray = field(default_factory=lambda: np.empty(0), compare=False)
    """It has one of unit length for each of the record's texts."""


@TASKS.register("embedding")
class Embedding(Task[EmbeddingOptions, GroupedRecords]):
    """Trains a model to give texts that belong together close vectors, against all the other texts of the step."""

    Options = EmbeddingOptions
    kind = ModelKind.EMBEDDER
    schema = TEXT_PAIRS
    sample = "passages.jsonl"
    reference = "positive"

    def __init__(self, settings: Settings, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
        super().__init__(settings, tokenizer, config)
        self._model, self._frame = settings.model, self.encoder.frame()

    def customise(self, corpus: Corpus | None) -> None:
        from accel_train.models.configs import is_bidirectional, model_source

        self.refuse_unread_text(corpus)
        if corpus and (doubt := corpus.remembered("doubt of scores", lambda: find_doubt(corpus, self.data))):
            raise UserError(doubt)
        if self.tokenizer.pad_token is None:  # sentence-transformers pads its batches
            self.set_special_tokens({"pad_token": self.tokenizer.eos_token or "<pad>"})
        options, source, length = self.options, model_source(self._model), self.data.max_length
        if hasattr(self.config, CONFIG_FIELD):  # a trained model, with an option that was typed anew
            pooler = self._pooler.model_copy(update={"pooling": options.pooling or self._pooler.pooling})
        else:
            own = Pooler.read(source, options.pooling, length) if source and self._model.pretrained else None
            usual: Pooling = "mean" if is_bidirectional(self.config) else "last"
            pooler = own or Pooler(pooling=options.pooling or usual, max_length=length)
        setattr(self.config, CONFIG_FIELD, pooler.model_dump() | {"prompts": pooler.prompts | options.prompts})
        if (widest := max(options.widths, default=0)) > self.config.hidden_size:
            raise UserError(
                f"task.widths has {widest}, and the model's vectors have {self.config.hidden_size}. Remove it."
            )

    def describe(self, corpus: Corpus) -> dict[str, str]:
        prompts = "".join(f"; {name} prompt {text!r}" for name, text in self._pooler.prompts.items() if text)
        is_scored = corpus.remembered("is scored", lambda: "score" in next(corpus.records("train")).values)
        loss = "CoSENT: a higher score is to get a higher cosine" if is_scored else "InfoNCE against the whole step"
        return {
            "vectors": f"{self.config.hidden_size:,} wide, by {self._pooler.pooling} pooling{prompts}",
            "loss": loss,
        }

    def encoding_options(self) -> object:
        return self._pooler.model_dump(exclude={"max_length", "normalize"})

    def encode(self, records: Sequence[Record]) -> dict[str, Ragged]:
        """Has a row for each text. Its `key` is a hash of its tokens without the prompt, by which copies are known."""
        ids, bare, unpooled = self._encode_texts(records)
        sums = np.concatenate([np.zeros(1, np.uint64), hashed(0, bare.values, bare.column).cumsum()])
        keys = (sums[bare.starts + bare.lengths] - sums[bare.starts]).view(np.int64)
        parts = Ragged.of([[0] * len(texts_of(each.values)) for each in records])
        scores = np.array([float(str(each.values.get("score", "nan"))) for each in records])[parts.row]
        single = {"key": keys, "score": scores, "unpooled": unpooled}
        columns = {name: Ragged(values, np.ones(len(keys), np.int64)) for name, values in single.items()}
        return {GroupedRecords.PARTS: parts, "text": ids, **columns}

    def examples(self, cache: TokenCache) -> GroupedRecords:
        sides = {"text": self.side("max_length", ["text"], self._frame.size)}
        return GroupedRecords(cache, sides, skip=self.data.on_too_long == "skip")

    def collate(self, examples: GroupedRecords, indices: Ints, key: int) -> Batch:
        cache, rows = examples.cache, examples.sequences(indices)
        keys, scores, unpooled = (cache[name].rows(rows.values, 1).values for name in ("key", "score", "unpooled"))
        batch = self._batch(cache["text"].rows(rows.values, self.data.max_length - self._frame.size), unpooled)
        extras = {"place": rows.column, "key": keys, "score": scores.astype(np.float32)}
        return replace(batch, extras=extras, divisor=len(indices))

    def sequence_names(self, batch: Batch) -> Sequence[str]:
        count = len(batch.tokens.lengths) - 2
        return ["anchor", "positive", *(["negative"] if count == 1 else (f"negative_{n + 1}" for n in range(count)))]

    def first_pass(self, network: Network, inputs: Inputs) -> Mapping[str, Tensor]:
        return {"vector": _pooled(network, inputs), **inputs.extras}

    def step_loss(self, features: Mapping[str, Tensor]) -> tuple[Tensor, Counts]:
        from accel_train.kernels.contrastive import Texts, cosent, info_nce

        texts, scale = Texts(**features), self.options.scale
        widths = sorted({*self.options.widths, texts.vector.shape[1]})
        # At 20, CoSENT sees only a step's worst pair, which is often a wrong score.
        scales = {info_nce: scale or 20, cosent: scale or 3}
        losses = [loss(texts.narrowed(width), own) for width in widths for loss, own in scales.items()]
        return sum(losses[1:], losses[0]) / len(widths), {}

    def input_schema(self) -> Schema:
        return (replace(self.schema[0], read=None),)

    def question(self, record: Record) -> tuple[Record, str]:
        """It keeps all the texts, since each has to be embedded for the metrics."""
        return record, str(record.values.get("score", 1))

    def predict(self, predictor: Predictor, inputs: Sequence[Record]) -> list[Output]:
        whole, _, unpooled = self._encode_texts(inputs)
        ids = predictor.cut(whole, self.data.max_length - self._frame.size)
        pooled = _pooled(predictor.network, predictor.load(self._batch(ids, unpooled))).cpu().numpy()
        units = pooled / np.linalg.norm(pooled, axis=1, keepdims=True).clip(1e-12)
        ends = np.cumsum([len(texts_of(record.values)) for record in inputs])
        return [
            _Compared(f"{own[0] @ own[1]:.6g}", vectors=own)
            if len(own) > 1
            else Output(vector=(units if self._pooler.normalize else pooled)[end - 1].tolist())
            for own, end in zip(np.split(units, ends[:-1]), ends, strict=True)
        ]

    def score_outputs(self, outputs: Sequence[Output], records: Sequence[Record]) -> dict[str, float]:
        """Scored pairs give correlations. Each other anchor has to find its positives among all their texts."""
        cosines, scores, queries, documents = list[float](), list[float](), {}, dict[str, np.ndarray]()
        positives = defaultdict[str, set[str]](set)
        for output, record in zip(outputs, records, strict=True):
            assert isinstance(output, _Compared)
            anchor, *others = texts_of(record.values)
            if "score" in record.values:
                cosines.append(output.vectors[0] @ output.vectors[1])
                scores.append(float(str(record.values["score"])))
            else:
                queries[anchor] = output.vectors[0]
                documents |= dict(zip(others, output.vectors[1:], strict=True))
                positives[anchor].add(others[0])
        metrics = correlations(cosines, scores) if scores else {}
        if queries:
            numbers = {text: at for at, text in enumerate(documents)}
            relevant = [{numbers[text] for text in positives[anchor]} for anchor in queries]
            metrics |= retrieval_scores(np.array([*queries.values()]), np.array([*documents.values()]), relevant)
        return metrics

    def judged_by(self, metrics: Collection[str]) -> Sequence[str]:
        return [name for name in ("spearman", "ndcg_at_10") if name in metrics] or super().judged_by(metrics)

    def trivial_outputs(self, inputs: Sequence[Record]) -> dict[str, list[Output]]:
        ends = np.cumsum([len(texts_of(record.values)) for record in inputs])
        vectors = np.split(tf_idf(self._encode_texts(inputs)[1]), ends[:-1])
        return {"word overlap": [_Compared(f"{own[0] @ own[1]:.6g}", vectors=own) for own in vectors]}

    def usage(self) -> str:
        return (
            "It opens in sentence-transformers, which also pools its hidden states.\n\n```python\n"
            "from sentence_transformers import SentenceTransformer\n\n"
            'vectors = SentenceTransformer(folder).encode(["A text."])\n```'
        )

    def _encode_texts(self, records: Sequence[Record]) -> tuple[Ragged, Ragged, Ints]:
        """Returns each text's ids with its prompt and without, and how many first tokens its pooling leaves out."""
        bare = [Record({"": self.encoder.text(text)}, each.place) for each in records for text in texts_of(each.values)]
        prompts = [self._prompt(each, at) for each in records for at in range(len(texts_of(each.values)))]

        def encoded(prefixes: Sequence[str]) -> Ragged:
            texts = (f"{prefix}{each.values['']}" for prefix, each in zip(prefixes, bare, strict=True))
            spelled = map(str.lower if self._pooler.lower_case else str, texts)
            return self.encoder.column(
                [each._replace(values={"": text}) for each, text in zip(bare, spelled, strict=True)], ""
            )

        ids, opening = encoded(prompts), len(self._frame.gaps[0])
        if not (self._frame.size or ids.lengths.all()):
            raise BadRecord("a text has no token that this model reads", "Remove it", bare[ids.lengths.argmin()].place)
        sizes = {each: opening + len(self.encoder.ids(each)) for each in set(prompts) - {""}}
        unpooled = np.array([0 if self._pooler.include_prompt else sizes.get(each, 0) for each in prompts])
        return ids, encoded([""] * len(bare)) if sizes else ids, unpooled

    def _prompt(self, record: Record, place: int) -> str:
        """The two texts of a scored pair are of one kind, so they get the same."""
        prompts, name = self._pooler.prompts, self._pooler.default_prompt_name
        if "positive" not in record.values and (name := self.options.prompt or name) and name not in prompts:
            raise UserError(f"task.prompt={name}: this model has no such prompt. {suggest(name, prompts)}")
        if "positive" in record.values and "score" not in record.values:
            name = next((each for each in (_DOCUMENT_PROMPTS if place else ["query"]) if prompts.get(each)), name)
        return prompts.get(name or "", "")

    def _batch(self, ids: Ragged, unpooled: Ints) -> Batch:
        """Its rows are the tokens that are pooled. The loss reads no targets, so the rows stand in for them."""
        tokens = self._frame.around(ids)
        first = tokens.lengths - 1 if self._pooler.pooling == "last" else np.minimum(unpooled, tokens.lengths - 1)
        rows = tokens.starts if self._pooler.pooling == "cls" else np.flatnonzero(tokens.column >= first[tokens.row])
        return Batch(tokens, rows, rows)

    @cached_property
    def _pooler(self) -> Pooler:
        return Pooler(**getattr(self.config, CONFIG_FIELD))


def _pooled(network: Network, inputs: Inputs) -> Tensor:
    return inputs.sum_by_sequence(network.hidden(inputs)) / inputs.sum_by_sequence(inputs.weights)[:, None]
