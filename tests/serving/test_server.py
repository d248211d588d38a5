import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import openai
import pytest
from servers import Served, serving, until
from support import PATIENCE, cli, json_lines, load, refusal
from transformers import AutoTokenizer

from accel_train.errors import UserError
from accel_train.runs.integrity import DIGESTS_FILE
from accel_train.serving import batcher
from accel_train.serving.routes import MAX_BODY_BYTES
from accel_train.serving.server import checked_address

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # how openai marks completions


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prompts"),
    [
        ("bert", ["the [MASK] is", "[MASK] and [MASK]"]),
        ("labels", ["good", "not so good, all in all"]),
        ("gpt2", ["", "Study finds"]),
        ("summaries", ["the cat sat", "rain " * 50]),
        ("t5", ["the sky", "rain " * 50]),
        ("spans", ["the [MASK] is blue", "a [MASK] b [MASK] c"]),
    ],
)
def test_every_task_answers_as_generate_does_whole_or_streamed(served, trained, name, prompts):
    flags = [word for prompt in prompts for word in ("--prompt", prompt)]
    limit = [] if name in ("bert", "labels") else ["generation.max_new_tokens=8"]
    expected = [
        row["output"] for row in json_lines(cli("generate", trained(name).folder, "--json", *flags, *limit).stdout)
    ]
    server, options = served(name), {"max_tokens": 8, "seed": 23 if name == "t5" else 42}
    assert server.name == f"my-{name}"
    whole = server.complete(prompts, **options)
    assert [choice.text for choice in whole.choices] == expected

    *chunks, last = server.complete(prompts, **options, stream=True, stream_options={"include_usage": True})
    for index, choice in enumerate(whole.choices):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(each.text for each in own) == choice.text
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    assert last.usage == whole.usage


