import json
import shutil
from itertools import accumulate
from pathlib import Path

import openai
import pytest
import torch
from servers import serving
from support import cli, json_lines, load, write_lines
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from accel_train.data.tokens.encoding import Encoder
from accel_train.runs.integrity import DIGESTS_FILE
from accel_train.serving.token_texts import TokenTexts

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # how openai marks completions
FIELDS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


@torch.no_grad()
def stock_logprobs(folder, ids):
    """[len(ids), vocabulary]: those of the token after each."""
    return load(folder)(torch.tensor([ids])).logits[0].log_softmax(-1)


@pytest.mark.quick
def test_token_ids_are_scored_and_continued_as_by_the_stock_model(served, trained):
    folder, prompts = trained("llama").model, [[70, 301, 45, 9, 411], [88], [5, 6, 7]]
    reply = served("llama").complete(prompts, max_tokens=3, temperature=0, echo=True, logprobs=2)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        ids = load(folder).generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)[0].tolist()
        expected, got = stock_logprobs(folder, ids[:-1]), choice.logprobs
        assert choice.text == tokenizer.decode(ids)
        assert (got.token_logprobs[0], got.top_logprobs[0]) == (None, None)
        assert got.token_logprobs[1:] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
        for top, token, own, row in zip(
            got.top_logprobs[1:], got.tokens[1:], got.token_logprobs[1:], expected, strict=True
        ):
            assert list(top.values())[:2] == pytest.approx(row.topk(2).values.tolist(), abs=1e-4)
            assert top[token] == own
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (9, 9)
    assert served("llama").texts(prompts[0], max_tokens=3, temperature=0, echo=True) == [reply.choices[0].text]


def test_a_text_is_scored_with_no_new_token_and_its_tokens_are_placed_in_it(served, trained):
    text, folder = "The café is 東 of\n\nhere", trained("llama").model
    reply = served("llama").complete(text, max_tokens=0, echo=True, logprobs=0)
    [choice], tokenizer = reply.choices, AutoTokenizer.from_pretrained(folder)
    encoded, got = tokenizer(text, return_offsets_mapping=True), choice.logprobs
    ids = encoded.input_ids
    expected = stock_logprobs(folder, [tokenizer.eos_token_id, *ids[:-1]])[range(len(ids)), ids]
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (text, "length", 0)
    assert got.token_logprobs == [None, *(pytest.approx(each, abs=1e-4) for each in expected.tolist()[1:])]
    assert got.text_offset == [start for start, _ in encoded.offset_mapping]
    assert "bytes:\\xe6" in got.tokens


@pytest.mark.parametrize("name", ["llama", "chat", "summaries"])
@pytest.mark.parametrize("new", [0, 3])
def test_echoed_tokens_join_to_the_text_and_begin_at_their_offsets(served, trained, name, new):
    tokenizer = AutoTokenizer.from_pretrained(trained(name).model)
    prompts = ["The sky, then", "<|endoftext|>the", "<|endoftext|><|endoftext|>the<|endoftext|>", "the sky ", "a\n\n"]
    prompts = prompts[:1] if name == "summaries" else prompts  # its tokenizer has no token for a space
    [word] = tokenizer.encode(" a", add_special_tokens=False)
    options = {"max_tokens": new, "temperature": 0, "logit_bias": {word: 100}, "echo": True, "logprobs": 0}
    for prompt in prompts:
        [choice] = served(name).complete(prompt, **options).choices
        got = choice.logprobs
        assert choice.text.startswith(prompt)
        assert "".join(got.tokens) == choice.text
        assert got.text_offset == list(accumulate(map(len, got.tokens[:-1]), initial=0))
        assert all(top[token] == own for token, own, top, _ in list(zip(*map(vars(got).get, FIELDS), strict=True))[1:])
        chunks = served(name).complete(prompt, **options, stream=True)
        assert [token for chunk in chunks for token in chunk.choices[0].logprobs.tokens] == got.tokens


def test_a_prompts_last_space_is_scored_alone_or_with_the_next_word(served, trained):
    server, folder = served("llama"), trained("llama").model
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids, [space], [word] = map(tokenizer.encode, ("the sky", " ", " a"))
    expected = stock_logprobs(folder, [tokenizer.eos_token_id, *ids])[-1]
    for token, new, echo in ((space, 0, True), (word, 1, True), (word, 1, False)):
        options = {"max_tokens": new, "logit_bias": {word: 100}, "echo": echo, "logprobs": 0}
        got = server.complete("the sky ", **options).choices[0].logprobs
        assert (got.tokens[-1], got.text_offset[-1]) == (tokenizer.decode(token), 7)
        assert got.token_logprobs[-1] == pytest.approx(expected[token].item(), abs=1e-4)


