import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import cli, launch, refusal, words

from accel_train.bench import baseline
from accel_train.bench.benchmark import Benchmark
from accel_train.bench.job import WORKLOADS, Job, Lap, Stopwatch, Timing
from accel_train.bench.ours import Technique, run_ours
from accel_train.bench.results import Measurement, Result
from accel_train.bench.worker import Worker
from accel_train.distributed.hardware import Hardware
from accel_train.distributed.world import World
from accel_train.training.metrics import Meter

SMALL = {
    "model.config.num_hidden_layers": 1,
    "model.config.hidden_size": 16,
    "model.config.num_attention_heads": 2,
    "model.config.vocab_size": 300,
    "train.batch_size": 3,
    "train.precision": "fp32",
}
TIMING = Timing(warm_up=1, laps=2, lap_steps=2)


def small_job(recipe, **more):
    return Job.plan(recipe, words(SMALL | more), TIMING, 1)


def laps_of(runner, job):
    laps = []
    with World() as world:
        runner(job, Stopwatch(job.timing, laps.append), world)
    return laps


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["bert_mlm", "gpt_summarization", "t5_denoising", "text_classification"])
def test_every_contestant_counts_the_same_real_tokens(recipe):
    job = small_job(recipe)
    with World() as world:
        plan = job.prepare(world)
    steps = [plan.stages[0].train.examples.lengths(step.indices).sum() for step in plan.sampler.steps()]
    ours, script, tuned = (
        [lap.tokens for lap in laps_of(runner, job)] for runner in (run_ours, baseline.run_script, baseline.run_tuned)
    )
    assert ours == script == [steps[0], steps[1] + steps[2], steps[3] + steps[4]]
    assert (tuned[0], sum(tuned)) == (ours[0], sum(ours))


def test_the_script_pads_to_the_maximum_and_the_tuned_trainer_sorts(monkeypatch):
    shapes, pad = [], baseline.pad

    def noted(*arguments, **options):
        batch = pad(*arguments, **options)
        shapes.append((batch["input_ids"].shape[1], batch["labels"].shape[1]))
        return batch

    monkeypatch.setattr(baseline, "pad", noted)
    for runner in (baseline.run_script, baseline.run_tuned):
        laps_of(runner, small_job("t5_denoising"))
    assert shapes[:5] == [(256, 64)] * 5
    widths = [source for source, _ in shapes[6:]]
    assert widths == sorted(widths)
    assert widths[-1] < 256


@pytest.mark.parametrize(
    ("model_type", "precision", "expected"),
    [("llama", "bf16", "Liger and flash attention"), ("llama", "fp32", "Liger"), ("t5", "bf16", "")],
)
def test_trainer_gets_the_libraries_that_take_the_model(monkeypatch, model_type, precision, expected):
    monkeypatch.setattr(baseline, "capability", lambda _: 8)
    monkeypatch.setattr(baseline.utils, "is_flash_attn_2_available", lambda: True)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, num_hidden_layers=1))
    assert baseline.Libraries.installed(model, Hardware(torch.device("cuda"), precision)).names == expected
    assert baseline.Libraries.installed(model, Hardware(torch.device("cpu"), precision)).names == ""


def test_no_rung_of_the_ablation_changes_the_loss(monkeypatch):
    losses, add = [], Meter.add
    monkeypatch.setattr(Meter, "add", lambda meter, info: (losses.append(info.sums["loss"].item()), add(meter, info)))
    job = small_job("bert_mlm", **{f"model.config.{name}_dropout_prob": 0 for name in ("hidden", "attention_probs")})
    for count in range(2, len(Technique) + 1):
        laps_of(partial(run_ours, without=list(Technique)[count:]), job)
    first, *others = np.reshape(losses, (-1, TIMING.steps))
    np.testing.assert_allclose(others, [first] * 4, rtol=1e-5)


@pytest.mark.parametrize(
    ("recipe", "millions"),
    [("bert_mlm", 109.5), ("gpt2_tweets", 124.4), ("gpt_summarization", 116.5), ("seq2seq", 60.5)],
)
def test_a_workload_has_its_full_size_and_its_lengths(recipe, millions):
    with World() as world:
        plan = Job.plan(recipe, [], TIMING, 1).prepare(world)
    assert plan.spec.costs.parameters / 1e6 == pytest.approx(millions, abs=0.05)
    for name, wanted in WORKLOADS[recipe].lengths.items():
        column = plan.stages[0].train.cache[name]
        assert np.median(np.diff(column.offsets)) == pytest.approx(wanted.median, rel=0.03, abs=2)


