import shlex
import signal
import sys
from pathlib import Path

import psutil
import pytest
from filelock import FileLock
from support import PATIENCE, Run, assert_same_run, cli, json_lines, kill, refusal, train, words, write_lines

from accel_train.comparing.goal import Goal
from accel_train.comparing.trials import plan_trials

MISHAPS = """
import os, signal, time
from pathlib import Path
from accel_train import plugin

@plugin.CALLBACKS.register("mishaps")
class Mishaps(plugin.Callback):
    def on_start(self, run):
        self.lr = run.settings.optimizer.lr

    def on_metrics(self, step, metrics):
        if (order := Path(f"{self.lr}-at-{step}")).exists():
            name = order.read_text()
            order.unlink()
            pid = int(Path("pid").read_text()) if Path("pid").exists() else os.getpid()
            (os.killpg if name == "SIGTERM" else os.kill)(pid, getattr(signal, name))
            time.sleep(1)

@plugin.METRICS.register("edits")
def edits(outputs, references):
    return {"edits": 1.0}
"""


@pytest.fixture
def settings(job, forget_plugins):
    Path("mishaps.py").write_text(MISHAPS)
    own = job("llama") | {"train.steps": 16, "data.validation_fraction": 0.2}
    del own["optimizer.lr"]
    return own | {"plugins": "mishaps.py", "callbacks": "mishaps"}


def sweep(settings, rates, *options, **more):
    return cli("sweep", "--try", f"optimizer.lr={rates}", "--best", "loss", *options, **settings, **more)


def trials(folder="runs"):
    return {row["settings"]["optimizer.lr"]: row for row in json_lines(cli("runs", folder, "--json").stdout)}


def outcomes(folder="runs"):
    return {rate: (row["status"], row["step"]) for rate, row in trials(folder).items()}


@pytest.mark.slow
def test_a_sweep_outlasts_its_trials_drops_the_hopeless_and_reuses_what_is_done(settings):
    Path("0.2-at-3").write_text("SIGKILL")
    result = sweep(settings, "1e-7,0.3,0.2,1e30")
    first, found = trials(), outcomes()
    assert result.stdout == first[0.3]["folder"] + "\n"
    assert found.pop(1e30)[0] == "diverged"
    assert found == {0.3: ("finished", 16), 0.2: ("interrupted", 3), 1e-7: ("dropped", 4)}
    assert "optimizer.lr=0.2 failed, and the sweep goes on. Its process was ended by SIGKILL" in result.stderr
    assert not list(Path(first[1e-7]["folder"]).rglob("*.safetensors"))
    assert cli("status", first[1e-7]["folder"], status=1).stdout.startswith("dropped at step 4")
    assert "has already finished" in cli(*shlex.split(first[0.3]["command"])[1:]).stderr

    cli("train", **settings | {"optimizer.lr": 1e-8, "train.stop_after": 2})
    said = sweep(settings, "1e-8,1e-7,0.3,0.2,1e30").stderr
    assert said.count("\nTrial ") == 2
    assert outcomes()[1e-8] == ("finished", 16)  # hopeless, but not the sweep's to drop
    assert all(trials()[rate]["seconds"] == first[rate]["seconds"] for rate in (0.3, 1e-7, 1e30))
    assert outcomes()[0.2][0] in ("finished", "dropped")

    sweep(settings, "1e-7,0.3", "--no-drop")
    assert_same_run(Run(first[1e-7]["folder"]), train("alone", settings | {"optimizer.lr": 1e-7}))


@pytest.mark.slow
def test_a_sweep_resumes_after_ctrl_c_and_a_kill_with_the_same_decisions(settings):
    def sweep_in_a_process():
        options = ["--try", "optimizer.lr=1e-7,0.3,0.25", "--best", "loss"]
        command = [sys.executable, "-m", "accel_train", "sweep", *words(settings), *options]
        process = psutil.Popen(command, start_new_session=True)
        Path("pid").write_text(str(process.pid))
        try:
            return process.wait(PATIENCE)
        finally:
            kill(process)

    Path("0.3-at-5").write_text("SIGINT")
    Path("0.3-at-9").write_text("SIGTERM")  # to every process, as a scheduler sends it
    Path("1e-07-at-4").write_text("SIGKILL")
    for step in (5, 9):
        assert sweep_in_a_process() == 1
        [run] = map(Run, Path("runs").iterdir())
        assert (run.facts["status"], run.checkpoints[-1]) == ("stopped", step)
    assert sweep_in_a_process() == -signal.SIGKILL
    for lock in Path("runs").glob("*/.lock"):  # the trial's process dies a moment after the sweep's
        with FileLock(lock, timeout=PATIENCE):
            pass
    resumed = sweep(settings, "1e-7,0.3,0.25").stdout.strip()
    unbroken = sweep(settings, "1e-7,0.3,0.25", output_dir="unbroken").stdout.strip()
    assert outcomes() == outcomes("unbroken")
    assert outcomes()[1e-7] == ("dropped", 4)
    assert_same_run(Run(resumed), Run(unbroken))


@pytest.mark.slow
def test_a_metric_that_the_runs_lack_ends_the_sweep_at_the_first_validation(settings):
    said = refusal("sweep", "--try", "seed=1,2", "--best", "eval/perplexty", **settings)
    assert "Did you mean eval/perplexity?" in said
    assert [Run(path).facts["step"] for path in Path("runs").iterdir()] == [2]


def test_a_sweep_that_cannot_work_is_refused_before_any_trial(settings, sample):
    def refused(tried, best="loss", **more):
        return refusal("sweep", "--try", tried, "--best", best, **settings | more)

    other = write_lines("other.txt", sample("prose.txt", 90)[50:])
    assert "train.batch_size" in refused("train.batch_size=4,many")
    assert "With data.max_length=9999: " in refused("data.max_length=32,9999")
    assert "no honest test" in refused("seed=1,2", "test/loss")
    assert "no validation records" in refused("seed=1,2", **{"data.validation_fraction": 0})
    assert "different records" in refused(f"data.train={settings['data.train']},{other}")
    assert "different records" in refused("data.validation_fraction=0.2,0.4")
    assert "different tokenizers" in refused("tokenizer.vocab_size=300,400", **{"model.pretrained": False})
    assert "would train the same model" in refused("generation.num_beams=1,2")
    scored = {"recipe": "seq2seq", "eval.metrics": "edits"}
    assert "Which way is eval/edits better?" in refused("seed=1,2", "edits", **scored)
    assert "stop every trial short" in refused("seed=1,2", **{"train.stop_after": 2})
    assert not Path("runs").exists()


def test_trials_that_branch_from_an_unstratified_run_keep_its_split(job):
    settings = job("labels") | {"data.validation_fraction": 0.3, "schedule.name": "wsd", "train.steps": 5}
    train("run", settings | {"data.stratify": False})
    combinations = [{"train.steps": "8"}, {"train.steps": "9"}]
    planned = plan_trials(words(settings | {"resume": "run"}), combinations, Goal("eval/loss"))
    assert [trial.settings.data.stratify for trial in planned] == [False, False]
