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
    """A subclass builds an optimizer. Its Pydantic fields are `optimizer.*` settings, and it inherits `lr`."""

    needs_whole_tensors: ClassVar[bool] = True
    """While this is true, ZeRO and FSDP2 are refused. Clear it only if the update reads no tensor's shape or norm."""
    takes_dtensors: ClassVar[bool] = False
    """Set this to allow FSDP2 alone, if the update needs whole tensors but is right on `DTensor`s."""

    @abstractmethod
    def build(self, parameters: Sequence[Parameter]) -> Optimizer:
        """Returns a PyTorch optimizer whose state is made of tensors alone.

        Each group's `lr` is its peak learning rate, and the schedule scales all groups alike.
        """

    @property
    def state_floats(self) -> int:
        """Gives the floats of state for each weight, for the memory estimate. The default is Adam's 2."""
        return 2

    @property
    def global_clip(self) -> float:
        """The step clips all the gradients together to this norm, unless it is 0."""
        return self.max_grad_norm

    def groups(self, parameters: Sequence[Parameter], *, decay_vectors: bool = False) -> list[dict[str, Any]]:
        """Returns parameter groups: the matrices with weight decay, and the vectors without.

        An empty group is left out, since it cannot be sharded.
        """
        matrices = [parameter for parameter in parameters if parameter.ndim > 1]
        vectors = [parameter for parameter in parameters if parameter.ndim <= 1]
        decays = [(matrices, self.weight_decay), (vectors, self.weight_decay if decay_vectors else 0.0)]
        return [{"params": members, "weight_decay": decay} for members, decay in decays if members]


@OPTIMIZERS.register("adamw")
class AdamWChoice(OptimizerChoice):
    """AdamW is Adam with decoupled weight decay. It runs in PyTorch's fused kernel."""

    needs_whole_tensors: ClassVar[bool] = False

    name: str = "adamw"
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Sets the decay rates for the averages of the gradient and its square."""
    eps: PositiveFloat = 1e-8
    """Sets the epsilon in the update's denominator."""

    def build(self, parameters: Sequence[Parameter]) -> Optimizer:
        from torch.optim import AdamW

        return AdamW(self.groups(parameters), lr=self.lr, betas=self.betas, eps=self.eps, fused=True)


@OPTIMIZERS.register("sgd")
class SGDChoice(OptimizerChoice):
    """SGD is stochastic gradient descent. Its weight decay is added to the gradient."""

    needs_whole_tensors: ClassVar[bool] = False

    name: str = "sgd"
    momentum: Annotated[Beta, WHOLE_RUN] = 0.0
    """Adds this share of the last update to each new one."""

    @property
    def state_floats(self) -> int:
        return 1 if self.momentum else 0

    def build(self, parameters: Sequence[Parameter]) -> Optimizer:
        from torch.optim import SGD

        return SGD(self.groups(parameters), lr=self.lr, momentum=self.momentum)


@OPTIMIZERS.register("adafactor")
class AdafactorChoice(OptimizerChoice):
    """Adafactor follows Transformers' definition, with the defaults for fine-tuning T5."""

    takes_dtensors: ClassVar[bool] = True

    name: str = "adafactor"
    lr: NonNegativeFloat = 1e-3
    """Sets the peak learning rate."""
    max_grad_norm: NonNegativeFloat = 0.0
    """Gradient clipping is off by default, because `clip_threshold` already bounds the update."""
    eps: tuple[PositiveFloat, NonNegativeFloat] = (1e-30, 1e-3)
    """The first is added to each squared gradient. The second is a tensor's least scale under `scale_parameter`."""
    clip_threshold: PositiveFloat = 1.0
    """A tensor's update is scaled down to this root mean square, before the learning rate."""
    decay_rate: NegativeFloat = -0.8
    """At step t the newest squared gradient has the weight t ** decay_rate in the average."""
    beta1: Annotated[Beta | None, WHOLE_RUN] = None
    """Turns on momentum, which costs one more float for each weight."""
    scale_parameter: bool = False
    """Multiplies a tensor's learning rate by the root mean square of its weights."""
    relative_step: bool = False
    """Makes the learning rate at step t min(0.01, 1/√t), times the schedule. It needs `optimizer.lr=1`."""
    warmup_init: bool = False
    """With `relative_step`, makes the learning rate min(t/1e6, 1/√t)."""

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
    """Muon updates the hidden matrices, and AdamW updates the embeddings, heads and vectors."""

    takes_dtensors: ClassVar[bool] = True

    name: str = "muon"
    momentum: Beta = 0.95
    """Sets the momentum of the hidden matrices."""
    momentum_warmup: NonNegativeInt = 0
    """The momentum rises from 0.8 over this many steps, since the gradients of random weights soon go stale."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """Sets AdamW's decay rates for the averages of the gradient and its square."""
    eps: PositiveFloat = 1e-8
    """Sets AdamW's epsilon."""
    embedding_lr_scale: NonNegativeFloat = 1.0
    """Multiplies the learning rate of the embeddings."""
    head_lr_scale: NonNegativeFloat = 1.0
    """Multiplies the learning rate of the output layer, and of embeddings that are tied to it."""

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
    """This is the variant of Adam that trained OpenAI GPT. It applies weight decay after the step."""

    name: str = "openai_adam"
    max_grad_norm: NonNegativeFloat = 1.0
    """Each tensor's gradient is clipped to this norm on its own; 0 turns clipping off."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Sets the decay rates for the averages of the gradient and its square."""
    eps: PositiveFloat = 1e-8
    """Sets the epsilon, which is added to the root of the average square before bias correction."""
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
