"""The names that settings can choose, and what stands behind them."""

import importlib
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class _Entry(NamedTuple):
    value: Any
    module: str
    """The one that registered it."""

    @property
    def definition(self) -> tuple[str, str | None]:
        """The same when a module is reloaded, or a notebook's cell is run again."""
        return self.module, getattr(self.value, "__qualname__", None)


class Registry:
    """Things by name. The built-in ones are whatever the modules of `package` register.

    Those modules import no torch at their top level, so that settings are checked without it.
    """

    def __init__(self, package: str) -> None:
        self._package = package
        self._entries: dict[str, _Entry] = {}

    def add(self, name: str, value: object) -> None:
        self._add(name, _Entry(value, _calling_module()))

    def register(self, name: str) -> Callable[[T], T]:
        """`add`, as a decorator."""
        if not isinstance(name, str):
            raise TypeError('register takes a name: write register("my_name").')

        def add(value: T) -> T:
            self._add(name, _Entry(value, _calling_module()))
            return value

        return add

    def names(self) -> list[str]:
        self._import_built_ins()
        return sorted(self._entries)

    def __getitem__(self, name: str) -> Any:
        self._import_built_ins()
        return self._entries[name].value

    def _add(self, name: str, entry: _Entry) -> None:
        if not entry.module.startswith("accel_train."):  # in a clash it is the plugin that must fail
            self._import_built_ins()
        holder = self._entries.get(name, entry)
        if holder.value is not entry.value and holder.definition != entry.definition:
            raise ValueError(f"the name {name!r} is taken, by {holder.module}")
        self._entries[name] = entry

    def _import_built_ins(self) -> None:
        module = importlib.import_module(self._package)
        for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
            importlib.import_module(f"{self._package}.{child.name}")


def _calling_module() -> str:
    return sys._getframe(2).f_globals.get("__name__", "")


TASKS = Registry("accel_train.tasks")
RECIPES = Registry("accel_train.config.recipes")
OPTIMIZERS = Registry("accel_train.optim.optimizers")
SCHEDULES = Registry("accel_train.optim.schedules")
METRICS = Registry("accel_train.metrics.built_in")
CALLBACKS = Registry("accel_train.tracking.trackers")


def unload(modules: set[str]) -> None:
    """Forgets these modules and all that they registered, so that importing one again starts afresh."""
    for module in modules:
        sys.modules.pop(module, None)
    for registry in (TASKS, RECIPES, OPTIMIZERS, SCHEDULES, METRICS, CALLBACKS):
        registry._entries = {name: entry for name, entry in registry._entries.items() if entry.module not in modules}
