"""All of a run's model but its weights: the tokenizer, the config and the task."""

import copy
from dataclasses import dataclass
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from accel_train.config.settings import Settings
from accel_train.console import say, warn
from accel_train.data.corpus import Corpus
from accel_train.errors import UserError
from accel_train.models.configs import follow_tokenizer, misconfigured, model_origin, read_config, starting_config
from accel_train.models.costs import Costs
from accel_train.models.freezing import frozen_by_a_tie, named_by
from accel_train.models.generation import generation_config
from accel_train.models.kinds import ModelKind
from accel_train.models.loading import grow_embeddings, position_limit, random_model, saved_model
from accel_train.models.lora import choose_trained, halve_base, set_trained
from accel_train.models.lora_base import LoraBase
from accel_train.models.origin import Origin
from accel_train.models.outline import Outline
from accel_train.models.tokenizers import read_tokenizer, starting_tokenizer
from accel_train.registry import TASKS
from accel_train.tasks.base import Task


@dataclass(frozen=True)
class Blueprint:
    settings: Settings
    tokenizer: PreTrainedTokenizerBase
    config: PreTrainedConfig
    weights: Origin | None
    """None for random ones."""
    base: LoraBase | None = None
    """Under LoRA. Once it has a digest, `weights` is a checkpoint of its adapters."""

    @classmethod
    def new(cls, settings: Settings, corpus: Corpus | None) -> Self:
        task = TASKS[settings.task.name]
        config = starting_config(settings.model, task.kind)
        tokenizer = starting_tokenizer(settings, config, corpus)
        known = min(len(tokenizer), config.vocab_size)
        task(settings, tokenizer, config).customise(corpus)
        follow_tokenizer(config, tokenizer, settings.model)
        weights = model_origin(settings.model) if settings.model.pretrained else None
        added = range(known, len(tokenizer))
        base = LoraBase.at(weights, config.vocab_size, added) if weights and settings.model.lora.rank else None
        blueprint = cls(settings, tokenizer, config, weights, base)
        if base or settings.model.freeze:
            blueprint._review_frozen(adds_tokens=bool(weights and added))
        if not settings.model.pretrained and (limit := position_limit(blueprint.skeleton)):
            tokenizer.model_max_length = limit
        return blueprint

    @classmethod
    def saved(cls, settings: Settings, folder: Path) -> Self:
        """From a checkpoint or a final model."""
        origin = Origin("model", str(folder), None, settings.model.trust_remote_code)
        return cls(settings, read_tokenizer(origin), read_config(origin), origin, LoraBase.read(folder))

    def __reduce__(self) -> tuple[Any, ...]:
        """Travels between ranks without its skeleton."""
        return type(self), (self.settings, self.tokenizer, self.config, self.weights, self.base)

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
    def costs(self) -> Costs:
        return Costs.of(self.skeleton_as_trained)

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

    def load(self, dtype: torch.dtype) -> tuple[PreTrainedModel, Outline]:
        """The model as it is trained in `dtype`, and what another rank needs to build it."""
        model, base = self._stock()
        outline = Outline.of(model, self.kind, self.settings.model, base, halved=self.halves_base(dtype))
        choose_trained(model, self.kind, self.settings.model, base)
        if self.weights and self.base and self.base.digest:
            files = Path(self.weights.name).glob("model*.safetensors")
            set_trained(model, {name: tensor for file in files for name, tensor in load_file(file).items()})
        if outline.halved:
            halve_base(model)
        return model, outline

    def _stock(self) -> tuple[PreTrainedModel, LoraBase | None]:
        """On the CPU, so that random weights are the same on any device."""
        torch.manual_seed(self.settings.seed)
        if self.base:
            model, base = self.base.load(self.kind, self.config, self.settings.model)
        elif self.weights:
            model, base = saved_model(self.kind, self.config, self.weights), None
        else:
            model, base = random_model(self.kind, self.config, self.settings.model.trust_remote_code), None
        if self.weights:
            grow_embeddings(model, len(self.tokenizer))
        if model.can_generate():
            model.generation_config = generation_config(model, self.settings)
        return model, base

    def _review_frozen(self, *, adds_tokens: bool) -> None:
        """Refuses wrong patterns before any weights are read, and says what may not have been meant."""
        _ = self.skeleton_as_trained  # building it tries the patterns
        stock, patterns = self.skeleton, self.settings.model.freeze
        if tied := frozen_by_a_tie(stock, patterns):
            say(f"model.freeze also freezes {', '.join(tied)}, which is tied to a weight that it names.")
        if adds_tokens and stock.get_input_embeddings().weight in set(named_by(stock, patterns).values()):
            warn("model.freeze freezes the embeddings, so the tokens that this task adds will not be learned.")