@pytest.mark.parametrize(("name", "echo"), [("gpt2", True), ("gpt2", False), ("t5", False), ("summaries", True)])
@pytest.mark.parametrize("stops", [False, True])
def test_streamed_logprobs_add_up_to_the_whole(served, name, echo, stops):
    server, prompt = served(name), "the sky is"
    options = {"max_tokens": 12, "temperature": int(name != "summaries"), "seed": 5, "logprobs": 1}
    [text] = server.texts(prompt, **options)
    options |= {"echo": echo, "stop": [text[-6:-2]] if stops else []}
    [whole] = server.complete(prompt, **options).choices
    chunks = [chunk.choices[0] for chunk in server.complete(prompt, **options, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    for field in FIELDS:
        assert [each for chunk in chunks for each in getattr(chunk.logprobs, field)] == getattr(whole.logprobs, field)
    both, offsets = prompt * (not echo) + whole.text, whole.logprobs.text_offset
    assert offsets == sorted(offsets)
    assert offsets[0] == (0 if echo else len(prompt))
    assert (offsets[-1] < len(both)) if stops else len(offsets) >= 12
    words = [(token.strip(), at) for token, at in zip(whole.logprobs.tokens, offsets, strict=True)][:-1]
    assert all(both[at:].lstrip().startswith(token) for token, at in words if token.isalpha())


def test_an_encoder_decoder_reads_ids_and_scores_only_its_output(served, trained):
    model, ids = load(trained("t5").model), [40, 51, 62, 1]
    [choice] = served("t5").complete(ids, max_tokens=4, temperature=0, logprobs=0).choices
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    stock = model.generate(torch.tensor([ids]), **options)
    assert choice.logprobs.token_logprobs == pytest.approx(
        [step.log_softmax(-1).max().item() for step in stock.logits], abs=1e-4
    )
    with pytest.raises(openai.BadRequestError, match="gives its prompt no probability"):
        served("t5").complete(ids, echo=True, logprobs=0)


def test_a_chats_logprobs_spell_its_message_whole_or_streamed(served, trained):
    server, folder, messages = served("chat"), trained("chat").model, [{"role": "user", "content": "Count."}]
    options = {"model": server.name, "messages": messages, "max_tokens": 9, "logprobs": True, "top_logprobs": 3}
    [choice] = server.client.chat.completions.create(**options).choices
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, add_generation_prompt=True)[
        "input_ids"
    ]
    first, tokens = stock_logprobs(folder, prompt)[-1], choice.logprobs.content
    assert [each.logprob for each in tokens[0].top_logprobs] == pytest.approx(first.topk(3).values.tolist(), abs=1e-4)
    assert all(each.logprob == each.top_logprobs[0].logprob for each in tokens)
    assert b"".join(bytes(each.bytes) for each in tokens).decode(errors="replace").strip() == choice.message.content
    chunks = server.client.chat.completions.create(**options, stream=True)
    assert [each for chunk in chunks for each in chunk.choices[0].logprobs.content] == tokens
    with pytest.raises(openai.BadRequestError, match="needs logprobs"):
        server.client.chat.completions.create(**options | {"logprobs": False})


def test_the_end_token_is_scored_in_a_completion(served, trained):
    """The harness drops the last token of each answer, and would otherwise lose the last of its prompt."""
    end = load(trained("llama").model).config.eos_token_id
    [choice] = served("llama").complete([70, 71], logit_bias={end: 100}, echo=True, logprobs=0).choices
    assert (choice.logprobs.tokens[2:], choice.finish_reason) == (["<|endoftext|>"], "stop")
    assert choice.logprobs.token_logprobs[2] < -1  # the model's own, without the bias


def test_each_way_to_steer_decoding_reaches_it(served, trained):
    server, greedy = served("llama"), {"max_tokens": 12, "temperature": 0}

    def text(**options):
        return server.texts("the sky", **greedy | {"extra_body": options, "seed": 7})[0]

    def generated(*words):
        command = ("generate", trained("llama").folder, "--json", "--prompt", "the sky", "generation.max_new_tokens=12")
        return json_lines(cli(*command, "seed=7", *words).stdout)[0]["output"]

    assert text(temperature=1, top_k=3) == generated("generation.top_k=3") != text(temperature=1)
    assert text(temperature=1, top_k=-1) == generated("generation.top_k=0") != text(temperature=1)
    assert text(temperature=2, top_k=1) == text(temperature=2, min_p=1) == text()
    repeating = generated("generation.do_sample=false", "generation.repetition_penalty=0.5")
    assert text(repetition_penalty=0.5) == repeating != text()
    assert text() not in (text(presence_penalty=-2), text(frequency_penalty=-2))


@pytest.mark.parametrize("has_start", [False, True])
def test_a_prompt_to_a_chat_model_is_not_templated_and_has_one_start_token(trained, has_start):
    folder = shutil.copytree(trained("chat").model, "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if has_start:  # as in Llama, both the tokenizer and the template write it
        start = tokenizer.eos_token
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            f"{start} $A", special_tokens=[(start, tokenizer.eos_token_id)]
        )
        template = "{{ eos_token }}" + tokenizer.chat_template
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=tokenizer.backend_tokenizer, eos_token=start, bos_token=start
        )
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)
        Path(folder, DIGESTS_FILE).unlink()
    messages = [{"role": role, "content": "1 2"} for role in ("user", "assistant", "user")]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert tokenizer.eos_token in prompt[1:]
    with serving(folder) as server:
        chat = server.client.chat.completions.create(model=server.name, messages=messages, max_tokens=6)
        raw, plain = server.complete(prompt, max_tokens=6), server.complete("the sky", max_tokens=1)
    assert (raw.choices[0].text.strip(), raw.usage) == (chat.choices[0].message.content, chat.usage)
    assert plain.usage.prompt_tokens == len(tokenizer("the sky").input_ids)


