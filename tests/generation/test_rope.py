import copy
import shutil

import pytest
import torch
import transformers as tf
from support import assert_trains_as_plain_pytorch, cli, roughened, train, write_lines

from accel_train.config.settings import GenerationSettings
from accel_train.generation.decoding import Decoding, DecodingBatch, Job, decode
from accel_train.generation.prompt import Prompt

SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
PROMPTS = [Prompt(range(3, 3 + length)) for length in (14, 2, 7, 10)]


def llama(kind, switch=8, cls=tf.LlamaForCausalLM, vocab_size=30):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 8.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "original_max_position_embeddings": switch}
    positions = switch * (8 if kind == "longrope" else 1)
    config = tf.LlamaConfig(**SHAPE, vocab_size=vocab_size, rope_parameters=rope, max_position_embeddings=positions)
    config.initializer_range = 0.5  # so that positions matter
    torch.manual_seed(0)
    return roughened(cls(config)).eval()


def outputs(model, prompts, beams=1):
    settings = GenerationSettings(max_new_tokens=6, num_beams=beams)
    return decode(model, prompts, settings, end_ids=[1], seeds=range(len(prompts)))


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_an_output_depends_neither_on_its_batch_nor_on_what_was_read_before(kind, beams):
    model = llama(kind)
    alone = [outputs(copy.deepcopy(model), [prompt], beams)[0] for prompt in PROMPTS]
    assert outputs(model, PROMPTS, beams) == alone


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_batches_on_either_side_of_the_switch_take_turns_and_are_joined(kind):
    model, settings, batches = llama(kind), GenerationSettings(max_new_tokens=6), {}
    decodings = [Decoding(model, Job(prompt, settings, 0, [1]), None) for prompt in PROMPTS]
    for each in [*decodings, *[None] * 5]:
        for batch in batches.values():
            if batch.is_running:
                batch.step()
        if each:
            (newcomer := DecodingBatch(model, [each])).step()
            if batches.setdefault(each.batch_key, newcomer) is not newcomer:
                batches[each.batch_key].join(newcomer)
    assert len(batches) == 2
    assert [each.search.best.tokens for each in decodings] == [outputs(llama(kind), [one])[0] for one in PROMPTS]


def test_a_text_that_passes_the_switch_is_read_again():
    model, ids = llama("longrope"), list(PROMPTS[2].ids)
    for _ in range(6):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    assert outputs(model, PROMPTS[2:3]) == [ids[7:]]


def saved(tiny, cls):
    shutil.copytree(tiny("llama"), "base")
    model = llama("longrope", 24, cls, tf.AutoConfig.from_pretrained("base").vocab_size)
    model.save_pretrained("base")
    return model


def test_short_and_long_examples_train_as_each_would_alone(job, tiny):
    saved(tiny, tf.LlamaForCausalLM)
    rows = [{"prompt": "Count.", "response": "1 " * each} for each in range(1, 22)]
    settings = job("llama") | {"recipe": "sft", "model.name": "base", "data.train": write_lines("a.jsonl", rows)}
    settings |= {"data.max_length": 100, "optimizer.lr": 0.001}
    assert_trains_as_plain_pytorch(train("run", settings), settings)


def test_a_score_does_not_depend_on_its_batch(tiny):
    model = saved(tiny, tf.LlamaForSequenceClassification)
    model.config.problem_type = "regression"
    model.save_pretrained("base")
    command = ("generate", "base", "recipe=text_classification", "data.max_length=100", "--prompt", "a short text")
    alone, together = (cli(*command, *more).stdout.split()[:2] for more in ((), ("--prompt", "1 2 " * 20)))
    assert list(map(float, together)) == pytest.approx(list(map(float, alone)), abs=1e-4)
