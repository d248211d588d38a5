import json
import shlex
import sys
from pathlib import Path

import pytest
import torch
import yaml
from support import cli, load, refusal, train

from accel_train.registry import RECIPES, SCHEDULES, TASKS, Registry

TASK = """
from pathlib import Path
from typing import Annotated
from accel_train import plugin

Path("imported").touch()

class Options(plugin.TASKS["causal_lm"].Options):
    shout: Annotated[bool, plugin.WHOLE_RUN] = False

@plugin.TASKS.register("mine")
class Mine(plugin.TASKS["causal_lm"]):
    Options, sample = Options, ""

plugin.RECIPES.add("my_recipe", Path(__file__).with_name("some.yaml"))
"""

PARTS = """
from accel_train import plugin

@plugin.OPTIMIZERS.register("sign")
class Sign(plugin.OptimizerChoice):
    def build(self, parameters):
        import torch

        class SignDescent(torch.optim.SGD):
            def step(self):
                for each in parameters:
                    each.grad.sign_()
                super().step()

        return SignDescent(self.groups(parameters), lr=self.lr)

@plugin.SCHEDULES.register("halving")
class Halving(plugin.Schedule):
    ratio: float = 0.5

    def factor(self, step, total):
        return self.ratio ** step

@plugin.METRICS.register("pairs")
def pairs(outputs, references):
    return {"score": len(outputs), "twice": 2 * len(references)}

@plugin.CALLBACKS.register("note")
class Note(plugin.Callback):
    def on_end(self, status, summary):
        open(status, "w").close()
"""

SCHEDULE = """
from accel_train import plugin

@plugin.SCHEDULES.register("{name}")
class Own(plugin.Schedule):
    def factor(self, step, total):
        return 1
"""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path).resolve()


def write_task(folder):
    write(f"{folder}/some.yaml", "extends: causal_lm\ndescription: A recipe of mine\ntask.name: mine")
    return write(f"{folder}/my_task.py", TASK)


def install(**modules):
    points = "".join(f"{name} = {module}\n" for name, module in modules.items())
    write("site/extras-1.dist-info/METADATA", "Name: extras\nVersion: 1\n")
    write("site/extras-1.dist-info/entry_points.txt", f"[accel_train.plugins]\n{points}")
    sys.path.append(str(Path("site").resolve()))


def config(*words):
    return yaml.safe_load(cli("config", *words).stdout)


@pytest.mark.quick
@pytest.mark.parametrize("word", ["plugins=[./my_task.py]", "plugins=my_task.py", "--plugins=[my_task]"])
def test_a_typed_plugin_brings_its_recipe(word):
    write_task(".")
    assert "my_recipe" not in cli("recipes").stdout
    assert config("recipe=my_recipe", word, "task.shout=true")["task"]["shout"] is True
    assert "my_recipe            A recipe of mine\n" in cli("recipes", word).stdout


def test_a_recipe_file_finds_plugins_from_its_own_folder_and_may_extend_their_recipes(forget_plugins):
    file = write_task("project/code")
    write("project/job.yaml", "extends: my_recipe\nplugins: [code/my_task.py]")
    write("child.yaml", "extends: project/job.yaml")
    write("elsewhere/saved.yaml", cli("config", "recipe=child.yaml").stdout)
    forget_plugins()
    saved = config("recipe=elsewhere/saved.yaml")
    assert (saved["plugins"], saved["task"]["name"]) == ([str(file)], "mine")


def test_typed_plugins_replace_a_recipes_and_the_refusal_names_both():
    file, other = write_task("."), write("other.py", "")
    write("job.yaml", "extends: causal_lm\nplugins: [my_task.py]\ntask.name: mine")
    assert f"plugins=[{file},{other}]" in refusal("config", "recipe=job.yaml", "plugins=other.py")


def test_files_may_share_a_name_with_a_library_and_import_their_neighbours():
    write("a/json.py", SCHEDULE.format(name="a"))
    write("b/json.py", "import shared\n" + SCHEDULE.format(name="b"))
    write("b/shared.py", SCHEDULE.format(name="c"))
    cli("recipes", "plugins=[a/json.py,b/json.py,b/shared.py]")
    assert {"a", "b", "c"} <= set(SCHEDULES.names())
    assert sys.modules["json"] is json


