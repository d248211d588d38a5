"""DeepSpeed ZeRO runs at any stage.

DeepSpeed is run in fp32, with autocast inside the model and our loss scale, as the other backends are. Its own half
precision would round the weights before it takes their master copy.
"""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from accelerate import DeepSpeedPlugin
from deepspeed import utils as fragments
from torch import Tensor
from torch.nn import functional as F
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from accel_train.config.settings import Settings
from accel_train.console import say
from accel_train.distributed.backend import Backend, refuse_wrong_on_shards
from accel_train.distributed.hardware import ShardFractions
from accel_train.errors import UserError
from accel_train.models.structure import Tensors
from accel_train.models.weights import allocate
from accel_train.optim.optimizers import set_lr

_OURS = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_clipping": "optimizer.max_grad_norm",
    "optimizer": "optimizer.*",
    "scheduler": "schedule.*",
    **dict.fromkeys(["fp16", "bf16", "amp", "torch_autocast"], "train.precision"),
}
"""The recipe decides these keys of a DeepSpeed config, through these settings."""


class ZeRO(Backend):
    """Shards the optimizer's state at stage 1, the gradients too at 2, and the weights too at 3."""

    _stage: int
    _offloads_weights: bool
    _offloads_optimizer: bool

    @classmethod
    def check(cls, settings: Settings) -> None:
        refuse_wrong_on_shards(settings, as_dtensors=False)
        plugin = DeepSpeedPlugin(zero3_init_flag=False)
        config = plugin.deepspeed_config
        if plugin.zero_stage not in (1, 2, 3):
            raise UserError(f"ZeRO stage {plugin.zero_stage} shards nothing. Give 1, 2 or 3, or use the ddp config.")
        if (steps := config["gradient_accumulation_steps"]) not in (1, "auto"):
            raise UserError(
                f"The launcher's gradient_accumulation_steps={steps} would change the batch. Remove it: "
                "train.batch_size is the whole step, and train.micro_batch_size sets what one pass holds."
            )
        for key, setting in _OURS.items():
            value = config.get(key, "auto")
            if (value.get("enabled", True) if isinstance(value, dict) else value) not in ("auto", False):
                say(f"The DeepSpeed config's {key} is set aside: {setting} holds.")

    @property
    def fractions(self) -> ShardFractions:
        shard = 1 / self.world.size
        on_gpu = self.hardware.device.type == "cuda"
        return ShardFractions(
            weights=1 if self._stage < 3 else 0 if self._offloads_weights and on_gpu else shard,
            gradients=1 if self._stage < 2 else shard,
            optimizer=0 if self._offloads_optimizer and on_gpu else 1.5 * shard,  # with its master copy of the weights
        )

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[None]:
        self._engine.set_gradient_accumulation_boundary(last)
        yield

    def backward(self, loss: Tensor, factor: float, loss_scale: float | None) -> None:
        if loss_scale:
            self._zero.override_loss_scale(loss_scale)
        self._engine.backward(loss * (factor * self.world.size))  # the ranks' gradients are averaged

    def _step(self, lr: float, loss_scale: float | None) -> Tensor:
        set_lr(self._zero.optimizer, lr)
        self._engine.step()
        return torch.tensor(math.inf if self._zero.overflow else float(self._engine.get_global_grad_norm()))

    def optimizer_state(self) -> Tensors:
        self._link_state()
        state: dict[str, Tensor] = next(iter(self._zero.optimizer.state.values()), {})
        for name, parameter in self._trained.items():
            for key, flat in state.items():
                yield f"{name}/{key}", fragments.safe_get_full_optimizer_state(parameter, key) if flat.ndim else flat

    def load_optimizer_state(self, tensors: Tensors) -> None:
        self._link_state()
        parameters = self._trained
        for label, whole in self.world.broadcast(tensors):
            name, _, key = label.rpartition("/")
            if whole.ndim == 0:  # a count of steps, which a flat shard has once for all its parameters
                for state in self._zero.optimizer.state.values():
                    state[key].copy_(whole)
            elif self._stage == 3:
                fragments.safe_set_local_optimizer_state(parameters[name], self._own_part(parameters[name], whole), key)
            else:
                fragments.safe_set_full_optimizer_state(parameters[name], whole, key)

    def _wrap(self) -> None:
        # It warns that our optimizer is not its own, and at every step PyTorch warns of the names that it calls.
        deepspeed.utils.logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
        plugin = DeepSpeedPlugin(zero3_init_flag=False)
        config, self._stage = plugin.deepspeed_config, plugin.zero_stage
        self.name, self.shards_weights = f"zero{self._stage}", self._stage == 3
        self.compiles_by_default = not self.shards_weights
        self._offloads_weights, self._offloads_optimizer = (
            config["zero_optimization"].get(key, {}).get("device", "none") != "none"
            for key in ("offload_param", "offload_optimizer")
        )
        for key in _OURS:
            config.pop(key, None)
        config |= {
            "train_batch_size": self.world.size,  # it only has to add up: each step says where it ends
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": self._choice.global_clip,  # 1.0 if absent
            "zero_force_ds_cpu_optimizer": False,  # or offloading would swap in its own Adam
        }
        # ZeRO-3 shards from the host, where memory that is never written costs nothing.
        allocate(self._module, torch.device("cpu") if self.shards_weights else self.hardware.device)
        optimizer = self._optimizer  # while the parameters have their shapes
        if self.shards_weights:
            self._partition()
        self._module.config = self.spec.config  # for a config's `auto` bucket sizes
        accelerator = self.world.accelerator(deepspeed_plugin=plugin)
        unset_hf_deepspeed_config()  # or Transformers would shard every model that is built from here on
        self._module, _ = accelerator.prepare(self._module, optimizer)
        self._engine: Any = self._module
        self._zero: Any = self._engine.optimizer

    def _link_state(self) -> None:
        """ZeRO-1 and -2 link each parameter to its state just once, when only the first group has taken a step."""
        if self._stage < 3:
            for members, flat in zip(self._zero.bit16_groups, self._zero.single_partition_of_fp32_groups, strict=True):
                fragments.lazy_init_hp_params_optimizer_state(members, flat, self._zero.optimizer.state)

    def _partition(self) -> None:
        """Shards each parameter before the next one goes to the device."""
        home = "cpu" if self._offloads_weights else None
        deepspeed.zero.Init(self._module, remote_device=home, dtype=torch.float32)
        for buffer in self._module.buffers():  # DeepSpeed moves nothing of a model that is sharded already
            buffer.data = buffer.data.to(self.hardware.device)
        # The loss reads the head's weights without calling it, and so does a PEFT wrapper those of the layer inside.
        model = self.network.model
        ends = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
        wrappers = [each for each in ends if list(each.children())]
        for layer in filter(None, [self.network.head, *wrappers]):
            for parameter in layer.parameters():
                deepspeed.zero.register_external_parameter(self._module, parameter)

    def _whole(self, tensor: Tensor) -> Tensor:
        if self._stage < 3:
            return tensor
        if tensor.requires_grad:
            return fragments.safe_get_full_fp32_param(tensor)
        with deepspeed.zero.GatheredParameters(tensor):  # a frozen one has no master copy
            return tensor.detach().clone()

    def _overwrite(self, tensor: Any, whole: Tensor) -> None:
        """DeepSpeed's setters change only the master copy."""
        if tensor.requires_grad and self._stage == 3:
            fragments.safe_set_local_fp32_param(tensor, self._own_part(tensor, whole))
        elif tensor.requires_grad:
            fragments.safe_set_full_fp32_param(tensor, whole)
        with deepspeed.zero.GatheredParameters(tensor, modifier_rank=0):  # which does nothing to one that is whole
            tensor.copy_(whole)

    def _own_part(self, parameter: Any, whole: Tensor) -> Tensor:
        """Returns this rank's shard with its padding, which ZeRO-3's setter of whole tensors forgets."""
        world, size = self.world, parameter.ds_tensor.numel()
        return F.pad(whole.flatten(), (0, size * world.size - whole.numel())).view(world.size, size)[world.rank]
