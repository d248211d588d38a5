"""`optimizer.name` chooses among these optimizers, each with its own options.

Torch is imported only to build one, so that settings are checked without it.
"""

from __future__ import annotations

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import Field, NegativeFloat, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from accel_train.config.settings import WHOLE_RUN, OptimizerSettings, Settings
from accel_train.models.kinds import Role
from accel_train.registry import OPTIMIZERS

if TYPE_CHECKING:
    import torch
    from torch.nn import Parameter
    from torch.optim import Optimizer

    from accel_train.models.structure import Traits

Beta = Annotated[float, Field(ge=0, lt=1)]
_RATIO, _TRAITS = "ratio_to_base_lr", "accel_train_traits"


class OptimizerChoice(OptimizerSettings):
    """These settings build their optimizer. The schedule scales the `lr` of all its groups alike."""

    needs_whole_tensors: ClassVar[bool] = True
    """Clear it only if the update reads no tensor's shape or norm, which would be silently wrong on shards."""
    takes_dtensors: ClassVar[bool] = False
    """Set it if the update is right on FSDP2's `DTensor`s, which keep their shapes, though it needs whole tensors."""

    @abstractmethod
    def build(self, parameters: Sequence[Parameter]) -> Optimizer:
        """Returns an optimizer whose state for each parameter is made of tensors alone."""

    @property
    def state_floats(self) -> int:
        """It keeps this many floats of state for each weight, by default as many as Adam."""
        return 2

    @property
    def global_clip(self) -> float:
        """The step clips all the gradients together to this norm, unless it is 0."""
        return self.max_grad_norm

    def groups(self, parameters: Sequence[Parameter], *, decay_vectors: bool = False) -> list[dict[str, Any]]:
        """Returns the matrices, then the vectors. An empty group is left out, since it cannot be sharded."""
        matrices = [parameter for parameter in parameters if parameter.ndim > 1]
        vectors = [parameter for parameter in parameters if parameter.ndim <= 1]
        decays = [(matrices, self.weight_decay), (vectors, self.weight_decay if decay_vectors else 0.0)]
        return [{"params": members, "weight_decay": decay} for members, decay in decays if members]


@OPTIMIZERS.register("adamw")
class AdamWChoice(OptimizerChoice):
    """Adam with decoupled weight decay, in PyTorch's fused kernel."""

    needs_whole_tensors: ClassVar[bool] = False

    name: str = "adamw"
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """How slowly the averages of the gradient and of its square forget."""
    eps: PositiveFloat = 1e-8
    """Added to the root of the average square."""

    def build(self, parameters: Sequence[Parameter]) -> Optimizer:
        from torch.optim import AdamW

        return AdamW(self.groups(parameters), lr=self.lr, betas=self.betas, eps=self.eps, fused=True)


@OPTIMIZERS.register("sgd")
class SGDChoice(OptimizerChoice):
    """Gradient descent. Weight decay is added to the gradient."""

    needs_whole_tensors: ClassVar[bool] = False

    name: str = "sgd"
    momentum: Annotated[Beta, WHOLE_RUN] = 0.0
    """The share of the last update that is added to this one."""

    @property
    def state_floats(self) -> int:
        return 1 if self.momentum else 0

    def build(self, parameters: Sequence[Parameter]) -> Optimizer:
        from torch.optim import SGD

        return SGD(self.groups(parameters), lr=self.lr, momentum=self.momentum)


@OPTIMIZERS.register("adafactor")
class AdafactorChoice(OptimizerChoice):
    """Adafactor as Transformers defines it, with the defaults that T5 is fine-tuned with."""

    takes_dtensors: ClassVar[bool] = True

    name: str = "adafactor"
    lr: NonNegativeFloat = 1e-3
    """The peak learning rate."""
    max_grad_norm: NonNegativeFloat = 0.0
    """Gradients are clipped to this norm; off by default, since `clip_threshold` already bounds the update."""
    eps: tuple[PositiveFloat, NonNegativeFloat] = (1e-30, 1e-3)
    """What is added to each squared gradient, and the least scale of a tensor under `scale_parameter`."""
    clip_threshold: PositiveFloat = 1.0
    """A tensor's update is scaled down to this root mean square, before the learning rate."""
    decay_rate: NegativeFloat = -0.8
    """At step t the newest squared gradient has the weight t ** decay_rate in the average."""
    beta1: Annotated[Beta | None, WHOLE_RUN] = None
    """Momentum of the update, at one more float for each weight."""
    scale_parameter: bool = False
    """Multiplies a tensor's rate by the root mean square of its weights."""
    relative_step: bool = False
    """The rate at step t is min(0.01, 1/√t). It needs `lr=1`, and the schedule multiplies it."""
    warmup_init: bool = False
    """With `relative_step`, the rate is min(t/1e6, 1/√t)."""

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.warmup_init and not self.relative_step:
            raise ValueError(
                "optimizer.warmup_init=true has no effect without optimizer.relative_step=true; "
                "set that, or use schedule.warmup"
            )
        if self.relative_step and self.lr != 1:
            raise ValueError(
                f"optimizer.relative_step=true chooses its own rate, in place of optimizer.lr={self.lr}; "
                "set optimizer.lr=1, or optimizer.relative_step=false"
            )
        if not self.scale_parameter and self.eps[1] != AdafactorChoice.model_fields["eps"].default[1]:
            raise ValueError(
                f"the second value of optimizer.eps, {self.eps[1]}, has no effect without "
                "optimizer.scale_parameter=true; set that, or leave the value at 0.001"
            )
        return self

    @property
    def state_floats(self) -> int:
        return 1 if self.beta1 else 0  # a matrix's row and column averages round to nothing

    def build(self, parameters: Sequence[Parameter]) -> Optimizer:
        from accel_train.optim.adafactor import Adafactor

        return Adafactor(self.groups(parameters), **self.model_dump(exclude={"name", "max_grad_norm"}))


