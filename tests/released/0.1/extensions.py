"""Plugins as release 0.1 documented them. Between them they use every member that its manual names."""

import json
from pathlib import Path
from typing import Annotated

import numpy as np

from accel_train import UserError, plugin
from accel_train.plugin import BadRecord, Batch, Blocks, Column, ModelKind, Prompt, Ragged, Record, WholeRecords

HERE = Path(__file__).parent
plugin.RECIPES.add("tagger", HERE / "tagger.yaml")


def spaced(value):
    if not isinstance(value, list):
        raise BadRecord("this is no list of tags", "Give one")
    return " ".join(value)


class TaggerOptions(plugin.TaskOptions):
    first_weight: float = 1.0
    lower: Annotated[bool, plugin.WHOLE_RUN] = False
    separator: Annotated[str, plugin.INCIDENTAL] = " "


@plugin.TASKS.register("tagger")
class Tagger(plugin.Task):
    """Has labels, weights, counts and a loss of its own."""

    Options = TaggerOptions
    kind = ModelKind.TAGGER
    schema = (Column("text", ("sentence",)), Column("target", ("tags",), spaced), Column("label", kind="label"))
    reference = "target"
    sample = HERE / "tagged.jsonl"

    def customise(self, corpus: plugin.Corpus | None):
        def find():
            return sorted({tag for each in corpus.training_and_held_out() for tag in each.values["target"].split()})

        if corpus is not None:
            self.set_labels(corpus.remembered("tags", find))

    def encoding_options(self):
        return [self.config.label2id, self.options.lower]

    def encode(self, records):
        if any(record.values["label"] == "draft" for record in records):
            raise BadRecord("this is a draft", "Finish it")
        tags = [[self.label_id(tag, each.place) for tag in each.values["target"].split()] for each in records]
        return {"text": self.first_tokens(records), "tags": Ragged.of(tags)}

    def collate(self, examples: WholeRecords, indices, key):
        ids = examples.rows(indices, "text")
        batch = self.framed_batch(ids, examples.cache["tags"].rows(examples.records[indices], ids.lengths).values)
        weights = np.where(ids.column == 0, self.options.first_weight, 1).astype(np.float32)
        return Batch(batch.tokens, batch.rows, batch.targets, weights)

    def loss(self, network: "plugin.Network", inputs: "plugin.Inputs"):
        loss, guesses = network.cross_entropy(inputs)
        return 3 * loss, {} if guesses is None else self.count(guesses, inputs)

    def count(self, guesses, inputs):
        return {"wrong": ((guesses != inputs.targets) * inputs.weights).sum(), "all": inputs.weights.sum()}

    def metrics(self, counts):
        return {"error_rate": float(counts["wrong"] / counts["all"])}

    def predict(self, predictor: "plugin.Predictor", inputs):
        ids = predictor.cut(self.first_tokens(inputs), self.data.max_length - self.encoder.frame().size)
        guesses = predictor.guess(self.framed_batch(ids, np.zeros_like(ids.values)))
        return [self.options.separator.join(map(self.config.id2label.get, row)) for row in ids.like(guesses).tolist()]

    def first_tokens(self, records):
        texts = [each.values["text"].lower() if self.options.lower else each.values["text"] for each in records]
        return Ragged.of([[self.encoder.ids(word)[0] for word in text.split()] for text in texts])


