"""The content of a model or a tokenizer that a run takes from a folder."""

from collections.abc import Sequence
from pathlib import Path

from accel_train.config.identity import DIGEST, Identity
from accel_train.config.settings import Settings
from accel_train.data.reading.digests import digest
from accel_train.data.reading.sources import Source
from accel_train.data.reading.stores import LOCAL, File
from accel_train.files import expanded, fingerprint
from accel_train.storage.run_folder import RunFolder

# Only what Transformers reads, so that a card, a log or a file of scores beside them makes no new run.
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_NOT_READ = (".", "optimizer", "consolidated")
_CONFIG = ("config.json", "generation_config.json", "adapter_config.json", "configuration_*.py", "modeling_*.py")
_TOKENIZER = (
    *("tokenizer*.json", "tekken.json", "special_tokens_map.json", "added_tokens.json", "tokenization_*.py"),
    *("vocab.*", "merges.txt", "bpe.codes", "*.model", "*.spm", "*.tiktoken"),
    *("chat_template.*", "additional_chat_templates/*"),
)


def base_digests(settings: Settings) -> Identity:
    """More of a run's identity. A base that is on the Hub, or is gone, adds nothing to it."""
    model, files = settings.model, dict[str, list[Path]]()
    weights = _files(model.name, _WEIGHTS) if model.pretrained else []
    if weights or not model.pretrained:  # weights that were deleted to make room are gone, whatever is left of the rest
        files["model.name"] = weights + _files(model.name, _CONFIG if settings.tokenizer.name else _CONFIG + _TOKENIZER)
    files["tokenizer.name"] = _files(settings.tokenizer.name, _TOKENIZER)
    return {key + DIGEST: _digest(key, paths, settings.data.cache) for key, paths in files.items() if paths}


def _files(name: str | None, patterns: Sequence[str]) -> list[Path]:
    if name is None:
        return []
    run = RunFolder(expanded(name).absolute())
    folder = run.model if run.exists() else run.path
    found = {path for pattern in patterns for path in folder.glob(pattern)}
    return sorted(path for path in found if path.is_file() and not path.name.startswith(_NOT_READ))


def _digest(key: str, paths: list[Path], cache: Path) -> str:
    """As the data's, it reads a file again only once that has changed."""
    source = Source(key, tuple(File(LOCAL, str(path)) for path in paths))
    return fingerprint([[path.name for path in paths], digest(source, cache)])
