"""An example as the stock Transformers model takes it."""

from typing import Any

import numpy as np

from accel_train.data.batch import Batch
from accel_train.models.kinds import ModelKind

NO_LABEL = -100


def stock_example(batch: Batch, kind: ModelKind, first_position: int) -> dict[str, Any]:
    """The one example that `batch` holds, in lists and unpadded."""
    tokens = batch.tokens
    labels = np.full(len(tokens.values), NO_LABEL)
    labels[batch.rows + (kind is ModelKind.CAUSAL)] = batch.targets  # the stock model shifts them back
    example = {
        "input_ids": (batch.source or tokens).values,
        "labels": batch.targets[0] if kind is ModelKind.CLASSIFIER else labels,
    }
    if batch.positions is not None or len(tokens.lengths) > 1:
        example["position_ids"] = batch.position_ids + first_position
    if batch.token_types is not None:
        example["token_type_ids"] = batch.token_types
    return {key: value.tolist() for key, value in example.items()}
