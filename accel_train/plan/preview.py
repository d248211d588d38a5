"""Shows the first examples of a run, and the figures that say whether its settings suit its data."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from accel_train.config.resolving import RunRequest
from accel_train.console import counted, plain_console, printable
from accel_train.data.batch import Batch
from accel_train.data.corpus import SPLITS
from accel_train.data.duplicates import count_duplicates
from accel_train.data.examples import WholeRecords
from accel_train.data.hashing import sample
from accel_train.distributed.hardware import Hardware, ShardFractions
from accel_train.distributed.world import device_type
from accel_train.models.kinds import ModelKind, stock_example
from accel_train.models.structure import first_position
from accel_train.plan.memory import estimated_bytes, limit_for
from accel_train.plan.plan import Plan, PreparedStage
from accel_train.plan.readable import ReadableText
from accel_train.plan.summary import describe_plan, text_columns, tokenizer_changes, unknown_rate


class Preview:
    """Shows a plan's examples exactly as training will see them."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._spec, self._corpus = plan, plan.spec, plan.corpus
        self._first_position = first_position(plan.spec.skeleton)

    def examples(self, count: int) -> Iterator[dict[str, Any]]:
        """Yields them in training order, with the keys that the stock model takes."""
        return (sequences.get("", sequences) for _, sequences in self._collated(count))

    def show(self, count: int, request: RunRequest) -> None:
        console, readable = plain_console(stderr=False), ReadableText(self._spec)
        if count:
            console.print(readable.legend(), end="\n\n")
        for number, (batch, sequences) in enumerate(self._collated(count), 1):
            for at, (name, sequence) in enumerate(sequences.items(), 1):
                title = ", ".join(
                    filter(None, [f"Example {number}", name, counted(len(sequence["input_ids"]), "token")])
                )
                console.print(printable(title), style="bold")
                score = self._score(batch) if at == len(sequences) else None
                console.print(readable.example(sequence, score), end="\n\n")
        describe_plan(self._plan, request, console)
        for stage in self._plan.stages:
            console.print(self._statistics(stage))
        if self._plan.settings.stages:
            console.print("All stages")
        for line in self._text_statistics():
            console.print(printable(line))

    def _collated(self, count: int) -> Iterator[tuple[Batch, dict[str, Any]]]:
        """Yields each example's batch, with its sequences by name. One that is not shown apart has no name."""
        stages, steps = self._plan.stages, self._plan.sampler.steps()
        draws = ((stages[step.stage].train, one, step.key) for step in steps for one in step.indices[:, None])
        for dataset, one, key in islice(draws, count):
            batch = dataset.collate(one, key)
            names = dataset.task.sequence_names(batch)
            parts = zip(names, batch.sequences(), strict=True) if names else [("", batch)]
            yield batch, {name: stock_example(part, self._spec.kind, self._first_position) for name, part in parts}

    def _score(self, batch: Batch) -> float | None:
        """Returns how alike a pair is to be. The stock embedding model takes no labels, so it is among the extras."""
        scores = batch.extras.get("score", ()) if self._spec.kind is ModelKind.EMBEDDER else ()
        return next((float(each) for each in np.ravel(scores) if not np.isnan(each)), None)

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
