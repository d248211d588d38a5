"""This says what a task is. The loop and the commands know nothing more of any task."""

from __future__ import annotations

import shlex
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, cast

import numpy as np

from accel_train.config.settings import Settings, TaskOptions
from accel_train.console import counted
from accel_train.data.batch import Batch
from accel_train.data.corpus import Corpus
from accel_train.data.examples import Examples, LengthLimit, WholeRecords
from accel_train.data.hashing import Ints
from accel_train.data.labels import MOST_CLASSES, in_order_of, refuse_unfit
from accel_train.data.ragged import Ragged
from accel_train.data.reading.unread import UnreadText, find_unread_text
from accel_train.data.records import BadRecord, Column, Record, Schema
from accel_train.data.tokens.cache import TokenCache
from accel_train.data.tokens.encoding import Encoder
from accel_train.errors import UserError
from accel_train.metrics.priors import Prior
from accel_train.metrics.scorers import Scorer, has_known_sign
from accel_train.models.kinds import ModelKind
from accel_train.tasks.outputs import Output

if TYPE_CHECKING:  # settings are checked against the tasks, and that must not wait for torch
    from torch import Tensor
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from accel_train.generation.predictor import Predictor
    from accel_train.models.networks.base import Inputs, Network

Counts = Mapping[str, Any]
"""These tensors or arrays add up over batches and ranks."""

TEXT = Column("text", ("content", "body", "document"))
"""This column holds running text, to pretrain on."""

REFERENCE = "reference"
"""Under this name, a batch's extras hold its examples' `reference_values`."""

_QUESTION_TOKENS = 16
_TOTALS = ("loss", "weight")
_PRIORS = {ModelKind.CLASSIFIER: "the commonest class", ModelKind.TAGGER: "the commonest tag"}
_SET_BY_LABELS = tuple(f"model.config.{name}" for name in ("num_labels", "id2label", "label2id", "problem_type"))

OptionsT = TypeVar("OptionsT", bound=TaskOptions)
ExamplesT = TypeVar("ExamplesT", bound=Examples)
MethodT = TypeVar("MethodT")
_STANDARD_LOSSES: set[object] = set()


def standard_loss(method: MethodT) -> MethodT:
    """Marks a `loss` that is the stock model's own. It reaches every parameter, and a teacher may join it."""
    _STANDARD_LOSSES.add(method)
    return method


