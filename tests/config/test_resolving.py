from pathlib import Path

import pytest

from accel_train.config.identity import as_recipe, differences, identify
from accel_train.config.resolving import resolve
from accel_train.errors import UserError
from accel_train.files import shipped


def settings(line, recipe="bert_mlm"):
    return resolve([f"recipe={recipe}", "data.train=corpus", *line.split()]).settings


def problems(line, recipe="bert_mlm"):
    with pytest.raises(UserError) as refusal:
        settings(line, recipe)
    return refusal.value.problems


def lengths(resolved):
    return {name: resolved.in_stage(stage).data.max_length for name, stage in resolved.active_stages.items()}


@pytest.mark.quick
def test_bert_has_its_published_defaults():
    bert = settings("")
    assert (bert.train.steps, bert.train.batch_size, bert.seed, bert.tokenizer.vocab_size) == (10**6, 256, 42, 32000)
    assert (bert.optimizer.lr, bert.optimizer.betas, bert.optimizer.weight_decay) == (1e-4, (0.9, 0.999), 0.01)
    assert (bert.model.pretrained, bert.demo, bert.stages["short"].share) == (False, False, 0.9)
    assert lengths(bert) == {"short": 128, "long": 512}


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("name=007", "007"),
        ("name=true", "true"),
        ("optimizer.lr=1e-4", 1e-4),
        ("train.steps=1e6", 10**6),
        ("--optimizer.betas=[0.8,0.98]", (0.8, 0.98)),
        ("optimizer.betas=0.8,0.98", (0.8, 0.98)),
        ("data.validation=a,b/*.txt", ["a", "b/*.txt"]),
        ("data.validation=['a,b',\"c\"]", ["a,b", "c"]),
        ("data.validation=[ab]*.txt", ["[ab]*.txt"]),
        ("data.validation=[]", []),
        ("data.validation=null", []),
        ("--checkpoint.keep=None", None),
        ("--train.fast_path=True", True),
        ("eval.every=epoch", "epoch"),
        ("model.config.a=4 model.config.b.c=False model.config.d=1e-5", {"a": 4, "b": {"c": False}, "d": 1e-5}),
    ],
)
def test_a_value_is_read_by_its_keys_type(word, value):
    found = settings(word)
    for part in word.removeprefix("--").split("=")[0].split(".")[:2]:
        found = getattr(found, part)
    assert found == value


def test_an_existing_path_is_not_split_at_its_comma():
    Path("a,b.txt").touch()
    assert settings("data.validation=a,b.txt").data.validation == ["a,b.txt"]


@pytest.mark.parametrize(
    "items",
    [
        ["https://me:one,two@host/a.txt", "b.txt"],
        ["https://host/a.csv?fields=x,y,z&sig=a.b/c", "https://host/b.csv?fields=x,y"],
        ["https://host/a.txt?sig=1", "mistyped.txt"],
        ["https://host/a.txt?sig=1", "folder"],
        ["https://host:8000/a.txt", "hf://datasets/owner/name@main"],
    ],
)
def test_a_url_is_not_split_within_its_password_or_its_query(items):
    Path("folder").mkdir()
    assert settings(f"data.validation={','.join(items)}").data.validation == items


@pytest.mark.quick
def test_all_mistakes_are_reported_together():
    found = "\n".join(
        problems("train.bach_size=8 optimizer.lr=fast oops lr=1 stages.long.seed=1 model.pretrained=true")
    )
    for clue in ["Did you mean train.batch_size?", "optimizer.lr=fast", "'oops'", "Did you mean optimizer.lr?"]:
        assert clue in found
    assert "stages.long.seed=1" in found
    assert "tokenizer.vocab_size=null" in found


