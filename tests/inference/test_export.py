import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from huggingface_hub import metadata_load
from safetensors.torch import load_file
from support import cli, contents, load, refusal, train

from accel_train.config.privacy import published
from accel_train.files import read_json
from accel_train.inference.casting import cast_weights
from accel_train.inference.saved_model import find_saved_model, name_of


def test_an_exported_folder_is_enough(trained):
    run = shutil.copytree(trained("t5").folder, "run")
    generate = ("--prompt", "the sky", "generation.max_new_tokens=5")
    expected = cli("generate", run, *generate).stdout, cli("eval", run).stdout
    assert cli("export", run, "out/model").stdout == "out/model\n"
    shutil.rmtree(run)
    assert (cli("generate", "out/model", *generate).stdout, cli("eval", "out/model").stdout) == expected
    assert os.listdir("out") == ["model"]  # noqa: PTH208


@pytest.mark.quick
def test_a_checkpoint_goes_out_as_a_model_with_its_own_step_and_scores(trained):
    run = trained("gpt2")
    cli("export", run.folder, "first", "--checkpoint", 1)
    assert contents("first").keys() == contents(run.model).keys()
    expected = load_file(run.folder / "checkpoints/step-000001/model.safetensors")
    torch.testing.assert_close(load_file("first/model.safetensors"), expected, rtol=0, atol=0)
    card, losses = Path("first/README.md").read_text(), dict(run.series("eval/loss"))
    assert "for 1 step " in card
    assert f"| eval/loss | {losses[1]:.4g} |" in card
    assert f"{losses[1]:.4g}" != f"{losses[2]:.4g}"
    for place in (run.folder, run.model, run.folder / "checkpoints/step-000001", "first"):
        assert name_of(find_saved_model(str(place), [], None)) == "my-gpt2"


@pytest.mark.parametrize(
    ("name", "tag", "text"),
    [
        ("bert", "fill-mask", "the [MASK] is"),
        ("gpt2", "text-generation", "the"),
        ("labels", "text-classification", "a"),
    ],
)
def test_the_code_in_the_card_makes_a_pipeline_that_agrees_with_generate(trained, name, tag, text):
    cli("export", trained(name).folder, "out")
    assert metadata_load("out/README.md")["pipeline_tag"] == tag
    names = {"folder": "out"}
    exec(re.search(r"```python\n(.*?)```", Path("out/README.md").read_text(), re.DOTALL)[1], names)
    pipe, tokenizer = transformers.pipeline(tag, "out"), names["tokenizer"]
    assert type(pipe) is type(names["pipe"])
    greedy = ["generation.do_sample=false", "generation.max_new_tokens=4"] if name == "gpt2" else []
    ours = cli("generate", "out", "--json", "--prompt", text, *greedy).stdout
    if name == "gpt2":
        options = {"do_sample": False, "max_new_tokens": 4, "return_full_text": False}
        theirs = pipe(tokenizer.bos_token + text, **options)[0]["generated_text"]
    elif name == "bert":
        theirs = text.replace("[MASK]", pipe(text)[0]["token_str"].removeprefix("##"))
    else:
        theirs = pipe(text)[0]["label"]
    assert json.loads(ours)["output"] == theirs


def test_a_lora_checkpoint_goes_out_merged_and_needs_no_base(job, tiny):
    base = shutil.copytree(tiny("gpt2"), Path("base").resolve())
    run = train("run", job("gpt2") | {"model.name": base, "model.lora.rank": 2, "train.steps": 1})
    cli("export", run.folder, "out", "--checkpoint", "last", "--public")
    shutil.rmtree(base)
    assert contents("out").keys() == contents(run.model).keys()
    torch.testing.assert_close(load_file("out/model.safetensors"), run.weights(), rtol=0, atol=0)
    assert not [name for name, data in contents("out").items() if str(Path.cwd()).encode() in data]
    assert "model.lora.rank: 2" in Path("out/README.md").read_text()
    assert cli("generate", "out").stdout == cli("generate", run.folder).stdout


