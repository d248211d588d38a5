import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import Run, assert_same_run, load, train

import accel_train
from accel_train import plugin
from accel_train.config.recipes import read_mapping
from accel_train.config.resolving import resolve, resolve_layer

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.quick
def test_the_public_names_are_these_and_each_is_documented():
    """A name may be added. None may be taken away."""
    own = "Run RunError UserError train"
    for_plugins = """CALLBACKS INCIDENTAL LOWER_IS_BETTER METRICS OPTIMIZERS RECIPES SCHEDULES TASKS WHOLE_RUN BadRecord
        Batch Blocks Callback Column Corpus Inputs ModelKind Network OptimizerChoice Predictor Prompt Ragged Record
        RunInfo Schedule Task TaskOptions TokenCache WholeRecords Output Role Span ToolCall role_of"""
    for module, names, pages in [(accel_train, own, "python.md"), (plugin, for_plugins, "plugin*.md")]:
        assert sorted(module.__all__) == sorted(names.split())
        for name in module.__all__:
            assert getattr(module, name) is not None
            assert any(re.search(rf"[`.]{name}\b", page.read_text("utf-8")) for page in DOCS.glob(pages))
    members = [name for name in dir(accel_train.Run("run")) if not name.startswith("_")]
    assert members == ["folder", "history", "metrics", "model", "name", "status", "step"]
    assert Path(accel_train.__file__).with_name("py.typed").exists()


def test_importing_is_light_and_so_is_a_refusal():
    code = """
import sys, accel_train
assert not {"pydantic", "numpy"} & set(sys.modules)
import accel_train.plugin
try:
    accel_train.train("bert_mlm", {"data.train": "nowhere"})
except accel_train.UserError:
    print({"torch", "transformers", "evaluate"} & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True).stdout == "set()\n"


def test_python_values_mean_what_their_words_do():
    values = {
        "name": 7,
        "seed": np.int64(3),
        "data": {"train": (Path("a,b"), "c"), "validation": Path("d"), "test": iter("fe"), "shuffle": np.False_},
        "train": {"steps": 1e6, "batch_size": 1, "fast_path": True},
        "train.batch_size": "8",
        "optimizer": {"lr": np.float32(0.001), "betas": torch.tensor([0.5, 0.75])},
        "model.config": {"a": 4, "b.c": False, "d": [1e-5, None], "e": "gelu"},
        "eval.metrics": set(),
        "stages": None,
        "plugins": [plugin],
    }
    words = """name=7 seed=3 data.train='a,b',c data.validation=d data.test=f,e data.shuffle=false train.steps=1000000
        train.batch_size=8 train.fast_path=true optimizer.lr=1e-3 optimizer.betas=0.5,0.75 model.config.a=4
        model.config.b.c=false model.config.d=[1e-5,null] model.config.e=gelu stages=null plugins=accel_train.plugin"""
    expected = resolve(["recipe=bert_mlm", *words.split()]).settings
    assert resolve_layer("bert_mlm", *read_mapping(values)).settings == expected


def test_all_mistakes_are_raised_together():
    with pytest.raises(accel_train.UserError) as refusal:
        accel_train.train("bert_mlm", {"data.train": object(), "train": {"step": 1, "batch_size": True}})
    clues = ["data.train: a setting cannot hold", "Did you mean train.steps?", "train.batch_size=True"]
    assert all(clue in problem for clue, problem in zip(clues, refusal.value.problems, strict=True))
    with pytest.raises(accel_train.UserError, match="not a run folder"):
        assert accel_train.Run("nowhere").metrics


@pytest.mark.quick
def test_a_call_is_the_commands_run_and_resumes(job, monkeypatch):
    settings = job("gpt2") | {"name": "mine", "data.validation_fraction": 0.3}
    command = train("command", settings)
    recipe = settings.pop("recipe")
    transformers.logging.set_verbosity_warning()

    run = accel_train.train(recipe, settings | {"train.stop_after": 2})
    assert (run.name, run.status, run.step, run.model) == ("mine", "stopped", 2, None)
    assert accel_train.train(recipe, settings).folder == run.folder == Path("runs/mine").absolute()
    assert transformers.logging.get_verbosity() == transformers.logging.WARNING
    assert_same_run(Run(run.folder), command)

    last = [command.values(key)[-1] for key in ("train/loss", "eval/loss")]
    monkeypatch.chdir("runs")
    assert (run.status, run.step, [run.metrics["train/loss"], run.metrics["eval/loss"]]) == ("finished", 3, last)
    assert [row["step"] for row in run.history if "train/loss" in row] == [1, 2, 3]
    assert load(run.model).config.model_type == "gpt2"


def test_runs_on_two_threads_do_not_disturb_each_other(job):
    settings = job("bert", dropout=0.1)
    alone, recipe = train("alone", settings), settings.pop("recipe")
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda name: accel_train.train(recipe, settings | {"name": name}), "ab"))
    for run in runs:
        assert_same_run(Run(run.folder), alone)


def test_settings_that_are_not_a_mapping_are_refused():
    with pytest.raises(accel_train.UserError, match="Give a dict"):
        accel_train.train("bert_mlm", ["train.steps=2"])
