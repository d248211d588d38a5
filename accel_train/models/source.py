"""Finds the files of a model or a tokenizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers.utils import cached_file

from accel_train.errors import UserError
from accel_train.files import expanded, read_json
from accel_train.runs.folder import RunFolder


@dataclass(frozen=True)
class ModelSource:
    """A source is a Hub id, a model folder or a run folder."""

    key: str
    """Messages cite this setting."""
    name: str
    revision: str | None = None
    trust_remote_code: bool = False

    @contextmanager
    def opened(self) -> Iterator[dict[str, Any]]:
        """Yields the arguments for `from_pretrained`. What goes wrong with them inside is the user's to mend."""
        try:
            yield {
                "pretrained_model_name_or_path": self.location(),
                "revision": self.revision,
                "trust_remote_code": self.trust_remote_code,
            }
        except (OSError, ValueError, SafetensorError) as error:
            remedy = "Give a Hub id, a model folder or a run folder; a private model needs HF_TOKEN."
            if "trust_remote_code" in str(error):
                remedy = "If you trust that code, add model.trust_remote_code=true."
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"{self.key}={self.name} cannot be loaded: {reason} {remedy}") from error

    def file(self, name: str) -> Path | None:
        """Returns one of its files, downloaded if need be, or None if it has no such file."""
        with self.opened():
            found = cached_file(
                self.location(),
                name,
                revision=self.revision,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
            )
        return Path(found) if found else None

    def json(self, name: str) -> dict[str, Any]:
        """Returns the content of one of its files, which is empty if it has no such file."""
        with self.opened():
            return read_json(file) if (file := self.file(name)) else {}

    def location(self) -> str:
        folder = expanded(self.name)
        run = RunFolder(folder)
        if not run.exists():
            return str(folder) if folder.is_dir() else self.name
        if not run.model.is_dir() and run.metadata().get("status") == "finished":
            raise UserError(
                f"{self.key}={self.name} is a run whose final model, {run.model}, is gone. "
                "Run its `train` command again, which writes the model from its checkpoint."
            )
        if not run.model.is_dir():
            raise UserError(
                f"{self.key}={self.name} is a run that has not finished. "
                f"Finish it, or name one of the folders in {run.checkpoints.folder}."
            )
        return str(run.model)
