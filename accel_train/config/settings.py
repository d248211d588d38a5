"""The settings of a run. Each is typed and documented where it is declared."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, SerializeAsAny

from accel_train.config.data import DataSettings
from accel_train.config.generation import GenerationSettings
from accel_train.config.log import LogSettings
from accel_train.config.model import ModelSettings
from accel_train.config.section import INCIDENTAL, Count, Folder, PositiveCount, Section, Share
from accel_train.files import expanded

Switch = Literal["auto"] | bool
Interval = Count | Literal["epoch"]
Precision = Literal["fp32", "tf32", "bf16", "fp16"]


class TaskOptions(Section):
    """Each task adds its own options to these."""

    name: str
    """A registered task."""


class TokenizerSettings(Section):
    name: str | None = None
    """A Hub id, a model folder or a run folder; by default the model's."""
    vocab_size: PositiveCount | None = None
    """Trains a new tokenizer of the same kind, and of this size, on the training text."""
    max_records: PositiveCount = 1_000_000
    """A new tokenizer learns from a seeded sample of at most this many records."""
    parse_special_tokens: bool | Literal["never"] = False
    """Whether `[SEP]` or `<|endoftext|>` in the data is that token. By default it is text like any other, but a new run
    stops if most records hold one. With `never` it is text even then."""


class TrainSettings(Section):
    steps: PositiveCount | None = None
    """The length of the run in optimizer steps. Giving it replaces `epochs`."""
    epochs: PositiveFloat | None = None
    """The length of the run in passes over the data. Giving it replaces `steps`."""
    batch_size: PositiveCount = 32
    """Examples in one optimizer step, over all processes."""
    micro_batch_size: Annotated[PositiveCount | Literal["auto"], INCIDENTAL] = "auto"
    """Most examples in one forward pass on one process."""
    precision: Literal["auto"] | Precision = "auto"
    """`auto` takes the launcher's mixed precision, or else the fastest that is safe here. `tf32` is fp32 with the
    rounded products of a GPU's tensor cores."""
    fast_path: Annotated[Switch, INCIDENTAL] = "auto"
    """Whether to run without padding. For a model that cannot, `auto` falls back and `true` refuses."""
    compile: Annotated[Switch, INCIDENTAL] = "auto"
    """Whether to run each layer through `torch.compile`. `auto` does in a long GPU run, or if the launcher asks."""
    gradient_checkpointing: Annotated[bool, INCIDENTAL] = False
    """Recomputes each layer in the backward pass, trading time for memory."""
    stop_after: Annotated[PositiveCount | None, INCIDENTAL] = None
    """Saves and stops after this step, the schedule unchanged."""
    max_minutes: Annotated[PositiveFloat | None, INCIDENTAL] = None
    """Saves and stops after this long."""
    early_stopping: PositiveCount | None = None
    """Finishes the run after this many validations in a row that do not improve on `checkpoint.best`."""


class OptimizerSettings(Section):
    """Each optimizer is a subclass that adds its own options and builds itself."""

    name: str = "adamw"
    """A registered optimizer."""
    lr: NonNegativeFloat = 5e-5
    """The peak learning rate."""
    weight_decay: NonNegativeFloat = 0.0
    """Applies to matrices; vectors (biases, norms) get none."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Gradients are clipped to this norm; 0 turns clipping off."""


class ScheduleSettings(Section):
    """Each schedule is a subclass that gives the curve after the warm-up."""

    name: str = "linear"
    """A registered schedule."""
    warmup: NonNegativeFloat = 0
    """Steps of linear warm-up or, below 1, their share of the run (rounded up)."""
    min_lr: NonNegativeFloat = 0.0
    """After the warm-up, the rate never falls below this."""


class EvalSettings(Section):
    every: Interval = "epoch"
    """Steps between validations, `epoch`, or 0 for only at the end."""
    max_examples: PositiveCount | None = 2000
    """The loss is taken over a fixed sample of this many validation examples; null takes all."""
    generate_examples: Count = 200
    """Outputs are generated for this many; 0 leaves out the metrics that need them. A classifier's metrics take all
    of `max_examples`."""
    metrics: list[str] = Field(default=[])
    """More metrics of the outputs: registered ones, or `evaluate` names or paths."""


