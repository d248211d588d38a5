import json
from pathlib import Path

from support import cli, json_lines, train


def test_eval_uses_the_stage_that_the_weights_are_from(job):
    settings = job("bert") | {"stages.a.share": 0.9, "stages.b.data.max_length": 64, "data.validation_fraction": 0.3}
    run = train("run", settings)
    assert run.values("train/stage") == ["a"] * 3
    assert json.loads(cli("eval", run.folder).stdout)["eval/loss"] == run.values("eval/loss")[-1]


def test_writing_predictions_leaves_the_metrics_as_they_are(job):
    run = train("run", job("t5") | {"data.validation_fraction": 0.3, "eval.generate_examples": 2})
    assert cli("eval", run.folder, "--predictions", "all.jsonl").stdout == cli("eval", run.folder).stdout
    assert len(json_lines(Path("all.jsonl").read_text())) == run.facts["validation_records"] > 2