@plugin.TASKS.register("continuation")
class Continuation(plugin.Task):
    """Has blocks, a new token, a collator that draws, and no reference."""

    kind = ModelKind.CAUSAL
    schema = (Column("text"),)

    def customise(self, corpus):
        self.set_special_tokens({"eos_token": "<end>"})

    def encode(self, records):
        return {"text": Ragged.joined(self.encoder.column(records, "text"), [self.token_id("eos")])}

    def examples(self, cache: plugin.TokenCache):
        return Blocks(cache, self.data.max_length, self.data.max_length, shortest=3)

    def collate(self, examples: Blocks, indices, key):
        tokens = examples.rows(indices)
        unscored = np.array([np.random.default_rng([key, index]).integers(2) for index in indices])
        predicted = np.flatnonzero(tokens.column > unscored[tokens.row])
        types = (tokens.column % 2).astype(np.int64)
        return Batch(tokens, predicted - 1, tokens.values[predicted], positions=tokens.column + 1, token_types=types)

    def question(self, record):
        first, _, rest = record.values["text"].partition(" ")
        return Record({"text": first}, record.place), rest

    def predict(self, predictor, inputs):
        prompts = [Prompt(ids) for ids in self.encoder.column(inputs, "text").tolist()]
        outputs = predictor.generate(prompts, [self.token_id("eos")], [self.token_id("unk")])
        return [self.tokenizer.decode(ids) for ids in outputs]


@plugin.TASKS.register("reversal")
class Reversal(plugin.Task):
    """Has an encoder and a decoder."""

    kind = ModelKind.SEQ2SEQ
    schema = (Column("text"),)

    def encode(self, records):
        return {"text": self.encoder.column(records, "text")}

    def collate(self, examples, indices, key):
        source = examples.rows(indices, "text")
        targets = [[*row[::-1], self.token_id("sep")] for row in source.tolist()]
        tokens = Ragged.of([[self.token_id("pad"), *row[:-1]] for row in targets])
        return Batch(tokens, np.arange(len(tokens.values)), Ragged.of(targets).values, source=source)

    def question(self, record):
        return record, " ".join(record.values["text"].split()[::-1])

    def predict(self, predictor, inputs):
        prompts = [Prompt(ids) for ids in self.encoder.column(inputs, "text").tolist()]
        return [self.tokenizer.decode(ids) for ids in predictor.generate(prompts, [self.token_id("sep")], [])]


@plugin.TASKS.register("halved_mlm")
class HalvedMlm(plugin.TASKS["mlm"]):
    """Derives from a built-in task."""

    def loss(self, network, inputs):
        loss, counts = super().loss(network, inputs)
        return loss / 2, counts


@plugin.OPTIMIZERS.register("rmsprop")
class RmsProp(plugin.OptimizerChoice):
    alpha: float = 0.9
    centered: Annotated[bool, plugin.WHOLE_RUN] = False
    needs_whole_tensors = False

    def build(self, parameters):
        import torch

        groups = self.groups(parameters)
        return torch.optim.RMSprop(groups, lr=self.lr, alpha=self.alpha, eps=1e-3, centered=self.centered)


@plugin.SCHEDULES.register("inverse_power")
class InversePower(plugin.Schedule):
    power: float = 0.5

    def factor(self, step, total):
        return (max(1, self.warmup_steps(total)) / step) ** self.power


@plugin.METRICS.register("length_gap")
def length_gap(outputs, references):
    return abs(sum(map(len, outputs)) - sum(map(len, references)))


@plugin.METRICS.register("words")
def words(outputs, references):
    return {"written": len(" ".join(outputs).split()), "wanted": len(" ".join(references).split())}


plugin.LOWER_IS_BETTER.add("length_gap")


@plugin.CALLBACKS.register("diary")
class Diary(plugin.Callback):
    """Notes each call in the run's folder, and stops a run that has not been resumed at its second step."""

    @classmethod
    def check(cls, settings):
        if settings.seed == 13:
            raise UserError("seed=13 is unlucky.")

    def on_start(self, run: plugin.RunInfo):
        self.run, self.calls = run, []
        known = [run.name, run.id == run.facts["id"], run.settings.task.name, run.step, run.total_steps, run.resumed]
        self.calls.append(["start", *known])

    def on_metrics(self, step, metrics):
        self.calls.append(["metrics", step, "train/loss" in metrics])
        self.should_stop = step == 2 and not self.run.resumed

    def on_samples(self, step, samples):
        self.calls.append(["samples", step, [[each["input"], each["reference"]] for each in samples]])

    def on_end(self, status, summary):
        self.calls.append(["end", status, "eval/loss" in summary])
        (self.run.folder / "diary.json").write_text(json.dumps(self.calls))
