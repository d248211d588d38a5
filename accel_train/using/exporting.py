"""Takes a model out of its run: its weights, tokenizer, card and settings, and nothing else."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from accel_train.config.keys import FAMILIES
from accel_train.config.privacy import keys_with_secrets, published_recipe
from accel_train.config.recipes import read_words
from accel_train.console import warn
from accel_train.errors import UserError
from accel_train.files import new_folder, write_text
from accel_train.garbage import rarely_collected
from accel_train.storage.checkpoints import MANIFEST, saved_state
from accel_train.storage.integrity import write_digests
from accel_train.storage.run_folder import SETTINGS_FILE
from accel_train.using.destinations import find_destination
from accel_train.using.trained import Trained, find_trained, name_of, run_of

_FOR_LOADING = {"model.trust_remote_code", "plugins"}


def export(run: str, address: str, words: Sequence[str], checkpoint: str | None, *, public: bool) -> str:
    """Returns where the model now is."""
    if idle := sorted(read_words(words)[0].keys() - _FOR_LOADING):
        raise UserError(*(f"{key} has no effect on an export, which keeps the run's settings." for key in idle))
    trained = find_trained(run, words, checkpoint)
    source = trained.folder
    assert source is not None  # only `recipe=` finds a model with no folder
    destination, saved = find_destination(address, public=public), _saved_settings(source)
    for key in keys_with_secrets(saved):
        warn(f"{key} may hold a secret, which is exported as ***. If the model needs it, type {key}=… when you use it.")
    with destination.staging() as staged:
        if (source / MANIFEST).is_file():
            _write_checkpoint(trained, source, staged)
        else:
            _copy_model(source, staged, link=not destination.is_local)
        write_text(staged / SETTINGS_FILE, published_recipe(saved, keep_paths=destination.is_local and not public))
        write_digests(staged)
        return destination.deliver(staged)


def _write_checkpoint(trained: Trained, checkpoint: Path, folder: Path) -> None:
    """Through the model, since a checkpoint need not hold all of it."""
    for family in FAMILIES:  # or the card would name the default in its place
        if (name := _saved_settings(checkpoint)[family]["name"]) != getattr(trained.settings, family).name:
            raise UserError(f"{family}.name={name} is from a plugin. Add the plugins= that the run had.")
    with rarely_collected():
        from accel_train.training.saving import write_model
        from accel_train.using.loading import load_engine

    engine, state = load_engine(trained), saved_state(checkpoint)
    write_model(folder, engine, name_of(trained), state, run_of(checkpoint).scores_at(state.step))


def _copy_model(model: Path, folder: Path, *, link: bool) -> None:
    """Links are enough for files that are only to be uploaded."""
    copy = (lambda source, to: Path(to).symlink_to(Path(source).resolve())) if link else shutil.copyfile
    with new_folder(folder) as draft:
        shutil.copytree(model, draft, ignore=shutil.ignore_patterns(".*"), copy_function=copy, dirs_exist_ok=True)


def _saved_settings(folder: Path) -> dict[str, Any]:
    """As the run wrote them, before `find_trained` set aside what it has no use for."""
    return yaml.safe_load((folder / SETTINGS_FILE).read_bytes())
