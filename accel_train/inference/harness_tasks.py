"""Loads tasks of lm-evaluation-harness by name and from files, and keeps them from running code unasked."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from unittest.mock import patch

import evaluate
import lm_eval.tasks
import lm_eval.utils
from jinja2.sandbox import SandboxedEnvironment
from lm_eval.tasks import TaskManager, _yaml_loader

from accel_train.errors import UserError, explained
from accel_train.files import expanded

_TRUST = "If you trust that code, add --trust-task-code."
_SHIPPED = Path(lm_eval.tasks.__file__).resolve().parent

Config = dict[str, Any]


class _UntrustedCode(BaseException):
    """It is no `Exception`, since the harness takes any of those for a metric that is missing, and goes on."""


def load_tasks(entries: Sequence[str], *, trusted: bool) -> dict[str, dict[str, Any]]:
    """Returns the `tasks` and `groups` that the harness's `evaluate` takes, with their data."""
    found = {entry: _configs_in(entry) for entry in entries}
    names = [entry for entry, configs in found.items() if not configs]
    files = {path: config for configs in found.values() for path, config in configs.items()}
    groups = {path: config for path, config in files.items() if "group" in config}
    _refuse_namesakes(files, names)
    manager = _manager(names, groups)
    for name in names:
        if name not in manager.task_index:
            near = "".join(f" Did you mean {each}?" for each in get_close_matches(name, manager.all_tasks, n=1))
            raise UserError(f"--harness {name} is no task, task file or folder.{near} `lm-eval ls tasks` lists them.")
    wanted = {config["group"]: config["group"] for config in groups.values()} | {name: name for name in names}
    wanted |= {config["task"]: str(path) for path, config in files.items() if path not in groups}
    tasks: dict[str, Any] = {}
    loaded = {"tasks": tasks, "groups": {}}
    for name, spec in wanted.items():
        if not any(name in each for each in loaded.values()):  # a group has brought it
            with explained(f"The harness could not load {spec}", "Check the task, and that its data can be reached."):
                new = manager.load(spec)
            for part, each in loaded.items():
                each |= new[part]
    for name, task in tasks.items():
        if getattr(task, "MULTIMODAL", False):
            raise UserError(f"{name} needs a model that takes images or sound. Leave it out of --harness.")
        if getattr(task, "UNSAFE_CODE", False) and not trusted:
            raise UserError(f"{name} runs the code that the model writes. To allow that, add --trust-task-code.")
    return loaded


@contextmanager
def untrusted_code_refused(*, trusted: bool) -> Iterator[None]:
    """Lets only the harness's own code run: no metric from the Hub, no `!function` elsewhere, none in a template.

    The harness has no switch for these, and some of its tasks fetch a metric as soon as they are imported.
    """
    if trusted:
        yield
        return
    import_function, plain = _yaml_loader._import_func_in_yml, lm_eval.utils.env
    sandbox = SandboxedEnvironment(undefined=plain.undefined, keep_trailing_newline=plain.keep_trailing_newline)
    sandbox.filters = plain.filters

    def import_shipped(name: str, folder: Path) -> Any:
        if not folder.is_relative_to(_SHIPPED):
            raise _UntrustedCode(f"A task file in {folder} runs Python code, with `!function {name}`.")
        return import_function(name, folder)

    def refuse_metric(path: str, *_arguments: Any, **_options: Any) -> None:
        raise _UntrustedCode(f"A task needs the metric {path}, which is code that would be fetched from the Hub.")

    try:
        with (
            patch.object(_yaml_loader, "_import_func_in_yml", import_shipped),
            patch.object(evaluate, "load", refuse_metric),
            patch.object(lm_eval.utils, "env", sandbox),
        ):
            yield
    except _UntrustedCode as refused:
        raise UserError(f"{refused} {_TRUST}") from None


def _configs_in(entry: str) -> dict[Path, Config]:
    """Returns the tasks and groups in a file or a folder, and nothing for what can only be a name."""
    path = expanded(entry)
    paths = [path] if path.is_file() else sorted(path.rglob("*.y*ml")) if path.is_dir() else []
    is_surely_a_path = "/" in entry or path.suffix in (".yaml", ".yml")
    if path.is_file() and not is_surely_a_path:
        return {}
    configs = {}
    for file in paths:
        if not any(part.startswith(".") for part in file.relative_to(path).parts):
            with explained(f"{file} is not a task file", "Correct it, or name the task files one by one."):
                config = _yaml_loader.load_yaml(file, resolve_func=False)
            if isinstance(config.get("group", config.get("task")), str):
                configs[file.resolve()] = config
    if is_surely_a_path and not configs:
        fault = "has no YAML file with a `task:` or a `group:`" if path.exists() else "does not exist"
        raise UserError(f"--harness {entry} {fault}. Give a task's name, a task file or a folder of them.")
    return configs


def _refuse_namesakes(files: dict[Path, Config], names: Sequence[str]) -> None:
    sources = {name: f"--harness {name}" for name in names}
    for path, config in files.items():
        name = config.get("group") or config["task"]
        if (other := sources.setdefault(name, str(path))) != str(path):
            raise UserError(f"{other} and {path} both name the task {name}. Rename one, or leave one out.")


def _manager(names: Sequence[str], groups: dict[Path, Config]) -> TaskManager:
    """A group finds its tasks beside its file. The harness's own take long to index, so only a name has them read."""
    folders = sorted({path.parent for path in groups})
    local = TaskManager(include_path=folders, include_defaults=False)
    members = [member for config in groups.values() for member in config.get("task") or ()]
    if not names and all(isinstance(member, str) and member in local.task_index for member in members):
        return local
    return TaskManager(include_path=folders)
