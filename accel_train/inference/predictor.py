"""What a task is given to run its model on new inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from accel_train.config.generation import GenerationSettings
from accel_train.data.batch import Batch
from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged
from accel_train.inference.decoding import decode
from accel_train.inference.prompt import Prompt
from accel_train.models.loading import position_limit
from accel_train.models.networks.base import Network


@dataclass(frozen=True)
class Predictor:
    """For one batch of inputs."""

    network: Network
    device: torch.device
    generation: GenerationSettings
    seeds: Sequence[int]
    """One for each input, so that what is sampled for it does not depend on its batch."""
    truncated: set[int] = field(default_factory=set)
    """The inputs that `cut` has shortened."""

    @property
    def longest(self) -> int | None:
        return position_limit(self.network.model)

    def cut(self, inputs: Ragged, most: Ints | int) -> Ragged:
        """The first `most` tokens of each input."""
        self.truncated.update(np.flatnonzero(inputs.lengths > most).tolist())
        return inputs.where(inputs.column < np.minimum(inputs.lengths, most)[inputs.row])

    def guess(self, batch: Batch) -> list[int]:
        """The likeliest class at each of the batch's labelled rows."""
        _, guesses = self.network.cross_entropy(self.network.load(batch, self.device))
        assert guesses is not None
        return guesses.tolist()

    def generate(self, prompts: Sequence[Prompt], end_ids: Sequence[int], banned_ids: Sequence[int]) -> list[list[int]]:
        """The new tokens for each prompt, less the end token."""
        with self.network.stock() as model:
            return decode(model, prompts, self.generation, end_ids=end_ids, seeds=self.seeds, banned_ids=banned_ids)
