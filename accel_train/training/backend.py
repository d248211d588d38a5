"""How gradients are made, shared and applied: the one place where ways of distributing a run differ."""

import os
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn

from accel_train.config.settings import Settings
from accel_train.errors import UserError
from accel_train.models.networks.base import Inputs, Network
from accel_train.optim.optimizers import OptimizerChoice
from accel_train.tasks.base import Counts, Task
from accel_train.training.cluster import Cluster
from accel_train.training.hardware import Hardware


class Objective(nn.Module):
    """The one module that is prepared. The loss is made inside its `forward`, where a wrapper's hooks see it."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, task: Task, inputs: Inputs) -> tuple[Tensor, Counts]:
        return task.loss(self.network, inputs)


def refuse_unsupported_launch() -> None:
    for variable, name in (("ACCELERATE_USE_DEEPSPEED", "DeepSpeed"), ("ACCELERATE_USE_FSDP", "FSDP")):
        if os.environ.get(variable, "").lower() == "true":
            raise UserError(
                f"The launcher's config asks for {name}, which this version does not support. "
                "Launch with --config_file $(accel-train launch-config ddp)."
            )


class Backend:
    """Every process holds the whole model: one process, or DDP."""

    def __init__(self, network: Network, settings: Settings, cluster: Cluster, hardware: Hardware) -> None:
        self.name = "single" if cluster.size == 1 else "ddp"
        self._model, self._ranks = network.model, cluster.size
        self._accelerator = Accelerator(
            cpu=cluster.cpu_only,
            mixed_precision="no" if hardware.precision == "fp32" else hardware.precision,
            dynamo_backend="no",  # it would compile the whole module, and again for every length
            kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)],
        )
        if hardware.precision == "fp16" and cluster.cpu_only:  # where Accelerate would silently use fp32
            self._accelerator.native_amp, self._accelerator.scaler = True, torch.amp.GradScaler("cpu")

        choice = settings.optimizer
        assert isinstance(choice, OptimizerChoice)
        self._clip = choice.global_clip
        self._parameters = {name: each for name, each in self._model.named_parameters() if each.requires_grad}
        optimizer = choice.build(list(self._parameters.values()))
        self._objective, self._optimizer = self._accelerator.prepare(Objective(network), optimizer)

    def accumulate(self, task: Task, inputs: Inputs, total_weight: float, *, last: bool) -> Tensor:
        """Adds a micro-batch's part of the step's gradient, and returns its summed loss."""
        with nullcontext() if last else self._accelerator.no_sync(self._objective):
            loss, _ = self._objective(task, inputs)
            self._accelerator.backward(loss * (self._ranks / total_weight))  # ranks average their gradients
        return loss.detach()

    def update(self, rate: float) -> tuple[Tensor, bool]:
        """Steps the optimizer. Returns the gradient's norm before clipping, and whether fp16 overflow skipped it."""
        self._accelerator.unscale_gradients()
        parameters = self._parameters.values()
        norm = nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
        if self._clip:
            nn.utils.clip_grads_with_norm_(parameters, self._clip, norm)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        # Accelerate's own flag misses a skip inside a fused optimizer.
        scaler = self._accelerator.scaler
        scale = scaler and scaler.get_scale()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm, bool(scaler) and scaler.get_scale() < scale

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors under their stock names; a tied one comes once."""
        seen = set()
        for name, tensor in self._model.state_dict(keep_vars=True).items():
            if id(tensor) not in seen:
                seen.add(id(tensor))
                yield name, tensor.detach()

    def set_weights(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in self.weights():
            tensor.copy_(tensors[name])

    def optimizer_state(self) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors, each under `<parameter>/<state>`."""
        for name, parameter in self._parameters.items():
            for key, tensor in self._optimizer.state.get(parameter, {}).items():
                yield f"{name}/{key}", tensor

    def set_optimizer_state(self, tensors: Mapping[str, Tensor]) -> None:
        ordered = [each for group in self._optimizer.param_groups for each in group["params"]]
        places = {parameter: place for place, parameter in enumerate(ordered)}
        state: dict[int, dict[str, Tensor]] = {}
        for label, tensor in tensors.items():
            name, _, key = label.rpartition("/")
            state.setdefault(places[self._parameters[name]], {})[key] = tensor
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": state})

    def scaler_state(self) -> dict[str, Any]:
        return self._accelerator.scaler.state_dict() if self._accelerator.scaler else {}

    def set_scaler_state(self, state: dict[str, Any]) -> None:
        if state and self._accelerator.scaler:
            self._accelerator.scaler.load_state_dict(state)