def test_a_chat_goes_through_the_template_as_in_transformers(served, trained):
    server, folder = served("chat"), trained("chat").model
    tokenizer, chats = AutoTokenizer.from_pretrained(folder), server.client.chat.completions
    turns = [("system", "Be brief."), ("user", "Count."), ("assistant", "1 2"), ("user", "Again.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    read = inputs["input_ids"].shape[1]
    expected = tokenizer.decode(load(folder).generate(**inputs, max_new_tokens=6)[0, read:]).strip()

    messages[0]["role"], messages[1]["content"] = "developer", [{"type": "text", "text": "Count."}]
    messages[2] |= {"refusal": None, "annotations": [], "tool_calls": None}  # as a client hands a reply back
    options = {"model": server.name, "messages": messages, "max_completion_tokens": 6}
    reply = chats.create(**options)
    assert (reply.choices[0].message.role, reply.choices[0].message.content) == ("assistant", expected)
    assert (reply.object, reply.usage.prompt_tokens, reply.usage.completion_tokens) == ("chat.completion", read, 6)
    with chats.stream(**options, n=2) as stream:
        gathered = [event.snapshot for event in stream if event.type == "chunk"][-1]
    assert [(each.message.role, each.message.content) for each in gathered.choices] == [("assistant", expected)] * 2

    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    for unsupported in ({"messages": [picture]}, {"tools": [{"type": "function"}]}, {"messages": messages * 9}):
        with pytest.raises(openai.BadRequestError):
            chats.create(**options | unsupported)


def test_usage_and_finish_reason_are_true(served, trained, model):
    tokenizer = AutoTokenizer.from_pretrained(trained("gpt2").model)
    reply = served("gpt2").complete("the sky is", max_tokens=7, temperature=0, n=2)
    read = 1 + len(tokenizer.encode("the sky is", add_special_tokens=False))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (read, 14, read + 14)
    assert ([choice.finish_reason for choice in reply.choices], len(model.batches)) == (["length"] * 2, 7)

    usage = served("bert").complete("[MASK] [MASK]").usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (4, 2)


def test_the_end_token_is_counted_and_is_a_stop_even_at_the_limit(trained):
    folder = shutil.copytree(trained("gpt2").model, "eager")
    eager = load(folder)
    eager.transformer.ln_f.weight.data.zero_()
    eager.transformer.ln_f.bias.data = eager.lm_head.weight.data[eager.config.eos_token_id].clone()
    eager.save_pretrained(folder)
    Path(folder, DIGESTS_FILE).unlink()
    with serving(folder, "generation.min_new_tokens=3") as server:
        replies = [server.complete("a", max_tokens=most, temperature=0) for most in (2, 3, 4, 9)]
    endings = [(reply.usage.completion_tokens, reply.choices[0].finish_reason) for reply in replies]
    assert endings == [(2, "length"), (3, "length"), (4, "stop"), (4, "stop")]


def test_sampling_follows_the_seed_and_temperature_0_is_greedy(served, trained):
    server, short = served("gpt2"), {"max_tokens": 8}
    drawn = server.texts("the", **short, n=3, temperature=1.5, seed=-1)
    assert len(set(drawn)) == 3
    assert server.texts(["the"] * 3, **short, temperature=1.5, seed=-1) == drawn
    assert server.texts("the", **short, n=3, temperature=1.5) != server.texts("the", **short, n=3, temperature=1.5)
    settings = ("generation.do_sample=false", "generation.max_new_tokens=8")
    (greedy,) = json_lines(cli("generate", trained("gpt2").folder, "--json", "--prompt", "the", *settings).stdout)
    for options in ({"temperature": 0}, {"temperature": 1e-40}, {"top_p": 0}, {"temperature": 2, "top_p": 1e-6}):
        assert server.texts("the", **short, **options) == [greedy["output"]]


@pytest.mark.quick
def test_a_stop_ends_the_decoding_and_no_part_of_it_is_sent(served, model):
    server, options = served("gpt2"), {"max_tokens": 40, "temperature": 1, "seed": 3}
    (text,) = server.texts("the", **options)
    stop = re.search(r"[ -~]{8}", text[5:])[0]  # several tokens
    model.batches.clear()
    reply = server.complete("the", **options, stop=["never said", stop])
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text[: text.index(stop)], "stop")
    assert reply.usage.completion_tokens == len(model.batches) < 40
    chunks = server.complete("the", **options, stop=stop, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text


def test_text_is_streamed_as_it_is_made_and_a_client_that_leaves_costs_nothing_more(served, model):
    server = served("t5")
    model.free.clear()
    with server.complete("the sky", max_tokens=4000, temperature=1, seed=0, stream=True) as stream:
        assert next(stream).choices[0].text
        assert len(model.batches) == 1
    until(lambda: not model.orders[0].is_open)
    model.free.set()
    server.complete("the sky", max_tokens=1)
    assert len(model.batches) <= 3


@pytest.mark.quick
@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', 400, "not valid JSON"),
        (b'{"prompt": "\xed\xa0\x80"}', 400, "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "not valid JSON"),
        ({"prompt": None}, 400, "prompt: Field required"),
        ({"prompt": []}, 400, "prompt"),
        ({"prompt": [1, "a"]}, 400, "a text or a list of token ids"),
        ({"prompt": [[1], []]}, 400, "a text or a list of token ids"),
        ({"prompt": [True]}, 400, "a text or a list of token ids"),
        ({"prompt": [[1], [2, 10**30]]}, 400, "prompt.1: token id 1000"),
        ({"prompt": [-1]}, 400, "outside the vocabulary"),
        ({"prompt": [1] * 1025}, 400, "1024 positions"),
        ({"prompt": ["a"] * 129}, 400, "at most 128"),
        ({"prompt": ["a"] * 65, "n": 2}, 400, "130 choices"),
        ({"prompt": "a " * 5000}, 400, "this server's 4096"),
        ({"prompt": "a " * 2000}, 400, "1024 positions"),
        ({"prompt": "a " * 2000, "stream": True}, 400, "1024 positions"),
        ({"max_tokens": 10**30}, 400, "max_tokens is more than"),
        ({"max_completion_tokens": 4097}, 400, "max_completion_tokens is more than"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"max_tokens": True}, 400, "max_tokens"),
        ({"temperature": -1}, 400, "temperature"),
        ({"stop": ""}, 400, "stop"),
        ({"logprobs": 21}, 400, "logprobs"),
        ({"frequency_penalty": 2.5}, 400, "frequency_penalty"),
        ({"repetition_penalty": 0}, 400, "repetition_penalty"),
        ({"logit_bias": {"50256": -100}}, 400, "logit_bias: token id 50256"),
        ({"min_tokens": 3, "max_tokens": 2}, 400, "min_tokens is more than"),
        ({"suffix": "end"}, 400, "suffix='end' is not supported"),
        ({"max_token": 5}, 400, "max_token=5 is not supported"),
        ({"model": "another"}, 404, "only the model my-gpt2"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_honoured_is_refused_in_openais_shape(served, body, status, said):
    got, reply = served("gpt2").call("/v1/completions", {"prompt": "a"} | body if isinstance(body, dict) else body)
    assert (got, set(reply["error"])) == (status, {"message", "type", "param", "code"})
    assert said in reply["error"]["message"]


def test_fields_that_ask_for_nothing_are_let_through(served):
    idle = {"frequency_penalty": 0.0, "logit_bias": {}, "logprobs": None, "echo": False, "best_of": 1, "user": "ann"}
    assert served("gpt2").complete("a", max_tokens=1, stop=None, **idle).usage.completion_tokens == 1


def test_what_the_model_cannot_do_is_refused(served):
    server = served("labels")
    with pytest.raises(openai.BadRequestError, match="cannot sample"):
        server.complete("a", temperature=0.7)
    for asked in ({"logprobs": 0}, {"presence_penalty": 1}):
        with pytest.raises(openai.BadRequestError, match="does not write token by token"):
            server.complete("a", **asked)
    with pytest.raises(openai.BadRequestError, match="takes no token ids"):
        server.complete([5, 6])
    with pytest.raises(openai.BadRequestError, match="holds no chats"):
        server.client.chat.completions.create(model=server.name, messages=[{"role": "user", "content": "a"}])
    with pytest.raises(openai.BadRequestError, match="gives no embeddings"):
        server.client.embeddings.create(model=server.name, input="a")
    with pytest.raises(openai.NotFoundError, match="The routes are"):
        server.client.moderations.create(model=server.name, input="a")
    assert server.client.models.retrieve(server.name).id == server.name


def test_a_large_body_is_refused_however_it_is_sent(served, monkeypatch):
    server, fitting = served("labels"), b'{"prompt": "a"}'.ljust(MAX_BODY_BYTES)
    assert server.call("/v1/completions", iter([fitting]))[0] == 200
    for body in (fitting + b" ", iter([fitting, b" "]), fitting * 16, iter([fitting] * 16)):
        status, reply = server.call("/v1/completions", body)
        assert (status, reply["error"]["type"]) == (413, "invalid_request_error")
    monkeypatch.setattr("accel_train.serving.routes._DRAINING_SECONDS", 0.01)
    connection = HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
    connection.request("POST", "/v1/completions", headers={"Content-Length": str(10**12)})
    assert connection.getresponse().status == 413
    connection.close()


def test_a_full_queue_is_refused(served, monkeypatch):
    monkeypatch.setattr(batcher, "MAX_WAITING", 0)
    with pytest.raises(openai.RateLimitError):
        served("labels").complete("a")


def test_a_long_input_is_cut_openly_or_refused_as_the_settings_say(served, trained):
    reply = served("labels").complete("a " * 100)
    assert (reply.usage.prompt_tokens, reply.choices[0].truncated_prompt_tokens) == (32, 70)
    with pytest.raises(openai.BadRequestError, match="5002 tokens are more than this server's 4096"):
        served("labels").complete("a " * 5000)
    with serving(trained("labels").folder, "data.on_too_long=stop") as strict:
        status, reply = strict.call("/v1/completions", {"prompt": "a " * 100})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


def test_a_port_in_use_and_an_empty_key_are_clear_messages(served, trained):
    folder, port = trained("labels").folder, served("labels").port
    assert f"--port {port} is in use" in refusal("serve", folder, "--port", port)
    assert "--api-key is empty" in refusal("serve", folder, "--api-key", "")


@pytest.mark.parametrize("host", ["0.0.0.0", "", "0", "::", "192.0.2.7"])
def test_beyond_loopback_it_takes_a_key_or_the_flag(host):
    """Only the decision: nothing is listened on."""
    with pytest.raises(UserError, match=r"--api-key.*--allow-anonymous"):
        checked_address(host, None, allow_anonymous=False)
    address = host if len(host) > 1 else "0.0.0.0"
    assert checked_address(host, "sesame", allow_anonymous=False) == address
    assert checked_address(host, None, allow_anonymous=True) == address


def test_the_command_decides_before_it_listens(trained, monkeypatch):
    hosts, folder = [], trained("labels").folder
    monkeypatch.setattr("accel_train.serving.server.serve", lambda _, host, *__: hosts.append(host))
    monkeypatch.setenv("ACCEL_TRAIN_API_KEY", "")
    assert "--allow-anonymous" in refusal("serve", folder, "--host", "0.0.0.0")
    assert "no effect with a key" in refusal("serve", folder, "--allow-anonymous", "--api-key", "sesame")
    for flags in (["localhost"], ["::1"], ["0.0.0.0", "--allow-anonymous"]):
        cli("serve", folder, "--host", *flags)
    assert hosts == ["127.0.0.1", "::1", "0.0.0.0"]


def test_it_stops_though_the_model_is_busy_and_a_client_has_stalled(trained, model, monkeypatch, caplog):
    for name in ("server.GRACE_SECONDS", "batcher._STOPPING_SECONDS"):
        monkeypatch.setattr(f"accel_train.serving.{name}", 0.1)
    body = {"prompt": "the", "max_tokens": 20, "temperature": 0}
    model.free.clear()
    with ThreadPoolExecutor() as clients, socket.socket() as stalled:
        with serving(trained("llama").folder) as server:
            stalled.connect(("127.0.0.1", server.port))
            stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
            stream = iter(server.complete(**body, stream=True))
            next(stream)
            waiting = clients.submit(server.call, "/v1/completions", body)
            until(lambda: len(model.orders) == 2)
        assert waiting.result()[0] == 503
        with pytest.raises(openai.APIError, match="The server is stopping"):
            list(stream)
    model.free.set()
    assert not caplog.records


def test_a_request_that_is_under_way_at_a_stop_is_answered(trained, model):
    model.free.clear()
    with ThreadPoolExecutor() as clients:
        with serving(trained("llama").folder) as server:
            answer = clients.submit(server.call, "/v1/completions", {"prompt": "the", "max_tokens": 3})
            until(lambda: model.batches)
            threading.Timer(0.5, model.free.set).start()
        assert answer.result()[0] == 200


@pytest.mark.slow
def test_the_command_serves_an_export_on_loopback_to_those_with_the_key(trained):
    cli("export", trained("labels").folder, "out")
    command = [sys.executable, "-m", "accel_train", "serve", "out", "--port", "0"]
    environment = os.environ | {"ACCEL_TRAIN_API_KEY": "sesame"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            announced = next(line for line in process.stderr if line.startswith("Serving"))
            port = re.fullmatch(r"Serving my-labels at http://127\.0\.0\.1:(\d+)/v1\n", announced)[1]
            server = Served(port, "sesame")
            assert server.texts("good")[0] in ("0", "1")
            with pytest.raises(openai.AuthenticationError):
                Served(port, "sesam")
            assert [server.call(*each)[0] for each in [["/health"], ["/v1/completions", {"prompt": "a"}]]] == [200, 401]
            process.send_signal(signal.SIGINT)
            assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")
        finally:
            process.kill()


def test_embeddings_are_what_generate_gives_in_either_encoding_and_at_any_width(trained):
    run, texts = trained("embeddings"), ["a short text", "another and much longer text"]
    prompts = [word for text in texts for word in ("--prompt", text)]
    expected = np.array([row["output"] for row in json_lines(cli("generate", run.folder, *prompts, "--json").stdout)])
    with serving(run.folder) as served:
        for options in ({}, {"encoding_format": "float"}):  # the client asks for base64 by itself
            reply = served.client.embeddings.create(model=served.name, input=texts, **options)
            np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-6)
        assert reply.usage.prompt_tokens == sum(map(len, AutoTokenizer.from_pretrained(run.model)(texts).input_ids))
        [narrow] = served.client.embeddings.create(model=served.name, input=texts[0], dimensions=8).data
        np.testing.assert_allclose(narrow.embedding, expected[0, :8] / np.linalg.norm(expected[0, :8]), atol=1e-6)
        for bad in ({"dimensions": 33}, {"stream": True}, {"input": [[1, 2]]}, {"input": ""}):
            assert served.call("/v1/embeddings", {"input": "a"} | bad)[0] == 400
