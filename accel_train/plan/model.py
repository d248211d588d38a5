"""All of a run's model but its weights: the tokenizer, the config and the task."""

import copy
from dataclasses import dataclass
from functools import cached_property, partial
from inspect import signature
from itertools import islice
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from accel_train.config.settings import Settings
from accel_train.console import abridged, say
from accel_train.data.corpus import Corpus
from accel_train.data.reading.unread import find_absent_field
from accel_train.data.tokens.cutting import passages
from accel_train.data.tokens.spelling import any_of, refuse_spelled_tokens
from accel_train.errors import UserError
from accel_train.models.auxiliary_losses import refuse_auxiliary_losses
from accel_train.models.configs import follow_tokenizer, generation_config, model_origin, read_config, starting_config
from accel_train.models.costs import ModelCosts
from accel_train.models.freezing import TOKENS_FIELD, frozen_by_a_tie
from accel_train.models.kinds import ModelKind
from accel_train.models.loading import claims_false_tie, grow_embeddings, position_limit, random_model
from accel_train.models.lora import LoraBase, choose_trained, halve_base, set_trained
from accel_train.models.overrides import misconfigured
from accel_train.models.source import ModelSource
from accel_train.models.spec import ModelSpec
from accel_train.models.tokenizers import read_tokenizer, starting_tokenizer
from accel_train.models.untrained_tokens import TaskTokens, prepare_untrained
from accel_train.models.weights import saved_model
from accel_train.registry import TASKS
from accel_train.tasks.base import Task

_RECORDS_SEARCHED = 1000


@dataclass(frozen=True)
class Blueprint:
    settings: Settings
    tokenizer: PreTrainedTokenizerBase
    config: PreTrainedConfig
    weights: ModelSource | None
    """None for random ones."""
    base: LoraBase | None = None
    """Under LoRA. Once it has a digest, `weights` is a checkpoint of its adapters."""
    tokens: TaskTokens | None = None
    """What the task brings to pretrained weights, in a run that is about to begin."""

    @classmethod
    def new(cls, settings: Settings, corpus: Corpus | None) -> Self:
        task = TASKS[settings.task.name]
        config = starting_config(settings.model, task.kind)
        if corpus is not None:  # without one, the model is only being tried
            _refuse_absent_field(corpus, settings)
            refuse_auxiliary_losses(config)
        tokenizer = starting_tokenizer(settings, config, task.kind, corpus)
        known = min(len(tokenizer), config.vocab_size)
        task(settings, tokenizer, config).customise(corpus)
        if corpus and settings.tokenizer.parse_special_tokens is False:
            refuse_spelled_tokens(tokenizer, corpus)
        follow_tokenizer(config, tokenizer, settings.model)
        weights = model_origin(settings.model) if settings.model.pretrained else None
        added = range(known, len(tokenizer))
        base = LoraBase.at(weights, config.vocab_size, added) if weights and settings.model.lora.rank else None
        vars(config).pop(TOKENS_FIELD, None)  # an earlier run's
        tokens = (
            _task_tokens(task(settings, tokenizer, config), corpus, settings, known) if weights and corpus else None
        )
        blueprint = cls(settings, tokenizer, config, weights, base, tokens)
        if base or settings.model.freeze:
            blueprint._review_frozen()
        if not settings.model.pretrained and (limit := position_limit(blueprint.skeleton)):
            tokenizer.model_max_length = limit
        return blueprint

    @classmethod
    def saved(cls, settings: Settings, folder: Path) -> Self:
        """From a checkpoint or a final model."""
        origin = ModelSource("model", str(folder), None, settings.model.trust_remote_code)
        return cls(settings, read_tokenizer(origin), read_config(origin), origin, LoraBase.read(folder))

    def __reduce__(self) -> tuple[Any, ...]:
        """Travels between ranks without its skeleton."""
        return type(self), (self.settings, self.tokenizer, self.config, self.weights, self.base, self.tokens)

    @property
    def kind(self) -> ModelKind:
        return TASKS[self.settings.task.name].kind

    @cached_property
    def skeleton(self) -> PreTrainedModel:
        """The model with shapes and no storage."""
        try:
            with torch.device("meta"):
                return random_model(self.kind, self.config, self.settings.model.trust_remote_code)
        except (ValueError, KeyError, RuntimeError, ZeroDivisionError) as error:
            if not self.settings.model.config:
                raise
            raise misconfigured(self.settings.model.config, error) from error

    @cached_property
    def costs(self) -> ModelCosts:
        return ModelCosts.of(self.skeleton_as_trained)

    @cached_property
    def skeleton_as_trained(self) -> PreTrainedModel:
        """With the run's adapters and frozen weights."""
        with torch.device("meta"):
            model = copy.deepcopy(self.skeleton)
            choose_trained(model, self.kind, self.settings.model, self.base)
        return model

    def halves_base(self, dtype: torch.dtype) -> bool:
        """Not in fp16, whose range a weight may leave."""
        return self.base is not None and dtype == torch.bfloat16

    def task(self, settings: Settings, *, scoring: bool = False) -> Task:
        """The task under one stage's settings, if the model has the positions for it."""
        cls = TASKS[settings.task.name]
        if scoring:
            settings = settings.replacing(task=cls.validation_options)
        task, limit = cls(settings, self.tokenizer, self.config), position_limit(self.skeleton)
        for key, needed in task.positions().items():
            if limit and needed > limit:
                value = getattr(settings.data, key.removeprefix("data."))
                raise UserError(
                    f"{key}={value} needs {needed} positions, and the model has {limit}. "
                    f"Add {key}={value - needed + limit}, or choose a model with more."
                )
        for argument, remedy in task.model_arguments().items():
            if argument not in signature(self.skeleton.forward).parameters:
                raise UserError(f"{type(self.skeleton).__name__} takes no {argument}, which the task needs. {remedy}")
        return task

    def model(self) -> PreTrainedModel:
        """The stock model in fp32; under LoRA, the base."""
        return self._stock()[0]

    def load(self, dtype: torch.dtype) -> tuple[PreTrainedModel, ModelSpec]:
        """The model as it is trained in `dtype`, and what another rank needs to build it."""
        model, base = self._stock()
        if self.tokens:
            base = self._note_untrained(model, base, self.tokens)
        outline = ModelSpec.of(model, self.kind, self.settings.model, base, halved=self.halves_base(dtype))
        choose_trained(model, self.kind, self.settings.model, base)
        if self._adapters:
            files = self._adapters.glob("model*.safetensors")
            set_trained(model, {name: tensor for file in files for name, tensor in load_file(file).items()})
        if outline.halved:
            halve_base(model)
        return model, outline

    @property
    def _adapters(self) -> Path | None:
        """The LoRA checkpoint that it was read from, if any."""
        return Path(self.weights.name) if self.weights and self.base and self.base.digest else None

    def _stock(self) -> tuple[PreTrainedModel, LoraBase | None]:
        """On the CPU, so that random weights are the same on any device."""
        torch.manual_seed(self.settings.seed)
        if self.base:
            model, base = self.base.load(self.kind, self.config, self.settings.model)
        elif self.weights:
            model, base = saved_model(self.kind, self.config, self.weights, strict=self.settings.model.strict), None
        else:
            model, base = random_model(self.kind, self.config, self.settings.model.trust_remote_code), None
        if self.weights:
            grow_embeddings(model, len(self.tokenizer))
        if model.can_generate():
            model.generation_config = generation_config(model, self.settings, self._adapters)
        return model, base

    def _note_untrained(self, model: PreTrainedModel, base: LoraBase | None, tokens: TaskTokens) -> LoraBase | None:
        """Lists the tokens whose rows are trained even in a frozen matrix, where a checkpoint will keep the list."""
        if markers := prepare_untrained(model, tokens, self.config.vocab_size):
            names = self.tokenizer.convert_ids_to_tokens(markers)
            fact = f"{self.settings.model.name} has not learned the tokens {abridged(names, 6)}"
            if base and claims_false_tie(model):  # PEFT would put a marker's embedding in place of its output row
                raise UserError(
                    f"{fact}, and LoRA cannot train their rows, as PEFT takes this model's output layer for tied. "
                    "Add model.lora.rank=null, with model.freeze to train fewer weights, or do without those tokens."
                )
            say(f"{fact}, so this run trains their rows.")
        if base:
            return base.model_copy(update={"added_tokens": markers + tokens.added})
        if self.settings.model.freeze and (markers or tokens.added):
            setattr(model.config, TOKENS_FIELD, markers + tokens.added)
        return None

    def _review_frozen(self) -> None:
        """Refuses wrong patterns before any weights are read, and says what may not have been meant."""
        _ = self.skeleton_as_trained  # building it tries the patterns
        stock, patterns = self.skeleton, self.settings.model.freeze
        if tied := frozen_by_a_tie(stock, patterns):
            say(f"model.freeze also freezes {', '.join(tied)}, which is tied to a weight that it names.")


