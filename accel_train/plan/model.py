"""Fits a model's spec to its task and its corpus, and makes the task for that spec."""

from functools import partial
from inspect import signature

from transformers import PreTrainedTokenizerBase

from accel_train.config.settings import Settings
from accel_train.console import say
from accel_train.data.corpus import Corpus
from accel_train.data.reading.unread import find_absent_field
from accel_train.data.tokens.long_texts import passages
from accel_train.data.tokens.special_tokens import any_of, refuse_spelled_tokens
from accel_train.errors import UserError
from accel_train.models.configs import follow_tokenizer, model_source, starting_config
from accel_train.models.freezing import TOKENS_FIELD, frozen_by_a_tie
from accel_train.models.kinds import ModelKind
from accel_train.models.lora import LoraBase
from accel_train.models.sentence_transformers import CONFIG_FIELD
from accel_train.models.spec import ModelSpec
from accel_train.models.structure import position_limit
from accel_train.models.tokenizers import starting_tokenizer
from accel_train.models.untrained_tokens import TaskTokens
from accel_train.registry import TASKS
from accel_train.tasks.base import Task, overrides

_RECORDS_SEARCHED = 1000


def new_spec(settings: Settings, corpus: Corpus | None) -> ModelSpec:
    """Returns the model that a new run starts from. There is no corpus when a model is only being tried."""
    task, model = TASKS[settings.task.name], settings.model
    config = starting_config(model, task.kind)
    vars(config).pop(CONFIG_FIELD, None)  # an earlier run's
    if corpus:
        _refuse_absent_field(corpus, settings)
    tokenizer = starting_tokenizer(settings, config, task.kind, corpus)
    known = min(len(tokenizer), config.vocab_size)
    task(settings, tokenizer, config).customise(corpus)
    if corpus and settings.tokenizer.parse_special_tokens is False:
        refuse_spelled_tokens(tokenizer, corpus)
    follow_tokenizer(config, tokenizer, model)
    vars(config).pop(TOKENS_FIELD, None)  # an earlier run's
    source = model_source(model) if model.pretrained else None
    base = LoraBase.at(source, config.vocab_size, range(known, len(tokenizer))) if source and model.lora.rank else None
    tokens = _task_tokens(task(settings, tokenizer, config), corpus, settings, known) if source and corpus else None
    spec = ModelSpec(task.kind, config, tokenizer, model, source, base, tokens=tokens)
    _ = spec.costs  # building the model tries the patterns of `model.freeze` and of LoRA
    if model.freeze and (tied := frozen_by_a_tie(spec.skeleton, model.freeze)):
        say(f"model.freeze also freezes {', '.join(tied)}, which is tied to a weight that it names.")
    if not source and (limit := position_limit(spec.skeleton)):
        tokenizer.model_max_length = limit
    return spec


def build_task(spec: ModelSpec, settings: Settings, *, scoring: bool = False) -> Task:
    """Returns the task under one stage's settings, if the model can do it."""
    cls = TASKS[settings.task.name]
    if scoring:
        settings = settings.replacing(task=cls.validation_options)
    task, limit = cls(settings, spec.tokenizer, spec.config), position_limit(spec.skeleton)
    _refuse_incomplete_loss(task)
    for key, needed in task.positions().items():
        if limit and needed > limit:
            value = getattr(settings.data, key.removeprefix("data."))
            raise UserError(
                f"{key}={value} needs {needed} positions, and the model has {limit}. "
                f"Add {key}={value - needed + limit}, or choose a model with more."
            )
    for argument, remedy in task.model_arguments().items():
        if argument not in signature(spec.skeleton.forward).parameters:
            raise UserError(f"{type(spec.skeleton).__name__} takes no {argument}, which the task needs. {remedy}")
    return task


def _refuse_incomplete_loss(task: Task) -> None:
    name = f"The task {task.options.name}"
    if overrides(task, "first_pass") != overrides(task, "step_loss"):
        raise UserError(f"{name} has only one of the methods first_pass and step_loss. Give it both.")
    if task.kind is ModelKind.EMBEDDER and not overrides(task, "loss", "step_loss"):
        raise UserError(f"{name} has a model with no logits. Give it a method loss, or first_pass and step_loss.")


def _refuse_absent_field(corpus: Corpus, settings: Settings) -> None:
    find = partial(find_absent_field, corpus.sources("train"), corpus.schema, settings.data)
    if problem := corpus.remembered("absent field", find):
        raise UserError(problem)


def _task_tokens(task: Task, corpus: Corpus, settings: Settings, known: int) -> TaskTokens:
    """`known` is how many tokens the tokenizer had before the task added its own."""
    tokenizer = task.tokenizer
    openers = {tokenizer.bos_token_id, tokenizer.cls_token_id, tokenizer.mask_token_id} - {tokenizer.eos_token_id, None}
    written = _added_tokens_in(corpus, tokenizer, special_too=settings.tokenizer.parse_special_tokens is True)
    markers = sorted({token for token in [*task.markers(), *written] if token < known})
    return TaskTokens(list(range(known, len(tokenizer))), markers, sorted(openers), known)


def _added_tokens_in(corpus: Corpus, tokenizer: PreTrainedTokenizerBase, *, special_too: bool) -> list[int]:
    """Returns those that the first records of each source hold, such as `<think>`. They may be untrained."""
    added = tokenizer.added_tokens_decoder
    ids = {token.content: number for number, token in added.items() if special_too or not token.special}

    def find() -> list[str]:
        sources, pattern = range(len(corpus.names("train"))), any_of(ids)
        records = (record for each in sources for record in corpus.first_records("train", each, _RECORDS_SEARCHED))
        return sorted({found for each in records for text in passages(each.values) for found in pattern.findall(text)})

    return [ids[token] for token in corpus.remembered(["added tokens", sorted(ids)], find)] if ids else []
