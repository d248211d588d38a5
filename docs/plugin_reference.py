"""Prints plugin-reference.md, from the docstrings of the classes that a plugin works with."""

import ast
import inspect
import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from accel_train import plugin
from accel_train.data.tokens.cache import TokenColumn
from accel_train.data.tokens.encoding import Encoder, Frame
from accel_train.registry import Registry

OPENING = """\
# Plugin reference

<!-- Generated from the docstrings. Do not edit; run: python docs/plugin_reference.py > docs/plugin-reference.md -->

These are the members of every class in `accel_train.plugin`, and of the objects that those hand out.
[Writing a plugin](plugins.md) shows them in use. A dataclass takes its fields as arguments, in the order shown. Members
that are listed as internal may change in any release, so do not use or override them.
"""
FIRST = [plugin.Task, plugin.Column, plugin.Record, Encoder, Frame, plugin.Ragged, plugin.TokenCache, TokenColumn]
INTERNAL = {
    "Task": "reads positions model_arguments sequence_losses scorers prior question_with_gap refuse_unread_text "
    "require_length training_options threshold_setting without_threshold",
    "Column": "key",
    "Record": "label_name",
    "Frame": "gaps gap_types text_types markers",
    "Ragged": "with_rows split_at running_total smallest",
    "TokenColumn": "offsets cut row_starts prefetch_rows",
    "BadRecord": "unskipped",
    "Batch": "position_ids weight token_count sequences",
    "Blocks": "overflows text prefetch",
    "Inputs": "arguments rows for_teacher",
    "OptimizerChoice": "global_clip",
    "Output": "as_json",
    "Predictor": "truncated longest",
    "Prompt": "position_ids",
    "Registry": "plugin_of",
    "Schedule": "with_warmup_horizon rate",
    "WholeRecords": "overflows prefetch",
}
"""Every other member of these classes is public, so a new one has to be documented or added here."""
PUBLIC = {
    "Corpus": "names count records training_and_held_out remembered",
    "Encoder": "column words ids text frame",
    "Network": "hidden logits log_probs cross_entropy",
    "TokenCache": "",
}
"""These classes mostly serve the framework, and only these of their members are public."""


def page() -> Iterator[str]:
    exported = (getattr(plugin, name) for name in plugin.__all__)
    yield OPENING.rstrip()
    for cls in dict.fromkeys([*FIRST, *filter(inspect.isclass, exported), Registry]):
        yield from section(cls)


def section(cls: type) -> Iterator[str]:
    name, found = cls.__name__, members(cls)
    internal = INTERNAL.get(name, "").split()
    public = PUBLIC[name].split() if name in PUBLIC else [each for each in found if each not in internal]
    summary = inspect.getdoc(cls).split("\n\n")[0]
    yield f"\n## `{name}`\n\n{one_line(summary)}"
    if public:
        yield ""
    for heading, text in map(found.__getitem__, public):
        if not text:
            raise SystemExit(f"{name}.{heading} needs a docstring, or a place in INTERNAL.")
        yield f"- `{heading}`: {one_line(text)}"
    if internal:
        yield f"\nInternal members: {', '.join(internal)}."
    elif name in PUBLIC:
        yield "\nAll other members are internal."


def members(cls: type) -> dict[str, tuple[str, str | None]]:
    """Returns each member's heading and docstring. They are parsed, since Python discards those of attributes."""
    [definition] = ast.parse(inspect.getsource(cls)).body
    found = {}
    for node, text in documented(definition):
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            found |= {name: (name, own) for each, own in documented(node) if own and (name := target(each).attr)}
        elif isinstance(node, ast.FunctionDef):
            found[node.name] = signature(node), ast.get_docstring(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            found[target(node).id] = target(node).id, text
    return {name: member for name, member in found.items() if not name.startswith("_")}


def documented(parent: Any) -> Iterator[tuple[ast.stmt, str | None]]:
    """Yields each statement of a class or function, with the string that follows it."""
    for node, following in pairwise([*parent.body, None]):
        is_text = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
        yield node, following.value.value if is_text else None


def target(assignment: Any) -> Any:
    return assignment.target if isinstance(assignment, ast.AnnAssign) else assignment.targets[0]


def signature(method: ast.FunctionDef) -> str:
    if any(ast.unparse(each).endswith("property") for each in method.decorator_list):
        return method.name
    del method.args.args[0]
    for argument in ast.walk(method.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"{method.name}({ast.unparse(method.args)})"


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


if __name__ == "__main__":
    sys.stdout.buffer.write("\n".join([*page(), ""]).encode())