def test_sentencepiece_tokens_keep_their_spaces_and_bytes():
    vocabulary = {piece: number for number, piece in enumerate(["▁", "a", "b", "▁a", "▁b", "<0xC3>", "<0xA9>"])}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    texts = TokenTexts(Encoder(PreTrainedTokenizerFast(tokenizer_object=backend), parse_special_tokens=True))
    ids = backend.encode("aéb b").ids
    assert list(map(texts.name, ids)) == [" a", "bytes:\\xc3", "bytes:\\xa9", "b", " b"]
    places = list(texts.placed(ids, "aéb b"))
    assert [each.offset for each in places] == [0, 1, 1, 2, 3]
    assert [each.name for each in places] == ["a", "bytes:\\xc3", "bytes:\\xa9", "b", " b"]


@pytest.mark.slow
def test_the_harness_gets_the_stock_models_numbers_through_the_server(served, trained, sample):
    import lm_eval
    from lm_eval.tasks import TaskManager

    lines = [line.split() for line in sample("prose.txt", 40) if len(line.split()) > 12][:6]
    rows = [{"text": " ".join(each[:8]), "endings": [" ".join(each[8:12]), "so", "not at all"]} for each in lines]
    data = {"data_files": {"test": str(Path(write_lines("rows.jsonl", rows)).resolve())}, "cache_dir": "datasets"}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "text"}
    Path("tasks").mkdir()
    for name, own in {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "endings", "doc_to_target": 0},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": "text",
            "generation_kwargs": {"until": ["e ", "\n"], "max_gen_toks": 8, "do_sample": False},
        },
    }.items():
        Path("tasks", f"{name}.yaml").write_text(json.dumps({"task": name, **common, **own}))

    def answers(kind, **arguments):
        manager = TaskManager(include_path="tasks", include_defaults=False)
        options = {"task_manager": manager, "batch_size": 4, "bootstrap_iters": 0}
        samples = lm_eval.simple_evaluate(kind, arguments, ["choose", "write"], **options)["samples"]
        return [[each for row in samples[name] for each in row["filtered_resps"]] for name in ("choose", "write")]

    server, folder = served("llama"), str(trained("llama").model)
    url = f"http://127.0.0.1:{server.port}/v1/completions"
    scores, texts = answers("local-completions", model=server.name, base_url=url, tokenizer=folder)
    stock_scores, stock_texts = answers("hf", pretrained=folder, device="cpu")
    assert len(scores) == 18
    assert scores == [(pytest.approx(score, abs=1e-3), is_greedy) for score, is_greedy in stock_scores]
    assert texts == stock_texts
    assert any(texts)
