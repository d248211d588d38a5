"""A run's identity, and the name, folder and id that follow from it."""

import os
import secrets
from pathlib import Path

from accel_train.config.identity import Identity, identify
from accel_train.config.log import sweep_trial
from accel_train.config.resolving import Request
from accel_train.config.settings import Settings
from accel_train.data.corpus import Corpus
from accel_train.files import expanded, fingerprint


def identity_of(settings: Settings, corpus: Corpus) -> Identity:
    return identify(settings, {f"data.{split}": corpus.digests[split] for split in ("train", "validation")})


def name_and_folder(request: Request, identity: Identity) -> tuple[str, Path]:
    settings = request.settings
    if settings.branches_from:
        identity = {**identity, "resume": settings.branches_from.parts[-3:]}
    name = settings.name or f"{request.recipe}{'-demo' if settings.demo else ''}-{fingerprint(identity)[:8]}"
    trial = sweep_trial() or ""  # trials are all given one name and output_dir, and may draw the same settings
    name += trial and f"-{trial}"
    return name, expanded(Path(settings.output_dir, trial)) if settings.output_dir else Path("runs", name)


def new_id(settings: Settings) -> str:
    """For a run that begins. It is also the id of its W&B run."""
    given = os.environ.get("WANDB_RUN_ID") if settings.resume == "auto" else None
    return sweep_trial() or given or secrets.token_hex(6)
