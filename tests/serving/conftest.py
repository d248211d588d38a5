import pytest
from support import train


@pytest.fixture(scope="session")
def _runs(tmp_path_factory):
    return tmp_path_factory.mktemp("runs"), {}


@pytest.fixture
def trained(job, _runs):
    """trained(name): a finished run of `job(name)`, named `my-<name>`. It is shared, so leave it as it is."""
    root, runs = _runs

    def run(name):
        if name not in runs:
            own = {"name": f"my-{name}", "train.steps": 2, "data.validation_fraction": 0.2}
            own |= {"checkpoint.every": 1, "eval.every": 1}
            runs[name] = train(root / name, job(name) | own)
        return runs[name]

    return run
