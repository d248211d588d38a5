"""These are the settings of a run. Each is typed and documented where it is declared."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import webencodings
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from accel_train.files import expanded

INCIDENTAL = object()
"""Marks, in `Annotated`, a setting that leaves the model as it is, so a run may resume with another value."""
WHOLE_RUN = object()
"""Marks, in `Annotated`, a task's or optimizer's option that shapes what is saved. No stage or branch changes it."""
ALL_LINEAR = "all-linear"

_OF_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"}
_OF_BEAMS = {"length_penalty", "early_stopping", "num_return_sequences", "num_beam_groups", "diversity_penalty"}
_OF_STRATEGY = {"do_sample", "num_beams", *_OF_SAMPLING, *_OF_BEAMS}


def _scientific(value: Any) -> Any:
    """Lets `1e6` be a whole number."""
    return float(value) if isinstance(value, str) and "e" in value.lower() and value[0].isdigit() else value


def local_folder(folder: str) -> str:
    if "://" in folder:
        raise ValueError("it should be a folder on a disk. Mount the store; `accel-train export` uploads a model")
    return folder


Folder = Annotated[str, AfterValidator(local_folder)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_scientific)]
PositiveCount = Annotated[int, Field(gt=0), BeforeValidator(_scientific)]
Share = Annotated[float, Field(ge=0, le=1)]
Switch = Literal["auto"] | bool
Interval = Count | Literal["epoch"]
Precision = Literal["fp32", "tf32", "bf16", "fp16"]
Format = Literal["text", "paragraph", "file", "tsv", "csv", "jsonl", "json", "conll", "uint16", "uint32"]


class Section(BaseModel):
    """A section is a typed, frozen group of settings. The string under a field is its documentation."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def whole_run_keys(cls, group: str) -> list[str]:
        return [f"{group}.{name}" for name, field in cls.model_fields.items() if WHOLE_RUN in field.metadata]


class TaskOptions(Section):
    """Each field of a subclass is a `task.*` setting. It is a Pydantic model, so types and limits are checked."""

    name: str
    """Names the task, which is built in or comes from a plugin."""


class LoraSettings(Section):
    """These settings describe the low-rank adapters that are trained in place of the model's weights."""

    rank: Count | None = None
    """Turns on LoRA: the model is frozen, and each linear layer learns an update of this rank."""
    alpha: PositiveFloat | None = None
    """The LoRA update is multiplied by alpha / rank. By default, alpha is twice the rank."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Sets the dropout on each adapter's input."""
    target_modules: list[str] = Field(default=[ALL_LINEAR], min_length=1)
    """Lists patterns of the linear layers to adapt, such as `q_proj,v_proj`. The output layer is never adapted."""
    use_rslora: bool = False
    """Multiplies the LoRA update by alpha / √rank instead of alpha / rank."""

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if not self.rank and (given := self.model_dump(exclude={"rank"}, exclude_defaults=True)):
            key, value = given.popitem()
            raise ValueError(f"model.lora.{key}={value} has no effect without a rank; add model.lora.rank=16")
        return self


