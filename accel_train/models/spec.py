"""A model less its weights: small enough to send to every rank, and enough to build it there."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from accel_train.config.settings import ModelSettings
from accel_train.models.kinds import ModelKind
from accel_train.models.loading import random_model
from accel_train.models.lora import LoraBase, choose_trained, halve_base


@dataclass(frozen=True)
class ModelSpec:
    kind: ModelKind
    config: PreTrainedConfig
    generation_config: GenerationConfig | None
    settings: ModelSettings
    base: LoraBase | None
    halved: bool
    """Whether the base is held in bf16."""
    ties: dict[str, str]
    """For each further name of a parameter, its first. The config does not say: Flan-T5's claims a tied head."""
    buffers: dict[str, Tensor]

    @classmethod
    def of(
        cls, model: PreTrainedModel, kind: ModelKind, settings: ModelSettings, base: LoraBase | None, *, halved: bool
    ) -> Self:
        """From the stock model, before it has adapters."""
        first = {id(parameter): name for name, parameter in model.named_parameters()}
        names = {name: first[id(each)] for name, each in model.named_parameters(remove_duplicate=False)}
        return cls(
            kind,
            copy.deepcopy(model.config),
            getattr(model, "generation_config", None),
            settings,
            base,
            halved,
            ties={name: target for name, target in names.items() if name != target},
            buffers=dict(model.named_buffers()),
        )

    def blank(self) -> PreTrainedModel:
        """The model with weights that were never written, which take no memory until they are."""
        model = self.blank_stock()
        choose_trained(model, self.kind, self.settings, self.base)
        if self.halved:
            halve_base(model, blank=True)
        return model

    def blank_stock(self) -> PreTrainedModel:
        """The same with no adapters, and nothing frozen."""
        with no_init_weights():  # which also leaves every weight untied
            model = random_model(self.kind, self.config, self.settings.trust_remote_code)
        for name, target in self.ties.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(target))
        for name, buffer in self.buffers.items():
            model.get_buffer(name).copy_(buffer)
        if self.generation_config:
            model.generation_config = self.generation_config
        return model


def saved_tensors(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    """The parameters and lasting buffers themselves, under their own names. A tied one comes once."""
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor
