"""What a task knows of a model without torch is its kind, its roles, its end tokens and the form of its examples."""

import re
from enum import Enum
from typing import Any

import numpy as np

from accel_train.data.batch import Batch

NO_LABEL = -100


class ModelKind(Enum):
    """A kind names a Transformers auto class, and has the words for it in messages."""

    MASKED = ("AutoModelForMaskedLM", "an encoder, such as google-bert/bert-base-uncased")
    """This is a masked language model, such as BERT."""
    CAUSAL = ("AutoModelForCausalLM", "a decoder, such as openai-community/gpt2")
    """This is a decoder, such as GPT-2 or Llama."""
    SEQ2SEQ = ("AutoModelForSeq2SeqLM", "an encoder-decoder, such as google/flan-t5-base")
    """This is an encoder-decoder, such as T5."""
    CLASSIFIER = ("AutoModelForSequenceClassification", "an encoder or a decoder, such as FacebookAI/roberta-base")
    """This gives `config.num_labels` logits for each sequence."""
    TAGGER = ("AutoModelForTokenClassification", "an encoder, such as google-bert/bert-base-cased")
    """This gives `config.num_labels` logits for each token."""
    EMBEDDER = ("AutoModel", "an encoder or a decoder, such as sentence-transformers/all-MiniLM-L6-v2")
    """This is a model with no head, whose network gives only `hidden`."""

    def __init__(self, auto_class: str, description: str) -> None:
        self.auto_class, self.description = auto_class, description

    @property
    def has_labels(self) -> bool:
        """Tells whether the classes that it predicts are the config's labels, rather than tokens."""
        return self in (ModelKind.CLASSIFIER, ModelKind.TAGGER)


class Role(Enum):
    """A role is what a parameter does in its model. Optimizers may treat each one differently."""

    MATRIX = "matrix"
    """It multiplies hidden states, or is a stack of such matrices, as the experts of a layer are."""
    EMBEDDING = "embedding"
    """Its rows are looked up. An output layer that is tied to the embeddings has this role too."""
    HEAD = "head"
    """It is the matrix that gives the logits."""
    VECTOR = "vector"
    """It is a bias, a norm's gain, or anything else."""


def end_ids(config: object) -> list[int]:
    return as_list(getattr(config, "eos_token_id", None))


def dropout_fields(config: Any) -> set[str]:
    """Returns the config's fields that turn on some dropout in the model's body."""
    return {
        key
        for key, rate in config.to_dict().items()
        if re.match("(?!summary|class).*drop", key) and isinstance(rate, float) and rate
    }


def as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())


def stock_example(batch: Batch, kind: ModelKind, first_position: int) -> dict[str, Any]:
    """Returns the one example that `batch` holds, unpadded and in lists, as the stock model takes it."""
    tokens = batch.tokens
    example = {"input_ids": (batch.source or tokens).values}
    if kind is ModelKind.CLASSIFIER:
        example["labels"] = batch.targets[0]
    elif kind is not ModelKind.EMBEDDER:
        shape = (len(tokens.values) + 1, *batch.targets.shape[1:])
        labels = np.full(shape, NO_LABEL, np.result_type(batch.targets, np.int64))
        labels[batch.rows + (kind is ModelKind.CAUSAL)] = batch.targets  # the stock model shifts them back
        example["labels"] = labels[:-1]
    if batch.positions is not None or len(tokens.lengths) > 1:
        example["position_ids"] = batch.position_ids + first_position
    if batch.token_types is not None:
        example["token_type_ids"] = batch.token_types
    return {key: value.tolist() for key, value in example.items()}
