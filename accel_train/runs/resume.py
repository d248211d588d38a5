"""Finds where a run starts from: nothing, its own newest checkpoint, or another run's."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from accel_train.config.identity import Identity, differences
from accel_train.config.merging import LENGTH_KEYS
from accel_train.config.resolving import RunRequest
from accel_train.config.settings import Settings, TrainSettings
from accel_train.console import say
from accel_train.data.corpus import Corpus
from accel_train.errors import UserError
from accel_train.runs.checkpoints import Totals, TrainState, find_damage, saved_state
from accel_train.runs.folder import RunFolder
from accel_train.runs.naming import folder_of, identity_of

_FIXED_IN_A_BRANCH = ("model", "tokenizer", "task.name", "optimizer.name")
"""These settings decide the shapes of a checkpoint's tensors, and the meaning of its ids."""


@dataclass(frozen=True)
class StartingPoint:
    """Holds the state that a run starts with, and the checkpoint that it comes from, if any."""

    state: TrainState
    checkpoint: Path | None = None
    branches: bool = False

    @classmethod
    def find(cls, settings: Settings, identity: Identity, folder: RunFolder) -> Self:
        if settings.resume != "restart":
            if own := folder.checkpoints.newest_whole():
                return cls(saved_state(own), own)
            _refuse_starting_again(folder)
        if parent := folder.metadata().get("branched_from") if settings.resume == "auto" else settings.branches_from:
            checkpoint = _checkpoint_of(Path(parent))
            return cls(_branched_state(checkpoint, settings, identity), checkpoint, branches=True)
        return cls(TrainState(identity=identity))


def began_in_0_1(request: RunRequest, corpus: Corpus) -> bool:
    """Returns whether these settings resume an unfinished run that read other data in 0.1: `corpus.as_in_0_1`."""
    for folder, saved in _runs(request.settings):
        if _is_of_0_1(saved, request.settings, corpus) and corpus.as_in_0_1 is not corpus:
            say(
                f"{folder} began in release 0.1, and goes on with the files and columns that it read then. "
                + _restart_hint(request.settings)
            )
            return True
    return False


def resumed_lr(request: RunRequest, corpus: Corpus) -> float | None:
    """Returns the rate of an unfinished run that has these settings, except for LoRA's higher default rate."""
    settings, rate = request.settings, request.unraised_rate
    if rate is None:
        return None
    runs, unraised = dict(_runs(settings)), settings.replacing(optimizer={"lr": rate})
    begun = [folder for folder, saved in runs.items() if _is_of_0_1(saved, unraised, corpus)]
    if not begun or any(not differences(saved, identity_of(settings, corpus)) for saved in runs.values()):
        return None
    say(f"{begun[0]} began with optimizer.lr={rate:g}, and goes on with it. {_restart_hint(settings)}")
    return rate


def began_unstratified(request: RunRequest, corpus: Corpus) -> bool:
    """Returns whether these settings mean, or branch from, a run that differs in not stratifying as the recipe does.

    It keeps its split, or it would be validated on records that it has been trained on.
    """
    settings = request.settings
    if not _stratifies_unasked(request) or request.sweep:  # a sweep has chosen one split for all its trials
        return False
    runs, plain = dict(_runs(settings, finished_too=True)), settings.replacing(data={"stratify": False})
    unraised = plain.replacing(optimizer={"lr": request.unraised_rate or plain.optimizer.lr})
    stratified, unstratified = (identity_of(each, corpus) for each in (settings, plain))
    if any(not differences(saved, stratified) for saved in runs.values()):
        return False
    for folder, saved in runs.items():
        is_of_0_1 = any(_is_of_0_1(saved, each, corpus) for each in (plain, unraised))
        if is_of_0_1 or not differences(saved, unstratified):
            say(f"{folder} began with data.stratify=false, and keeps that. For a new run, add data.stratify=true.")
            return True
    return has_unstratified_parent(request)


def has_unstratified_parent(request: RunRequest) -> bool:
    """Returns whether this is a branch that would stratify only because its recipe does, where its parent did not."""
    if _stratifies_unasked(request) and (parent := request.settings.branches_from):
        with suppress(UserError, OSError, ValueError, KeyError, TypeError):  # which is reported as the branch starts
            return "data.stratify" not in saved_state(_checkpoint_of(parent)).identity
    return False


def _stratifies_unasked(request: RunRequest) -> bool:
    return request.settings.data.stratify and "data.stratify" not in request.typed


def _restart_hint(settings: Settings) -> str:
    return f"To start anew, {'give another output_dir' if settings.branches_from else 'add resume=restart'}."


def _refuse_starting_again(folder: RunFolder) -> None:
    """Refuses a run that has lost its checkpoints. Only one that never had any starts again without being asked."""
    checkpoints, metadata = folder.checkpoints, folder.metadata()
    if steps := checkpoints.steps():
        newest = checkpoints.path(steps[-1])
        loss = f"Every checkpoint in {checkpoints.folder} is damaged; in {newest.name}, {find_damage(newest)}"
    elif any(checkpoints.damaged.glob("step-*")):
        loss = f"The only checkpoints that are left are the damaged ones in {checkpoints.damaged}"
    elif metadata.get("status") == "finished":
        loss = f"{folder.path} has no checkpoint to write its model from"
    elif step := metadata.get("last_checkpoint"):
        loss = f"{folder.path} was saved at step {step:,}, and its checkpoints are gone"
    else:
        return
    remedy = "add resume=restart, which moves the old run aside"
    if parent := metadata.get("branched_from"):
        remedy = f"give resume={parent} and another output_dir"
    raise UserError(f"{loss}. Restore one from a copy or, to train again from the start, {remedy}.")


