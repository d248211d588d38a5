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

_ANEW = "To start anew, add resume=restart."


def began_in_0_1(request: Request, corpus: Corpus) -> bool:
    """Whether these settings resume an unfinished run of `corpus.as_in_0_1`, where that is another corpus."""
    for folder, saved in _unfinished(request.settings):
        if _is_of_0_1(saved, request.settings, corpus) and corpus.as_in_0_1 is not corpus:
            say(f"{folder} began in release 0.1, and goes on with the files and columns that it read then. {_ANEW}")
            return True
    return False


def begun_rate(request: Request, corpus: Corpus) -> float | None:
    """The rate of an unfinished run that these settings describe, but for LoRA's higher default."""
    settings, rate = request.settings, request.unraised_rate
    if rate is None:
        return None
    runs, unraised = dict(_unfinished(settings)), settings.replacing(optimizer={"lr": rate})
    begun = [folder for folder, saved in runs.items() if _is_of_0_1(saved, unraised, corpus)]
    if not begun or any(not differences(saved, identity_of(settings, corpus)) for saved in runs.values()):
        return None
    say(f"{begun[0]} began with optimizer.lr={rate:g}, and goes on with it. {_ANEW}")
    return rate


def _is_of_0_1(saved: Identity, settings: Settings, corpus: Corpus) -> bool:
    """Whether it is the identity that release 0.1 gave these settings. Only later ones note their `plugins`."""
    data = {key: saved[key] for key in ("data.train", "data.validation") if key in saved}
    if "plugins" in saved or differences(saved, identity_of(settings, corpus) | data):
        return False  # so the files that are left out are digested only for a run that differs in nothing else
    with suppress(UserError, OSError):  # those files need not be readable
        return not differences(saved, identity_of(settings, corpus.as_in_0_1))
    return False


def _unfinished(settings: Settings) -> Iterator[tuple[Path, Identity]]:
    for folder in _folders(settings) if settings.resume == "auto" else ():
        with suppress(UserError, OSError):  # another run's damage is no concern of this one
            if (facts := RunFolder(folder).facts()) and facts.get("status") != "finished":
                yield folder, facts["identity"]


def _folders(settings: Settings) -> list[Path]:
    if settings.name or settings.output_dir:
        return [folder_of(settings, settings.name or "")]
    return sorted(folder_of(settings, "").glob("*/"))
