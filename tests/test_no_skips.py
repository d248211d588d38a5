"""CI cannot pass by skipping."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT


@pytest.mark.parametrize(
    ("source", "passes"),
    [
        ("def test(): pytest.skip('needs a tool')", False),
        ("pytest.skip('needs a tool', allow_module_level=True)", False),
        ("@pytest.mark.gpu\ndef test(): pytest.skip('needs a device')", True),
    ],
    ids=["test", "file", "gpu"],
)
def test_only_a_test_of_the_gpu_may_skip(source, passes):
    Path("test_it.py").write_text(f"import pytest\n{source}\n")
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "no_skips"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode == 0) is passes, done.stdout
    assert ("needs a tool, and only tests marked gpu may skip" in done.stdout) is not passes
