"""Prints reference.md, from the types of the settings."""

import inspect
import json
import sys
from collections.abc import Iterator
from typing import Any

from pydantic_core import to_jsonable_python

from accel_train.config.keys import FAMILIES, family_member
from accel_train.config.settings import INCIDENTAL, WHOLE_RUN, Section, Settings, Stage
from accel_train.config.validation import STAGE_KEYS

OPENING = """\
# Settings reference

<!-- Generated from the types. Do not edit; run: python docs/reference.py > docs/reference.md -->

These are all the settings, with the defaults that apply where a recipe gives none. `accel-train config recipe=NAME`
prints a recipe's values, and [Settings](settings.md) says how to type and combine them.

You may change a setting marked † when you resume a run. Changing any other setting makes a new run. A setting marked ‡
holds for the whole run, so no stage or branch may change it.
"""
HEADER = "\n| key | type | default | meaning |\n|---|---|---|---|"
WORDS = {"string": "text", "boolean": "boolean", "object": "mapping", "null": "`null`"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def page() -> Iterator[str]:
    fields = Settings.model_fields
    groups = {name: field.annotation for name, field in fields.items() if is_section(field.annotation)}
    yield from (OPENING, "## The run", HEADER)
    yield from rows(Settings, [name for name in fields if name not in (*groups, "stages")], "")
    for name, section in groups.items():
        yield from (f"\n## `{name}`", HEADER)
        yield from rows(section, list(section.model_fields), f"{name}.", INCIDENTAL in fields[name].metadata)
        if name in FAMILIES:
            yield from members(name, section)
    keys = ", ".join(f"`{key}`" for key in STAGE_KEYS)
    yield f"\n## `stages`\n\n{fields['stages'].description} As `stages.NAME.KEY`, each may set {keys} and `task.*`."
    yield from (HEADER, *rows(Stage, ["share"], "stages.NAME."))


def members(family: str, base: type[Section]) -> Iterator[str]:
    """Each task, optimizer or schedule, with the options that it adds or redefines."""
    sections = {name: family_member(family, name) for name in FAMILIES[family].names()}
    for name, section in sections.items():
        member = FAMILIES[family][name]
        yield f"\n### `{family}.name={name}`\n\n{one_line(member.__doc__ or inspect.getmodule(member).__doc__)}"
        parent = next((other for other in sections if sections[other] in section.__bases__), None)
        if parent:
            yield f"\nIt also takes the options of `{family}.name={parent}`."
        inherited = (sections[parent] if parent else base).model_fields
        own = [key for key, field in section.model_fields.items() if repr(field) != repr(inherited.get(key))]
        if options := list(rows(section, [key for key in own if key != "name"], f"{family}.")):
            yield from (HEADER, *options)


def rows(section: type[Section], names: list[str], prefix: str, incidental: bool = False) -> Iterator[str]:
    schemas = section.model_json_schema()["properties"]
    for name in names:
        field = section.model_fields[name]
        is_incidental = incidental or INCIDENTAL in field.metadata
        if is_section(field.annotation):
            yield from rows(field.annotation, list(field.annotation.model_fields), f"{prefix}{name}.", is_incidental)
            continue
        default = "" if field.is_required() else f"`{literal(field.get_default(call_default_factory=True))}`"
        marks = "†" * is_incidental + "‡" * (WHOLE_RUN in field.metadata)
        kind = describe(schemas[name]).removesuffix(" or `null`" if default == "`null`" else "")
        cells = [f"`{prefix}{name}`{marks}", kind, default, one_line(field.description)]
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def describe(schema: dict[str, Any]) -> str:
    """A JSON schema, in words."""
    if "anyOf" in schema:
        return " or ".join(map(describe, schema["anyOf"]))
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{literal(value)}`" for value in schema.get("enum", [schema.get("const")]))
    if "prefixItems" in schema:
        return f"[{', '.join(map(describe, schema['prefixItems']))}]"
    if "items" in schema:
        return f"list of {describe(schema['items'])}"
    kind = schema.get("type", "anything")
    bounds = " and ".join(f"{sign} {schema[key]:g}" for key, sign in BOUNDS.items() if key in schema)
    return f"{WORDS.get(kind, kind)} {bounds}".strip()


def literal(value: Any) -> str:
    return value if value and isinstance(value, str) else json.dumps(to_jsonable_python(value))


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Section)


if __name__ == "__main__":
    sys.stdout.buffer.write("\n".join([*page(), ""]).encode())
