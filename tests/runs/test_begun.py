from contextlib import contextmanager
from pathlib import Path

import pytest
from support import Run, assert_same_run, cli, refusal, train, write_lines

from accel_train.data.chat.columns import CHATS, UNREAD_IN_0_1
from accel_train.data.corpus import Corpus
from accel_train.runs import naming
from accel_train.tasks.chat import InstructionTuning


@contextmanager
def as_in_release_0_1():
    identify = naming.identify
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(Corpus.__init__.__kwdefaults__, "filtered", False)
        patch.setattr(InstructionTuning, "schema", CHATS[: -len(UNREAD_IN_0_1)])
        patch.setattr(naming, "identify", lambda *given: {k: v for k, v in identify(*given).items() if k != "plugins"})
        yield


def assert_ends_as_it_began(settings):
    with as_in_release_0_1():
        unbroken = train("unbroken", settings)
        cli("train", **settings, **{"train.stop_after": 1})
    assert "goes on with the files and columns" in cli("train", **settings, **{"train.stop_after": 2}).stderr
    cli("train", **settings)
    [folder] = Path("runs").iterdir()
    assert_same_run(Run(folder), unbroken)


@pytest.mark.slow
def test_a_run_that_began_with_a_folders_card_ends_with_it(job, sample):
    Path("texts").mkdir()
    write_lines("texts/a.txt", sample("prose.txt", 20))
    write_lines("texts/README.md", sample("prose.txt", 40)[20:])
    settings = job("llama") | {"data.train": "texts"}
    assert_ends_as_it_began(settings)
    assert train("new", settings).facts["train_records"] == 20 < Run("unbroken").facts["train_records"]


@pytest.mark.slow
def test_a_run_that_began_without_some_columns_of_its_chats_ends_without_them(job):
    more = {"history": [["Hi", "Hello"]], "image": "cat.png"}
    rows = [{"prompt": f"Is it {each}?", "response": "No.", "label": each % 2, **more} for each in range(9)]
    settings = job("llama") | {"recipe": "sft", "data.train": write_lines("chats.jsonl", rows), "data.max_length": 64}
    assert_ends_as_it_began(settings)
    assert "in the column image" in refusal("train", **settings, output_dir="new")


@pytest.mark.slow
def test_a_lora_run_that_began_at_the_rate_for_all_weights_ends_with_it(job):
    settings = job("llama") | {"model.lora.rank": 2, "optimizer.lr": 5e-5}
    unbroken = train("unbroken", settings)
    with as_in_release_0_1():
        cli("train", **settings, **{"train.stop_after": 1})
    del settings["optimizer.lr"]
    assert "began with optimizer.lr=5e-05" in cli("train", **settings).stderr
    [folder] = Path("runs").iterdir()
    assert_same_run(Run(folder), unbroken)
    assert train("new", settings).facts["identity"]["optimizer.lr"] == 5e-4
