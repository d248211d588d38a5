from pathlib import Path

from support import Run, assert_same_run, cli, train, write_lines

from accel_train.data.corpus import Corpus


def test_a_run_that_began_with_a_folders_card_ends_with_it(job, sample, monkeypatch):
    Path("texts").mkdir()
    write_lines("texts/a.txt", sample("prose.txt", 20))
    write_lines("texts/README.md", sample("prose.txt", 40)[20:])
    settings = job("llama") | {"data.train": "texts"}
    with monkeypatch.context() as as_in_release_0_1:
        as_in_release_0_1.setitem(Corpus.__init__.__kwdefaults__, "choosy", False)
        unbroken = train("unbroken", settings)
        cli("train", **settings, **{"train.stop_after": 1})
    assert "goes on with them" in cli("train", **settings).stderr
    [folder] = Path("runs").iterdir()
    assert_same_run(Run(folder), unbroken)
    assert train("new", settings).facts["train_records"] == 20 < unbroken.facts["train_records"]


def test_a_lora_run_that_began_at_the_rate_for_all_weights_ends_with_it(job):
    settings = job("llama") | {"model.lora.rank": 2, "optimizer.lr": 5e-5}
    unbroken = train("unbroken", settings)
    cli("train", **settings, **{"train.stop_after": 1})
    del settings["optimizer.lr"]
    assert "began with optimizer.lr=5e-05" in cli("train", **settings).stderr
    [folder] = Path("runs").iterdir()
    assert_same_run(Run(folder), unbroken)
    assert train("new", settings).facts["identity"]["optimizer.lr"] == 5e-4
