"""Tells one version of a plugin's code from another, so that nothing cached outlives an edit."""

import hashlib
import inspect
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path


def code_key(thing: object) -> object:
    """For the keys of caches: a class's or a function's name, and the files outside this package that define it."""
    if isinstance(thing, partial):
        keywords = {name: code_key(value) for name, value in thing.keywords.items()}
        return [*map(code_key, (thing.func, *thing.args)), keywords]
    if not callable(thing):
        return repr(thing)
    if not hasattr(thing, "__qualname__"):  # an object that can be called
        return [code_key(type(thing)), repr(getattr(thing, "__dict__", thing))]
    return [thing.__qualname__, *filter(None, map(_source_digest, getattr(thing, "__mro__", [thing])))]


def _source_digest(thing: type) -> str | None:
    module = getattr(thing, "__module__", None) or "builtins"
    if module.partition(".")[0] in {"accel_train", *sys.stdlib_module_names}:
        return None
    with suppress(OSError, TypeError):  # a notebook keeps the source of its functions, but not of its classes
        file = getattr(sys.modules.get(module), "__file__", None)
        return hashlib.sha256(Path(file).read_bytes() if file else inspect.getsource(thing).encode()).hexdigest()
    return None
