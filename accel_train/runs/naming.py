"""Works out a run's identity, and the name, folder and id that follow from it."""

import glob
import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from accel_train.config.identity import DIGEST, Identity, differences, identify, short_hash
from accel_train.config.privacy import require_secrets
from accel_train.config.resolving import RunRequest
from accel_train.config.settings import Settings, sweep_trial
from accel_train.console import say
from accel_train.data.cache_folder import cached_json
from accel_train.data.corpus import SPLITS, Corpus
from accel_train.data.reading.digests import digest
from accel_train.data.reading.sources import Source
from accel_train.data.reading.stores import LOCAL, File
from accel_train.errors import UserError
from accel_train.files import expanded, fingerprint
from accel_train.runs.folder import RunFolder

# Only what Transformers reads, so that a card, a log or a file of scores beside them makes no new run.
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_NOT_READ = (".", "optimizer", "consolidated")
_CONFIG = ("config.json", "generation_config.json", "adapter_config.json", "configuration_*.py", "modeling_*.py")
_TOKENIZER = (
    *("tokenizer*.json", "tekken.json", "special_tokens_map.json", "added_tokens.json", "tokenization_*.py"),
    *("vocab.*", "merges.txt", "bpe.codes", "*.model", "*.spm", "*.tiktoken"),
    *("chat_template.*", "additional_chat_templates/*"),
)


def identity_of(settings: Settings, corpus: Corpus) -> Identity:
    """Returns the part of a run's identity that every node knows. Only the first node has to have a local base."""
    require_secrets(settings)
    splits = SPLITS if settings.data.deduplicate else SPLITS[:2]  # test records are then dropped from training
    return identify(settings, {f"data.{split}": corpus.digests[split] for split in splits})


def base_digests(settings: Settings) -> Identity:
    """Returns the rest of a run's identity: digests of a local base. One that is on the Hub, or is gone, adds none."""
    model, files = settings.model, dict[str, list[Path]]()
    weights = _model_files(model.name, _WEIGHTS) if model.pretrained else []
    if weights or not model.pretrained:  # weights that were deleted to make room are gone, whatever is left of the rest
        files["model.name"] = weights + _model_files(
            model.name, _CONFIG if settings.tokenizer.name else _CONFIG + _TOKENIZER
        )
    files["tokenizer.name"] = _model_files(settings.tokenizer.name, _TOKENIZER)
    if weights := _model_files(settings.distill.teacher, _WEIGHTS):
        files["distill.teacher"] = weights + _model_files(settings.distill.teacher, _CONFIG)
    return {key + DIGEST: _digest(key, paths, settings.data.cache) for key, paths in files.items() if paths}


def name_of_run(request: RunRequest, identity: Identity) -> str:
    """Returns a run's name. A run keeps its default name even if its base is gone or an earlier release hashed it."""
    settings, parent = request.settings, request.settings.branches_from
    trial = f"-{sweep_trial()}" if sweep_trial() else ""  # trials are all given one name, and may draw one identity
    if settings.name:
        return settings.name + trial
    stem = f"{request.recipe}{'-demo' if settings.demo else ''}-"
    name = stem + short_hash(identity | ({"resume": parent.parts[-3:]} if parent else {})) + trial
    own = folder_of(settings, name)
    pattern = glob.escape(stem) + "[0-9a-f]" * 8 + glob.escape(trial)
    folders = [own] if settings.output_dir or own.exists() else own.parent.glob(pattern)
    begun = sorted(each for path in folders if (each := _name_if_same(path, settings, identity)))
    if len(begun) > 1:
        raise UserError(f"{' and '.join(begun)} could each be this run, as its base does not tell. Add name=NAME.")
    return begun[0] if begun and Path(begun[0]).match(pattern) else name


def folder_of(settings: Settings, name: str) -> Path:
    return expanded(Path(settings.output_dir, sweep_trial() or "")) if settings.output_dir else Path("runs", name)


def new_id(settings: Settings) -> str:
    """Returns the id for a new run, which is also the id of its W&B run."""
    return sweep_trial() or _id_from_environment(settings) or secrets.token_hex(6)


def _name_if_same(path: Path, settings: Settings, identity: Identity) -> str | None:
    with suppress(UserError, OSError):  # another run's damage is no concern of this one
        metadata, parent = RunFolder(path).metadata(), settings.branches_from
        has_same_parent = metadata.get("branched_from") == (parent and str(parent))
        if metadata and has_same_parent and not differences(metadata["identity"], identity):
            return metadata["name"] if settings.output_dir else path.name
    return None


def _id_from_environment(settings: Settings) -> str | None:
    """Gives `WANDB_RUN_ID` only to the first run that finds it. Left in the shell, it would merge the next run too."""
    chosen = os.environ.get("WANDB_RUN_ID")
    if not (chosen and settings.resume == "auto" and "wandb" in settings.log.active_trackers):
        return None
    claim, key = secrets.token_hex(), ["W&B run", settings.log.wandb_project, chosen]
    if cached_json(settings.data.cache, key, f"W&B run {chosen}", lambda: claim) == claim:
        return chosen
    say(f"WANDB_RUN_ID={chosen} is an earlier run's, so this one gets an id of its own.")
    return None


def _model_files(name: str | None, patterns: Sequence[str]) -> list[Path]:
    if name is None:
        return []
    run = RunFolder(expanded(name).absolute())
    folder = run.model if run.exists() else run.path
    found = {path for pattern in patterns for path in folder.glob(pattern)}
    return sorted(path for path in found if path.is_file() and not path.name.startswith(_NOT_READ))


def _digest(key: str, paths: list[Path], cache: Path) -> str:
    """Returns one digest of the files. As with data, a file is read again only once it has changed."""
    source = Source(key, tuple(File(LOCAL, str(path)) for path in paths))
    return fingerprint([[path.name for path in paths], digest(source, cache)])
