"""All of a run's model but its weights: the tokenizer, the config and the task."""

from dataclasses import dataclass
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any, Self

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from accel_train.config.settings import Settings
from accel_train.data.corpus import Corpus
from accel_train.errors import UserError
from accel_train.models.configs import (
    follow_tokenizer,
    generation_config,
    misconfigured,
    model_origin,
    read_config,
    starting_config,
)
from accel_train.models.costs import Costs
from accel_train.models.kinds import ModelKind
from accel_train.models.loading import grow_embeddings, position_limit, random_model, saved_model
from accel_train.models.origin import Origin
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

    @classmethod
    def new(cls, settings: Settings, corpus: Corpus | None) -> Self:
        task = TASKS[settings.task.name]
        config = starting_config(settings.model, task.kind)
        tokenizer = starting_tokenizer(settings, config, corpus)
        task(settings, tokenizer, config).customise(corpus)
        follow_tokenizer(config, tokenizer, settings.model)
        blueprint = cls(
            settings, tokenizer, config, model_origin(settings.model) if settings.model.pretrained else None
        )
        if not settings.model.pretrained and (limit := position_limit(blueprint.skeleton)):
            tokenizer.model_max_length = limit
        return blueprint

    @classmethod
    def saved(cls, settings: Settings, folder: Path) -> Self:
        """From a checkpoint or a final model."""
        origin = Origin("model", str(folder), None, settings.model.trust_remote_code)
        return cls(settings, read_tokenizer(origin), read_config(origin), origin)

    def __reduce__(self) -> tuple[Any, ...]:
        """Travels between ranks without its skeleton."""
        return type(self), (self.settings, self.tokenizer, self.config, self.weights)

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
        return Costs.of(self.skeleton)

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
        """On the CPU, so that random weights are the same on any device."""
        torch.manual_seed(self.settings.seed)
        if self.weights is None:
            model = random_model(self.kind, self.config, self.settings.model.trust_remote_code)
        else:
            model = saved_model(self.kind, self.config, self.weights)
            grow_embeddings(model, len(self.tokenizer))
        if model.can_generate():
            model.generation_config = generation_config(model, self.settings.generation)
        return model
