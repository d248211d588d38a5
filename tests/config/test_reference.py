import subprocess
import sys
from pathlib import Path

import pytest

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
