"""The run that a trained model is from, and the name that it goes by."""

from pathlib import Path

from accel_train.training.card import name_in_card
from accel_train.training.run_folder import RunFolder
from accel_train.training.trained import Trained


def run_of(checkpoint: Path) -> RunFolder:
    """It has no facts and no metrics if the checkpoint was copied out of it."""
    return RunFolder(checkpoint.resolve().parent.parent)


def name_of(trained: Trained) -> str:
    if trained.folder is None:
        name = str(trained.settings.model.name)
        return Path(name).resolve().name if Path(name).is_dir() else name
    folder = trained.folder.resolve()
    return name_in_card(folder) or run_of(folder).facts().get("name") or folder.name
