import pytest


@pytest.fixture(autouse=True)
def _forgetting(forget_plugins):
    """No test's plugins outlast it."""
