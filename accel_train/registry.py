"""The names that settings can choose, and the classes behind them."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T", bound=type)


class Registry:
    """Classes by name. The built-in ones are whatever the modules of `package` register.

    Those modules import no torch at their top level, so that settings are checked without it.
    """

    def __init__(self, package: str) -> None:
        self._package = package
        self._classes: dict[str, Any] = {}

    def register(self, name: str) -> Callable[[T], T]:
        def add(cls: T) -> T:
            if self._classes.setdefault(name, cls) is not cls:
                raise ValueError(f"{cls} cannot be registered as {name!r}: {self._classes[name]} has that name.")
            return cls

        return add

    def names(self) -> list[str]:
        self._import_built_ins()
        return sorted(self._classes)

    def __getitem__(self, name: str) -> Any:
        self._import_built_ins()
        return self._classes[name]

    def _import_built_ins(self) -> None:
        module = importlib.import_module(self._package)
        for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
            importlib.import_module(f"{self._package}.{child.name}")


TASKS = Registry("accel_train.tasks")
OPTIMIZERS = Registry("accel_train.optim.optimizers")
SCHEDULES = Registry("accel_train.optim.schedules")
CALLBACKS = Registry("accel_train.tracking.trackers")