def test_nothing_is_overwritten(trained):
    run = trained("t5").folder
    Path("empty").mkdir()
    cli("export", run, "empty")
    before = contents("empty")
    assert "already exists" in refusal("export", trained("gpt2").folder, "empty")
    assert "already exists" in refusal("export", run, "empty/config.json")
    assert "cannot be written" in refusal("export", run, "empty/config.json/model")
    assert contents("empty") == before
    assert "seed has no effect" in refusal("export", run, "other", "seed=1")
    assert "hf://user/name" in refusal("export", run, "hf://name")
    assert "--public cannot" in refusal("export", run, "memory://model", "--public")


def test_the_folder_appears_only_when_it_is_whole(trained, monkeypatch):
    run, copy, seen = trained("t5").folder, shutil.copyfile, []

    def interrupted(source, destination):
        copy(source, destination)
        seen.append(Path("out/model").exists())
        if len(seen) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(shutil, "copyfile", interrupted)
    cli("export", run, "out/model", status=1)
    assert (seen, contents("out")) == ([False] * 3, {})


def test_a_hub_id_is_shown_and_a_folder_that_looks_like_one_is_not_wherever_the_export_runs(job, tiny, monkeypatch):
    assert published("model.name", "google/t5") == "google/t5"
    settings = job("gpt2") | {"model.name": shutil.copytree(tiny("gpt2"), "clients/acme"), "train.steps": 1}
    train("run", settings)
    assert "already finished" in cli("train", "recipe=run/model/accel_train.yaml", "output_dir=run").stderr
    monkeypatch.chdir("run")
    for out, options in [("final", []), ("last", ["--checkpoint", "last"])]:
        cli("export", ".", out, "--public", *options)
        assert not [name for name, data in contents(out).items() if b"clients" in data]
        assert yaml.safe_load(contents(out)["accel_train.yaml"])["model"]["name"] == "…/acme"


def test_what_is_published_names_no_place_and_no_text_is_markup(job, tmp_path_factory):
    name, settings = "<b>*x*: [a](b)", job("t5") | {"data.cache_dir": Path("cache").resolve()}
    settings |= {"data.validation": settings["data.train"], "task.prefix": "q: ", "eval.generate_examples": 1}
    run = train("run", settings | {"name": name, "train.steps": 1, "generation.max_new_tokens": 2})
    cli("export", run.folder, "out", "--public")
    private = [str(tmp_path_factory.getbasetemp()), *settings["data.train"].read_text().splitlines()]
    assert not [(file, each) for file, data in contents("out").items() for each in private if each.encode() in data]

    card = Path("out/README.md").read_text()
    assert metadata_load("out/README.md")["model_name"] == name
    assert "\n# \\<b\\>\\*x\\*: \\[a\\](b)\n" in card
    assert "| train | …/t5-40-pairs.tsv |" in card
    listed = yaml.safe_load(re.search(r"```yaml\n(.*?)```", card, re.DOTALL)[1])
    assert (listed["optimizer.lr"], listed["task.prefix"]) == (0.05, "q: ")

    assert "data.test=FILE" in refusal("eval", "out")
    scores = json.loads(cli("eval", "out", f"data.test={settings['data.train']}").stdout)
    assert scores["test/loss"] == pytest.approx(run.values("eval/loss")[-1])


@pytest.mark.parametrize("sides", [True, False])
def test_the_code_in_a_summarizers_card_agrees_with_generate(job, sides):
    run = train("run", job("summaries") | {"task.source_embeddings": sides, "train.steps": 1})
    names, article = {"folder": run.model}, "Return the value of a name. " * 9
    exec("\n".join(re.findall(r"```python\n(.*?)```", (run.model / "README.md").read_text(), re.DOTALL)), names)
    greedy = {"generation.num_beams": 1, "generation.no_repeat_ngram_size": 0, "generation.max_new_tokens": 8}
    ours = json.loads(cli("generate", run.folder, "--json", "--prompt", article, **greedy).stdout)["output"]
    assert names["summarize"](article, 8) == ours != ""


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("out.GGUF", "convert_hf_to_gguf.py"),
        ("out.onnx", "optimum-cli"),
        ("out.tar.gz", "zip or tar"),
        ("memory://out.zip", "zip or tar"),
        ("out.safetensors", "take model.safetensors"),
        ("out.pt", "end it with a slash"),
    ],
)
def test_the_name_of_a_file_is_refused_with_the_way_to_get_one(trained, name, advice):
    assert advice in refusal("export", trained("t5").folder, name)
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize("name", ["qwen2.5-0.5b", "en.pt/"])
def test_a_folder_s_name_may_have_dots(trained, name):
    cli("export", trained("t5").folder, name)
    assert Path(name, "config.json").is_file()