@pytest.mark.parametrize(
    ("line", "clue"),
    [
        ("train.steps=5 train.epochs=1", "both given"),
        ("train.steps=5 train.tokens=2e9", "train.steps=5 and train.tokens=2000000000 are both given. Give one"),
        ("train.steps=null", "Neither train.steps nor train.epochs"),
        ("train.steps=0", "greater than 0"),
        ("train.steps=2.5", "train.steps=2.5"),
        ("optimizer.lr=nan", "finite"),
        ("optimizer.name=adam", "Did you mean adamw?"),
        ("optimizer.name=sgd optimizer.eps=1", "optimizer.eps=1: there is no such setting"),
        ("task.name=mln", "Did you mean mlm?"),
        ("log=4", "group of settings"),
        ("train.precision=fp8", "'fp16'"),
        ("stages.long=3", "stages.long.share"),
        ("stages.short.share=0 stages.long.share=0", "Every stage"),
        ("stages.long.share=0.5 stages.more.train.batch_size=1", "more than 1"),
        ("stages.more.train.batch_size=1", "stages.long.share is missing"),
        ("stages.long.data.max_length=long", "stages.long.data.max_length=long"),
        ("generation.num_beams=2", "no use for this setting"),
        ("data.source_field=a", "It reads data.text_field"),
        ("model.name=gpt2 tokenizer.vocab_size=100", "pretrained"),
    ],
)
def test_a_mistake_is_named(line, clue):
    (problem,) = problems(line)
    assert clue in problem


@pytest.mark.quick
def test_a_typed_key_holds_in_every_stage_unless_typed_for_it():
    assert lengths(settings("data.max_length=64")) == {"short": 64, "long": 64}
    assert lengths(settings("stages.long.data.max_length=96 data.max_length=64")) == {"short": 64, "long": 96}
    assert lengths(settings("stages=null")) == {"main": 128}
    assert lengths(settings("stages.short.share=0")) == {"long": 512}
    assert lengths(settings("stages.long=null")) == {"short": 128}


def test_epochs_replace_steps():
    assert settings("train.epochs=2").train.steps is None


def test_another_optimizer_drops_only_the_options_it_lacks():
    Path("saved.yaml").write_text(as_recipe(settings("", "t5_denoising")))
    optimizer = settings("optimizer.name=adamw", "saved.yaml").optimizer
    assert (optimizer.lr, optimizer.max_grad_norm, optimizer.eps) == (1e-3, 0, 1e-8)


def test_naming_a_model_takes_its_weights_and_tokenizer():
    named, scratch = settings("model.name=x"), settings("model.name=x model.pretrained=false")
    assert (named.model.pretrained, named.tokenizer.vocab_size) == (True, None)
    assert (scratch.model.pretrained, scratch.tokenizer.vocab_size) == (False, 32000)


def test_the_demo_applies_exactly_without_data_and_yields_to_what_is_typed():
    demo = resolve(["recipe=bert_mlm", "train.steps=7"]).settings
    assert (demo.demo, demo.model.name, demo.model.type, demo.train.steps) == (True, None, "bert", 7)
    assert settings("demo=true").model.type == "bert"
    assert resolve(["recipe=bert_mlm"], demo_by_default=False).settings.train.steps == 10**6
    assert resolve(["recipe=bert_mlm", "model.name=x"]).settings.model.config == {}


def test_a_file_extends_its_neighbour_and_names_the_line_of_a_mistake():
    Path("recipes").mkdir()
    Path("recipes/base.yaml").write_text("extends: bert_mlm\nname: 007\ntrain:\n  epochs: 2\n", "utf-8-sig")
    Path("recipes/mine.yaml").write_text("extends: base.yaml\ntrain.batch_size: 8\n", "utf-16")
    mine = settings("", "recipes/mine.yaml")
    assert (mine.name, mine.train.epochs, mine.train.steps, mine.train.batch_size) == ("007", 2, None, 8)
    Path("recipes/base.yaml").write_text("extends: bert_mlm\ntrain:\n  epoch: 2\n")
    assert problems("", "recipes/mine.yaml")[0].startswith("recipes/base.yaml:3: train.epoch=2")


@pytest.mark.parametrize(
    ("text", "clue"),
    [
        ("extends: mine.yaml", "extends itself"),
        ("extends: bert", "mine.yaml:1"),
        ("extends: bert_mlm\nseed: 1\nseed: 2", "mine.yaml:3: seed is already set"),
        ("train:\n\tsteps: 1", "mine.yaml:2"),
        ("", "key: value"),
        ("train.steps: 1", "task.name"),
    ],
)
def test_a_broken_file_is_refused(text, clue):
    Path("mine.yaml").write_text(text)
    assert clue in problems("", "mine.yaml")[0]


