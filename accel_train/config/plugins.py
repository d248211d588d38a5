"""Imports plugins: the installed ones, and those that `plugins=` lists."""

import importlib
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

from accel_train.config.keys import read_value
from accel_train.console import warn
from accel_train.errors import UserError
from accel_train.files import expanded, fingerprint
from accel_train.registry import unload

_FAILURES = (Exception, SystemExit)


@cache
def import_installed() -> None:
    """Imports the installed plugins. One that fails is named and left out, since most commands do not need it."""
    for entry in sorted(entry_points(group="accel_train.plugins"), key=lambda entry: entry.name):
        try:
            with _all_or_nothing(entry.module):
                entry.load()
        except _FAILURES as error:
            package = entry.dist.name if entry.dist else entry.value
            warn(f"The plugin {entry.name} is left out: {_reason(error)}. Mend or uninstall {package}.")


def locate_plugins(value: object, folder: Path) -> list[str]:
    """Returns the modules and files that `plugins` lists. Files become absolute, so that saved settings find them."""
    names = map(str, read_value(value, list[str]))
    return [str((folder / expanded(name)).resolve()) if name.endswith(".py") else name for name in names]


def import_listed(plugins: Sequence[str], place: str = "") -> None:
    for plugin in plugins:
        label, is_file = f"{place and place + ': '}plugins={plugin}", plugin.endswith(".py")
        if not (Path(plugin).is_file() if is_file else all(part.isidentifier() for part in plugin.split("."))):
            raise UserError(f"{label} is neither a Python file nor a module's name. Give ./my_task.py or my_module.")
        try:
            if is_file:
                _import_file(Path(plugin))
            else:
                _import_module(plugin)
        except _FAILURES as error:
            raise UserError(f"{label} cannot be imported: {_reason(error)}. Mend it, or leave it out.") from error


def _import_module(name: str) -> None:
    _also_search(Path.cwd())  # as `accelerate launch -m` does, and `accel-train` would not
    with _all_or_nothing(name):
        importlib.import_module(name)


def _import_file(path: Path) -> None:
    """Imports a file under its own name, so that its neighbours may import it too, unless that name is taken."""
    _also_search(path.parent)
    namesake = find_spec(path.stem) if path.stem.isidentifier() else None
    is_own = namesake and namesake.origin and Path(namesake.origin).resolve() == path
    # Its classes are pickled between ranks by this name, and the nodes may keep the file in different places.
    name = path.stem if is_own else f"plugin_{fingerprint(path.read_bytes().hex())}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None  # noqa: PT018
        with _all_or_nothing(name):
            sys.modules[name] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])


def _also_search(folder: Path) -> None:
    """Adds a folder to the end of the import path, so that nothing in it hides a library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()


@contextmanager
def _all_or_nothing(module: str) -> Iterator[None]:
    """If the import fails, nothing is left of what it ran from the module's own package."""
    before = set(sys.modules)
    try:
        yield
    except BaseException as error:
        # Python has already dropped the modules that it was in the middle of, but not what they registered.
        broken = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)}
        package = module.partition(".")[0]
        own = {name for name in sys.modules if name.partition(".")[0] == package}
        unload((own - before) | (broken - sys.modules.keys()))
        raise


def _reason(error: BaseException) -> str:
    """Describes the error, and the line of the plugin that led to it."""
    lines = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" at {lines[0].filename}:{lines[0].lineno}" if lines else ""
    return f"{type(error).__name__}{place}: {str(error).rstrip('.')}"
