"""The step of the backends in which PyTorch's optimizer works on the model's own parameters."""

import math
from abc import abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from accel_train.engine.backends.base import Backend, MicroBatch, Tensors
from accel_train.models.networks.base import Inputs
from accel_train.optim.optimizers import set_rate
from accel_train.tasks.base import Task


class SteppingBackend(Backend):
    _optimizer: torch.optim.Optimizer

    @abstractmethod
    def _accumulate(self, task: Task, inputs: Inputs, factor: float, last: bool) -> Tensor:
        """Adds the gradient of `factor` times the loss, averaged over the ranks, and returns the loss."""

    def step(
        self, task: Task, batches: Iterable[MicroBatch], total_weight: float, rate: float, loss_scale: float | None
    ) -> tuple[Tensor, Tensor]:
        factor = self._setup.cluster.size * (loss_scale or 1) / total_weight
        losses = [self._accumulate(task, inputs, factor, last).detach() for inputs, last in batches]

        parameters = [each for each in self._trained.values() if each.grad is not None]
        gradients = [each.grad for each in parameters if each.grad is not None]
        if loss_scale:
            torch._foreach_mul_(gradients, 1 / loss_scale)
        norm = self._whole(nn.utils.get_total_norm(gradients))
        if not loss_scale or math.isfinite(norm):  # only fp16 waits for the device
            if self._choice.global_clip:
                nn.utils.clip_grads_with_norm_(parameters, self._choice.global_clip, norm)
            set_rate(self._optimizer, rate)
            self._optimizer.step()
        self._optimizer.zero_grad()
        return torch.stack(losses).sum(), norm

    def optimizer_state(self) -> Tensors:
        return ((label, self._whole(tensor)) for label, tensor in self._slots().items())

    def set_optimizer_state(self, tensors: Tensors) -> None:
        slots = self._slots()
        for label, whole in tensors:
            if label in slots:  # ZeRO also keeps state for parameters that never get a gradient
                self._overwrite(slots[label], whole)

    def _slots(self) -> dict[str, Tensor]:
        state = self._optimizer.state
        return {
            f"{name}/{key}": slot for name, each in self._trained.items() for key, slot in state.get(each, {}).items()
        }
