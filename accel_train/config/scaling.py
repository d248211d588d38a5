"""From `model.depth` and `model.aspect_ratio` follow a model's shape, and how long and how fast it is trained.

The budget, and the batch from a billion tokens on, are nanochat's rules. docs/performance.md has the rest's evidence.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from accel_train.config.merging import LENGTH_KEYS
from accel_train.config.recipes import Layer, RawValue, value_of
from accel_train.config.settings import PositiveCount

_TOKENS_PER_PARAMETER = 12
_FEWEST_STEPS = 2500
_REFERENCE_TOKENS, _REFERENCE_BATCH, _BATCH_EXPONENT = 1.3e9, 2**19, 0.383
_REFERENCE_WIDTH, _REFERENCE_LR = 128, 0.011
_ADAM_SHARE = 0.25
"""That rate is Muon's. AdamW's best was about this share of it."""
_MLP_RATIOS = {"modernbert": 1.5}
"""Its feed-forward layer is gated, and this is its authors' ratio."""
_COUNT: TypeAdapter[int] = TypeAdapter(PositiveCount)


@dataclass(frozen=True)
class Scale:
    """Each size that is not given follows from the others."""

    depth: int
    aspect_ratio: int
    given_width: int | None = None
    given_vocabulary: int | None = None

    @classmethod
    def of(cls, merged: Layer) -> Self | None:
        if not (ratio := _count(merged, "model.aspect_ratio")):
            return None
        given = _count(merged, "model.config.hidden_size"), _count(merged, "tokenizer.vocab_size")
        return cls(_count(merged, "model.depth") or 1, ratio, *given)

    @property
    def head_dim(self) -> int:
        """Small models get narrow heads, so that they have several."""
        return _power_of_two((self.given_width or self.depth * self.aspect_ratio) / 6, 64, 128)

    @property
    def width(self) -> int:
        return self.given_width or math.ceil(self.depth * self.aspect_ratio / self.head_dim) * self.head_dim

    @property
    def heads(self) -> int:
        """A width that was given gets the nearest count that leaves each head an even size, as rotation needs."""
        counts = [count for count in range(1, self.width + 1) if self.width % (2 * count) == 0] or [1]
        return min(counts, key=lambda count: abs(math.log(self.width / count / self.head_dim)))

    @property
    def vocabulary(self) -> int:
        return self.given_vocabulary or _power_of_two(32 * self.width, 4096, 32768)

    @property
    def tokens(self) -> int:
        """The budget goes with the parameters of the output layer and of standard blocks, which have 12 width²."""
        return _TOKENS_PER_PARAMETER * (12 * self.depth * self.width + self.vocabulary) * self.width

    def deepest_within(self, tokens: float) -> int | None:
        """Returns the greatest depth, up to its own, whose budget is at most this."""
        return next((depth for depth in range(self.depth, 0, -1) if replace(self, depth=depth).tokens <= tokens), None)

    def settings(self, merged: Layer) -> Layer:
        """Returns the settings that follow, less those that `merged` has."""
        length = _count(merged, "data.max_length") or _power_of_two(self.width, 128, 2048)
        budget = min(self.tokens, _count(merged, "train.tokens") or self.tokens)
        mlp_ratio = _MLP_RATIOS.get(str(value_of(merged, "model.type")), 2 if self.width <= 256 else 4)
        lr = _REFERENCE_LR * math.sqrt(_REFERENCE_WIDTH / self.width)
        values: dict[str, Any] = {
            "model.config.hidden_size": self.width,
            "model.config.num_attention_heads": self.heads,
            "model.config.intermediate_size": int(mlp_ratio * self.width),
            "model.config.max_position_embeddings": max(2048, length),
            "tokenizer.vocab_size": self.vocabulary,
            "data.max_length": length,
            "train.batch_size": max(1, _batch_tokens(budget) // length),
            "optimizer.lr": f"{lr if value_of(merged, 'optimizer.name') == 'muon' else lr * _ADAM_SHARE:.2g}",
        }
        values = {key: value for key, value in values.items() if key not in merged}
        if all(value_of(merged, key) is None for key in LENGTH_KEYS):
            values["train.tokens"] = self.tokens
        return {key: RawValue(str(value)) for key, value in values.items()}


def _count(merged: Layer, key: str) -> int | None:
    """A wrong value counts as absent, since validation will report it."""
    try:
        return _COUNT.validate_python(value_of(merged, key))
    except ValidationError:
        return None


def _batch_tokens(budget: int) -> int:
    """A small run keeps its number of steps, since it would learn little in the few that a large batch left it."""
    large = _REFERENCE_BATCH * (budget / _REFERENCE_TOKENS) ** _BATCH_EXPONENT
    return _power_of_two(min(budget / _FEWEST_STEPS, large), 2**11, 2**24)


def _power_of_two(value: float, least: int, most: int) -> int:
    return min(most, max(least, 2 ** round(math.log2(value))))
