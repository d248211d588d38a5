import sys

import pytest

from accel_train.config.plugins import import_installed
from accel_train.registry import unload


@pytest.fixture(autouse=True)
def forget_plugins(tmp_path_factory, monkeypatch):
    """forget_plugins(): as if the next command ran in a new process. Each test ends with it."""
    root = str(tmp_path_factory.getbasetemp().resolve())
    monkeypatch.setattr(sys, "path", [*sys.path])

    def forget():
        files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()}
        unload({name for name, file in files.items() if str(file).startswith(root)})
        import_installed.cache_clear()

    import_installed.cache_clear()
    yield forget
    forget()