@pytest.mark.parametrize("demo", ["true", "false"])
@pytest.mark.parametrize("recipe", shipped("recipes"))
def test_saved_settings_read_back_the_same(recipe, demo):
    first = settings(f"demo={demo} model.config.a=[1,2] data.group_field=null", recipe)
    Path("saved.yaml").write_text(as_recipe(first), "utf-8")
    assert resolve(["recipe=saved.yaml"]).settings == first


@pytest.mark.quick
def test_identity_is_what_changes_the_result():
    def identity(line, digest="a"):
        return identify(settings(line), {"data.train": [digest]})

    idle = "data.train=moved train.micro_batch_size=2 log.every=3 checkpoint.every=5 train.stop_after=1 name=x"
    assert identity(idle) == identity("")
    assert identity("optimizer.name=sgd") != identity("") != identity("schedule.name=cosine")
    assert differences(identity(""), identity("seed=1 stages.short.share=0.5", "b")) == [
        "data.train has other content",
        "seed was the default and is now 1",
        "stages.short.share was 0.9 and is now 0.5",
    ]


@pytest.mark.parametrize("option", ["bos_token", "eos_token", "unk_token"])
def test_a_stage_cannot_set_what_the_model_is_built_from(option):
    (problem,) = problems(f"stages.a.task.{option}=<x> stages.a.task.stride=4", "causal_lm")
    assert problem.startswith(f"stages.a.task.{option}=<x>: this holds for the whole run")


def test_a_list_may_be_longer_than_any_files_name():
    names = [f"part-{number}.txt" for number in range(40)]
    assert settings(f"data.validation={','.join(names)}").data.validation == names


def test_a_group_within_a_group_is_merged_key_by_key():
    text = "extends: causal_lm\nmodel:\n  freeze: [wte, 'h.[0-1]']\n  lora: {rank: 4, dropout: 0.1}"
    Path("mine.yaml").write_text(text)
    mine = settings("model.name=other model.lora.rank=8", "mine.yaml")
    assert (mine.model.lora.rank, mine.model.lora.dropout, mine.model.freeze) == (8, 0.1, ["wte", "h.[0-1]"])
    assert identify(mine, {})["model.lora.rank"] == 8
    Path("saved.yaml").write_text(as_recipe(mine))
    assert settings("", "saved.yaml") == mine
    assert settings("model.lora=null model.freeze=null", "mine.yaml") == settings("", "causal_lm")
    assert settings("model.freeze=[h.[0-1],wte]", "mine.yaml").model.freeze == ["h.[0-1]", "wte"]
    assert "Did you mean model.lora.rank?" in problems("model.lora.rnk=2", "mine.yaml")[0]
    assert "Choose from model.lora.rank" in problems("model.lora=true", "causal_lm")[0]


def test_one_of_trainers_arguments_is_met_with_our_name_for_it():
    with pytest.raises(UserError, match=r"learning_rate=1e-4: there is no such setting\. Did you mean optimizer\.lr\?"):
        resolve(["recipe=bert_mlm", "--learning_rate=1e-4"])


@pytest.mark.parametrize(
    ("words", "rate"),
    [
        (["recipe=sft"], 2e-4),
        (["recipe=gpt2_tweets"], 5e-4),
        (["recipe=t5_denoising"], 1e-3),
        (["recipe=extending.yaml"], 2e-4),
        (["recipe=own.yaml"], 3e-5),
        (["recipe=sft", "optimizer.lr=2e-5"], 2e-5),
        (["recipe=sft", "model.lora.rank=0"], 2e-5),
    ],
)
def test_lora_has_a_higher_rate_unless_the_user_gives_one(words, rate):
    Path("extending.yaml").write_text("extends: sft")
    Path("own.yaml").write_text("extends: sft\noptimizer.lr: 3e-5")
    assert resolve(["data.train=a", "model.lora.rank=8", *words]).settings.optimizer.lr == rate
