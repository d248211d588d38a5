"""Finds a run that began with files which are left out today, so that it can end with the data that it had."""

from contextlib import suppress
from pathlib import Path

from accel_train.config.identity import differences
from accel_train.config.resolving import Request
from accel_train.config.settings import Settings
from accel_train.console import say
from accel_train.data.corpus import Corpus
from accel_train.errors import UserError
from accel_train.storage.naming import folder_of, identity_of
from accel_train.storage.run_folder import RunFolder


def began_with_every_file(request: Request, corpus: Corpus) -> bool:
    """Whether these settings resume an unfinished run of `corpus.with_every_file`, as release 0.1 began them."""
    settings = request.settings
    if settings.resume != "auto" or not corpus.leaves_out_files:
        return False
    own = identity_of(settings, corpus)
    for folder in _folders(settings):
        with suppress(UserError, OSError):  # another run's damage is no concern of this one
            facts = RunFolder(folder).facts()
            if not facts or facts.get("status") == "finished":
                continue
            saved = facts["identity"]
            data = {key: saved[key] for key in ("data.train", "data.validation") if key in saved}
            # The other files are digested only for a run that differs in nothing else.
            is_akin = differences(saved, own) and not differences(saved, own | data)
            if is_akin and not differences(saved, identity_of(settings, corpus.with_every_file)):
                say(f"{folder} began with those files too, and goes on with them. To start anew, add resume=restart.")
                return True
    return False


def _folders(settings: Settings) -> list[Path]:
    if settings.name or settings.output_dir:
        return [folder_of(settings, settings.name or "")]
    return sorted(folder_of(settings, "").glob("*/"))
