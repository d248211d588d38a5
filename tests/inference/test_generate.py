import shutil

import pytest
import torch
from support import cli, json_lines, load, refusal, train, write_lines
from transformers import AutoTokenizer

from accel_train.tasks.outputs import Output


def test_a_trained_model_refuses_settings_that_can_no_longer_matter(job):
    run = train("run", job("gpt2"))
    assert "optimizer.lr=1 has no effect" in refusal("generate", run.folder, "optimizer.lr=1")
    assert "has only 3, last" in refusal("generate", run.folder, "--checkpoint", "best")
    assert "no validation records" in refusal("eval", run.folder)


def test_generate_reads_a_training_file_or_bare_inputs_and_never_feeds_in_the_target(job):
    pairs = write_lines("pairs.csv", ["q,a", '"the, value",class'])
    fields = {"data.train": pairs, "data.source_field": "q", "data.target_field": "a", "data.format": "csv"}
    named, plain = train("named", job("t5") | fields), train("plain", job("t5"))
    bare, tabbed = write_lines("bare.txt", ["the, value"]), write_lines("tabbed.txt", ["the, value\tclass"])
    for run, file in [(named, pairs), (named, bare), (plain, bare), (plain, tabbed)]:
        (row,) = json_lines(
            cli("generate", run.folder, "--input", file, "--json", "generation.max_new_tokens=1").stdout
        )
        assert row["input"] == "the, value"


@pytest.mark.quick
def test_an_end_token_typed_for_a_trained_model_ends_its_output(job):
    train("run", job("gpt2") | {"generation.do_sample": False, "generation.max_new_tokens": 5})
    tokenizer = AutoTokenizer.from_pretrained("run/model")
    prompt = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode("The")]])
    first = tokenizer.convert_ids_to_tokens(int(load("run/model")(prompt).logits[0, -1].argmax()))
    assert cli("generate", "run", "--prompt", "The").stdout != "\n"
    assert cli("generate", "run", "--prompt", "The", f"task.eos_token={first}").stdout == "\n"
    assert "task.eos_token names a token that this model never" in refusal("generate", "run", "task.eos_token=<|new|>")


def test_a_plain_generate_or_eval_warns_of_nothing(trained):
    folder = trained("gpt2").folder
    assert cli("generate", folder, "--prompt", "a", "generation.max_new_tokens=2").stderr == ""
    assert "Warning" not in cli("eval", folder).stderr


def test_outputs_that_span_lines_are_told_apart(trained, monkeypatch):
    results = [("a", Output("one\ntwo")), ("b", Output("three"))]
    monkeypatch.setattr("accel_train.cli.inference.generate_outputs", lambda *_: results)
    result = cli("generate", trained("gpt2").folder)
    assert result.output == "--- 1 of 2\none\ntwo\n--- 2 of 2\nthree\n"
    assert result.stdout == "one\ntwo\nthree\n"


def test_a_model_beside_another_programs_run_json_is_a_model(job, trained):
    shutil.copytree(trained("gpt2").model, "theirs")
    write_lines("theirs/run.json", [{"tool": "other"}])
    words = ("--prompt", "a", "generation.max_new_tokens=2")
    assert cli("generate", "theirs", *words).stdout == cli("generate", trained("gpt2").folder, *words).stdout
    assert train("run", job("gpt2") | {"model.name": "theirs", "train.steps": 1}).facts["status"] == "finished"


@pytest.mark.parametrize("name", ["labels", "tags"])
def test_labels_that_are_given_to_a_trained_model_are_pointed_out(trained, name):
    plain, relabelled = (
        cli("generate", trained(name).folder, "--prompt", "a", *each) for each in ([], ["task.labels=x,y"])
    )
    assert plain.stdout == relabelled.stdout
    assert "no effect" not in plain.stderr
    assert "task.labels has no effect on a model that is already trained" in relabelled.stderr
