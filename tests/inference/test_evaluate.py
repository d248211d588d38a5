import json
from pathlib import Path

import pytest
from support import Run, cli, json_lines, refusal, train


def test_eval_uses_the_stage_that_the_weights_are_from(job):
    settings = job("bert") | {"stages.a.share": 0.9, "stages.b.data.max_length": 64, "data.validation_fraction": 0.3}
    run = train("run", settings)
    assert run.values("train/stage") == ["a"] * 3
    assert json.loads(cli("eval", run.folder).stdout)["eval/loss"] == run.values("eval/loss")[-1]


@pytest.mark.slow
def test_writing_predictions_leaves_the_metrics_as_they_are(job):
    run = train("run", job("t5") | {"data.validation_fraction": 0.3, "eval.generate_examples": 2})
    assert cli("eval", run.folder, "--predictions", "all.jsonl").stdout == cli("eval", run.folder).stdout
    assert len(json_lines(Path("all.jsonl").read_text())) == run.facts["validation_records"] > 2


def test_settings_that_a_command_leaves_idle_are_warned_of_or_refused(job):
    settings = job("t5") | {"generation.max_new_tokens": 2}
    train("run", settings)
    said = cli("eval", "run", f"data.test={settings['data.train']}", "eval.max_examples=1").stderr
    assert "eval.max_examples has no effect on a test set" in said
    assert "data.test has no effect here" in cli("generate", "run", "--prompt", "a", "data.test=a.tsv").stderr
    assert "eval.every=5 has no effect" in refusal("eval", "run", "eval.every=5")
    assert "model.name=other has no effect" in refusal("generate", "gpt2", "recipe=causal_lm", "model.name=other")


@pytest.mark.slow
def test_predictions_are_written_through_a_link(job):
    train("run", job("t5") | {"data.validation_fraction": 0.2, "generation.max_new_tokens": 2})
    Path("link").symlink_to("target")
    cli("eval", "run", "--predictions", "link")
    assert len(json_lines(Path("target").read_text())) == Run("run").facts["validation_records"]
