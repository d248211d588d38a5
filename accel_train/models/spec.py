"""A spec is all of a model but its weights. It is small enough to send to every rank, and builds the model there."""

import copy
import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.initialization import no_init_weights

from accel_train.config.settings import ModelSettings
from accel_train.models.configs import read_config
from accel_train.models.costs import ModelCosts
from accel_train.models.freezing import freeze, train_token_rows
from accel_train.models.kinds import ModelKind
from accel_train.models.lora import LoraBase, add_adapters, halve_base
from accel_train.models.overrides import misconfigured
from accel_train.models.quantization import quantize_frozen, quantized_layers
from accel_train.models.source import ModelSource
from accel_train.models.tokenizers import read_tokenizer
from accel_train.models.untrained_tokens import TaskTokens


@dataclass(frozen=True)
class ModelSpec:
    """It is made from configs alone. `open_weights` then adds the last three fields, which only the weights tell."""

    kind: ModelKind
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    settings: ModelSettings
    source: ModelSource | None
    """The weights are read from there, or else drawn at random."""
    base: LoraBase | None = None
    adapters: Path | None = None
    """Under LoRA, what has been trained so far is read from this checkpoint."""
    tokens: TaskTokens | None = None
    """In a run that is about to begin, the task brings these to the pretrained weights."""
    ties: Mapping[str, str] | None = None
    """It gives the first name of a parameter for each further one. Flan-T5's config, for one, claims a false tie."""
    buffers: Mapping[str, Tensor] = field(default_factory=dict)
    """These are the constants that a model computes for itself, and does not save."""
    generation_config: GenerationConfig | None = None

    @classmethod
    def saved(cls, folder: Path, kind: ModelKind, settings: ModelSettings) -> Self:
        """Reads that of a checkpoint or a final model."""
        source, base = ModelSource("model", str(folder), None, settings.trust_remote_code), LoraBase.read(folder)
        return cls(kind, read_config(source), read_tokenizer(source), settings, source, base, folder if base else None)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out what is cached."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def build_stock(self) -> PreTrainedModel:
        """Returns the plain Transformers model on `meta`, where it has shapes and no storage."""
        try:
            with torch.device("meta"), nullcontext() if self.ties is None else no_init_weights():  # which ties nothing
                model = random_model(self.kind, self.config, self.settings.trust_remote_code)
        except (ValueError, KeyError, RuntimeError, ZeroDivisionError) as error:
            if not self.settings.config:
                raise
            raise misconfigured(self.settings.config, error) from error
        tied = {name: model.get_parameter(first) for name, first in (self.ties or {}).items()}
        for name, tensor in {**tied, **copy.deepcopy(self.buffers)}.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, tensor)
        if self.generation_config:
            model.generation_config = self.generation_config
        return model

    def build(self, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        """Returns the model on `meta` as it is trained in `dtype`, with its adapters and its frozen parts."""
        model = self._build_unquantized()
        if self.base and self.settings.quantize:
            quantize_frozen(model)
        if self.halves_base(dtype):
            halve_base(model)
        return model

    @cached_property
    def skeleton(self) -> PreTrainedModel:
        """This stock model on `meta` is shared by all who only look at it."""
        return self.build_stock()

    @cached_property
    def costs(self) -> ModelCosts:
        return ModelCosts.of(self._build_unquantized() if self.base or self.settings.freeze else self.skeleton)

    @cached_property
    def quantized_weights(self) -> int:
        layers = quantized_layers(self.build()).values() if self.settings.quantize else ()
        return sum(math.prod(each.shape) for each in layers)

    def halves_base(self, dtype: torch.dtype) -> bool:
        """Tells whether LoRA's base is held in half precision. It is not in fp16, whose range a weight may leave."""
        return self.base is not None and dtype == torch.bfloat16

    def _build_unquantized(self) -> PreTrainedModel:
        model = self.build_stock()
        if self.base:
            with torch.device("meta"):
                add_adapters(model, self.kind, self.settings, self.base)
        else:
            freeze(model, self.settings.freeze)
            train_token_rows(model)
        return model


def random_model(kind: ModelKind, config: PreTrainedConfig, trust_remote_code: bool = False) -> PreTrainedModel:
    """Builds a stock model in fp32 on the default device, with weights from PyTorch's generator."""
    auto_class = getattr(transformers, kind.auto_class)
    model = auto_class.from_config(copy.deepcopy(config), dtype=torch.float32, trust_remote_code=trust_remote_code)
    # The T5s since v1.1 have a head of their own. Transformers ties it anyway, and the first loss is then above 200.
    if config.model_type in ("t5", "mt5", "umt5") and not getattr(config, "scale_decoder_outputs", False):
        model.lm_head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        nn.init.normal_(model.lm_head.weight, std=config.d_model**-0.5)
    return model
