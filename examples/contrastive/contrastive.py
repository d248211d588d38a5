"""Sentence embeddings, trained with InfoNCE: each anchor has to pick its own positive out of the whole step's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from pydantic import PositiveFloat

from accel_train import plugin

if TYPE_CHECKING:
    from torch import Tensor


@plugin.TASKS.register("contrastive")
class Contrastive(plugin.Task):
    class Options(plugin.TaskOptions):
        temperature: PositiveFloat = 0.05

    kind = plugin.ModelKind.EMBEDDER
    schema = (plugin.Column("source", ("anchor",), "text"), plugin.Column("target", ("positive",), "text"))
    reference = "target"
    sample = Path(__file__).with_name("sample.tsv")

    def encode(self, records: Sequence[plugin.Record]) -> dict[str, plugin.Ragged]:
        return {name: self.encoder.column(records, name) for name in ("source", "target")}

    def examples(self, cache: plugin.TokenCache) -> plugin.WholeRecords:
        sides = {name: self.side("max_length", [name], self.encoder.frame().size) for name in ("source", "target")}
        return self.whole_records(cache, sides)

    def batch(self, ids: plugin.Ragged, divisor: int | None = None) -> plugin.Batch:
        """Asks for the hidden state of every token. The loss reads no targets, so the rows stand in for them."""
        tokens = self.encoder.frame().around(ids)
        rows = np.arange(len(tokens.values))
        return plugin.Batch(tokens, rows, rows, divisor=divisor)

    def collate(self, examples: plugin.WholeRecords, indices: np.ndarray, key: int) -> plugin.Batch:
        """Puts all the anchors before all the positives, and counts the pairs as the divisor."""
        ids = examples.rows(indices, "source").tolist() + examples.rows(indices, "target").tolist()
        return self.batch(plugin.Ragged.of(ids), divisor=len(indices))

    def embed(self, network: plugin.Network, inputs: plugin.Inputs) -> Tensor:
        """Returns each sequence's mean hidden state at unit length, which is also that of their sum."""
        from torch.nn import functional as F

        return F.normalize(inputs.sum_by_sequence(network.hidden(inputs)))

    def first_pass(self, network: plugin.Network, inputs: plugin.Inputs) -> dict[str, Tensor]:
        anchors, positives = self.embed(network, inputs).chunk(2)
        return {"anchors": anchors, "positives": positives}

    def step_loss(self, features: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        import torch

        scores = features["anchors"] @ features["positives"].T / self.options.temperature
        own = torch.arange(len(scores), device=scores.device)
        loss = torch.nn.functional.cross_entropy(scores, own, reduction="sum")
        return loss, {"correct": (scores.argmax(1) == own).sum()}

    def predict(self, predictor: plugin.Predictor, inputs: Sequence[plugin.Record]) -> list[plugin.Output]:
        ids = predictor.cut(self.encoder.column(inputs, "source"), self.data.max_length - self.encoder.frame().size)
        vectors = self.embed(predictor.network, predictor.load(self.batch(ids)))
        return [plugin.Output(vector=vector) for vector in vectors.tolist()]
