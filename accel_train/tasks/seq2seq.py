"""Defines the task of sequence-to-sequence learning, and its options."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated

from accel_train.config.settings import WHOLE_RUN, Settings, TaskOptions
from accel_train.data.batch import Batch
from accel_train.data.corpus import Corpus
from accel_train.data.examples import WholeRecords
from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged
from accel_train.data.records import Column, Record
from accel_train.data.tokens.cache import TokenCache
from accel_train.data.tokens.encoding import Frame
from accel_train.data.tokens.special_tokens import refuse_spelled_setting
from accel_train.errors import UserError, suggest
from accel_train.generation.prompt import Prompt
from accel_train.metrics.scorers import Scorer, load_metric
from accel_train.models.kinds import ModelKind
from accel_train.registry import TASKS
from accel_train.tasks.base import Task

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from accel_train.generation.predictor import Predictor


class Seq2SeqOptions(TaskOptions):
    """Holds the options of `task.name=seq2seq`."""

    prefix: str = ""
    """Puts this text before each source, exactly as typed, such as `"summarize: "`."""
    source_lang: Annotated[str | None, WHOLE_RUN] = None
    """Gives the sources' language code, such as `eng_Latn`, for a tokenizer that marks languages."""
    target_lang: Annotated[str | None, WHOLE_RUN] = None
    """Gives the targets' language code."""


@TASKS.register("seq2seq")
class Seq2Seq(Task[Seq2SeqOptions, WholeRecords]):
    """Trains an encoder-decoder to turn each source into its target."""

    Options = Seq2SeqOptions
    kind = ModelKind.SEQ2SEQ
    schema = (
        Column("source", ("input", "source_text", "input_text", "text", "article", "document")),
        Column("target", ("output", "target_text", "output_text", "summary", "highlights")),
    )
    sample = "pairs.tsv"
    reference = "target"

    def __init__(self, settings: Settings, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
        super().__init__(settings, tokenizer, config)
        self._checks_prefix = settings.tokenizer.parse_special_tokens is False

    def customise(self, corpus: Corpus | None) -> None:
        self.refuse_unread_text(corpus)
        if corpus and self._checks_prefix:
            refuse_spelled_setting(self.encoder, "task.prefix", self.options.prefix)
        if hasattr(self.tokenizer, "tgt_lang"):
            self._set_languages()
        elif self.options.source_lang or self.options.target_lang:
            raise UserError("This tokenizer marks no languages. Remove task.source_lang and task.target_lang.")

    def markers(self) -> list[int]:
        return sorted(self._frame.markers | self._target_frame.markers)

    def positions(self) -> dict[str, int]:
        return {"data.max_length": self.data.max_length, "data.max_target_length": self.data.max_target_length}

    def encoding_options(self) -> str:
        return self.options.prefix

    def encode(self, records: Sequence[Record]) -> dict[str, Ragged]:
        targets = self.encoder.column(records, "target", markers=self.markers())
        return {"source": self._sources(records), "target": targets}

    def examples(self, cache: TokenCache) -> WholeRecords:
        sides = {
            "source": self.side("max_length", ["source"], self._frame.size),
            "target": self.side("max_target_length", ["target"], self._target_frame.size),
        }
        return self.whole_records(cache, sides)

    def collate(self, examples: WholeRecords, indices: Ints, key: int) -> Batch:
        source = self._frame.around(examples.rows(indices, "source"))
        target = self._target_frame.around(examples.rows(indices, "target"))
        return Batch.of_pairs(source, target, self.config.decoder_start_token_id)

    def scorers(self) -> list[Scorer]:
        return [load_metric(name) for name in ("rouge", "chrf", "exact_match")]

    def judged_by(self, metrics: Collection[str]) -> Sequence[str]:
        return [name for name in ("loss", "chrf") if name in metrics]

    def trivial_outputs(self, inputs: Sequence[Record]) -> dict[str, list[str]]:
        return self.copies(inputs, "source")

    def predict(self, predictor: Predictor, inputs: Sequence[Record]) -> list[str]:
        whole = predictor.once(self._sources, inputs)
        sources = self._frame.around(predictor.cut(whole, self.data.max_length - self._frame.size))
        outputs = predictor.generate(list(map(Prompt, sources.tolist())), [self.token_id("eos")], [])
        return [self.encoder.text(ids).strip() for ids in outputs]

    def usage(self) -> str:
        return f"Begin each input with `{self.options.prefix}`." if self.options.prefix else ""

    def _set_languages(self) -> None:
        """Saves the languages in the tokenizer, and the token that begins an output in the config."""
        source, target = self._language("source_lang", "src_lang"), self._language("target_lang", "tgt_lang")
        self.tokenizer.src_lang, self.tokenizer.tgt_lang = source, target
        self.tokenizer.init_kwargs.update(src_lang=source, tgt_lang=target)
        before, after = self._target_frame.gaps
        if self.config.model_type == "mbart":  # it shifts its labels round, so the last one starts the decoder
            self.config.decoder_start_token_id = after[-1]
        self.config.target_lang_id = before[-1] if before else None

    def _language(self, option: str, attribute: str) -> str:
        """Returns a checked code, since a tokenizer takes a missing one for English and an unknown one for `<unk>`."""
        code = getattr(self.options, option) or self.tokenizer.init_kwargs.get(attribute)
        if not code:
            raise UserError(
                "This tokenizer marks each text with its language. Give task.source_lang and task.target_lang, "
                "as codes such as eng_Latn for NLLB or en_XX for mBART."
            )
        if self.tokenizer.convert_tokens_to_ids(code) == self.tokenizer.unk_token_id:
            offer = suggest(code, self.tokenizer.get_added_vocab())
            raise UserError(f"task.{option}={code} is not one of this tokenizer's languages. {offer}")
        return code

    def _sources(self, records: Sequence[Record]) -> Ragged:
        return self.encoder.column(records, "source", self.options.prefix)

    @cached_property
    def _frame(self) -> Frame:
        return self.encoder.frame()

    @cached_property
    def _target_frame(self) -> Frame:
        if not getattr(self.tokenizer, "tgt_lang", None):
            return self._frame
        marks, before = self.tokenizer(text_target="").input_ids, len(self._frame.gaps[0])
        return self._frame._replace(gaps=[marks[:before], marks[before:]])