@pytest.mark.parametrize(
    ("ending", "clue"),
    [
        ("import absent_library", "ModuleNotFoundError at {file}:2: No module named 'absent_library'"),
        ("raise SystemExit('no licence')", "no licence"),
        ("part.plugin.SCHEDULES.add('half', object)", "'half' is taken, by broken.part"),
        ("part.plugin.SCHEDULES.add('linear', part.Own); 1 / 0", "ZeroDivisionError"),
    ],
)
def test_an_installed_plugin_that_fails_is_named_and_leaves_nothing(ending, clue):
    file = write("site/broken/__init__.py", f"from broken import part\n{ending}")
    write("site/broken/part.py", SCHEDULE.format(name="half"))
    write_task("site")
    install(a_broken_one="broken", a_missing_one="nowhere", sound="my_task")
    listed = cli("recipes")
    assert "The plugin a_broken_one is left out" in listed.stderr
    assert "The plugin a_missing_one is left out" in listed.stderr
    assert clue.format(file=file) in listed.stderr
    assert "my_recipe" in listed.stdout
    assert "half" not in SCHEDULES.names()
    assert SCHEDULES["linear"].__name__ == "Linear"
    assert clue.format(file=file) in refusal("recipes", "plugins=broken")


def test_a_typed_plugin_that_fails_is_refused_and_can_be_mended():
    file = write("mine.py", SCHEDULE.format(name="own") + "1 / 0\n")
    words = ["recipe=bert_mlm", "plugins=mine.py", "schedule.name=own"]
    assert f"ZeroDivisionError at {file}:8" in refusal("config", *words)
    assert "own" not in SCHEDULES.names()
    write("mine.py", SCHEDULE.format(name="own"))
    assert config(*words)["schedule"]["name"] == "own"


@pytest.mark.parametrize(
    ("text", "clue"),
    [
        ("plugins: [absent.py]", "job.yaml:2: plugins="),
        ("plugins: ./folder", "neither a Python file nor a module"),
        ("plugins: absent", "No module named 'absent'"),
        ("plugins: garbled.py", "garbled.py, line 1"),
        ("plugins: bare.py", 'write register("my_name")'),
        ("demo.plugins: a", "job.yaml:2: a demo cannot have plugins"),
        ("plugins: my_task.py\ntask.name: mine\ndemo: true", "no sample for a demo"),
        ("plugins: my_task.py\ntask.name: mine\nstages.a.task.shout: true", "holds for the whole run"),
    ],
)
def test_a_mistake_is_named(text, clue):
    write_task(".")
    write("garbled.py", "def")
    write("bare.py", "from accel_train import plugin\n@plugin.METRICS.register\ndef f(): pass")
    write("job.yaml", f"extends: causal_lm\n{text}")
    assert clue in refusal("config", "recipe=job.yaml")


def test_a_plugins_missing_recipe_file_spoils_no_other():
    write_task(".").with_name("some.yaml").unlink()
    listed = cli("recipes", "plugins=my_task")
    assert "The recipe my_recipe is left out" in listed.stderr
    assert len(listed.stdout.splitlines()) == len(RECIPES.names()) - 1


def test_a_notebook_may_define_its_task_again():
    notebook = type(sys)("notebook")
    notebook.__file__, sys.modules["notebook"] = str(Path("notebook").resolve()), notebook
    cell = "from accel_train.plugin import TASKS, Task\n@TASKS.register('cell')\nclass {}(Task): version = {}"
    for version in (1, 2):
        exec(cell.format("Cell", version), vars(notebook))
    assert TASKS["cell"].version == 2
    with pytest.raises(ValueError, match="taken, by notebook"):
        exec(cell.format("Another", 3), vars(notebook))


def test_the_other_parts_take_effect_and_the_model_outlives_them(job, forget_plugins):
    file = write("parts.py", PARTS)
    own = {"plugins": file, "optimizer.name": "sign", "schedule.name": "halving", "schedule.ratio": 0.25}
    scoring = {"eval.metrics": "pairs,cer", "eval.generate_examples": 2, "data.validation_fraction": 0.3}
    settings = job("t5") | own | scoring | {"callbacks": "note", "train.steps": 1, "generation.max_new_tokens": 2}
    run = train("run", settings)
    moved = (
        run.weights()["encoder.final_layer_norm.weight"] - load(settings["model.name"]).encoder.final_layer_norm.weight
    )
    torch.testing.assert_close(moved.abs(), torch.full_like(moved, 0.05 * 0.25))
    assert (run.values("eval/pairs"), run.values("eval/pairs_twice")) == ([2], [4])
    assert Path("finished").exists()

    forget_plugins()
    scored = cli("eval", run.model)
    assert {"eval/cer", "eval/pairs"} & json.loads(scored.stdout).keys() == {"eval/cer"}
    assert "add 'eval.metrics=[pairs,cer]'" in scored.stderr
    assert json.loads(cli("eval", run.model, plugins=file).stdout)["eval/pairs"] == 2