def test_the_users_own_data_and_model(job):
    own = job("llama")
    with World() as world:
        offline = small_job("causal_lm", **{"data.train": own["data.train"], "model.config.vocab_size": 900}).prepare(
            world
        )
        named = Job.plan("causal_lm", [f"model.name={own['model.name']}"], TIMING, 1).prepare(world)
    assert (offline.spec.config.model_type, offline.spec.config.vocab_size) == ("gpt2", 900)
    assert offline.settings.data.train == [str(own["data.train"])]
    assert (named.spec.config.model_type, named.spec.source) == ("llama", None)


@pytest.mark.quick
def test_the_baseline_trains_only_what_we_do(monkeypatch):
    trained = []
    monkeypatch.setattr(baseline.Trainer, "train", lambda self: trained.append(self.get_num_trainable_parameters()))
    laps_of(baseline.run_tuned, small_job("gpt2_tweets", **{"model.freeze": "h,wte,wpe"}))
    assert trained == [2 * 16]  # the last norm


@pytest.mark.parametrize(("memory", "groups"), [(2**30, [3]), (2**20, [1, 1, 1])])
def test_workers_that_cannot_share_the_memory_run_alone(monkeypatch, memory, groups):
    monkeypatch.setattr(Hardware, "memory", lambda _: memory)
    with World() as world:
        benchmark = Benchmark("bert_mlm", small_job("bert_mlm"), world)
    assert list(map(len, benchmark._groups_that_fit(["ours", "tuned", "script"]))) == groups


@pytest.mark.quick
def test_mistakes_are_refused():
    assert "Did you mean bert_mlm?" in refusal("bench", "bert")
    assert "train.steps=5 has no effect on a benchmark" in refusal("bench", "train.steps=5")
    assert "train.tokens=2e9 has no effect on a benchmark" in refusal("bench", "train.tokens=2e9")
    assert "only to wandb" in refusal("bench", "bert_mlm", "log.trackers=tensorboard", **SMALL)


@pytest.mark.slow
def test_the_command_prints_and_saves_its_figures():
    shown = cli("bench", "--quick", "--ablate", "--laps", 2, "--json", "out.json", "log.trackers=wandb", **SMALL).stdout
    [result] = json.loads(Path("out.json").read_text())
    ours, tuned, script = result["rows"]
    assert (result["recipe"], result["tokens_per_step"], result["failures"]) == ("bert_mlm", 3 * 128, {})
    for name, row in [("tuned", tuned), ("script", script)]:
        assert result["ratios"][name] == pytest.approx(ours["tokens_per_second"] / row["tokens_per_second"])
        assert f"{result['ratios'][name]:.2f} times as fast" in shown
    assert ours["slowest_lap"] <= ours["tokens_per_second"] <= ours["fastest_lap"]
    assert result["ablation"][-1]["name"] == "+ labelled rows only"
    [table] = Path().glob("wandb/offline-run-*/files/media/table/bench*")
    assert len(json.loads(table.read_text())["data"]) == 3 + len(result["ablation"])


def test_a_contestant_that_fails_says_why():
    too_long = small_job("gpt_summarization", **{"data.max_length": 512})  # for the stock model's causal mask
    with Worker("script", baseline.run_script, too_long, torch.device("cpu")) as worker:
        worker.take_lap()
    assert worker.laps == []
    assert worker.failure.startswith("RuntimeError")


@pytest.mark.launch
def test_a_launch_measures_scaling():
    shown = launch(["bench", "--quick", "--json", "out.json", *words(SMALL | {"train.batch_size": 4})])
    [result] = json.loads(Path("out.json").read_text())
    together, alone = result["rows"]
    assert (together["name"], alone["name"], result["tokens_per_step"]) == ("2 processes", "1 process", 4 * 128)
    assert result["ratios"] == {"one_process": together["tokens_per_second"] / alone["tokens_per_second"]}
    assert shown.count("of perfect scaling") == 1


@pytest.mark.quick
def test_a_row_is_worked_out_from_its_laps():
    laps = [Lap(seconds=1, tokens=100, waited=0.1, peak_memory_mb=5), Lap(3, 60, 0.1, 7)]
    assert Measurement.of("ours", laps, peak_tokens_per_second=80) == Measurement("ours", 40, 20, 100, 0.5, 7, 0.05)


def test_a_ratio_within_the_spread_says_so():
    result = Result("recipe", "model", 1, 1, 1, "CPU", "fp32", 1, 1, {})
    ours = Measurement("ours", 100, 90, 110, 0, 0, 0)
    result.compare(ours, "script", Measurement("script", 50, 40, 89, 0, 0, 0))
    result.compare(ours, "tuned", Measurement("tuned", 80, 60, 95, 0, 0, 0))
    script, tuned, _ = result.summary()
    assert script == "2.00 times as fast as Trainer as scripts run it."
    assert tuned.startswith("1.25 times as fast as the tuned Trainer, but their laps overlap")
