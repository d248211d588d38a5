"""Where a run starts from: nothing, its own newest checkpoint, or another run's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from accel_train.config.identity import Identity, differences
from accel_train.config.settings import Settings
from accel_train.errors import UserError
from accel_train.storage.checkpoints import damage, saved_state
from accel_train.storage.run_folder import RunFolder
from accel_train.storage.state import State, Tally

_FIXED_IN_A_BRANCH = ("model", "tokenizer", "task.name", "optimizer.name")
"""What decides the shapes of a checkpoint's tensors, and the meaning of its ids."""


@dataclass(frozen=True)
class Start:
    state: State
    checkpoint: Path | None = None
    branches: bool = False

    @classmethod
    def find(cls, settings: Settings, identity: Identity, folder: RunFolder) -> Self:
        if settings.resume != "restart":
            if own := folder.checkpoints.newest_whole():
                return cls(saved_state(own), own)
            _refuse_starting_again(folder)
        if parent := settings.branches_from:
            return cls(_branched_state(parent, settings, identity), parent, branches=True)
        if settings.resume == "auto" and (parent := folder.facts().get("branched_from")):
            return cls(_branched_state(Path(parent), settings, identity), Path(parent), branches=True)
        return cls(State(identity=identity))


def _refuse_starting_again(folder: RunFolder) -> None:
    """For a run with no whole checkpoint. Only one that never had any begins anew unasked."""
    checkpoints, facts = folder.checkpoints, folder.facts()
    if steps := checkpoints.steps():
        newest = checkpoints.path(steps[-1])
        loss = f"Every checkpoint in {checkpoints.folder} is damaged; in {newest.name}, {damage(newest)}"
    elif any(checkpoints.damaged.glob("step-*")):
        loss = f"The only checkpoints that are left are the damaged ones in {checkpoints.damaged}"
    elif facts.get("status") == "finished":
        loss = f"{folder.path} has no checkpoint to write its model from"
    elif step := facts.get("last_checkpoint"):
        loss = f"{folder.path} was saved at step {step:,}, and its checkpoints are gone"
    else:
        return
    remedy = "add resume=restart, which moves the old run aside"
    if parent := facts.get("branched_from"):
        remedy = f"give resume={parent} and another output_dir"
    raise UserError(f"{loss}. Restore one from a copy or, to train again from the start, {remedy}.")


def _branched_state(checkpoint: Path, settings: Settings, identity: Identity) -> State:
    if fault := damage(checkpoint):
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
    afresh = {"best": None, "unimproved": 0, "unvalidated": False, "unlogged": Tally()}
    keeps_warmup = state.identity.get("schedule.warmup") == identity.get("schedule.warmup")
    horizon = (state.warmup_horizon or _planned_steps(checkpoint, state)) if keeps_warmup else None
    return state.model_copy(update={"identity": identity, "warmup_horizon": horizon, **afresh})


def _planned_steps(checkpoint: Path, state: State) -> int:
    """The length of the run of a checkpoint from 0.1. If nothing tells, its warm-up is taken to be over."""
    run = RunFolder(checkpoint.resolve().parent.parent)
    if run.exists() and not differences(run.facts()["identity"], state.identity):
        return run.facts()["total_steps"]
    return state.identity.get("train.steps") or state.step
