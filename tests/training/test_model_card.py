import pytest
from support import train


@pytest.mark.parametrize(("fraction", "held_out"), [(0.3, True), (1e-9, False)])
def test_the_card_speaks_of_held_out_records_only_if_there_were_any(job, fraction, held_out):
    run = train("run", job("bert") | {"data.validation_fraction": fraction, "train.steps": 1})
    assert ("held out" in (run.model / "README.md").read_text()) is held_out


def test_one_step_is_not_plural(job):
    run = train("run", job("gpt2") | {"train.steps": 1})
    assert "in all      1 step, " in run.messages
    assert " for 1 step on " in (run.model / "README.md").read_text()


def test_a_length_that_no_stage_uses_does_not_keep_the_model_from_being_written(job):
    settings = job("bert") | {"data.max_length": 4096, "stages.only.data.max_length": 32, "train.steps": 1}
    assert "for 1 step on" in (train("run", settings).model / "README.md").read_text()
