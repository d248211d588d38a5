"""The pretrained model under a LoRA run. A checkpoint leaves its weights out, and says how to find them again."""

import copy
import hashlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from huggingface_hub import try_to_load_from_cache
from pydantic import BaseModel
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from accel_train.config.model import ModelSettings
from accel_train.errors import UserError
from accel_train.files import expanded, fingerprint, read_json, write_json
from accel_train.models.kinds import ModelKind
from accel_train.models.origin import Origin
from accel_train.models.weights import BASE_FILE, load_weights, report_fresh


class LoraBase(BaseModel, frozen=True):
    name: str
    """A Hub id or an absolute path."""
    revision: str | None
    """On the Hub, the commit, so that a later upload does not orphan the run."""
    vocab_size: int
    """Its own, before any token was added."""
    added_tokens: list[int]
    """The tokens whose rows are trained: those that the task adds, and the markers that the base never trained."""
    fresh: list[str] = []
    """The parameters that it has no weights for. Known, as is the digest, once it has been loaded."""
    digest: str | None = None

    @classmethod
    def at(cls, origin: Origin, vocab_size: int, added_tokens: Collection[int]) -> Self:
        """Its config must have been read, which puts a Hub model's commit in the cache."""
        name, revision = origin.location(), origin.revision
        if Path(name).exists():
            name, revision = str(Path(name).resolve()), None
        elif isinstance(cached := try_to_load_from_cache(name, "config.json", revision=revision), str):
            revision = Path(cached).parent.name
        return cls(name=name, revision=revision, vocab_size=vocab_size, added_tokens=list(added_tokens))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None if the folder holds a whole model."""
        return cls(**read_json(folder / BASE_FILE)) if (folder / BASE_FILE).is_file() else None

    def write(self, folder: Path) -> None:
        write_json(folder / BASE_FILE, self.model_dump())

    def load(self, kind: ModelKind, config: PreTrainedConfig, settings: ModelSettings) -> tuple[PreTrainedModel, Self]:
        """The model in fp32, and what is now known of it. After the first time, it has to be the same."""
        config = copy.deepcopy(config)
        config.vocab_size = self.vocab_size
        origin = Origin("model.name", self._place(settings), self.revision, settings.trust_remote_code)
        try:
            model, fresh = load_weights(kind, config, origin, strict=settings.strict and self.digest is None)
        except UserError as error:
            if self.digest is None:
                raise
            raise UserError(self._lost("can no longer be loaded"), *error.problems) from error
        digest = _digest(model, fresh)
        if self.digest is None:
            report_fresh(origin, fresh)
        elif digest != self.digest:
            raise UserError(self._lost("now has other weights"))
        return model, self.model_copy(update={"name": origin.name, "fresh": fresh, "digest": digest})

    def _place(self, settings: ModelSettings) -> str:
        if not Path(self.name).is_absolute() or Path(self.name).exists():
            return self.name
        typed = expanded(settings.name or self.name)  # a relative path follows a project that was moved
        if not typed.exists():
            raise UserError(self._lost("is gone"))
        return str(Path(Origin("model.name", str(typed)).location()).resolve())

    def _lost(self, how: str) -> str:
        return (
            f"This run saves only its LoRA adapters, and their base model, {self.name}, {how}. "
            "Put the original back there, or train anew with resume=restart."
        )


def _digest(model: PreTrainedModel, fresh: Collection[str]) -> str:
    """Of the values, so that the format of the files does not matter."""

    def digest(tensor: Tensor) -> str:
        return hashlib.sha256(tensor.detach().contiguous().numpy().data).hexdigest()

    drawn = {each for name, each in model.named_parameters(remove_duplicate=False) if name in fresh}
    loaded = {name: each for name, each in model.named_parameters() if each not in drawn}
    with ThreadPoolExecutor() as threads:
        return fingerprint(dict(zip(loaded, threads.map(digest, loaded.values()), strict=True)))
