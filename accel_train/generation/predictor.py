"""A task is given a predictor to run its model on new inputs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch

from accel_train.config.settings import GenerationSettings
from accel_train.data.batch import Batch
from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged
from accel_train.data.records import Record
from accel_train.generation.decoding import decode
from accel_train.generation.prompt import Prompt
from accel_train.generation.rope import rope_switch
from accel_train.models.networks.base import Inputs, Network
from accel_train.models.structure import position_limit

T = TypeVar("T")


@dataclass(frozen=True)
class Predictor:
    """A predictor runs the model on one batch of inputs, with dropout and gradients off."""

    network: Network
    """This is the model's `Network`."""
    device: torch.device
    """The model is on this PyTorch device."""
    generation: GenerationSettings
    """These are the `generation.*` settings."""
    seeds: Sequence[int]
    """Each input has one, so that what is sampled for it does not depend on its batch."""
    truncated: set[int] = field(default_factory=set)
    """`cut` has shortened these inputs."""

    @property
    def longest(self) -> int | None:
        return position_limit(self.network.model)

    def once(self, method: Callable[..., T], inputs: Sequence[Record], *arguments: Hashable) -> T:
        """Returns `method(inputs, *arguments)`, and reuses it when a stream runs `predict` again for each new token.

        Tokenise prompts this way, and do not change the result.
        """
        return method(inputs, *arguments)

    def cut(self, inputs: Ragged, most: Ints | int) -> Ragged:
        """Returns the first `most` tokens of each row of a `Ragged`, and has the user told of any that were cut."""
        self.truncated.update(np.flatnonzero(inputs.lengths > most).tolist())
        return inputs.where(inputs.column < np.minimum(inputs.lengths, most)[inputs.row])

    def load(self, batch: Batch) -> Inputs:
        """Returns a `Batch` as the `Inputs` that `network` takes."""
        return self.network.load(batch, self.device)

    def guess(self, batch: Batch) -> list[int]:
        """Returns the likeliest class at each of the batch's labelled rows."""
        return torch.cat([self.network.scores(inputs)[1] for inputs in self._loaded(batch)]).tolist()

    def scores(self, batch: Batch) -> list[list[float]]:
        """Returns a classifier's logits for each of the batch's examples."""
        return torch.cat([self.network.logits(inputs) for inputs in self._loaded(batch)]).tolist()

    def generate(self, prompts: Sequence[Prompt], end_ids: Sequence[int], banned_ids: Sequence[int]) -> list[list[int]]:
        """Returns the new tokens for each prompt, less the end token."""
        with self.network.stock() as model:
            return decode(model, prompts, self.generation, end_ids=end_ids, seeds=self.seeds, banned_ids=banned_ids)

    def _loaded(self, batch: Batch) -> list[Inputs]:
        switch = rope_switch(self.network.model.config)
        is_split = switch and batch.tokens.lengths.max() > switch.length
        return list(map(self.load, batch.sequences())) if is_split else [self.load(batch)]
