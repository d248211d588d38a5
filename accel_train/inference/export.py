"""Takes a model out of its run: its weights, tokenizer, card and settings, and nothing else."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from accel_train.config.keys import FAMILIES
from accel_train.config.privacy import keys_with_secrets, published_recipe
from accel_train.config.recipes import read_words
from accel_train.config.settings import Settings
from accel_train.console import warn
from accel_train.errors import UserError
from accel_train.files import expanded, read_json, write_json, write_text
from accel_train.gc_tuning import reduced_gc
from accel_train.inference.destinations import find_destination
from accel_train.inference.saved_model import SavedModel, find_saved_model, name_of
from accel_train.models.compatibility import make_compatible
from accel_train.registry import TASKS
from accel_train.runs.checkpoints import MANIFEST, saved_state
from accel_train.runs.folder import SETTINGS_FILE, RunFolder, run_of
from accel_train.runs.integrity import files_in, write_digests

_FOR_LOADING = {"model.trust_remote_code", "plugins"}


def export_model(
    run: str, address: str, words: Sequence[str], checkpoint: str | None, *, public: bool, dtype: str | None = None
) -> str:
    """Exports a run's model to `address`, and returns where it now is."""
    if idle := sorted(read_words(words)[0].keys() - _FOR_LOADING):
        raise UserError(*(f"{key} has no effect on an export, which keeps the run's settings." for key in idle))
    saved = find_saved_model(run, words, checkpoint)
    source = saved.folder
    assert source is not None  # only `recipe=` finds a model with no folder
    destination, recipe = find_destination(address, public=public, inputs=_inputs(run, source)), _saved_settings(source)
    for key in keys_with_secrets(recipe):
        warn(f"{key} may hold a secret, which is exported as ***. If the model needs it, type {key}=… when you use it.")
    with destination.staging() as staged:
        if (source / MANIFEST).is_file():
            _write_checkpoint(saved, source, staged)
        else:
            _copy_model(source, staged, link=not destination.is_local)
        if dtype:
            from accel_train.inference.casting import cast_weights

            cast_weights(staged, dtype)
        _complete(staged, saved.settings)
        write_text(staged / SETTINGS_FILE, published_recipe(recipe, keep_paths=destination.is_local and not public))
        if public:
            from accel_train.inference.private_ids import withhold_private_ids

            withhold_private_ids(staged, recipe)
        write_digests(staged)
        return destination.deliver(staged)


def _write_checkpoint(saved: SavedModel, checkpoint: Path, folder: Path) -> None:
    """Writes a checkpoint's model a block at a time, and under LoRA with its base. No device is needed."""
    for family in FAMILIES:  # or the card would name the default in its place
        if (name := _saved_settings(checkpoint)[family]["name"]) != getattr(saved.settings, family).name:
            raise UserError(f"{family}.name={name} is from a plugin. Add the plugins= that the run had.")
    with reduced_gc():
        from accel_train.models.merging import merged_weights
        from accel_train.models.spec import ModelSpec
        from accel_train.models.transformers_log import relay_warnings
        from accel_train.models.weights import open_weights
        from accel_train.training.saving import write_model

    relay_warnings()
    settings, state = saved.settings, saved_state(checkpoint)
    spec = ModelSpec.saved(checkpoint, TASKS[settings.task.name].kind, settings.model)
    spec, tensors = open_weights(spec, settings, on_disk=True)
    if spec.base:
        tensors = merged_weights(spec, dict(tensors))
    write_model(folder, settings, spec, tensors, name_of(saved), state, run_of(checkpoint).scores_at(state.step))


def _copy_model(model: Path, folder: Path, *, link: bool) -> None:
    """Copies all but hidden files, without their permissions. Links are enough for weights that are only uploaded."""
    for name, path in files_in(model).items():
        if not any(part.startswith(".") for part in Path(name).parts):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if link and path.suffix == ".safetensors":
                (folder / name).symlink_to(path.resolve())
            else:
                shutil.copyfile(path, folder / name)


def _complete(folder: Path, settings: Settings) -> None:
    """Gives a model that release 0.1 wrote, or one that was edited since, what other readers need."""
    from accel_train.models.vocabulary import restore_vocabulary  # the Hub's client would slow every command's start

    make_compatible(folder)
    if (path := folder / "generation_config.json").is_file():
        saved, config = read_json(path), read_json(folder / "config.json")
        options = settings.generation.with_limit(saved, is_encoder_decoder=config.get("is_encoder_decoder", False))
        if options != saved:
            write_json(path, options)
    if (name := settings.tokenizer.name or settings.model.name) and not settings.tokenizer.vocab_size:
        restore_vocabulary(folder, name, None if settings.tokenizer.name else settings.model.revision)


def _inputs(run: str, source: Path) -> list[Path]:
    """Returns the folder that is read and a run's other folders of weights. An export may go beside those."""
    folder = RunFolder(expanded(run))
    return [source, *([folder.model, folder.adapter, folder.checkpoints.folder] if folder.exists() else [])]


def _saved_settings(folder: Path) -> dict[str, Any]:
    """Returns the settings as the run wrote them, including those that `find_saved_model` sets aside."""
    return yaml.safe_load((folder / SETTINGS_FILE).read_bytes())