def test_a_models_plugins_are_imported_only_when_typed(job, forget_plugins):
    file = write_task("my code")
    run = train("run", job("gpt2") | {"recipe": "my_recipe", "plugins": file, "train.steps": 1})
    forget_plugins()
    Path("imported").unlink()
    saved = run.model / "accel_train.yaml"
    for folder in (run.folder, run.model):
        (word,) = shlex.split(refusal("generate", folder).rpartition(" add ")[2])
    saved.rename(run.model / "parent.yaml")
    saved.write_text("extends: parent.yaml\nsaved_in_stage: main")
    assert word in refusal("generate", run.model)
    assert not Path("imported").exists()
    assert cli("generate", run.model, word, "generation.max_new_tokens=2").stdout
    assert Path("imported").exists()


def test_a_tasks_secrets_stay_in_the_run_and_its_whole_run_options_hold_in_a_branch(job):
    write("mine.py", TASK.replace("= False", '= False\n    api_key: str = ""\n    teacher: str = ""'))
    settings = job("gpt2") | {"plugins": "mine.py", "task.name": "mine", "train.steps": 1}
    settings |= {"task.api_key": "hunter2", "task.teacher": "https://me:hunter3@host/v1?key=hunter4"}
    run = train("run", settings)
    assert "task.api_key may hold a secret" in cli("export", "run", "out", "plugins=mine.py").stderr
    assert not [path for path in [run.model / "README.md", *Path("out").iterdir()] if b"hunter" in path.read_bytes()]
    task = yaml.safe_load(Path("out/accel_train.yaml").read_text())["task"]
    assert (task["api_key"], task["teacher"]) == ("***", "https://***@host/v1?***")

    branch = settings | {"resume": "run/checkpoints/step-000001", "train.steps": 2}
    for key, value in [("task.shout", True), ("task.eos_token", "<end>")]:
        assert f"cannot be branched, since {key} was" in refusal("train", **branch | {key: value})


NAMESAKES = """
from accel_train import plugin

@plugin.TASKS.register("causal_lm")
class Mine(plugin.TASKS["causal_lm"]):
    pass

@plugin.SCHEDULES.register("constant")
class Half(plugin.Schedule):
    def factor(self, step, total):
        return 0.5
"""


@pytest.mark.quick
@pytest.mark.parametrize("plugin_first", [True, False])
def test_a_plugin_keeps_a_name_that_is_built_in_later_and_two_may_not_share_one(plugin_first):
    registry = Registry("optimizer", "accel_train.optim.optimizers")

    def add(module):
        exec("registry.add('muon', __name__)", {"__name__": module, "registry": registry})

    for module in ["mine", "accel_train.optim.muon"][:: 1 if plugin_first else -1]:
        add(module)
    assert (registry["muon"], registry.built_in("muon")) == ("mine", "accel_train.optim.muon")
    assert registry.names() == ["muon"]
    with pytest.raises(ValueError, match="'muon' is taken, by mine"):
        add("yours")


def test_a_namesake_takes_effect_openly_and_the_built_in_one_never_stands_in(job, forget_plugins):
    write("namesakes.py", NAMESAKES)
    settings = job("gpt2") | {"train.stop_after": 1}
    run = train("run", settings | {"plugins": "namesakes.py"})
    assert run.values("train/lr") == [0.025]
    assert run.messages.count("The task causal_lm is that of the plugin namesakes, in place of the built-in") == 1
    assert TASKS["causal_lm"].__bases__ == (TASKS.built_in("causal_lm"),)

    forget_plugins()
    assert "plugins gave its task and schedule" in refusal("train", **settings, output_dir="run")
    (word,) = shlex.split(refusal("generate", "run").rpartition(" add ")[2])
    assert cli("generate", "run", word, "generation.max_new_tokens=2").stdout


def test_a_recipe_may_extend_the_shipped_one_whose_name_it_takes_and_changes_no_other():
    before = config("recipe=gpt2_tweets")  # it extends causal_lm
    write("own.yaml", "extends: causal_lm\nseed: 7")
    write("mine.py", "from accel_train import plugin\nplugin.RECIPES.add('causal_lm', 'own.yaml')")
    write("job.yaml", "extends: causal_lm")
    assert [config(f"recipe={each}", "plugins=mine.py")["seed"] for each in ("causal_lm", "job.yaml")] == [7, 7]
    assert config("recipe=gpt2_tweets", "plugins=mine.py") | {"plugins": []} == before