@OPTIMIZERS.register("muon")
class MuonChoice(OptimizerChoice):
    """Muon for the hidden matrices, and AdamW for embeddings, heads and vectors. Its rates compare with AdamW's."""

    takes_dtensors: ClassVar[bool] = True

    name: str = "muon"
    momentum: Beta = 0.95
    """How slowly the hidden matrices' average of the gradient forgets."""
    momentum_warmup: NonNegativeInt = 0
    """Steps in which the momentum rises from 0.8, since the gradients of random weights soon go stale."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """The same for AdamW's averages of the gradient and of its square."""
    eps: PositiveFloat = 1e-8
    """Added to the root of AdamW's average square."""
    embedding_lr_scale: NonNegativeFloat = 1.0
    """The embeddings' rate, as a multiple of `lr`."""
    head_lr_scale: NonNegativeFloat = 1.0
    """The same for the output layer, and so for embeddings that are tied to it."""

    def build(self, parameters: Sequence[Parameter]) -> Optimizer:
        from accel_train.optim.muon import Muon

        scales, alike = {Role.EMBEDDING: self.embedding_lr_scale, Role.HEAD: self.head_lr_scale}, defaultdict(list)
        for parameter in parameters:
            role, split, is_output = getattr(parameter, _TRAITS)
            # A tied table would diverge at the high rate that suits one which is only looked up.
            alike[Role.HEAD if is_output and role is Role.EMBEDDING else role, split].append(parameter)
        groups = []
        for (role, split), members in alike.items():
            # Decay goes with the rate, and the embeddings' may be many times the others'.
            scale = scales.get(role, 1.0)
            decay = 0.0 if role is Role.VECTOR else self.weight_decay / max(1.0, scale)
            options = {"lr": self.lr * scale, "weight_decay": decay, "orthogonal": role is Role.MATRIX, "split": split}
            groups.append({"params": members, **options})
        return Muon(groups, self.model_dump(include={"lr", "momentum", "momentum_warmup", "betas", "eps"}))


@OPTIMIZERS.register("openai_adam")
class OpenAIAdamChoice(OptimizerChoice):
    """The Adam that OpenAI GPT was trained with."""

    name: str = "openai_adam"
    max_grad_norm: NonNegativeFloat = 1.0
    """Each tensor's gradient is clipped to this norm on its own; 0 turns clipping off."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """How slowly the averages of the gradient and of its square forget."""
    eps: PositiveFloat = 1e-8
    """Added to the root of the average square, before its bias is corrected."""
    decay_vectors: bool = False
    """Applies `weight_decay` to biases and norms too."""

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.decay_vectors and not self.weight_decay:
            raise ValueError(
                "optimizer.decay_vectors=true has no effect with optimizer.weight_decay=0; "
                "set a decay, or optimizer.decay_vectors=false"
            )
        return self

    @property
    def global_clip(self) -> float:
        return 0.0

    def build(self, parameters: Sequence[Parameter]) -> Optimizer:
        from accel_train.optim.openai_adam import OpenAIAdam

        groups = self.groups(parameters, decay_vectors=self.decay_vectors)
        return OpenAIAdam(groups, **self.model_dump(exclude={"name", "decay_vectors"}))


def role_of(parameter: Parameter) -> Role:
    """Returns the role of one of the parameters that `OptimizerChoice.build` is given."""
    return getattr(parameter, _TRAITS).role


def build_optimizer(
    choice: OptimizerChoice, traits: Mapping[Parameter, Traits], compute_dtype: torch.dtype
) -> Optimizer:
    """Builds it for `set_lr`. Each group holds its own ratio, since ZeRO copies groups and drops empty ones."""
    for parameter, own in traits.items():
        setattr(parameter, _TRAITS, own)
    optimizer = choice.build(list(traits))
    # Where no group is set apart, their rate may be PyTorch's default, which `optimizer.lr` is to replace.
    differ = any(group.get("lr") != optimizer.defaults.get("lr") for group in optimizer.param_groups)
    for group in optimizer.param_groups:
        group[_RATIO] = float(group.get("lr", choice.lr)) / choice.lr if differ and choice.lr else 1.0
        group.setdefault("compute_dtype", compute_dtype)
    return optimizer


def set_lr(optimizer: Optimizer, lr: float) -> None:
    """Gives `lr` to a group that was built with `optimizer.lr`. The others keep their ratios to it."""
    for group in optimizer.param_groups:
        group["lr"] = lr * group[_RATIO]


def optimizer_of(settings: Settings) -> OptimizerChoice:
    assert isinstance(settings.optimizer, OptimizerChoice)
    return settings.optimizer