def _refuse_absent_field(corpus: Corpus, settings: Settings) -> None:
    find = partial(find_absent_field, corpus.sources("train"), corpus.schema, settings.data)
    if problem := corpus.remembered("absent field", find):
        raise UserError(problem)


def _task_tokens(task: Task, corpus: Corpus, settings: Settings, known: int) -> TaskTokens:
    """`known` is how many tokens the tokenizer had before the task added its own."""
    tokenizer = task.tokenizer
    openers = {tokenizer.bos_token_id, tokenizer.cls_token_id, tokenizer.mask_token_id} - {tokenizer.eos_token_id, None}
    written = _added_tokens_in(corpus, tokenizer, special_too=settings.tokenizer.parse_special_tokens is True)
    markers = sorted({token for token in [*task.markers(), *written] if token < known})
    return TaskTokens(list(range(known, len(tokenizer))), markers, sorted(openers), known)


def _added_tokens_in(corpus: Corpus, tokenizer: PreTrainedTokenizerBase, *, special_too: bool) -> list[int]:
    """Those that the first records of each source hold, such as `<think>`. They may have been added after training."""
    added = tokenizer.added_tokens_decoder
    ids = {token.content: number for number, token in added.items() if special_too or not token.special}

    def find() -> list[str]:
        sources, pattern = range(len(corpus.names("train"))), any_of(ids)
        records = (record for each in sources for record in islice(corpus.records("train", each), _RECORDS_SEARCHED))
        return sorted({found for each in records for text in passages(each.values) for found in pattern.findall(text)})

    return [ids[token] for token in corpus.remembered(["added tokens", sorted(ids)], find)] if ids else []
