"""Defines the commands that train, or prepare to."""

import shlex
from pathlib import Path

from accel_train.api import run_training
from accel_train.cli.common import command_with_settings, import_transformers
from accel_train.config.resolving import resolve
from accel_train.console import quote, say
from accel_train.data.corpus import find_corpus
from accel_train.files import expanded
from accel_train.runs.folder import RunFolder

_KEPT_AFTER_DEMO = ("recipe=", "plugins=", "callbacks=")


@command_with_settings
def train(words: tuple[str, ...]) -> None:
    """Train in one process. The same command resumes."""
    request = resolve(words)
    folder = run_training(request, words)
    if request.settings.demo and not request.settings.branches_from and folder.metadata().get("status") == "finished":
        _close_demo(folder, words)


@command_with_settings
def prepare(words: tuple[str, ...]) -> None:
    """Download and tokenise, so that the run needs no network."""
    request = resolve(words)
    corpus = find_corpus(request.settings)
    import_transformers()
    from accel_train.models.pretrained import download_pretrained
    from accel_train.plan.plan import make_plan
    from accel_train.plan.summary import describe_plan

    plan = make_plan(request.settings, corpus)
    describe_plan(plan, request)
    if (spec := plan.spec).source:
        download_pretrained(spec.kind, spec.config, spec.source, strict=spec.settings.strict)
    if name := request.settings.model.name:
        print(f"model: {_local_copy(name, request.settings.model.revision)}")
    if teacher := request.settings.distill.teacher:
        print(f"teacher: {_local_copy(teacher, None)}")
    print(f"tokenizer: {_local_copy(spec.tokenizer.name_or_path, None)}")
    for split, folder in dict.fromkeys((each.split, each.cache.folder) for each in plan.datasets()):
        print(f"{split} tokens: {folder}")


def _local_copy(name: str, revision: str | None) -> str:
    from huggingface_hub import try_to_load_from_cache

    found = None if expanded(name).exists() else try_to_load_from_cache(name, "config.json", revision=revision)
    return str(Path(found).parent) if isinstance(found, str) else name


def _close_demo(folder: RunFolder, words: tuple[str, ...]) -> None:
    samples = folder.samples.rows()
    last = [row for row in samples if row["step"] == samples[-1]["step"]]
    for row in last[:5]:
        quote(f"\n  input      {row['input'][:200]}\n  output     {row['output']}\n  reference  {row['reference']}")
    kept = shlex.join(word for word in words if word.removeprefix("--").startswith(_KEPT_AFTER_DEMO))
    say(f"\nFor a real run, on your own data:\n  accelerate launch -m accel_train {kept} data.train=PATH")


COMMANDS = [train, prepare]