class ModelSettings(Section):
    """These settings say which model a run starts from, and which parts of it are trained."""

    name: str | None = None
    """Names the model to fine-tune, with its tokenizer: a Hub id, a model folder, a checkpoint or a finished run."""
    type: str | None = None
    """Names a Transformers architecture, such as `bert`, to build with no download in place of `model.name`."""
    pretrained: bool = True
    """If false, the run takes only the architecture, and trains it from scratch."""
    strict: bool = True
    """If false, the checkpoint may have missing or extra weights, as when you cut layers."""
    revision: str | None = None
    """Chooses a branch, tag or commit on the Hub."""
    trust_remote_code: Annotated[bool, INCIDENTAL] = False
    """Lets the model's repository run its own code. It is never taken from a saved model's settings."""
    depth: PositiveCount | None = None
    """Sets the number of layers."""
    aspect_ratio: PositiveCount | None = None
    """Sets the model's width to this times `model.depth`. The heads, vocabulary, sequence length, batch size, learning
    rate and token budget then follow, unless you set them."""
    init: Literal["stock", "fan_in"] = "stock"
    """Chooses how random weights are drawn. `stock` is Transformers' way. `fan_in` scales each matrix by its number of
    inputs, and starts each layer's output and the head near zero."""
    config: dict[str, Any] = Field(default={})
    """Overrides fields of the Transformers config."""
    freeze: list[str] = Field(default=[])
    """Lists patterns of the parameters to freeze, such as `embeddings` or `layer.[0-5]`."""
    lora: LoraSettings = LoraSettings()
    quantize: Literal["nf4"] | None = None
    """Holds the frozen matrices of a LoRA run in four bits, which is QLoRA."""

    @model_validator(mode="after")
    def _quantized_is_frozen(self) -> Self:
        if self.quantize and not self.lora.rank:
            raise ValueError(
                f"model.quantize={self.quantize} leaves weights that cannot be trained; add model.lora.rank=16"
            )
        return self

    @model_validator(mode="after")
    def _lora_has_a_base(self) -> Self:
        if self.lora.rank and not self.pretrained:
            raise ValueError(
                f"model.lora.rank={self.lora.rank} adapts pretrained weights, and this run's are random "
                "(model.pretrained=false); give model.name, or remove model.lora.rank"
            )
        return self

    @model_validator(mode="after")
    def _strict_has_weights(self) -> Self:
        if not (self.strict or self.pretrained):
            raise ValueError("model.strict=false has no effect on random weights (model.pretrained=false); remove it")
        return self

    @model_validator(mode="after")
    def _shape_is_ours_to_choose(self) -> Self:
        if self.pretrained and (self.aspect_ratio or self.init != "stock"):
            key = f"aspect_ratio={self.aspect_ratio}" if self.aspect_ratio else f"init={self.init}"
            raise ValueError(f"model.{key} is for random weights; remove it, or add model.pretrained=false")
        if self.aspect_ratio and not self.depth:
            raise ValueError(f"model.aspect_ratio={self.aspect_ratio} needs a number of layers; add model.depth=12")
        return self

    @model_validator(mode="after")
    def _heads_fill_the_width(self) -> Self:
        width, heads = self.config.get("hidden_size"), self.config.get("num_attention_heads")
        if (
            not self.aspect_ratio
            or "head_dim" in self.config
            or not isinstance(width, int)
            or not isinstance(heads, int)
        ):
            return self
        if heads > 0 and (rest := width % (2 * heads)):  # rotary positions turn a head's features in pairs
            raise ValueError(
                f"model.config.num_attention_heads={heads} does not divide model.config.hidden_size={width} into heads "
                f"of an even size; change the heads, or give model.config.hidden_size={width - rest + 2 * heads}"
            )
        return self


class TokenizerSettings(Section):
    """These settings choose the tokenizer, or have a new one trained."""

    name: str | None = None
    """Names a tokenizer other than the model's: a Hub id, a model folder or a run folder."""
    vocab_size: PositiveCount | None = None
    """Trains a new tokenizer with this vocabulary size on the training text."""
    max_records: PositiveCount = 1_000_000
    """A new tokenizer learns from a seeded sample of at most this many records."""
    parse_special_tokens: bool | Literal["never"] = False
    """If true, `[SEP]` or `<|endoftext|>` in the data is read as that token. If false, it is plain text, and a new run
    stops if most records hold one. With `never`, it is plain text and the run does not stop."""


class DistillSettings(Section):
    """These settings have the model learn another's predictions, beside the labels."""

    teacher: str | None = None
    """Turns on knowledge distillation from this Hub id, model folder or run folder."""
    weight: Annotated[float, Field(gt=0, le=1)] = 0.5
    """Sets the teacher's share of the loss."""
    temperature: PositiveFloat = 1.0
    """Both models' logits are divided by this before they are compared."""

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if not self.teacher and (given := self.model_dump(exclude={"teacher"}, exclude_defaults=True)):
            key, value = given.popitem()
            raise ValueError(f"distill.{key}={value} has no effect without a teacher; add distill.teacher=MODEL")
        return self


