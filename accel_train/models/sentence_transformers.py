"""Reads and writes the files in which sentence-transformers keeps how a model's hidden states become one vector."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel

from accel_train.errors import UserError
from accel_train.files import write_json

if TYPE_CHECKING:
    from accel_train.models.source import ModelSource

CONFIG_FIELD = "sentence_embedding"
"""A model's config holds its `Pooler` under this name, so that checkpoints have it too."""
Pooling = Literal["mean", "cls", "last"]

_FLAGS: dict[Pooling, str] = {"mean": "mean_tokens", "cls": "cls_token", "last": "lasttoken"}
_MODES: dict[str, Pooling] = {name: mode for mode, flag in _FLAGS.items() for name in (mode, flag)}
"""Newer versions of the library save a mode's name, and older ones a flag for each mode."""
_MODULES, _OF_THE_MODEL, _OF_THE_BACKBONE = (
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
)


class Pooler(BaseModel, frozen=True):
    """Says what comes before a text, and how its hidden states are pooled."""

    pooling: Pooling
    max_length: int
    normalize: bool = True
    lower_case: bool = False
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    include_prompt: bool = True
    """It is false if a prompt's own tokens are left out of the mean."""

    @classmethod
    def read(cls, source: "ModelSource", pooling: Pooling | None, max_length: int) -> Self | None:
        """Returns None for a model that is not from sentence-transformers. A `pooling` replaces its own."""
        label = f"{source.key}={source.name}"
        modules: Any = source.json(_MODULES)
        paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        if not paths:
            return None
        if odd := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise UserError(
                f"{label} has a {min(odd)} module, without which its vectors would differ. Give another model."
            )
        own, model = source.json(f"{paths.get('Pooling')}/config.json"), source.json(_OF_THE_MODEL)
        flagged = [
            key.removeprefix("pooling_mode_") for key, on in own.items() if key.startswith("pooling_mode_") and on
        ]
        mode = str(own.get("pooling_mode") or "+".join(flagged) or "mean")
        if not (pooling := pooling or _MODES.get(mode)):
            raise UserError(f"{label} pools by {mode}, which is not supported. Add task.pooling=mean, cls or last.")
        return cls(
            pooling=pooling,
            max_length=max_length,
            normalize="Normalize" in paths,
            lower_case=source.json(_OF_THE_BACKBONE).get("do_lower_case", False),
            prompts={name: text or "" for name, text in (model.get("prompts") or {}).items()},
            default_prompt_name=model.get("default_prompt_name"),
            include_prompt=own.get("include_prompt", True) or pooling != "mean",
        )

    def write(self, folder: Path, width: int) -> None:
        """Writes the form that every version of the library reads."""
        paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if self.normalize else {})
        modules = [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for number, (kind, path) in enumerate(paths.items())
        ]
        write_json(folder / _MODULES, modules)
        write_json(folder / _OF_THE_BACKBONE, {"max_seq_length": self.max_length, "do_lower_case": self.lower_case})
        prompts = self.model_dump(include={"prompts", "default_prompt_name"})
        write_json(folder / _OF_THE_MODEL, {**prompts, "similarity_fn_name": "cosine"})
        flags = {f"pooling_mode_{flag}": mode == self.pooling for mode, flag in _FLAGS.items()}
        (folder / paths["Pooling"]).mkdir(exist_ok=True)
        own = {"word_embedding_dimension": width, **flags, "include_prompt": self.include_prompt}
        write_json(folder / paths["Pooling"] / "config.json", own)
