"""Shows the first examples of a run, and the figures that say whether its settings suit its data."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from rich.text import Text

from accel_train.config.resolving import RunRequest
from accel_train.console import plain_console, printable
from accel_train.data.batch import Batch
from accel_train.data.corpus import SPLITS
from accel_train.data.duplicates import count_duplicates
from accel_train.data.examples import WholeRecords
from accel_train.data.hashing import sample
from accel_train.distributed.hardware import Hardware, ShardFractions
from accel_train.distributed.world import device_type
from accel_train.models.kinds import NO_LABEL, ModelKind, stock_example
from accel_train.models.structure import first_position
from accel_train.plan.memory import estimated_bytes, limit_for
from accel_train.plan.plan import Plan, PreparedStage
from accel_train.plan.summary import describe_plan, text_columns, tokenizer_changes, unknown_rate

_LABELLED = "bold green"


class Preview:
    """Shows a plan's examples exactly as training will see them."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._spec, self._corpus = plan, plan.spec, plan.corpus
        self._first_position = first_position(plan.spec.skeleton)

    def examples(self, count: int) -> Iterator[dict[str, Any]]:
        """Yields them in training order, with the keys that the stock model takes."""
        stages, steps = self._plan.stages, self._plan.sampler.steps()
        draws = ((stages[step.stage].train, one, step.key) for step in steps for one in step.indices[:, None])
        for dataset, one, key in islice(draws, count):
            batch = dataset.collate(one, key)
            names = dataset.task.sequence_names(batch)
            yield dict(zip(names, map(self._stock, batch.sequences()), strict=True)) if names else self._stock(batch)

    def show(self, count: int, request: RunRequest) -> None:
        console = plain_console(stderr=False)
        for number, example in enumerate(self.examples(count), 1):
            for name, sequence in ({"": example} if "input_ids" in example else example).items():
                console.print(
                    f"Example {number}, {name + ', ' if name else ''}{len(sequence['input_ids'])} tokens", style="bold"
                )
                console.print(self._coloured(sequence), end="\n\n")
        describe_plan(self._plan, request, console)
        for stage in self._plan.stages:
            console.print(self._statistics(stage))
        if self._plan.settings.stages:
            console.print("All stages")
        for line in self._text_statistics():
            console.print(printable(line))

    def _stock(self, batch: Batch) -> dict[str, Any]:
        return stock_example(batch, self._spec.kind, self._first_position)

    def _coloured(self, example: dict[str, Any]) -> Text:
        kind, ids, labels = (
            self._spec.kind,
            example["input_ids"],
            example.get("labels", [NO_LABEL] * len(example["input_ids"])),
        )

        def spelled(token: int) -> str:
            return printable(self._spec.tokenizer.convert_ids_to_tokens(token))

        def named(label: Any) -> str:
            if not isinstance(label, int):  # a task's own loss may have any numbers for targets
                return str(label)
            return printable(self._spec.config.id2label.get(label, str(label))) if kind.has_labels else spelled(label)

        def marked(token: int, label: int) -> Text:
            if label == NO_LABEL:
                return Text(spelled(token))
            return Text(spelled(token) + (f"→{named(label)}" if kind.has_labels or label != token else ""), _LABELLED)

        if kind not in (ModelKind.CLASSIFIER, ModelKind.SEQ2SEQ):
            return Text(" ").join(map(marked, ids, labels))
        answer = " ".join(map(named, labels if isinstance(labels, list) else [labels]))
        return Text.assemble(" ".join(map(spelled, ids)), "\n→ ", (answer, _LABELLED))

    def _text_statistics(self) -> Iterator[str]:
        corpus, dataset = self._corpus, self._plan.stages[0].train
        yield f"  unknown     {unknown_rate(dataset, corpus):.2%} of the tokens"
        if (changes := tokenizer_changes(dataset.task, corpus, text_columns(dataset.task))).texts:
            details = f", {changes.garbled} in more than case and spacing: {changes.example}" if changes.changed else ""
            yield f"  changed     {changes.changed} of the first {changes.texts} texts, by the tokenizer{details}"
        if any(source.holds_ids for split in SPLITS for source in corpus.sources(split)):
            return
        copies, total = count_duplicates(corpus), corpus.count("train")
        about = "about " if copies.estimated else ""
        yield f"  duplicates  {about}{copies.duplicates:,} of {total:,} train records repeat an earlier one"
        for split, count in copies.leaks.items():
            yield f"  leaked      {count:,} of {corpus.count(split):,} {split} records also occur in training"

    def _statistics(self, stage: PreparedStage) -> str:
        spec, settings, examples = self._spec, stage.settings, stage.train.examples
        lengths = examples.lengths(sample(len(examples), 100_000, 0))
        median, most = np.quantile(lengths, [0.5, 0.99], method="higher")
        over = [max((each.records for each in part.examples.overflows), default=0) for part in stage.train.parts]
        cut = sum(over) / self._corpus.count("train")
        can_be_cut = cut or isinstance(stage.train.parts[0].examples, WholeRecords)

        hardware = Hardware.choose(torch.device(device_type()), settings, spec.config)
        padded = settings.train.fast_path is False
        fixed, per_token = estimated_bytes(spec, settings, hardware, ShardFractions(), padded=padded)
        limit = limit_for(settings, hardware, fixed, per_token, padded=padded)
        tokens = min(limit.examples or np.inf, settings.train.batch_size) * lengths.max()
        tokens = min(tokens, max(limit.tokens or tokens, lengths.max()))
        return (
            (f"Stage {stage.name}\n" if settings.stages else "")
            + f"  lengths     {lengths.min()} to {lengths.max()} tokens; median {median}, 99% within {most}\n"
            + (f"  too long    {cut:.1%} of the records\n" if can_be_cut else "")
            + f"  memory      about {(fixed + tokens * per_token) / 2**20:,.0f} MiB of tensors a process "
            f"in {hardware.precision}, at {tokens:,.0f} tokens a micro-batch"
        )