def test_an_export_stays_out_of_what_it_is_made_from(trained):
    run = shutil.copytree(trained("t5").folder, Path("run"))
    Path("link").symlink_to(run / "model")
    before = sorted(run.rglob("*"))
    for place, inside in [(run, "run/model/out"), (run, "run/checkpoints/step-000009"), ("run/model", "link/out")]:
        assert "where it comes from" in refusal("export", place, inside)
    assert sorted(run.rglob("*")) == before


@pytest.mark.parametrize("options", [[], ["--checkpoint", "last"]])
def test_an_export_follows_the_umask_whatever_the_permissions_of_its_source(trained, options):
    run = shutil.copytree(trained("t5").folder, Path("run"))
    for path in run.rglob("*"):
        path.chmod(0o700)
    usual = os.umask(0o027)
    try:
        cli("export", run, "out", *options)
    finally:
        os.umask(usual)
    assert Path("out").stat().st_mode & 0o777 == 0o750
    assert {path.stat().st_mode & 0o777 for path in Path("out").iterdir()} == {0o640}


def test_a_model_of_release_0_1_goes_out_with_what_other_readers_need(job, tiny):
    base = shutil.copytree(tiny("llama"), Path("base"))
    model = train("run", job("llama") | {"model.name": base, "train.steps": 1}).model
    (base / "tokenizer.model").write_bytes(b"pieces")
    (model / "accel_train.sha256").unlink()
    transformers.AutoConfig.from_pretrained(model).save_pretrained(model)
    old = {"do_sample": True, "min_new_tokens": 0}
    transformers.GenerationConfig(**old, max_new_tokens=100).save_pretrained(model)
    assert "rope_theta" not in read_json(model / "config.json")
    cli("export", "run", "out")
    assert read_json(Path("out/config.json"))["rope_theta"] == 10_000
    assert transformers.GenerationConfig.from_pretrained("out") == transformers.GenerationConfig(**old)
    assert Path("out/tokenizer.model").read_bytes() == b"pieces"
    shutil.copyfile(tiny("bert") / "tokenizer.json", base / "tokenizer.json")
    cli("export", "run", "other")
    assert not Path("other/tokenizer.model").exists()


@pytest.mark.parametrize("words", [[], ["--checkpoint", "1"]])
def test_an_export_in_bf16_is_the_rounded_model_and_leaves_the_run_alone(trained, words):
    run = trained("llama")
    before = contents(run.model)
    cli("export", run.folder, "whole", *words)
    cli("export", run.folder, "half", "--dtype", "bf16", *words)
    half, whole = load("half"), load("whole")
    assert (half.dtype, json.loads(Path("half/config.json").read_text())["torch_dtype"]) == (torch.bfloat16, "bfloat16")
    torch.testing.assert_close(half.state_dict(), {name: each.bfloat16() for name, each in whole.state_dict().items()})
    assert Path("half/model.safetensors").stat().st_size < 0.52 * Path("whole/model.safetensors").stat().st_size
    assert cli("generate", "half", "--prompt", "The", "generation.max_new_tokens=2").stdout
    assert contents(run.model) == before


def test_casting_follows_an_index_and_never_writes_through_a_link(tiny):
    load(tiny("llama")).save_pretrained("shards", max_shard_size="100KB")
    shutil.copytree(
        "shards", "linked", copy_function=lambda source, target: Path(target).symlink_to(Path(source).resolve())
    )
    before = contents("shards")
    cast_weights(Path("linked"), "bf16")
    index, model = json.loads(Path("linked/model.safetensors.index.json").read_text()), load("linked")
    assert index["metadata"]["total_size"] == 2 * model.num_parameters()
    assert contents("shards") == before
