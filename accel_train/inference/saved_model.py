"""Finds the weights and the settings of a model that is to be used rather than trained."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from accel_train.config.keys import family_member, read_value
from accel_train.config.merging import merge
from accel_train.config.recipes import Layer, read_recipe, read_words, value_of
from accel_train.config.resolving import RunRequest, import_plugins, resolve
from accel_train.config.settings import Settings
from accel_train.console import say, warn
from accel_train.errors import UserError
from accel_train.files import expanded
from accel_train.registry import METRICS, TASKS
from accel_train.runs.checkpoints import find_damage
from accel_train.runs.folder import SETTINGS_FILE, RunFolder, run_of
from accel_train.runs.integrity import find_model_damage, manual_edit_hint, require_intact
from accel_train.tasks.base import overrides
from accel_train.training.model_card import name_in_card

_STILL_MATTER = (
    *("data.", "eval.", "generation.", "task.", "seed", "plugins", "model.trust_remote_code"),
    *("train.precision", "train.batch_size", "train.micro_batch_size", "train.fast_path"),
)
_ONLY_IN_TRAINING = ("task.name", "model.name", "eval.every", "data.shuffle")


@dataclass(frozen=True)
class SavedModel:
    """Holds a trained model's folder, and its settings with those that the user has typed."""

    request: RunRequest
    folder: Path | None
    """It is None for a model that was trained elsewhere, which `model.name` names."""

    def __post_init__(self) -> None:
        if "train.batch_size" in self.request.typed and not overrides(TASKS[self.settings.task.name], "step_loss"):
            raise UserError(
                f"train.batch_size={self.settings.train.batch_size} has no effect on this model. Remove it."
            )

    @property
    def settings(self) -> Settings:
        """These are the settings of the stage that the weights are from."""
        return self.request.settings.as_saved_in(self.request.saved_in_stage)

    @property
    def run(self) -> RunFolder | None:
        """This is the run that the weights lie in, if they lie in one."""
        return run if self.folder and (run := run_of(self.folder)).exists() else None

    def warn_of(self, idle: tuple[str, ...], where: str) -> None:
        """Warns that each typed key with one of the prefixes in `idle` has no effect."""
        for key in sorted(key for key in self.request.typed if key.startswith(idle)):
            warn(f"{key} has no effect {where}.")


def find_saved_model(
    run: str, words: Sequence[str], checkpoint: str | None, defaults: Sequence[str] = ()
) -> SavedModel:
    """Finds the model in `run`: a run folder, a model that a run wrote or, if `recipe=` is typed, any model."""
    path, typed = expanded(run), read_words(words)[0]
    folder = RunFolder(path)
    if folder.exists():
        path = _weights(folder, checkpoint)
    elif checkpoint:
        raise UserError(f"--checkpoint {checkpoint} needs a run folder, and {run} is not one.")
    elif "recipe" in typed:
        _refuse_idle(typed, (*_STILL_MATTER, "recipe", "model.", "tokenizer."))
        return SavedModel(resolve([f"model.name={run}", *defaults, *words], demo_by_default=False), None)
    else:
        require_intact(path)
    if not (path / SETTINGS_FILE).is_file():
        raise UserError(f"{run} is not a run folder or a run's model. For any other model, add recipe=NAME.")
    _refuse_idle(typed, _STILL_MATTER)
    saved, left_out = _saved_settings(path / SETTINGS_FILE, typed)
    request = replace(resolve([*saved, *defaults, *words]), typed=frozenset(typed))  # nobody typed the saved words
    if left_out:
        say(f"The saved eval.metrics that need other code are left out. If you trust that code, add {left_out}")
    return SavedModel(request, path)


def name_of(saved: SavedModel) -> str:
    if saved.folder is None:
        name = str(saved.settings.model.name)
        return Path(name).resolve().name if Path(name).is_dir() else name
    folder = saved.folder.resolve()
    return name_in_card(folder) or run_of(folder).metadata().get("name") or folder.name


def _saved_settings(file: Path, typed: Layer) -> tuple[list[str], str | None]:
    """Returns the words that load these settings, without what would run code and what only training needed.

    If that leaves out metrics, also the word that would bring them back.
    """
    # Whoever made the folder does not get to decide what code is run, nor where this machine is written to.
    words = [f"recipe={file}", "plugins=null", "model.trust_remote_code=false", "data.cache_dir=null"]
    words += ["callbacks=null", "log=null"]
    import_plugins(typed)
    saved = merge(read_recipe(str(file)), {}, demo_by_default=False)
    for family in ("optimizer", "schedule"):
        if family_member(family, value_of(saved, f"{family}.name")) is None:
            words.append(f"{family}=null")
    metrics = [str(name) for name in read_value(value_of(saved, "eval.metrics"), list[str])]
    known = [name for name in metrics if name in METRICS.names()]  # `evaluate` would fetch the others, and run them
    are_lost = known != metrics and "eval.metrics" not in typed
    word = shlex.quote(f"eval.metrics=[{','.join(metrics)}]") if are_lost else None
    return [*words, f"eval.metrics=[{','.join(known)}]"], word


def _refuse_idle(typed: Layer, useful: tuple[str, ...]) -> None:
    if idle := [key for key in typed if not key.startswith(useful) or key in _ONLY_IN_TRAINING]:
        raise UserError(*(f"{key}={typed[key].value} has no effect on a trained model. Remove it." for key in idle))


def _weights(run: RunFolder, checkpoint: str | None) -> Path:
    """Verifies and returns the folder with the weights that were asked for."""
    if checkpoint is None and (run.model.is_dir() or run.metadata().get("status") == "finished"):
        return _final_model(run)
    steps, best = run.checkpoints.steps(), run.metadata().get("best")
    choices = {str(step): step for step in steps}
    choices |= {"last": steps[-1]} if steps else {}
    choices |= {"best": best["step"]} if best and best["step"] in steps else {}
    if not choices:
        raise UserError(f"{run.path} has no checkpoint. Train it further; checkpoint.keep=0 saves none.")
    if (step := choices.get((checkpoint or "last").removeprefix("step-").lstrip("0"))) is None:
        why = " A run keeps its best only with checkpoint.best=METRIC." * (checkpoint == "best")
        raise UserError(f"--checkpoint {checkpoint}: {run.path} has only {', '.join(choices)}.{why}")
    if fault := find_damage(run.checkpoints.path(step)):
        raise UserError(f"{run.checkpoints.path(step)} is damaged: {fault}. Choose another with --checkpoint.")
    if checkpoint is None:
        say(f"The run has not finished; this is its checkpoint of step {step}.")
    return run.checkpoints.path(step)


def _final_model(run: RunFolder) -> Path:
    """Verifies and returns the final model. No checkpoint stands in unasked: the last need not be its source."""
    if fault := find_model_damage(run.model):
        raise UserError(
            f"The final model, {run.model}, cannot be used: {fault}. Run the same `train` command to write it again "
            f"from its checkpoint, or choose one with --checkpoint. {manual_edit_hint(run.model)}".rstrip()
        )
    return run.model
