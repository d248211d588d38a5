"""The registries map the names that settings can choose to tasks, recipes, optimizers and the like."""

import importlib
import pkgutil
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

from accel_train.console import say

T = TypeVar("T")


class _Entry(NamedTuple):
    value: Any
    module: str
    """This is the module that registered it."""

    @property
    def definition(self) -> tuple[str, str | None]:
        """Identifies the entry in a way that survives reloading a module, or running a notebook's cell again."""
        return self.module, getattr(self.value, "__qualname__", None)


class Registry:
    """A registry holds things of one kind by name, as `TASKS` does. `registry[name]` returns one.

    The built-in ones are whatever the modules of `package` register. Those modules import no torch at their top level,
    so that settings are checked without it. A plugin's entry hides a built-in one of its name, so that a release which
    adds a name breaks no plugin.
    """

    def __init__(self, kind: str, package: str) -> None:
        self._kind, self._package = kind, package
        self._built_in: dict[str, _Entry] = {}
        self._entries: dict[str, _Entry] = {}
        """These are the plugins' entries."""
        self._announced: set[tuple[str, str]] = set()

    def add(self, name: str, value: object) -> None:
        """Adds a value under this name."""
        self._add(name, _Entry(value, _calling_module()))

    def register(self, name: str) -> Callable[[T], T]:
        """Returns a decorator that adds a class or a function under this name."""
        if not isinstance(name, str):
            raise TypeError('register takes a name: write register("my_name").')

        def add(value: T) -> T:
            self._add(name, _Entry(value, _calling_module()))
            return value

        return add

    def names(self) -> list[str]:
        """Returns the names of all the entries."""
        self._import_built_ins()
        return sorted(self._built_in | self._entries)

    def __getitem__(self, name: str) -> Any:
        self._import_built_ins()
        if (entry := self._entries.get(name)) is None:
            return self.built_in(name)
        if name in self._built_in and (name, entry.module) not in self._announced:
            self._announced.add((name, entry.module))
            say(f"The {self._kind} {name} is that of the plugin {entry.module}, in place of the built-in one.")
        return entry.value

    def built_in(self, name: str) -> Any:
        """Returns the built-in entry, even where a plugin has taken its name."""
        self._import_built_ins()
        return self._built_in[name].value

    def plugin_of(self, name: str) -> str | None:
        """Returns the plugin's module that registered this name, or None if no plugin did."""
        return self._entries[name].module if name in self._entries else None

    def _add(self, name: str, entry: _Entry) -> None:
        entries = self._built_in if entry.module.startswith("accel_train.") else self._entries
        holder = entries.get(name, entry)
        if holder.value is not entry.value and holder.definition != entry.definition:
            raise ValueError(f"the name {name!r} is taken, by {holder.module}")
        entries[name] = entry

    def _forget(self, modules: set[str]) -> None:
        self._built_in, self._entries = (
            {name: entry for name, entry in entries.items() if entry.module not in modules}
            for entries in (self._built_in, self._entries)
        )
        self._announced = {(name, module) for name, module in self._announced if module not in modules}

    def _import_built_ins(self) -> None:
        for module in _modules_in(self._package):
            importlib.import_module(module)


@cache  # a command looks up some 200 names
def _modules_in(package: str) -> list[str]:
    folders = getattr(importlib.import_module(package), "__path__", [])
    return [package, *(f"{package}.{child.name}" for child in pkgutil.iter_modules(folders))]


def _calling_module() -> str:
    return sys._getframe(2).f_globals.get("__name__", "")


TASKS = Registry("task", "accel_train.tasks")
RECIPES = Registry("recipe", "accel_train.config.recipes")
OPTIMIZERS = Registry("optimizer", "accel_train.optim.optimizers")
SCHEDULES = Registry("schedule", "accel_train.optim.schedules")
METRICS = Registry("metric", "accel_train.metrics.scorers")
CALLBACKS = Registry("callback", "accel_train.tracking")


def unload(modules: set[str]) -> None:
    """Forgets these modules and all that they registered, so that importing one again starts afresh."""
    for module in modules:
        sys.modules.pop(module, None)
    for registry in (TASKS, RECIPES, OPTIMIZERS, SCHEDULES, METRICS, CALLBACKS):
        registry._forget(modules)
