"""LoRA goes through PEFT, which changes the stock model in place, so every network runs it as it is."""

import copy
import hashlib
import logging
import warnings
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from huggingface_hub import try_to_load_from_cache
from pydantic import BaseModel
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from accel_train.config.settings import ALL_LINEAR, ModelSettings
from accel_train.errors import UserError, require_extra
from accel_train.files import expanded, fingerprint, read_json, write_json
from accel_train.models.freezing import matching, named_by
from accel_train.models.kinds import ModelKind
from accel_train.models.pretrained import BASE_FILE, StoredModel, map_pretrained, report_fresh
from accel_train.models.source import ModelSource

PeftModel = Any

# PEFT imports bitsandbytes, which on some CPUs warns that it lacks a kernel that no run here calls.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)

_TASK_TYPES = {
    ModelKind.CAUSAL: "CAUSAL_LM",
    ModelKind.SEQ2SEQ: "SEQ_2_SEQ_LM",
    ModelKind.CLASSIFIER: "SEQ_CLS",
    ModelKind.TAGGER: "TOKEN_CLS",
    ModelKind.EMBEDDER: "FEATURE_EXTRACTION",
}
_HASHED_AT_ONCE = 2**18
"""Each thread holds so many weights in fp32."""


class LoraBase(BaseModel, frozen=True):
    """A checkpoint leaves out the pretrained model under its adapters, and says with this how to find it again."""

    name: str
    """It is a Hub id or an absolute path."""
    revision: str | None
    """On the Hub it is the commit, so that a later upload does not orphan the run."""
    vocab_size: int
    """It is the size before any token was added."""
    added_tokens: list[int]
    """These tokens' rows are trained: those that the task adds, and the markers that the base never trained."""
    fresh: list[str] = []
    """It has no weights for these parameters. They are known, as is the digest, once it has been opened."""
    digest: str | None = None

    @classmethod
    def at(cls, source: ModelSource, vocab_size: int, added_tokens: Collection[int]) -> Self:
        """Its config must have been read, which puts a Hub model's commit in the cache."""
        name, revision = source.location(), source.revision
        if Path(name).exists():
            name, revision = str(Path(name).resolve()), None
        elif isinstance(cached := try_to_load_from_cache(name, "config.json", revision=revision), str):
            revision = Path(cached).parent.name
        return cls(name=name, revision=revision, vocab_size=vocab_size, added_tokens=list(added_tokens))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Returns None if the folder holds a whole model."""
        return cls(**read_json(folder / BASE_FILE)) if (folder / BASE_FILE).is_file() else None

    def write(self, folder: Path) -> None:
        write_json(folder / BASE_FILE, self.model_dump())

    def open(self, kind: ModelKind, config: PreTrainedConfig, settings: ModelSettings) -> tuple[StoredModel, Self]:
        """Returns the model, and what is now known of it. After the first time, it has to be the same."""
        config = copy.deepcopy(config)
        config.vocab_size = self.vocab_size
        source = ModelSource("model.name", self._place(settings), self.revision, settings.trust_remote_code)
        try:
            stored = map_pretrained(kind, config, source, strict=settings.strict and self.digest is None)
        except UserError as error:
            if self.digest is None:
                raise
            raise UserError(self._lost("can no longer be loaded"), *error.problems) from error
        digest = _digest(stored)
        if self.digest is None:
            report_fresh(source, stored.fresh)
        elif digest != self.digest:
            raise UserError(self._lost("now has other weights"))
        return stored, self.model_copy(update={"name": source.name, "fresh": stored.fresh, "digest": digest})

    def _place(self, settings: ModelSettings) -> str:
        if not Path(self.name).is_absolute() or Path(self.name).exists():
            return self.name
        typed = expanded(settings.name or self.name)  # a relative path follows a project that was moved
        if not typed.exists():
            raise UserError(self._lost("is gone"))
        return str(Path(ModelSource("model.name", str(typed)).location()).resolve())

    def _lost(self, how: str) -> str:
        return (
            f"This run saves only its LoRA adapters, and their base model, {self.name}, {how}. "
            "Put the original back there, or train anew with resume=restart."
        )


def add_adapters(model: PreTrainedModel, kind: ModelKind, settings: ModelSettings, base: LoraBase) -> PeftModel:
    """Freezes `model`, but for what the task adds to it. The wrapper that is returned saves and merges."""
    lora, frozen = settings.lora, set(named_by(model, settings.freeze).values())
    assert lora.rank
    whole, grown = _trained_whole(model, kind, base), _with_added_tokens(model, base)
    grown = [name for name in grown if name not in whole]
    if held := [name for name in whole if frozen & set(model.get_submodule(name).parameters())]:
        raise UserError(
            f"model.freeze={','.join(settings.freeze)} freezes {held[0]}, which LoRA has to train: it is a head, or "
            "has new weights. Leave it out; the rest of the model is frozen anyway."
        )
    layers = {name: each for name, each in _targets(model, settings, whole).items() if each.weight not in frozen}
    if not layers:
        raise UserError(f"model.freeze={','.join(settings.freeze)} leaves LoRA no layer to adapt. Leave some out.")

    with _peft() as peft:
        config = peft.LoraConfig(
            task_type=_TASK_TYPES.get(kind),
            r=lora.rank,
            lora_alpha=lora.alpha or 2 * lora.rank,
            lora_dropout=lora.dropout,
            use_rslora=lora.use_rslora,
            target_modules=list(layers),
            fan_in_fan_out=any(isinstance(each, Conv1D) for each in layers.values()),
            modules_to_save=whole or None,
            trainable_token_indices=dict.fromkeys(grown, base.added_tokens) or None,
        )
        try:
            wrapper = peft.get_peft_model(model, config, revision=base.revision)
        except ValueError as error:
            raise UserError(
                f"PEFT cannot adapt {type(model).__name__}: {error} Name the layers in model.lora.target_modules."
            ) from error
    wrapper.active_peft_config.base_model_name_or_path = base.name
    for name in layers:  # or each input would be copied to fp32, for autocast to copy it back
        model.get_submodule(name).cast_input_dtype_enabled = False
    if (head := model.get_output_embeddings()) is not None and hasattr(head, "token_adapter"):
        head.bias = head.original_module.bias  # the fused loss reads it, and PEFT passes on only the weight
    return wrapper


def adapt_alike(copy: PreTrainedModel, model: PreTrainedModel) -> None:
    """Gives a small `copy` adapters if `model` has any, and leaves all its parameters a gradient."""
    if hasattr(model, "peft_config"):
        with _peft() as peft:
            peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=2, target_modules=ALL_LINEAR), copy)
        copy.requires_grad_(True)


def halve_base(model: PreTrainedModel) -> None:
    """Holds the frozen matrices in bf16, to which autocast would round them at every pass."""
    for each in model.parameters():
        if not each.requires_grad and each.ndim > 1:
            each.data = each.data.bfloat16()


def merged(wrapper: PeftModel) -> PreTrainedModel:
    with _peft():
        return wrapper.merge_and_unload()


def _digest(stored: StoredModel) -> str:
    """Hashes the values in fp32, so that the format of the files does not matter."""
    model = stored.model

    def digest(tensor: Tensor) -> str:
        hashed = hashlib.sha256()
        for piece in stored.value_of(tensor).reshape(-1).split(_HASHED_AT_ONCE):
            hashed.update(piece.float().contiguous().numpy().data)
        return hashed.hexdigest()

    drawn = {each for name, each in model.named_parameters(remove_duplicate=False) if name in stored.fresh}
    loaded = {name: each for name, each in model.named_parameters() if each not in drawn}
    with ThreadPoolExecutor() as threads:
        return fingerprint(dict(zip(loaded, threads.map(digest, loaded.values()), strict=True)))


def _targets(model: PreTrainedModel, settings: ModelSettings, whole: list[str]) -> dict[str, nn.Module]:
    head = model.get_output_embeddings()
    linears = {
        name: each
        for name, each in model.named_modules()
        if isinstance(each, nn.Linear | Conv1D) and each is not head and not _is_within(name, whole)
    }
    patterns = ["*" if each == ALL_LINEAR else each for each in settings.lora.target_modules]
    chosen = matching("model.lora.target_modules", patterns, linears, "linear layer, the head aside")
    return {name: linears[name] for name in chosen}


def _trained_whole(model: PreTrainedModel, kind: ModelKind, base: LoraBase) -> list[str]:
    """Returns a classifier's head, and the layers that start from random weights."""
    heads = [
        name
        for name, child in model.named_children()
        if kind.has_labels and child is not model.base_model and list(child.parameters())
    ]

    def is_fresh(name: str, layer: nn.Module) -> bool:
        """All of it must be, since PEFT trains a copy, which would untie a head that lacks only its bias."""
        own = {f"{name}.{each}" for each, _ in layer.named_parameters()}
        return bool(own) and own <= fresh and not list(layer.children())

    fresh = set(base.fresh)
    others = [name for name, each in model.named_modules() if is_fresh(name, each)]
    return heads + [name for name in others if not _is_within(name, heads)]


def _with_added_tokens(model: PreTrainedModel, base: LoraBase) -> list[str]:
    """Returns the layers with a row for each token. PEFT itself finds those that are tied to the embeddings."""
    if not base.added_tokens:
        return []
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embeddings] if head is None or head.weight is embeddings.weight else [embeddings, head]
    return [name for name, each in model.named_modules() if each in layers]


def _is_within(name: str, parents: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{parent}.") for parent in parents)


@contextmanager
def _peft() -> Iterator[Any]:
    """Yields the library, less its warnings about layouts and ties, which are seen to here."""
    require_extra("lora", "model.lora.rank", "peft")
    import peft

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        yield peft