class Task(ABC, Generic[OptionsT, ExamplesT]):
    """A task is a dataset builder, a collator and a loss. Each stage of a run has its own instance."""

    Options: ClassVar[type[TaskOptions]] = TaskOptions
    """This subclass of `TaskOptions` declares the task's settings."""
    kind: ClassVar[ModelKind]
    """A task must give the `ModelKind` that it trains."""
    schema: ClassVar[Schema]
    """A task must give a tuple of the `Column`s that it reads."""
    sample: ClassVar[str | Path] = ""
    """A demo trains on this file. A plugin gives an absolute path."""
    reference: ClassVar[str | None] = None
    """Outputs are compared with this column, and the other columns are the input. A task gives this or `question`."""
    validation_options: ClassVar[Mapping[str, Any]] = {}
    """These `task.*` values hold whenever the model is scored, so that scores compare across stages and runs."""
    training_options: ClassVar[tuple[str, ...]] = ()
    """These `task.*` options act only in training, so a user who gives one to a trained model is told."""
    chance: ClassVar[Mapping[str, float]] = {}
    """This maps metrics to the scores that random guessing would get, which a model has to beat."""

    def __init__(self, settings: Settings, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
        self.options: OptionsT = settings.task  # type: ignore[assignment]
        """These are the values of the `task.*` settings."""
        self.data = settings.data
        """These are the `data.*` settings, such as `self.data.max_length`."""
        self.tokenizer = tokenizer
        """This is the model's Transformers tokenizer."""
        self.config = config
        """This is the model's Transformers config, which is saved with the model."""
        self.encoder = Encoder(tokenizer, parse_special_tokens=settings.tokenizer.parse_special_tokens is True)
        """This `Encoder` turns text into token ids."""

    @classmethod
    def reads(cls, key: str) -> bool:
        """Tells whether the setting has any effect on this task."""
        generates = cls.kind in (ModelKind.CAUSAL, ModelKind.SEQ2SEQ)
        if key.endswith("_field") and key.startswith("data."):
            return key in [f"data.{name}_field" for name in ("group", *(column.name for column in cls.schema))]
        if key.startswith(_SET_BY_LABELS):
            return not cls.kind.has_labels
        if key.startswith("distill."):
            return cls.kind is not ModelKind.EMBEDDER and not has_own_loss(cls)
        if key == "data.stratify":
            return cls.kind is ModelKind.CLASSIFIER
        if key == "data.max_target_length":
            return generates and cls.reference is not None
        return generates if key.startswith("generation.") else key != "eval.metrics" or cls.reference is not None

    def customise(self, corpus: Corpus | None) -> None:
        """Runs once, before a new model is built, to add to `tokenizer` and `config` what the task needs.

        There is no corpus when a model from elsewhere is only being tried.
        """

    def describe(self, corpus: Corpus) -> dict[str, str]:
        """Returns the task's own lines of the plan, as a dict from heading to text."""
        has_classes = self.kind.has_labels and self.config.num_labels > 1
        return {"classes": ", ".join(self.config.id2label.values())} if has_classes else {}

    def markers(self) -> list[int]:
        """Returns the ids of the special tokens that the task writes, so that any untrained ones get trained."""
        return sorted(self.encoder.frame().markers)

    def positions(self) -> dict[str, int]:
        """Says how many of the model's positions each length setting takes."""
        return {"data.max_length": self.data.max_length}

    def model_arguments(self) -> dict[str, str]:
        """Says what the model's `forward` must take besides its ids, each with the remedy if it does not."""
        return {}

    def encoding_options(self) -> Any:
        """Returns, in JSON's types, all that `encode` depends on besides the records and the tokenizer.

        This keys the cache, together with the task's source file. In a notebook, change it whenever `encode` changes.
        """
        return self.config.label2id if self.kind.has_labels else None

    @abstractmethod
    def encode(self, records: Sequence[Record]) -> dict[str, Ragged]:
        """Returns the cache's columns: a dict of `Ragged`s with a row of integers or floats for each record.

        It may raise `BadRecord`. It may run in another process, so a row must not depend on other records.
        """

    def examples(self, cache: TokenCache) -> ExamplesT:
        """Returns a `WholeRecords` or `Blocks`.

        By default, an example is a record's first column, cut to `data.max_length`.
        """
        name = self.schema[0].name
        side = self.side("max_length", [name], self.encoder.frame().size)
        return cast(ExamplesT, self.whole_records(cache, {name: side}))

    @abstractmethod
    def collate(self, examples: ExamplesT, indices: Ints, key: int) -> Batch:
        """Returns a `Batch` of the examples at `indices`, which is a NumPy array.

        Anything random must follow from the integer `key` and the example's index alone.
        """

    def sequence_names(self, batch: Batch) -> Sequence[str]:
        """Names the sequences of a batch of one example, if `preview` is to show them apart."""
        return ()

    @standard_loss
    def loss(self, network: Network, inputs: Inputs) -> tuple[Tensor, Counts]:
        """Returns the loss summed over a micro-batch, and a dict of counts for `metrics`.

        The default is the cross-entropy.
        """
        loss, guesses = network.cross_entropy(inputs)
        return loss, {} if guesses is None else self.count(guesses, inputs)

    def sequence_losses(self, network: Network, inputs: Inputs) -> Tensor:
        """Returns [sequences]: each one's part of a standard `loss`, with no gradient."""
        return inputs.sum_by_sequence(network.scores(inputs)[0] * inputs.weights)

    def first_pass(self, network: Network, inputs: Inputs) -> Mapping[str, Tensor]:
        """Returns a micro-batch's features for `step_loss`, as a dict of tensors. The two methods replace `loss`."""
        raise NotImplementedError

    def step_loss(self, features: Mapping[str, Tensor]) -> tuple[Tensor, Counts]:
        """Returns a summed loss and counts, from the whole step's features joined along their first axis."""
        raise NotImplementedError

    def needs_reference(self) -> bool:
        """Returns true if the loss needs `reference_values`, which it then gets as `inputs.extras["reference"]`."""
        return False

    def reference_values(self, network: Network, inputs: Inputs) -> Tensor:
        """Returns a tensor with a row for each example. It is run once, on the model that the run begins with."""
        raise NotImplementedError

    def count(self, guesses: Tensor, inputs: Inputs) -> Counts:
        """Returns the counts for the default `loss`, given the likeliest class at each label."""
        return {"correct": ((guesses == inputs.targets) * inputs.weights).sum()}

    def metrics(self, counts: Counts) -> dict[str, float]:
        """Returns a dict of metrics from the totals of the counts, which include "loss" and the divisor, "weight".

        By default, each count that is one number is divided by the divisor, and "correct" is named `accuracy`.
        """
        means = {name: float(total / counts["weight"]) for name, total in counts.items() if np.ndim(total) == 0}
        metrics = {"accuracy" if name == "correct" else name: means[name] for name in means if name not in _TOTALS}
        is_language_model = self.kind in (ModelKind.MASKED, ModelKind.CAUSAL, ModelKind.SEQ2SEQ)
        if is_language_model and "correct" in counts and not overrides(self, "step_loss"):
            return {"perplexity": float(np.exp(min(means["loss"], 700))), **metrics}
        return metrics

    def score_outputs(self, outputs: Sequence[Output], records: Sequence[Record]) -> Mapping[str, float]:
        """Returns a dict of metrics that do not add up over batches, such as a correlation.

        It gets each scored record, whole, and its `Output`.
        """
        return {}

    def scorers(self) -> list[Scorer]:
        """Returns the metrics of `predict`'s outputs."""
        return []

    def judged_by(self, metrics: Collection[str]) -> Sequence[str]:
        """Names the metrics in which a model has to beat a baseline, out of those that both have.

        By default that is the loss, or else the first whose name says which way is better.
        """
        return ["loss"] if "loss" in metrics else list(filter(has_known_sign, metrics))[:1]

    def threshold_setting(self, label: str, threshold: float) -> str | None:
        """Returns the setting that gives this one of two classes above that probability, if the task has one."""
        return None

    def without_threshold(self) -> Self:
        """Returns the task as it is when no threshold is set."""
        return self

    def trivial_outputs(self, inputs: Sequence[Record]) -> Mapping[str, Sequence[str | Output]]:
        """Returns baselines that need no model: a dict from each one's name to its output for every input.

        They are scored by `score_outputs` and `eval.metrics`, so the task needs one of those.
        """
        return {}

    def prior(self, targets: np.ndarray) -> Prior:
        """Returns the answer that does best under a standard `loss` on these targets, without reading any input."""
        size = self.config.num_labels if self.kind.has_labels else max(self.config.vocab_size, self.encoder.vocab_size)
        return Prior.of_frequencies(_PRIORS.get(self.kind, "word frequencies"), targets, size)

    def question(self, record: Record) -> tuple[Record, str]:
        """Returns a `Record` to give to `predict`, and the right output as a text.

        By default, it takes the `reference` column out of the record.
        """
        if self.reference is None:
            raise UserError(f"The task {self.options.name} needs a `reference` or a `question`, to make its outputs.")
        given = {name: value for name, value in record.values.items() if name != self.reference}
        return record._replace(values=given), self.encoder.text(record.values[self.reference])

    def questions(self, record: Record) -> Sequence[tuple[Record, str]]:
        """Returns a list of results like that of `question`, for a record that asks several, as a chat's turns do."""
        return [self.question(record)]

    def question_with_gap(self, record: Record, gap: str) -> tuple[Record, str]:
        """Takes one token out of the opening of a record's text: a whole word, if any token is one."""
        pieces = self.encoder.opening(record.values["text"], max(1, min(_QUESTION_TOKENS, self.data.max_length - 3)))
        words = [
            at for at, (one, two) in enumerate(pairwise(pieces)) if one[:1] == two[:1] == " " and one[1:].isalpha()
        ]
        at = words[len(words) // 2] if words else len(pieces) // 2
        asked = "".join([*pieces[:at], " " if words else "", gap, *pieces[at + 1 :]])
        return record._replace(values={"text": asked}), "".join(pieces)

    def copies(self, inputs: Sequence[Record], column: str) -> dict[str, list[str]]:
        """Returns a result for `trivial_outputs` that repeats a column, cut to `data.max_target_length`."""
        values, most = [each.values[column] for each in inputs], self.data.max_target_length
        return {"copying the source": ["".join(self.encoder.opening(each, most)).strip() for each in values]}

    def input_schema(self) -> Schema:
        """Returns the columns that `predict` reads."""
        return tuple(column for column in self.schema if column.name != self.reference)

    def prompt(self, text: str, place: str) -> Record:
        """Returns an input for `predict` from a typed or served prompt. By default, the text fills the first column."""
        return Record({self.schema[0].name: text}, place)

    def conversation(
        self, messages: Sequence[Mapping[str, Any]], place: str, tools: Sequence[Mapping[str, Any]] = ()
    ) -> Record:
        """Returns an input for `predict` made from a chat's messages and tools, which are in OpenAI's form."""
        raise UserError(f"{place}: a model for the task {self.options.name} holds no chats. Give it a prompt instead.")

    @abstractmethod
    def predict(self, predictor: Predictor, inputs: Sequence[Record]) -> Sequence[str | Output]:
        """Returns a text or an `Output` for each input `Record`."""

    def usage(self) -> str:
        """Returns a text for the model card, on how to prompt the model without this package."""
        return ""

    def token_id(self, role: str) -> int:
        """Returns the id of the special token with a role such as "eos", and refuses a tokenizer that lacks it."""
        token = getattr(self.tokenizer, f"{role}_token_id")
        if token is None:
            raise UserError(
                f"The tokenizer has no {role}_token, which the task {self.options.name} needs. "
                f"Give a model.name or tokenizer.name of {self.kind.description}."
            )
        return token

    def set_special_tokens(self, tokens: Mapping[str, str]) -> None:
        """Gives tokens their roles, such as `eos_token`, in the tokenizer and the config. New ones are added."""
        self.tokenizer.add_special_tokens(dict(tokens))
        for role in tokens.keys() & {"bos_token", "eos_token", "pad_token"}:
            setattr(self.config, f"{role}_id", getattr(self.tokenizer, f"{role}_id"))

    def set_labels(self, labels: Iterable[object]) -> None:
        """Gives the model a class for each distinct label, in sorted order. It refuses fractions and missing labels."""
        names = [str(each) for each in sorted(set(labels), key=lambda label: (isinstance(label, str), label))]
        refuse_unfit(names, are_tags=self.kind is ModelKind.TAGGER)
        self.set_classes(names)

    def set_classes(self, names: Sequence[str]) -> None:
        """Gives the model these classes in this order, except that a class which the head knows keeps its row."""
        if not 2 <= len(names) <= MOST_CLASSES:
            raise UserError(
                f"data.train has {counted(len(names), 'distinct label')}, and a classifier takes 2 to "
                f"{MOST_CLASSES:,}. Check the data, and that data.{self.reference}_field names the column of labels."
            )
        self.config.id2label = dict(
            enumerate(in_order_of([name for _, name in sorted(self.config.id2label.items())], names))
        )
        self.config.label2id = {name: number for number, name in self.config.id2label.items()}

    def label_id(self, label: object, place: str) -> int:
        """Returns a label's class number, or raises `BadRecord` if the label is unknown."""
        known = self.config.label2id
        if str(label) not in known:
            reason = f"the label {str(label)!r} never occurs in training, which has {', '.join(list(known)[:20])}"
            raise BadRecord(reason, "Correct it, or train on some records that have it", place)
        return known[str(label)]

    def refuse_unread_text(self, corpus: Corpus | None, *, any_prose: bool = True) -> None:
        """Stops at a column of text that the task would pass over, unless the settings name the input's column."""
        inputs = (column for column in self.schema if column is self.schema[0] or column.instead_of)
        if corpus is None or any(getattr(self.data, f"{column.name}_field", None) for column in inputs):
            return
        find = partial(find_unread_text, corpus.sources("train"), self.schema, self.data, any_prose=any_prose)
        if found := corpus.remembered(["unread text", any_prose], find):
            unread = UnreadText(*found)
            raise UserError(
                f"{unread.file}: the column {unread.column!r} holds text that the model would not see. "
                f"{self._to_read_both(unread)} To read {unread.read!r} alone, add "
                f"{shlex.quote(f'data.{unread.role}_field={unread.read}')}."
            )

    def _to_read_both(self, unread: UnreadText) -> str:
        if not any(column.name == "text_pair" for column in self.schema):
            return "If it belongs to the input, join the two in one column."
        first, second = (unread.column, unread.read) if unread.comes_first else (unread.read, unread.column)
        return f"To read both, add {shlex.join([f'data.text_field={first}', f'data.text_pair_field={second}'])}."

    def framed_batch(self, texts: Ragged, targets: Ints) -> Batch:
        """Returns a `Batch` of the `Ragged` texts in their frame. `targets` has a value for each token, or -1."""
        frame, labelled = self.encoder.frame(), np.flatnonzero(targets >= 0)
        rows = labelled + len(frame.gaps[0]) + frame.size * texts.row[labelled]
        return Batch(frame.around(texts), rows, targets[labelled])

    def whole_records(self, cache: TokenCache, sides: Mapping[str, LengthLimit], joining: int = 0) -> WholeRecords:
        """Returns a `WholeRecords` that obeys `data.on_too_long`. `sides` maps names to results of `side`."""
        return WholeRecords(cache, sides, skip=self.data.on_too_long == "skip", joining=joining)

    def side(self, key: str, columns: Sequence[str], framing: int) -> LengthLimit:
        """Returns the length limit of columns that share the setting `data.<key>` with `framing` special tokens."""
        self.require_length(key, framing + len(columns))
        return LengthLimit(tuple(columns), f"data.{key}", getattr(self.data, key), framing)

    def require_length(self, key: str, least: int) -> None:
        if (value := getattr(self.data, key)) < least:
            raise UserError(f"data.{key}={value} leaves no room beside the special tokens. Give at least {least}.")


def overrides(task: Task | type[Task], *methods: str) -> bool:
    """Tells whether the task has its own version of any of these methods."""
    cls = task if isinstance(task, type) else type(task)
    return any(getattr(cls, name) is not getattr(Task, name) for name in methods)


def has_standard_labels(task: Task) -> bool:
    """Tells whether it batches classes or scores as for a standard loss, though it may have replaced that loss."""
    parents = (each for each in type(task).__mro__ if issubclass(each, Task) and each.collate is type(task).collate)
    return task.kind.has_labels and not overrides(task, "step_loss") and not all(map(has_own_loss, parents))


def has_own_loss(task: Task | type[Task]) -> bool:
    cls = task if isinstance(task, type) else type(task)
    return cls.loss not in _STANDARD_LOSSES or overrides(cls, "step_loss")
