"""Implements Muon (Jordan et al. 2024) for hidden matrices, with AdamW for all other parameters."""

import math
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from accel_train.models.structure import Split
from accel_train.optim.batched import BatchedOptimizer, stack_size

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
"""Five steps of this quintic take each singular value above 1/500 of the norm to between 0.68 and 1.2."""
_FIRST_MOMENTUM = 0.8
_ADAM_RMS = 0.2
"""An update gets the root mean square that Adam's usually has, so that Adam's rates carry over (Liu et al. 2025)."""


class Muon(BatchedOptimizer):
    """A group with `orthogonal` set takes Muon's step, in the parts of its `split`. Any other takes AdamW's."""

    def initial_state(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        keys = ["exp_avg"] if group["orthogonal"] else ["exp_avg", "exp_avg_sq"]
        return {key: torch.zeros_like(parameter) for key in keys}

    def update(self, parameters: list[Tensor], gradients: list[Tensor], group: dict[str, Any], step: int) -> None:
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        (self._muon if group["orthogonal"] else self._adam)(parameters, gradients, group, step)

    def _muon(self, parameters: list[Tensor], gradients: list[Tensor], group: dict[str, Any], step: int) -> None:
        momenta, momentum = self.states(parameters, "exp_avg"), group["momentum"]
        if step < group["momentum_warmup"]:
            momentum -= max(0.0, momentum - _FIRST_MOMENTUM) * (1 - step / group["momentum_warmup"])
        torch._foreach_lerp_(momenta, gradients, 1 - momentum)
        torch._foreach_lerp_(gradients, momenta, momentum)  # Nesterov's
        mesh = parameters[0].device_mesh if isinstance(parameters[0], DTensor) else self._mesh
        count = stack_size(parameters[0]) * (1 if mesh is None else mesh.size(-1))
        for start in range(0, len(parameters), count):
            updates = self._shared_out(torch.stack(gradients[start : start + count]), group)
            torch._foreach_add_(parameters[start : start + count], updates.unbind(), alpha=-group["lr"])

    def _adam(self, parameters: list[Tensor], gradients: list[Tensor], group: dict[str, Any], step: int) -> None:
        first, second = group["betas"]
        means, squares = self.states(parameters, "exp_avg"), self.states(parameters, "exp_avg_sq")
        torch._foreach_lerp_(means, gradients, 1 - first)
        torch._foreach_mul_(gradients, gradients)
        torch._foreach_lerp_(squares, gradients, 1 - second)
        correction, roots = math.sqrt(1 - second**step), torch._foreach_sqrt(squares)
        torch._foreach_add_(roots, group["eps"] * correction)
        torch._foreach_addcdiv_(parameters, means, roots, value=-group["lr"] * correction / (1 - first**step))

    def _shared_out(self, stack: Tensor, group: dict[str, Any]) -> Tensor:
        """Orthogonalises [matrices, ...]. Each is whole on one rank meanwhile, and comes back as it was laid out."""
        # Two backends agree in fp32. In a bf16 run they cannot anyway, and a GPU's products are then many times faster.
        dtype = torch.bfloat16 if group["compute_dtype"] == torch.bfloat16 else torch.float32
        if not isinstance(stack, DTensor) and self._mesh is None:
            return _update(stack, group["split"], dtype)
        spread = stack if isinstance(stack, DTensor) else DTensor.from_local(stack, self._mesh, [Replicate()])
        # Where nodes are replicas, each does it all, and nothing passes between them.
        owned = spread.redistribute(placements=[*spread.placements[:-1], Shard(0)])
        if len(own := owned.to_local()):
            own = _update(own, group["split"], dtype)
        done = DTensor.from_local(own, owned.device_mesh, owned.placements, shape=owned.shape, stride=owned.stride())
        done = done.redistribute(placements=spread.placements)
        return done if isinstance(stack, DTensor) else done.to_local()

    @cached_property
    def _mesh(self) -> DeviceMesh | None:
        """Under DDP it holds the replicas, which have the same gradients."""
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return None
        return init_device_mesh(self.param_groups[0]["params"][0].device.type, (dist.get_world_size(),))


def orthogonalise(matrices: Tensor) -> Tensor:
    """Keeps the singular vectors of each of [..., rows, columns], and brings its singular values near to 1."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = (matrices.mT if is_tall else matrices).flatten(0, -3)  # the Gram matrix is then the smaller one
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-20)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).reshape(matrices.shape)


def _update(stack: Tensor, split: Split | None, dtype: torch.dtype) -> Tensor:
    def scaled(matrices: Tensor) -> Tensor:
        return orthogonalise(matrices.to(dtype)).to(stack.dtype).mul_(_ADAM_RMS * math.sqrt(max(matrices.shape[-2:])))

    return (split.join(map(scaled, split.parts(stack))) if split else scaled(stack)).contiguous()
