"""An encoder-decoder that turns each source into its target."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from accel_train.config.settings import TaskOptions
from accel_train.data.batch import Batch
from accel_train.data.examples import WholeRecords
from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged
from accel_train.data.schema import Column, Record
from accel_train.data.tokens.cache import TokenCache
from accel_train.data.tokens.encoding import Frame
from accel_train.inference.prompt import Prompt
from accel_train.metrics.loading import Scorer, load_metric
from accel_train.models.kinds import ModelKind
from accel_train.registry import TASKS
from accel_train.tasks.base import Task

if TYPE_CHECKING:
    from accel_train.inference.predictor import Predictor


class Seq2SeqOptions(TaskOptions):
    prefix: str = ""
    """Goes before each source, exactly as typed: `"summarize: "`."""


@TASKS.register("seq2seq")
class Seq2Seq(Task[Seq2SeqOptions, WholeRecords]):
    Options = Seq2SeqOptions
    kind = ModelKind.SEQ2SEQ
    schema = (
        Column("source", ("input", "source_text", "input_text", "text", "article", "document")),
        Column("target", ("output", "target_text", "output_text", "summary", "highlights")),
    )
    sample = "pairs.tsv"
    reference = "target"

    def positions(self) -> dict[str, int]:
        return {"data.max_length": self.data.max_length, "data.max_target_length": self.data.max_target_length}

    def encoding_options(self) -> str:
        return self.options.prefix

    def encode(self, records: Sequence[Record]) -> dict[str, Ragged]:
        return {"source": self._sources(records), "target": self.encoder.column(records, "target")}

    def examples(self, cache: TokenCache) -> WholeRecords:
        sides = {
            "source": self.side("max_length", ["source"], self._frame.size),
            "target": self.side("max_target_length", ["target"], self._frame.size),
        }
        return self.whole_records(cache, sides)

    def collate(self, examples: WholeRecords, indices: Ints, key: int) -> Batch:
        source, target = (self._frame.around(examples.rows(indices, name)) for name in ("source", "target"))
        return Batch.of_pairs(source, target, self.config.decoder_start_token_id)

    def scorers(self) -> list[Scorer]:
        return [load_metric(name) for name in ("rouge", "chrf", "exact_match")]

    def predict(self, predictor: Predictor, inputs: Sequence[Record]) -> list[str]:
        sources = self._frame.around(predictor.cut(self._sources(inputs), self.data.max_length - self._frame.size))
        outputs = predictor.generate(list(map(Prompt, sources.tolist())), [self.token_id("eos")], [])
        return [self.encoder.text(ids).strip() for ids in outputs]

    def usage(self) -> str:
        return f"Begin each input with `{self.options.prefix}`." if self.options.prefix else ""

    def _sources(self, records: Sequence[Record]) -> Ragged:
        return self.encoder.column(records, "source", self.options.prefix)

    @cached_property
    def _frame(self) -> Frame:
        return self.encoder.frame()
