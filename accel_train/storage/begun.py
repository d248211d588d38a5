"""Finds a run that began under the defaults of release 0.1, so that it can end as it began."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from accel_train.config.identity import Identity, differences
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
    for folder, saved in _unfinished(settings):
        data = {key: saved[key] for key in ("data.train", "data.validation") if key in saved}
        # The other files are digested only for a run that differs in nothing else.
        is_akin = differences(saved, own) and not differences(saved, own | data)
        with suppress(UserError, OSError):  # those files need not be readable
            if is_akin and not differences(saved, identity_of(settings, corpus.with_every_file)):
                say(f"{folder} began with those files too, and goes on with them. To start anew, add resume=restart.")
                return True
    return False


def begun_rate(request: Request, corpus: Corpus) -> float | None:
    """The rate of an unfinished run that these settings describe, but for LoRA's higher default."""
    settings, rate = request.settings, request.unraised_rate
    if settings.resume != "auto" or rate is None:
        return None
    runs = dict(_unfinished(settings))
    own, unraised = (identity_of(each, corpus) for each in (settings, settings.replacing(optimizer={"lr": rate})))
    begun = [folder for folder, saved in runs.items() if not differences(saved, unraised)]
    if not begun or any(not differences(saved, own) for saved in runs.values()):
        return None
    say(f"{begun[0]} began with optimizer.lr={rate:g}, and goes on with it. To start anew, add resume=restart.")
    return rate


def _unfinished(settings: Settings) -> Iterator[tuple[Path, Identity]]:
    for folder in _folders(settings):
        with suppress(UserError, OSError):  # another run's damage is no concern of this one
            if (facts := RunFolder(folder).facts()) and facts.get("status") != "finished":
                yield folder, facts["identity"]


def _folders(settings: Settings) -> list[Path]:
    if settings.name or settings.output_dir:
        return [folder_of(settings, settings.name or "")]
    return sorted(folder_of(settings, "").glob("*/"))
