"""What each recipe is measured on: its full-size model with random weights, and text of its usual lengths."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Lengths(NamedTuple):
    """A log-normal distribution, in tokens."""

    median: int
    sigma: float


@dataclass(frozen=True)
class Workload:
    model_type: str | None = None
    """Its Transformers defaults are the model. None takes the recipe's own, whose config is downloaded."""
    batch_size: int = 8
    lengths: Mapping[str, Lengths] = field(default_factory=dict)
    """For each column of text. With none, the data is the built-in sample."""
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
