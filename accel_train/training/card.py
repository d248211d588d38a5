"""The model card."""

from collections.abc import Mapping

from accel_train.training.blueprint import Blueprint


def model_card(blueprint: Blueprint, name: str, step: int, metrics: Mapping[str, float]) -> str:
    settings, auto_class = blueprint.settings, blueprint.kind.auto_class
    start = f"`{settings.model.name}`" if settings.model.pretrained else "random weights"
    scores = "".join(f"| `{key}` | {value:.4g} |\n" for key, value in metrics.items() if value is not None)
    sections = [
        "---\nlibrary_name: transformers\ntags:\n- accel-train\n---",
        f"# {name}",
        f"A `{blueprint.config.model_type}` model, trained from {start} for {step:,} steps on the task "
        f"`{settings.task.name}`. `accel_train.yaml` holds the settings.",
        f"```python\nfrom transformers import {auto_class}, AutoTokenizer\n\n"
        f"model = {auto_class}.from_pretrained(folder)\ntokenizer = AutoTokenizer.from_pretrained(folder)\n```",
        blueprint.task(settings).usage(),
        scores and f"| metric | value |\n|---|---|\n{scores}".rstrip(),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"