class CheckpointSettings(Section):
    every: Annotated[Interval, INCIDENTAL] = 1000
    """Steps between checkpoints, `epoch`, or 0 for only at the end of each stage."""
    minutes: Annotated[PositiveFloat | None, INCIDENTAL] = 30
    """Also saves when this long has passed since the last one."""
    keep: Annotated[Count | None, INCIDENTAL] = 2
    """How many of the newest to keep; null keeps all. With 0 only a run that stops or fails has one."""
    best: str | None = None
    """A validation metric. Its best checkpoint is kept as well, and becomes the final model."""


class Stage(Section):
    """A consecutive part of a run. Its overrides have the shape of the settings that they replace."""

    share: Share | None = None
    """Its share of the steps or epochs; 0 skips it. The last stage takes the rest."""
    task: dict[str, Any] = Field(default={})
    data: dict[str, Any] = Field(default={})
    train: dict[str, Any] = Field(default={})


class Settings(Section):
    name: Annotated[str | None, INCIDENTAL] = Field(default=None, pattern=r"^[^/\\]+$")
    """By default `<recipe>[-demo]-<hash of the settings that change the result>`."""
    output_dir: Annotated[Folder | None, INCIDENTAL] = None
    """The run folder; by default `runs/<name>`."""
    resume: Annotated[str, INCIDENTAL] = "auto"
    """`auto` continues from the newest whole checkpoint; `restart` moves the old run aside; a checkpoint's path
    branches from it into a new folder."""
    seed: Annotated[Count, Field(lt=2**63)] = 42
    """Decides random weights, the order of examples, masks and dropout."""
    demo: Annotated[bool, INCIDENTAL] = False
    """Applies the recipe's `demo` section. By default true exactly when there is no `data.train`."""
    plugins: Annotated[list[str], INCIDENTAL] = Field(default=[])
    """Modules or Python files to import first, for the tasks, recipes and other things that they register."""
    callbacks: Annotated[list[str], INCIDENTAL] = Field(default=[])
    """Registered callbacks, which are told of each line of metrics and may stop the run."""
    task: SerializeAsAny[TaskOptions]
    model: ModelSettings = ModelSettings()
    tokenizer: TokenizerSettings = TokenizerSettings()
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    stages: dict[str, Stage] = Field(default={})
    """Consecutive parts of the run, with one optimizer and one schedule."""
    optimizer: SerializeAsAny[OptimizerSettings]
    schedule: SerializeAsAny[ScheduleSettings]
    eval: Annotated[EvalSettings, INCIDENTAL] = EvalSettings()
    generation: Annotated[GenerationSettings, INCIDENTAL] = GenerationSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    log: Annotated[LogSettings, INCIDENTAL] = LogSettings()

    @property
    def branches_from(self) -> Path | None:
        return None if self.resume in ("auto", "restart") else expanded(self.resume).absolute()

    @property
    def active_stages(self) -> dict[str, Stage]:
        """Those that are not skipped. A run without stages has one."""
        return {name: stage for name, stage in self.stages.items() if stage.share != 0} or {"main": Stage()}

    def in_stage(self, stage: Stage) -> Self:
        """These settings with a stage's overrides applied."""
        return self.replacing(**stage.model_dump(exclude={"share"}))

    def as_saved_in(self, stage: str | None) -> Self:
        """For weights from the stage of that name or, if there is none such, from the last."""
        last = [*self.active_stages.values()][-1]
        return self.in_stage(self.stages.get(stage or "", last))

    def replacing(self, **groups: Mapping[str, Any]) -> Self:
        """A copy with some values of some groups replaced, unchecked: `replacing(data={"test": []})`."""
        return self.model_copy(
            update={name: getattr(self, name).model_copy(update=values) for name, values in groups.items()}
        )
