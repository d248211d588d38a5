"""Finds a request's data and its run folder. Quick, and without torch, so that a mistake is refused at once."""

import os
import secrets
from pathlib import Path

from accel_train.config.identity import Identity, identify
from accel_train.config.log import sweep_trial
from accel_train.config.resolving import Request
from accel_train.config.settings import Settings
from accel_train.data.corpus import Corpus
from accel_train.data.sample import sample_folder
from accel_train.errors import UserError
from accel_train.files import fingerprint
from accel_train.registry import TASKS


def find_corpus(settings: Settings) -> Corpus:
    """The run's data: the built-in sample, in a demo that names none."""
    data, task = settings.data, TASKS[settings.task.name]
    try:
        data.cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"data.cache_dir={data.cache} cannot be made: {error.strerror}. Give another folder.") from None
    if not data.train:
        if not settings.demo:
            raise UserError("data.train is not given. Add data.train=PATH, or demo=true for the built-in sample.")
        data = data.model_copy(update={"train": [str(sample_folder(data.cache) / task.sample)]})
    return Corpus(data, task.schema, settings.seed)


def identity_of(settings: Settings, corpus: Corpus) -> Identity:
    return identify(settings, {f"data.{split}": corpus.digests[split] for split in ("train", "validation")})


def name_and_folder(request: Request, identity: Identity) -> tuple[str, Path]:
    settings = request.settings
    if settings.branches_from:
        identity = {**identity, "resume": settings.branches_from.parts[-3:]}
    name = settings.name or f"{request.recipe}{'-demo' if settings.demo else ''}-{fingerprint(identity)[:8]}"
    trial = sweep_trial() or ""  # trials are all given one name and output_dir, and may draw the same settings
    name += trial and f"-{trial}"
    return name, Path(settings.output_dir, trial).expanduser() if settings.output_dir else Path("runs", name)


def new_id(settings: Settings) -> str:
    """For a run that begins. It is also the id of its W&B run."""
    given = os.environ.get("WANDB_RUN_ID") if settings.resume == "auto" else None
    return sweep_trial() or given or secrets.token_hex(6)
