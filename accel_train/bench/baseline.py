"""Runs the Transformers `Trainer` on the same examples, both as scripts usually run it and at its best."""

import io
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel, PrinterCallback, TrainerCallback, TrainingArguments, utils

from accel_train.bench.job import Job, Stopwatch
from accel_train.distributed.hardware import Hardware
from accel_train.distributed.world import World
from accel_train.kernels.checks import capability
from accel_train.models.kinds import NO_LABEL, stock_example
from accel_train.models.structure import first_position
from accel_train.models.weights import assign, open_weights
from accel_train.plan.plan import Plan

with redirect_stdout(io.StringIO()):  # under WANDB_MODE=offline it prints a line, among our results
    from transformers import Trainer

Examples = list[dict[str, Any]]

_OPTIMIZERS = {"adafactor": "adafactor", "sgd": "sgd"}
"""Any other optimizer is compared with fused AdamW."""


class Libraries(NamedTuple):
    """A GPU's user would add these to `Trainer`."""

    liger: bool = False
    attention: str | None = None

    @classmethod
    def installed(cls, model: PreTrainedModel, hardware: Hardware) -> Self:
        """Returns those that are installed, and that take this model on this hardware."""
        if hardware.device.type != "cuda":
            return cls()
        liger = utils.is_liger_kernel_available()
        if liger:
            from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

            liger = model.config.model_type in MODEL_TYPE_TO_APPLY_LIGER_FN
        generation = capability(hardware.device) if hardware.is_half and model._supports_flash_attn else 0
        if generation == 9 and utils.is_flash_attn_3_available():
            return cls(liger, "flash_attention_3")
        return cls(liger, "flash_attention_2" if generation >= 8 and utils.is_flash_attn_2_available() else None)

    @property
    def names(self) -> str:
        return " and ".join(["Liger"] * self.liger + ["flash attention"] * bool(self.attention))


_STOCK = Libraries()


def run_script(job: Job, stopwatch: Stopwatch, world: World) -> None:
    """Trains in fp32, with every example padded to the longest that the settings allow."""
    plan = job.changed("train.precision=fp32").prepare(world)
    lengths = plan.stages[0].train.task.positions()
    widths = dict.fromkeys(["input_ids", "labels"], sum(lengths.values()))
    if plan.spec.config.is_encoder_decoder:
        widths = {"input_ids": lengths["data.max_length"], "labels": lengths.get("data.max_target_length", 0)}
    _train(plan, _batches(plan), partial(pad, widths=widths), stopwatch, world.device)


def run_tuned(job: Job, stopwatch: Stopwatch, world: World, libraries: Libraries = _STOCK) -> None:
    """Trains in our precision, with the timed examples sorted by length so that there is almost no padding."""
    plan = job.prepare(world)
    batches, warm_up = _batches(plan), job.timing.warm_up
    timed = iter(sorted((each for batch in batches[warm_up:] for each in batch), key=lambda x: len(x["input_ids"])))
    batches[warm_up:] = [list(islice(timed, len(batch))) for batch in batches[warm_up:]]
    if len({len(each["input_ids"]) for batch in batches for each in batch}) > 1:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length
    _train(plan, batches, partial(pad, widths={}), stopwatch, world.device, libraries)


def pad(examples: Examples, widths: dict[str, int]) -> dict[str, Tensor]:
    """Pads each column to the longest example, or to `widths` if that is more."""

    def column(key: str, rows: Sequence[Any]) -> Tensor:
        if not isinstance(rows[0], list):
            return torch.tensor(rows)
        is_labels = key == "labels"
        width = max(widths.get(key if is_labels else "input_ids", 0), *map(len, rows))
        return torch.tensor([row + [NO_LABEL if is_labels else 0] * (width - len(row)) for row in rows])

    columns = {key: [each.get(key) for each in examples] for key in {key for each in examples for key in each}}
    if "position_ids" in columns:  # a block that holds a single document has none
        columns["position_ids"] = [each.get("position_ids", [*range(len(each["input_ids"]))]) for each in examples]
    columns["attention_mask"] = [[1] * len(each["input_ids"]) for each in examples]
    return {key: column(key, rows) for key, rows in columns.items()}


def _batches(plan: Plan) -> list[Examples]:
    dataset, first = plan.stages[0].train, first_position(plan.spec.skeleton)
    return [
        [stock_example(dataset.collate(one, step.key), plan.spec.kind, first) for one in step.indices[:, None]]
        for step in plan.sampler.steps()
    ]


def _train(
    plan: Plan,
    batches: list[Examples],
    collate: Callable[[Examples], dict[str, Tensor]],
    stopwatch: Stopwatch,
    device: torch.device,
    libraries: Libraries = _STOCK,
) -> None:
    settings, (spec, weights) = plan.settings, open_weights(plan.spec, plan.settings)
    model = assign(spec.build(), weights, torch.device("cpu"))  # with any adapters and frozen weights
    hardware = Hardware.choose(device, settings, plan.spec.config)
    model.config.use_cache = False
    if libraries.attention:
        model.set_attn_implementation(libraries.attention)
    if settings.train.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    counted = ("input_ids", "labels") if plan.spec.config.is_encoder_decoder else ("input_ids",)
    tokens = [sum(len(each[key]) for each in batch for key in counted) for batch in batches]
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            per_device_train_batch_size=1,  # each item is a whole batch, since an epoch's last may be short
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            remove_unused_columns=False,
            optim=_OPTIMIZERS.get(settings.optimizer.name, "adamw_torch_fused"),
            learning_rate=settings.optimizer.lr,
            max_grad_norm=settings.optimizer.max_grad_norm,
            torch_compile=settings.train.compile is True,
            use_liger_kernel=libraries.liger,
            bf16=hardware.precision == "bf16",
            fp16=hardware.precision == "fp16",
            tf32=hardware.precision == "tf32" or None,
            use_cpu=device.type == "cpu",
            save_strategy="no",
            logging_strategy="no",
            logging_nan_inf_filter=False,  # or it waits for the device at every step
            report_to=[],
            disable_tqdm=True,
        )
        arguments._n_gpu = min(1, arguments.n_gpu)  # or it would spread the batch over every GPU that it sees
        timer = _Timer(stopwatch, hardware, tokens)
        trainer = Trainer(model, arguments, lambda items: collate(*items), batches, callbacks=[timer])
        trainer.remove_callback(PrinterCallback)
        trainer.train()


class _Timer(TrainerCallback):
    def __init__(self, stopwatch: Stopwatch, hardware: Hardware, tokens: Sequence[int]) -> None:
        self._stopwatch, self._hardware, self._coming = stopwatch, hardware, iter(tokens)
        self._tokens, self._waited, self._ended = 0, 0.0, time.perf_counter()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._tokens += next(self._coming)
        self._waited += time.perf_counter() - self._ended

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._stopwatch.step_done(self._hardware, self._since_last)
        self._ended = time.perf_counter()

    def _since_last(self) -> tuple[float, float]:
        totals, self._tokens, self._waited = (self._tokens, self._waited), 0, 0.0
        return totals
