import pytest
from support import train, write_lines


@pytest.fixture(scope="session")
def _runs(tmp_path_factory):
    return tmp_path_factory.mktemp("runs"), {}


@pytest.fixture
def trained(job, _runs):
    """trained(name): a finished run of `job(name)` or of chats, named `my-<name>`. It is shared: do not change it."""
    root, runs = _runs

    def run(name):
        if name not in runs:
            own = {"name": f"my-{name}", "train.steps": 2, "data.validation_fraction": 0.2}
            own |= {"checkpoint.every": 1, "eval.every": 1}
            if name == "chat":
                rows = [{"prompt": f"Count to {each}.", "response": "1 " * each} for each in range(1, 21)]
                own |= {"recipe": "sft", "data.train": write_lines(root / "chats.jsonl", rows), "data.max_length": 64}
            runs[name] = train(root / name, job("llama" if name == "chat" else name) | own)
        return runs[name]

    return run