class ReadingSettings(Section):
    """These settings decide which records a file's bytes give, so all of them go into the cache's keys."""

    format: Literal["auto"] | Format = "auto"
    """Overrides the detected format of text files. `uint16` and `uint32` are for bare token ids."""
    encoding: str = "utf-8"
    """Names the encoding of files that have no byte-order mark, such as `shift_jis` or `windows-1252`."""
    header: bool | None = None
    """Says whether CSV and TSV files have a header row. By default, a row of the expected names is one."""
    on_bad_record: Literal["stop", "skip"] = "stop"
    """Says whether an unusable record stops the run, or is skipped and counted."""
    text_field: str | None = None
    """Names the column of text. Each `*_field` setting takes a name, a path such as `tweet.full_text`, a number from 1,
    or several names to try in turn."""
    text_pair_field: str | None = None
    """Names the column of the second text, for classifying pairs."""
    source_field: str | None = None
    """Names the column of the input or prompt."""
    target_field: str | None = None
    """Names the column of the output or response."""
    messages_field: str | None = None
    """Names the column of a chat's messages."""
    chosen_field: str | None = None
    """Names the column of the preferred answer."""
    rejected_field: str | None = None
    """Names the column of the rejected answer."""
    anchor_field: str | None = None
    """Names the column of the query or first text, for embeddings."""
    positive_field: str | None = None
    """Names the column of the text that matches the anchor."""
    negative_field: str | None = None
    """Names the column of hard negatives."""
    score_field: str | None = None
    """Names the column of similarity scores."""
    label_field: str | None = None
    """Names the column of labels."""
    group_field: str | None = None
    """Records with the same value in this column stay on the same side of the validation split."""
    ignore_columns: list[str] = Field(default=[])
    """Lists columns to leave unread, which the task would otherwise use or stop at."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, label: str) -> str:
        encoding = webencodings.lookup(label)
        if encoding is None:
            raise ValueError("use a name that browsers know, such as utf-8, utf-16le, windows-1252, shift_jis or gbk")
        return encoding.name


class DataSettings(ReadingSettings):
    """These settings name the data, and say how it is split, cut and ordered."""

    train: list[str] = Field(default=[])
    """Lists the training data: files, folders, globs, URLs or Hub datasets."""
    weights: list[NonNegativeFloat] = Field(default=[])
    """Mixes the sources of `data.train` in these proportions, instead of concatenating them."""
    validation: list[str] = Field(default=[])
    """Lists the validation data, which is scored during the run."""
    test: Annotated[list[str], INCIDENTAL] = Field(default=[])
    """Lists the test data, which is scored whole with the final model."""
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.02
    """Without `data.validation`, this share of the records is held out, up to 10,000. 0 turns validation off."""
    stratify: bool = False
    """Holds out the same share of each class, and at least one record of any class that has ten."""
    max_records: PositiveCount | None = None
    """Trains on a seeded sample of this many records."""
    deduplicate: bool = False
    """Drops each training record that equals an earlier one, or one in validation or test."""
    all_files: bool = False
    """Prepares every file, even if `train.tokens` needs only a part of them."""
    max_length: PositiveCount = 512
    """Sets the maximum sequence length of an example or its source, in tokens, special ones included."""
    max_target_length: PositiveCount = 128
    """Sets the maximum length of a target, in tokens, special ones included."""
    on_too_long: Literal["truncate", "skip", "stop"] = "truncate"
    """Says what happens to a record that is over the maximum length."""
    shuffle: bool = True
    """Shuffles the examples anew in each epoch."""
    cache_dir: Annotated[Folder | None, INCIDENTAL] = None
    """Names the cache folder, which is by default `$XDG_CACHE_HOME/accel-train` or `~/.cache/accel-train`."""

    @field_validator("weights")
    @classmethod
    def _one_for_each_source(cls, weights: list[float], given: ValidationInfo) -> list[float]:
        if weights and "train" in given.data and len(weights) != (sources := len(given.data["train"])):
            raise ValueError(f"give one for each source of data.train, which has {sources}; a folder or a glob is one")
        if weights and not any(weights):
            raise ValueError("nothing would be trained on. Make one of them more than 0")
        return weights

    @property
    def cache(self) -> Path:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "accel-train")
        return expanded(self.cache_dir or default)


class PrepareSettings(Section):
    """These settings say who reads and tokenises the data. The examples do not depend on them."""

    executor: Literal["local", "ray"] = "local"
    """Says whether to tokenize on the run's own machines, or on the Ray cluster at `RAY_ADDRESS`."""
    workers: PositiveCount | None = None
    """Sets the number of tokenizing processes on each machine, or in the whole Ray cluster."""


