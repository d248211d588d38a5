"""Saves digests with a model, and checks its folder before it is used or exported."""

import json
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from accel_train.errors import UserError
from accel_train.files import file_digest, read_json, write_text
from accel_train.runs.checkpoints import FORMAT, MANIFEST
from accel_train.runs.folder import SETTINGS_FILE

DIGESTS_FILE = "accel_train.sha256"
"""It has the format of `sha256sum`, so that a copy can be checked without this package."""
CARD_FILE = "README.md"
_EDITABLE = (SETTINGS_FILE, "config.json", "special_tokens_map.json", ".jinja")
"""People correct files with these endings by hand, so they only have to exist and be readable."""
_LINE = re.compile(r"([0-9a-f]{64})  (.+)")


def write_digests(folder: Path) -> None:
    """Lists every file but the card. Weights that are listed already keep their digests, so a bad copy fails."""
    known = {name: digest for name, digest in _listed_digests(folder).items() if name.endswith(".safetensors")}
    files = {name: path for name, path in files_in(folder).items() if name not in (DIGESTS_FILE, CARD_FILE)}
    lines = (f"{known.get(name) or file_digest(path)}  {name}\n" for name, path in files.items())
    write_text(folder / DIGESTS_FILE, "".join(lines))


def find_model_damage(folder: Path) -> str | None:
    """Says what is wrong with a final model, an adapter, an export or a checkpoint's model, if anything is.

    A model of release 0.1 has no digests. There it finds a file that is missing or cut short, but no changed value.
    """
    if not folder.is_dir():
        return "it is gone"
    try:
        expected: dict[str, str | None] = {
            **(_listed_digests(folder) or _manifest_digests(folder) or _required_files(folder))
        }
    except (ValueError, KeyError, TypeError):
        return "the list of its files cannot be read"
    return next(
        (f"{name} {fault}" for name in expected if (fault := _file_problem(folder / name, expected[name]))), None
    )


def require_intact(folder: Path) -> None:
    """Refuses a damaged model that accel-train wrote. Any other folder passes."""
    is_ours = (folder / SETTINGS_FILE).is_file() or (folder / DIGESTS_FILE).is_file()
    if not is_ours or (fault := find_model_damage(folder)) is None:
        return
    remedy = "Restore it from a copy or, if its run still has the checkpoint, run the same `train` command again."
    raise UserError(f"{folder} is damaged: {fault}. {remedy} {manual_edit_hint(folder)}".rstrip())


def manual_edit_hint(folder: Path) -> str:
    """Returns advice for someone who has changed a model's files on purpose, if the model has digests."""
    digests = folder / DIGESTS_FILE
    return f"If you changed it on purpose, delete {digests}." if digests.is_file() else ""


def files_in(folder: Path) -> dict[str, Path]:
    """Returns a folder's files at any depth, by their relative names."""
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def _listed_digests(folder: Path) -> dict[str, str]:
    if not (folder / DIGESTS_FILE).is_file():
        return {}
    lines = (folder / DIGESTS_FILE).read_text("utf-8").splitlines()
    digests = {match[2]: match[1] for line in lines if (match := _LINE.fullmatch(line))}
    if not lines or len(digests) < len(lines):
        raise ValueError(f"{DIGESTS_FILE} is not a list of digests")
    return digests


def _manifest_digests(folder: Path) -> dict[str, str]:
    """Returns a checkpoint's digests, except the optimizer's, since the model is usable without it."""
    if not (folder / MANIFEST).is_file():
        return {}
    manifest = read_json(folder / MANIFEST)
    if manifest["format"] > FORMAT:
        raise UserError(f"{folder} was written by a newer accel-train. Upgrade to open it.")
    return {name: digest for name, digest in dict(manifest["files"]).items() if not name.startswith("optimizer")}


def _required_files(folder: Path) -> dict[str, None]:
    """Returns the files that a folder without digests should have."""
    index = folder / "model.safetensors.index.json"
    if (folder / "adapter_config.json").is_file():
        names = ["adapter_model.safetensors"]
    else:
        shards = read_json(index)["weight_map"].values() if index.is_file() else ["model.safetensors"]
        names = ["config.json", SETTINGS_FILE, *shards]
    return dict.fromkeys([*names, "tokenizer.json", "tokenizer_config.json", *(p.name for p in folder.glob("*.json"))])


def _file_problem(path: Path, digest: str | None) -> str | None:
    if not path.is_file():
        return "is missing"
    if digest and file_digest(path) == digest:
        return None
    if digest and not path.name.endswith(_EDITABLE):
        return "is not as it was written"
    return None if _is_readable(path) and not (digest and _is_truncated(path)) else "is cut short or garbled"


def _is_readable(path: Path) -> bool:
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy"):  # which compares the header with the file's length
                return True
        text = path.read_text("utf-8")
        if path.suffix == ".json":
            json.loads(text)
    except (SafetensorError, ValueError):
        return False
    return bool(text) and "\0" not in text


def _is_truncated(path: Path) -> bool:
    """Detects a cut in a file whose first half may parse. The settings end with the stage; the template has a copy."""
    text, config = path.read_text("utf-8"), path.with_name("tokenizer_config.json")
    if path.name == SETTINGS_FILE:
        return "saved_in_stage" not in text
    if path.name == "chat_template.jinja" and config.is_file() and _is_readable(config):
        whole = str(read_json(config).get("chat_template", "")).rstrip()
        return whole.startswith(text) and whole != text
    return False
