"""The kinds of model that tasks train."""

from enum import Enum


class ModelKind(Enum):
    """Each is a Transformers auto class, and the words for it in messages."""

    MASKED = ("AutoModelForMaskedLM", "an encoder, such as google-bert/bert-base-uncased")
    CAUSAL = ("AutoModelForCausalLM", "a decoder, such as openai-community/gpt2")
    SEQ2SEQ = ("AutoModelForSeq2SeqLM", "an encoder-decoder, such as google/flan-t5-base")
    CLASSIFIER = ("AutoModelForSequenceClassification", "an encoder or a decoder, such as FacebookAI/roberta-base")
    TAGGER = ("AutoModelForTokenClassification", "an encoder, such as google-bert/bert-base-cased")

    def __init__(self, auto_class: str, description: str) -> None:
        self.auto_class, self.description = auto_class, description

    @property
    def has_labels(self) -> bool:
        """Whether the classes that it predicts are the config's labels, rather than tokens."""
        return self in (ModelKind.CLASSIFIER, ModelKind.TAGGER)