class TrainSettings(Section):
    """These settings give the length of a run, the size of its steps, and how they are computed."""

    steps: PositiveCount | None = None
    """Trains for this many optimizer steps."""
    epochs: PositiveFloat | None = None
    """Trains for this many passes over the data."""
    tokens: PositiveCount | None = None
    """Trains until the model has read this many tokens, such as `2e9`, counting prompts and sources."""
    batch_size: PositiveCount = 32
    """Sets the global batch size: the examples in one optimizer step, over all devices."""
    micro_batch_size: Annotated[PositiveCount | Literal["auto"], INCIDENTAL] = "auto"
    """Limits the examples in one forward pass on one device; gradient accumulation makes up the batch. Lower it if you
    run out of memory."""
    precision: Literal["auto"] | Precision = "auto"
    """Chooses mixed precision. `auto` takes the launcher's choice, or else the fastest safe one. `tf32` is fp32 with
    the rounded matrix products of a GPU's tensor cores."""
    fast_path: Annotated[Switch, INCIDENTAL] = "auto"
    """Runs batches without padding. If a model cannot run that way, `auto` pads them and `true` refuses the run."""
    compile: Annotated[Switch, INCIDENTAL] = "auto"
    """Runs each layer through `torch.compile`. `auto` compiles long GPU runs, and falls back if that fails."""
    gradient_checkpointing: Annotated[bool, INCIDENTAL] = False
    """Recomputes each layer in the backward pass, trading time for memory."""
    stop_after: Annotated[PositiveCount | None, INCIDENTAL] = None
    """Saves and stops after this step, without changing the learning rate schedule."""
    max_minutes: Annotated[PositiveFloat | None, INCIDENTAL] = None
    """Saves and stops after this many minutes."""
    early_stopping: PositiveCount | None = None
    """Finishes the run after this many validations in a row that do not improve on `checkpoint.best`."""


class Stage(Section):
    """A stage is a consecutive part of a run. Its overrides have the shape of the settings that they replace."""

    share: Share | None = None
    """Sets the stage's share of the steps, epochs or tokens, and 0 skips it. The last stage takes the rest."""
    task: dict[str, Any] = Field(default={})
    data: dict[str, Any] = Field(default={})
    train: dict[str, Any] = Field(default={})


class OptimizerSettings(Section):
    """Each optimizer is a subclass that adds its own options and builds itself."""

    name: str = "adamw"
    """Names the optimizer."""
    lr: NonNegativeFloat = 5e-5
    """Sets the peak learning rate."""
    weight_decay: NonNegativeFloat = 0.0
    """Sets the weight decay of matrices. Biases and norms get none."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Sets the norm for gradient clipping, and 0 turns clipping off."""


class ScheduleSettings(Section):
    """Each schedule is a subclass that gives the curve after the warm-up."""

    name: str = "linear"
    """Names the learning rate schedule."""
    warmup: NonNegativeFloat = 0
    """Sets the steps of linear warmup or, below 1, their share of the run, rounded up."""
    min_lr: NonNegativeFloat = 0.0
    """After the warmup, the learning rate never falls below this."""


class EvalSettings(Section):
    """These settings say how often the model is validated, and on how much."""

    every: Interval = "epoch"
    """Sets the steps between validations. With 0, the run validates only at the end."""
    max_examples: PositiveCount | None = 2000
    """Validation scores a fixed sample of this many examples, or all of them with `null`."""
    generate_examples: Count = 200
    """Validation generates outputs for this many records, and 0 turns off the metrics that need outputs. A classifier
    scores all of `eval.max_examples` unless this is 0."""
    metrics: list[str] = Field(default=[])
    """Adds metrics of the outputs: registered ones, or `evaluate` modules by name or path."""
    baselines: bool = True
    """A finished run and `eval` also score the starting model and the trivial answers, on the same records."""


