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
        if settings.resume != "restart" and (own := folder.checkpoints.newest_whole()):
            return cls(saved_state(own), own)
        if parent := settings.branches_from:
            return cls(_branched_state(parent, settings, identity), parent, branches=True)
        if settings.resume == "auto" and (parent := folder.facts().get("branched_from")):
            return cls(_branched_state(Path(parent), settings, identity), Path(parent), branches=True)
        return cls(State(identity=identity))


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
    return state.model_copy(update={"identity": identity, **afresh})
