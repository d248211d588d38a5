import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

from accel_train import plugin
from accel_train.config.keys import FAMILIES, family_member, key_types
from accel_train.config.settings import Settings

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[2]


def test_the_reference_is_current_and_explains_every_setting():
    page = subprocess.run([sys.executable, "docs/reference.py"], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    remedy = "Regenerate it: python docs/reference.py > docs/reference.md"
    assert (ROOT / "docs/reference.md").read_bytes() == page, remedy

    meanings = {line.split("`")[1]: line.split(" | ")[-1] for line in page.decode().splitlines() if line[:3] == "| `"}
    members = [{family: family_member(family, name)} for family in FAMILIES for name in FAMILIES[family].names()]
    keys = {key for member in members for key in key_types(Settings, member)} - {"stages"}
    assert {key for key in keys if meanings.get(key, "").strip(" |") == ""} == set()


def test_the_plugin_reference_is_current_and_misses_no_member():
    script = [sys.executable, "docs/plugin_reference.py"]
    page = subprocess.run(script, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    remedy = "Regenerate it: python docs/plugin_reference.py > docs/plugin-reference.md"
    assert (ROOT / "docs/plugin-reference.md").read_bytes() == page, remedy

    sections = {section.split("`")[0]: section for section in page.decode().split("\n## `")}
    for cls in filter(inspect.isclass, (getattr(plugin, name) for name in plugin.__all__)):
        section = sections[cls.__name__]
        if "All other members are internal" not in section:
            own = {name for name in [*vars(cls), *inspect.get_annotations(cls)] if not name.startswith("_")}
            listed = re.findall(r"^- `(\w+)", section, re.MULTILINE) + re.findall(
                r"\w+", section.partition("Internal members:")[2]
            )
            assert own - {"model_config", "model_post_init", *listed} == set(), cls