class GenerationSettings(Section):
    """Decoding is greedy by default. `do_sample` switches between two sets of options, so a recipe can hold both."""

    max_new_tokens: PositiveCount = 64
    """Most tokens in an output, the end token included. It stops sooner where a table of positions ends."""
    min_new_tokens: Count = 0
    """The end token is not allowed until there are this many others."""
    no_repeat_ngram_size: Count = 0
    """No run of this many tokens occurs twice in an output, though it may copy the input; 0 allows any."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, makes the tokens so far less likely. For a decoder-only model that includes the prompt's."""
    do_sample: bool = False
    """False searches, by `num_beams` and `length_penalty`. True draws one output instead, by the last three options."""
    num_beams: PositiveCount = 1
    """When searching, how many beams are kept; 1 is greedy."""
    length_penalty: float = 1.0
    """When searching with beams, an output's log-probability is divided by its length to this power."""
    temperature: PositiveFloat = 1.0
    """When sampling, divides the logits: below 1 is more predictable."""
    top_k: Count = 50
    """When sampling, only this many of the likeliest tokens can be drawn; 0 allows all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """When sampling, only the likeliest tokens that together have this probability can be drawn."""

    @model_validator(mode="after")
    def _minimum_fits(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"generation.min_new_tokens={self.min_new_tokens} is more than "
                f"generation.max_new_tokens={self.max_new_tokens}; lower the first or raise the second"
            )
        return self

    @property
    def beams(self) -> int:
        """Returns how many beams are really kept for each input."""
        return 1 if self.do_sample else self.num_beams

    def in_effect(self) -> dict[str, Any]:
        """Returns the options that apply. Transformers will not save a `GenerationConfig` that holds others."""
        return self.model_dump(exclude=_idle(self.model_dump()))

    def laid_over(self, base: Mapping[str, Any], *, is_encoder_decoder: bool) -> dict[str, Any]:
        """Returns the options of a saved generation config: the base model's, under those that the user chose.

        A recipe's way to decode is saved only where the base has none of its own.
        """
        chosen, in_effect = self.model_dump(exclude_unset=True), self.in_effect()
        options = self.with_limit(base, is_encoder_decoder=is_encoder_decoder)
        if not base.keys() & _OF_STRATEGY:
            options = self.model_dump(exclude_defaults=True, include=in_effect.keys() - {"max_new_tokens"}) | options
        if chosen.keys() & in_effect.keys() & _OF_STRATEGY:  # it would be idle in another strategy than the run's
            options["do_sample"] = self.do_sample
            options |= {"num_beams": self.beams} if self.beams > 1 else {}
            options = _without(options, _idle(options | chosen))
        options |= _without(chosen, _idle(options | chosen))
        if not is_encoder_decoder and options.get("no_repeat_ngram_size") == self.no_repeat_ngram_size:
            del options["no_repeat_ngram_size"]  # there it would also ban the prompt's n-grams
        return _without(options, {f"{end}_length" for end in ("min", "max") if f"{end}_new_tokens" in chosen})

    def with_limit(self, saved: Mapping[str, Any], *, is_encoder_decoder: bool) -> dict[str, Any]:
        """Returns saved options without a `max_new_tokens` that nobody chose, since vLLM takes that for a cap."""
        # Release 0.1 saved it unasked, and always beside `min_new_tokens`.
        is_old = saved.get("min_new_tokens") == 0 and saved.get("max_new_tokens") == self.max_new_tokens
        options = _without(saved, {"max_new_tokens"} - self.model_fields_set if is_old else set())
        if is_encoder_decoder and "max_new_tokens" not in options:  # or Transformers would stop at 20 tokens
            options.setdefault("max_length", self.max_new_tokens + 1)
        return options


class CheckpointSettings(Section):
    """These settings say when checkpoints are saved, and which are kept."""

    every: Annotated[Interval, INCIDENTAL] = 1000
    """Sets the steps between checkpoints. The end of each stage is saved and kept too, unless `keep` is 0."""
    minutes: Annotated[PositiveFloat | None, INCIDENTAL] = 30
    """Also saves when this many minutes have passed since the last checkpoint."""
    keep: Annotated[Count | None, INCIDENTAL] = 2
    """Keeps this many of the newest checkpoints, or all with `null`. With 0, a finished run keeps none."""
    best: str | None = None
    """Names a validation metric, such as `eval/loss`. The checkpoint that scores best becomes the final model."""


class LogSettings(Section):
    """These settings say how often metrics are logged, and where they are sent."""

    every: PositiveCount = 10
    """Sets the steps between lines of `metrics.jsonl`."""
    trackers: list[str] = Field(default=["auto"])
    """Takes `wandb`, `tensorboard` or `[]`. `auto` is W&B if `WANDB_PROJECT` or `WANDB_MODE` is set, or in a W&B
    sweep, unless the mode is `disabled`."""
    project: str | None = Field(default=None, pattern=r"^[^/\\#?%:]{1,128}$")
    """Names the W&B project, which is by default `WANDB_PROJECT` or `accel-train`."""
    samples: bool = False
    """Uploads validation samples and class names to W&B. Otherwise no text of the data is sent."""
    model: bool = False
    """Uploads the final model to W&B, as an artifact."""

    @property
    def active_trackers(self) -> list[str]:
        """Returns `trackers`, with `auto` replaced by what the environment asks for."""
        asked = any(os.environ.get(f"WANDB_{name}") for name in ("PROJECT", "MODE", "SWEEP_ID"))
        implied = ["wandb"] if "auto" in self.trackers and asked and os.environ.get("WANDB_MODE") != "disabled" else []
        return [name for name in dict.fromkeys(self.trackers + implied) if name != "auto"]

    @property
    def wandb_project(self) -> str:
        return self.project or os.environ.get("WANDB_PROJECT") or "accel-train"


class Settings(Section):
    """This holds all the settings of a run."""

    name: Annotated[str | None, INCIDENTAL] = Field(default=None, pattern=r"^[^/\\]+$")
    """Names the run. The default is `<recipe>[-demo]-<hash>`."""
    notes: Annotated[str | None, INCIDENTAL] = None
    """Stores your own remark about the run, which `accel-train runs` shows."""
    output_dir: Annotated[Folder | None, INCIDENTAL] = None
    """Names the run folder, which is by default `runs/<name>`."""
    resume: Annotated[str, INCIDENTAL] = "auto"
    """`auto` resumes from the newest checkpoint, and `restart` moves the old run aside. A checkpoint's path branches
    from that checkpoint, and a run's folder extends that run."""
    seed: Annotated[Count, Field(lt=2**63)] = 42
    """Seeds the random weights, the order of examples, masks and dropout."""
    demo: Annotated[bool, INCIDENTAL] = False
    """Applies the recipe's `demo` section. It is true by default when there is no `data.train`."""
    plugins: Annotated[list[str], INCIDENTAL] = Field(default=[])
    """Lists modules or Python files to import as plugins."""
    callbacks: Annotated[list[str], INCIDENTAL] = Field(default=[])
    """Lists the plugins' callbacks to turn on."""
    task: SerializeAsAny[TaskOptions]
    model: ModelSettings = ModelSettings()
    tokenizer: TokenizerSettings = TokenizerSettings()
    distill: DistillSettings = DistillSettings()
    data: DataSettings = DataSettings()
    prepare: Annotated[PrepareSettings, INCIDENTAL] = PrepareSettings()
    train: TrainSettings = TrainSettings()
    stages: dict[str, Stage] = Field(default={})
    """Stages are consecutive parts of a run, which share one optimizer and one schedule."""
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
        """Returns the stages that are not skipped. A run without stages has one."""
        return {name: stage for name, stage in self.stages.items() if stage.share != 0} or {"main": Stage()}

    def in_stage(self, stage: Stage) -> Self:
        """Returns these settings with a stage's overrides applied."""
        return self.replacing(**stage.model_dump(exclude={"share"}))

    def as_saved_in(self, stage: str | None) -> Self:
        """Returns the settings for weights that were saved in this stage or, if there is none such, in the last."""
        last = [*self.active_stages.values()][-1]
        return self.in_stage(self.stages.get(stage or "", last))

    def replacing(self, **groups: Mapping[str, Any]) -> Self:
        """Returns a copy with some values of some groups replaced, unchecked: `replacing(data={"test": []})`."""
        return self.model_copy(
            update={name: getattr(self, name).model_copy(update=values) for name, values in groups.items()}
        )


def sweep_trial() -> str | None:
    """Returns the id of the run that a W&B sweep's agent started this process for."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def _idle(options: Mapping[str, Any]) -> set[str]:
    """Returns the options that do not apply, given `do_sample` and `num_beams` among these."""
    if options.get("do_sample"):
        return {"num_beams", *_OF_BEAMS}
    return _OF_SAMPLING | (_OF_BEAMS if options.get("num_beams", 1) == 1 else set())


def _without(options: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}