def _checkpoint_of(parent: Path) -> Path:
    """Returns `parent` itself or, if it is a run's folder, the checkpoint from which that run is extended."""
    run = RunFolder(parent)
    if not run.exists():
        return parent
    if checkpoint := run.checkpoint_to_extend():
        return checkpoint
    if origin := run.metadata().get("branched_from"):  # a branch that cooled at once never saved that step itself
        with suppress(UserError):
            checkpoint = _checkpoint_of(Path(origin))
            if not find_damage(checkpoint) and saved_state(checkpoint).step == run.metadata().get("extends_from"):
                return checkpoint
    steps = run.checkpoints.steps()
    other = f"resume={run.checkpoints.path(steps[-1])}" if steps else f"model.name={parent}"
    raise UserError(
        f"resume={parent} is a run with no checkpoint from before a cool-down, which takes schedule.name=wsd and a "
        f"checkpoint.keep above 0. To go on with that run, repeat its command. To start another from it, give {other}."
    )


def _branched_state(checkpoint: Path, settings: Settings, identity: Identity) -> TrainState:
    if fault := find_damage(checkpoint):
        raise UserError(
            f"resume={checkpoint} is not a whole checkpoint: {fault}. "
            "Give auto, restart, or a folder such as runs/NAME/checkpoints/step-001000."
        )
    state = saved_state(checkpoint)
    options = [*settings.task.whole_run_keys("task"), *settings.optimizer.whole_run_keys("optimizer")]
    groups = tuple(f"{key}." for key in (*_FIXED_IN_A_BRANCH, *options))
    fixed = [{key: each[key] for key in each if f"{key}.".startswith(groups)} for each in (state.identity, identity)]
    if changed := differences(*fixed):
        raise UserError(f"resume={checkpoint} cannot be branched, since {'; '.join(changed)}. Keep those as they were.")
    _refuse_other_batch(checkpoint, state, settings)
    afresh: dict[str, object] = {"best": None, "unimproved": 0, "unvalidated": False}
    if others := [each for each in differences(state.identity, identity) if not each.startswith(LENGTH_KEYS)]:
        say(f"This branch differs from its parent: {'; '.join(others)}.")
        afresh["unlogged"] = Totals()  # a run that is only longer logs what an unbroken one would
    keeps_warmup = state.identity.get("schedule.warmup") == identity.get("schedule.warmup")
    horizon = (state.warmup_horizon or _planned_steps(checkpoint, state)) if keeps_warmup else None
    return state.model_copy(update={"identity": identity, "warmup_horizon": horizon, **afresh})


def _refuse_other_batch(checkpoint: Path, parent: TrainState, settings: Settings) -> None:
    """A batch that follows from `model.depth` changes with the budget, though nobody typed it."""
    before = parent.identity.get("train.batch_size", TrainSettings().batch_size)
    if settings.train.tokens and before != (size := settings.train.batch_size):
        raise UserError(
            f"{checkpoint} was trained in batches of {before:,}, and train.tokens would count its steps as batches of "
            f"{size:,}. Add train.batch_size={before}, or give the length in train.steps."
        )


def _planned_steps(checkpoint: Path, state: TrainState) -> int:
    """Returns the length of the run that saved a 0.1 checkpoint. If that is unknown, its warm-up is taken as over."""
    run = RunFolder(checkpoint.resolve().parent.parent)
    if run.exists() and not differences(run.metadata()["identity"], state.identity):
        return run.metadata()["total_steps"]
    return state.identity.get("train.steps") or state.step


def _is_of_0_1(saved: Identity, settings: Settings, corpus: Corpus) -> bool:
    """Returns whether 0.1 gave these settings the identity `saved`. Only later releases note `plugins` in it."""
    data = {key: saved[key] for key in ("data.train", "data.validation") if key in saved}
    if "plugins" in saved or differences(saved, identity_of(settings, corpus) | data):
        return False  # so the files that are left out are digested only for a run that differs in nothing else
    with suppress(UserError, OSError):  # those files need not be readable
        return not differences(saved, identity_of(settings, corpus.as_in_0_1))
    return False


def _runs(settings: Settings, *, finished_too: bool = False) -> Iterator[tuple[Path, Identity]]:
    """Yields the stored runs that this command might resume."""
    parent = settings.branches_from
    for folder in _candidate_folders(settings) if settings.resume != "restart" else ():
        with suppress(UserError, OSError):  # another run's damage is no concern of this one
            metadata = RunFolder(folder).metadata()
            has_its_parent = not parent or metadata.get("branched_from") == str(parent)
            if metadata and has_its_parent and (finished_too or metadata.get("status") != "finished"):
                yield folder, metadata["identity"]


def _candidate_folders(settings: Settings) -> list[Path]:
    if settings.name or settings.output_dir:
        return [folder_of(settings, settings.name or "")]
    return sorted(folder_of(settings, "").glob("*/"))
