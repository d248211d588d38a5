"""The config and the new tokenizer that settings lead to."""

import pytest
import transformers as tf
from support import cli, refusal, train

from accel_train.config.settings import ModelSettings
from accel_train.errors import UserError
from accel_train.models.configs import starting_config
from accel_train.models.kinds import ModelKind

SMALL = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 64}
TEXT = "Tabs\tand\nlines, 1234 ½ 犬."


def configured(kind=ModelKind.CAUSAL, **settings):
    return starting_config(ModelSettings(**{"pretrained": False, **settings}), kind)


def from_scratch(job, name, model_type, **fields):
    shape = {f"model.config.{key}": value for key, value in (SMALL | fields).items()}
    own = {"model.name": None, "model.type": model_type, "model.pretrained": False, "tokenizer.vocab_size": 300}
    return job(name) | own | shape | {"train.steps": 1}


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", SMALL),
        ("gemma3_text", {"num_hidden_layers": 30}),
        ("qwen2", {"num_hidden_layers": 3, "use_sliding_window": True, "max_window_layers": 1}),
        ("t5", {"num_layers": 2, "feed_forward_proj": "gated-gelu"}),
    ],
)
def test_derived_fields_follow_the_typed_ones(model_type, fields, named):
    tf.AutoConfig.for_model(model_type).save_pretrained("base")
    kind = ModelKind.SEQ2SEQ if model_type == "t5" else ModelKind.CAUSAL
    got = configured(kind, config=fields, **({"name": "base"} if named else {"type": model_type}))
    assert got.to_dict() | {"_name_or_path": ""} == tf.AutoConfig.for_model(model_type, **fields).to_dict()


def test_what_a_named_config_chose_stays_and_so_do_a_pretrained_model_s_shapes():
    tf.LlamaConfig(**SMALL, num_key_value_heads=2).save_pretrained("base")
    wider = configured(name="base", config={"hidden_size": 96})
    assert (wider.head_dim, wider.num_key_value_heads) == (24, 2)
    assert configured(name="base", config={"hidden_size": 96}, pretrained=True).head_dim == 12


@pytest.mark.parametrize(
    ("fields", "clue"),
    [
        (SMALL | {"num_key_value_heads": 3}, "num_key_value_heads that divides 4"),
        ({"sliding_window": 16}, "sliding_window=16 has no effect"),
    ],
)
def test_fields_that_transformers_would_not_honour_are_refused(fields, clue):
    with pytest.raises(UserError, match=clue):
        configured(type="qwen2", config=fields)


def test_a_mixture_of_experts_trains_with_its_loss_turned_off_and_is_tried_as_it_is(job):
    settings = from_scratch(job, "llama", "mixtral", num_key_value_heads=2, num_local_experts=2)
    run = train("run", settings | {"model.config.router_aux_loss_coef": 0.0})
    assert "Transformers says" not in run.messages
    tried = ["recipe=causal_lm", "model.config.router_aux_loss_coef=0.1", "generation.max_new_tokens=1"]
    tf.AutoModelForCausalLM.from_pretrained(run.model).save_pretrained("other")
    tf.AutoTokenizer.from_pretrained(run.model).save_pretrained("other")
    cli("generate", "other", *tried, "--prompt", "A")


@pytest.mark.parametrize(
    ("name", "model_type", "fields", "framed"),
    [
        ("llama", "llama", {}, "<s>a"),
        ("llama", "gemma3_text", {"num_key_value_heads": 2, "head_dim": 12}, "<s>a"),
        ("llama", "qwen2", {"num_key_value_heads": 2}, "a"),
        ("bert", "modernbert", {}, "[CLS]a[SEP]"),
        ("labels", "electra", {}, "[CLS]a[SEP]"),
        ("spans", "mt5", {"intermediate_size": None}, "a</s>"),
    ],
)
def test_any_architecture_gets_a_tokenizer_that_gives_the_text_back(job, name, model_type, fields, framed):
    settings = from_scratch(job, name, model_type, **fields)
    run = train("run", {key: value for key, value in settings.items() if value is not None or "config" not in key})
    tokenizer = tf.AutoTokenizer.from_pretrained(run.model)
    assert tokenizer.decode(tokenizer(TEXT, add_special_tokens=False).input_ids) == TEXT
    assert tokenizer.decode(tokenizer("a").input_ids) == framed
    assert len(tokenizer) == tf.AutoConfig.from_pretrained(run.model).vocab_size
    assert "Transformers says" not in run.messages


def test_a_tokenizer_like_one_with_byte_fallback_loses_no_character(job):
    vocabulary = ["<unk>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    like = tf.LlamaTokenizer({token: number for number, token in enumerate(vocabulary)}, [], eos_token="<stop>")
    like.save_pretrained("like")
    run = train("run", from_scratch(job, "llama", "llama") | {"tokenizer.name": "like"})
    tokenizer = tf.AutoTokenizer.from_pretrained(run.model)
    assert tokenizer.decode(tokenizer(TEXT, add_special_tokens=False).input_ids) == TEXT
    assert tokenizer.eos_token == "<stop>"


def test_a_tokenizer_that_the_saved_model_would_garble_is_refused(job, tiny):
    settings = from_scratch(job, "llama", "qwen2", num_key_value_heads=2)
    assert "garbles" in refusal("train", **settings | {"tokenizer.name": tiny("bert"), "tokenizer.vocab_size": None})


def test_heads_that_the_default_does_not_share_follow_the_typed_ones():
    assert configured(type="qwen2", config=SMALL).num_key_value_heads == 4
