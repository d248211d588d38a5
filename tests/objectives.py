"""A plugin with a loss of each kind that is no cross-entropy. Tests copy it into their working folder."""

import numpy as np

from accel_train import plugin
from accel_train.plugin import Batch, Column, ModelKind, Output, Ragged, Span


class OnTexts(plugin.Task):
    schema = (Column("text"),)

    def encode(self, records):
        sizes = Ragged.of([[len(each.values["text"]) / 64] for each in records])
        return {"text": self.encoder.column(records, "text"), "size": sizes}

    def tokens_and_sizes(self, examples, indices):
        sizes = examples.cache["size"].rows(examples.records[indices], 1).values
        return self.encoder.frame().around(examples.rows(indices, "text")), sizes

    def question(self, record):
        return record, ""

    def framed(self, predictor, inputs):
        return self.encoder.frame().around(predictor.cut(self.encoder.column(inputs, "text"), 20))


@plugin.TASKS.register("neighbours")
class Neighbours(OnTexts):
    """Draws each text's vector to that of the text in the step whose size is nearest."""

    kind = ModelKind.EMBEDDER

    def collate(self, examples, indices, key):
        tokens, sizes = self.tokens_and_sizes(examples, indices)
        rows = np.arange(len(tokens.values))
        return Batch(tokens, rows, rows, extras={"size": sizes + 1e-6 * indices**0.5}, divisor=len(indices))

    def first_pass(self, network, inputs):
        return {"vector": inputs.sum_by_sequence(network.hidden(inputs)), "size": inputs.extras["size"]}

    def step_loss(self, features):
        import torch

        vectors, sizes = torch.nn.functional.normalize(features["vector"]), features["size"]
        itself = 1e4 * torch.eye(len(sizes), device=sizes.device)
        scores, nearest = 20 * vectors @ vectors.T - itself, ((sizes - sizes[:, None]).abs() + itself).argmin(1)
        loss = torch.nn.functional.cross_entropy(scores, nearest, reduction="sum")
        return loss, {"found": (scores.argmax(1) == nearest).sum(), "rivals": len(sizes) * (len(sizes) - 1)}

    def predict(self, predictor, inputs):
        tokens = self.framed(predictor, inputs)
        loaded = predictor.load(Batch(tokens, np.arange(len(tokens.values)), tokens.values))
        return [Output(vector=each) for each in loaded.sum_by_sequence(predictor.network.hidden(loaded)).tolist()]

    def score_outputs(self, outputs, records):
        norms = [np.linalg.norm(each.vector) for each in outputs]
        return {"pearson": np.corrcoef(norms, [len(each.values["text"]) for each in records])[0, 1]}


@plugin.TASKS.register("likelihood")
class Likelihood(OnTexts):
    """Takes a loss that is not linear in each text's log-probability, as DPO does."""

    kind = ModelKind.CAUSAL

    def collate(self, examples, indices, key):
        tokens, sizes = self.tokens_and_sizes(examples, indices)
        predicted = np.flatnonzero(tokens.column > 0)
        return Batch(tokens, predicted - 1, tokens.values[predicted], extras={"size": sizes}, divisor=len(indices))

    def loss(self, network, inputs):
        log_probs = inputs.sum_by_sequence(network.log_probs(inputs))
        return (inputs.extras["size"] * (log_probs / 100) ** 2).sum(), {"log_prob": log_probs.sum()}

    def predict(self, predictor, inputs):
        return [Output("first", {"a": 0.25}, [Span(0, 1, "first")]) for _ in inputs]


@plugin.TASKS.register("regression")
class Regression(OnTexts):
    """Has fractions for targets, and a metric that is no mean."""

    kind = ModelKind.CLASSIFIER

    def customise(self, corpus):
        self.config.num_labels = 1

    def collate(self, examples, indices, key):
        tokens, sizes = self.tokens_and_sizes(examples, indices)
        return Batch(tokens, tokens.starts, sizes.astype(np.float32))

    def loss(self, network, inputs):
        squares = ((network.logits(inputs)[:, 0] - inputs.targets) ** 2).sum()
        return squares, {"squares": squares}

    def metrics(self, counts):
        return {"rmse": float(counts["squares"] / counts["weight"]) ** 0.5}

    def predict(self, predictor, inputs):
        tokens = self.framed(predictor, inputs)
        return [str(score) for [score] in predictor.scores(Batch(tokens, tokens.starts, tokens.starts))]
