"""Waits are counted in the model's steps, never in time."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import pytest
from servers import during, serving, until
from support import cli, json_lines, train

from accel_train.generation import caches
from accel_train.generation.decoding import DecodingBatch
from accel_train.serving.scheduler import MAX_BATCHES, SAVED_READS, STEPS_PER_READ, Scheduler
from accel_train.tasks.classification import Classification


def asking(tokens, prompt="the sky", **more):
    return {"prompt": prompt, "max_tokens": tokens, "min_tokens": tokens, "seed": 0, **more}


def answers(replies):
    return [(status, reply.get("choices"), reply.get("usage")) for status, reply in replies]


def assert_as_alone(server, bodies, replies):
    assert answers(replies) == answers(server.call("/v1/completions", body) for body in bodies)
    assert {status for status, _ in replies} == {200}


@pytest.mark.parametrize("name", ["llama", "t5", "bart", "summaries"])
def test_a_short_request_waits_one_step_for_128_long_choices(served, model, name):
    """The summariser searches with beams."""
    server, bodies = served(name), [asking(8, n=128), asking(1, "rain")]
    replies = during(server, model, bodies[0], bodies[1:])
    assert model.batches[:3] == [32, 32, 1]  # the large request's prompts, its step under way, and the newcomer
    assert model.ended[1] == 3
    assert len(model.batches) == 4 * 8 + 1
    assert_as_alone(server, bodies, replies)


@pytest.mark.parametrize("name", ["gpt2", "t5", "bart"])
def test_requests_that_decode_in_different_ways_join_one_running_batch(served, model, name):
    ways = [
        {"temperature": 0},
        {"temperature": 0.7, "top_p": 0.8},
        {"temperature": 1.5, "top_k": 3, "frequency_penalty": 1.0},
        {"temperature": 0, "repetition_penalty": 1.4, "presence_penalty": -0.5, "stop": "e"},
        {"min_p": 0.2, "logit_bias": {"70": 3}},
    ]
    bodies = [asking(3 + each % 7, "the sky " * (1 + each % 6), **ways[each % 5], seed=each) for each in range(31)]
    server, first = served(name), asking(20, temperature=0)
    replies = during(server, model, first, bodies)
    assert model.batches[:3] == [1, 1, 31]
    assert model.batches[3] > 25
    assert len(model.batches) == 20 + 1  # the newcomers' prompts cost one pass, and their tokens none
    assert_as_alone(server, [first, *bodies], replies)


def test_beam_searches_join_each_other_and_a_sample_does_not_wait_for_them(served, model):
    bodies = [asking(12), asking(5, "rain " * 9), asking(6, "a b c"), asking(2, temperature=1)]
    replies = during(served("summaries"), model, bodies[0], bodies[1:])
    assert model.batches[:7] == [1, 1, 2, 3, 1, 3, 1]
    assert list(model.ended) == [3, 1, 2, 0]
    assert_as_alone(served("summaries"), bodies, replies)


def test_neither_long_nor_short_requests_starve_the_others(trained, model):
    """Two places are shared by a request for many choices and by a crowd of short ones."""
    with serving(trained("llama").folder, "train.micro_batch_size=2") as server:
        bodies = [asking(6, n=4), *(asking(2, seed=each) for each in range(24))]
        replies = during(server, model, bodies[0], bodies[1:])
        assert max(model.batches) == 2
        assert list(model.ended)[:6] == [1, 2, 3, 4, 5, 6]
        assert list(model.ended).index(0) < 24
        assert_as_alone(server, bodies, replies)


def test_a_busy_server_reads_a_few_arrivals_at_once_and_a_steady_flow_in_groups(served, model, monkeypatch):
    """Each short request is sent as the last one ends, and the model takes no step until it has arrived."""
    server, rounds, step = served("llama"), Counter(), Scheduler.step
    limits = [2] * (SAVED_READS + 3) + [1] * 3

    def paced(self, *arguments):
        rounds[len(model.ended)] += 1
        step(self, *arguments)
        until(lambda: len(model.orders) > min(len(model.ended) + 1, len(limits)))

    monkeypatch.setattr(Scheduler, "step", paced)
    with ThreadPoolExecutor() as clients:
        large = clients.submit(server.call, "/v1/completions", asking(50, n=32))
        until(lambda: model.batches)
        for limit in limits:
            server.call("/v1/completions", asking(limit))
    assert large.result()[0] == 200
    taken = [rounds[number] for number in range(1, len(limits))]
    assert taken[: SAVED_READS - 1] + taken[-3:] == [1] * (SAVED_READS + 2)
    assert taken[SAVED_READS + 1] == STEPS_PER_READ


def test_a_model_whose_cache_cannot_be_joined_takes_turns_in_a_few_batches(trained, model, monkeypatch):
    monkeypatch.setattr(caches, "is_plain", lambda _: False)
    with serving(trained("llama").folder) as server:
        bodies = [asking(10, n=40), asking(2), asking(3, "rain")]
        replies = during(server, model, bodies[0], bodies[1:])
        assert model.batches[:6] == [32, 32, 2, 32, 2, 32]
        assert list(model.ended) == [1, 2, 0]
        assert_as_alone(server, bodies, replies)


def test_no_more_than_a_few_batches_hold_a_cache(trained, model):
    with serving(trained("llama").folder, "train.micro_batch_size=1") as server:
        during(server, model, asking(30), [asking(30)] * (MAX_BATCHES - 1) + [asking(1)])
    assert model.ended[MAX_BATCHES] > model.ended[0]


def test_a_bad_request_never_fails_its_batch_mates(served, model):
    server = served("spans")
    good, failing = asking(6, "a [MASK]"), asking(3, "the sky above us is [MASK]")
    expected = server.call("/v1/completions", good)[1]["choices"]
    model.poison = server.call("/v1/completions", failing)[1]["usage"]["prompt_tokens"]
    replies = during(server, model, good, [{"prompt": ["a [MASK]", "no gap"]}, failing, good])
    assert [status for status, _ in replies] == [200, 400, 500, 200]
    assert replies[0][1]["choices"] == replies[3][1]["choices"] == expected
    assert replies[1][1]["error"]["message"].startswith("prompt.1: the text has 0 gaps")
    assert model.batches[:4] == [1, 1, 2, 3]
    assert set(model.batches[4:]) == {1}


def test_a_client_that_leaves_as_it_joins_a_batch_fails_no_other(served, model, monkeypatch):
    server, join, staying = served("llama"), DecodingBatch.join, asking(6)

    def joined_and_left(self, other):
        join(self, other)
        model.orders[1].is_open = False  # as when its socket closes

    monkeypatch.setattr(DecodingBatch, "join", joined_and_left)
    model.free.clear()
    with ThreadPoolExecutor(1) as clients:
        reply = clients.submit(server.call, "/v1/completions", staying)
        until(lambda: model.batches)
        leaving = HTTPConnection("127.0.0.1", server.port)
        leaving.request("POST", "/v1/completions", json.dumps(asking(6, "a sea")))
        until(lambda: len(model.orders) == 2)
        model.free.set()
    leaving.close()
    assert not model.orders[1].is_open
    assert_as_alone(server, [staying], [reply.result()])


def test_a_large_request_for_labels_takes_turns_with_a_small_one(trained, model, monkeypatch):
    batches, predict = [], Classification.predict

    def noted(self, predictor, inputs):
        if predictor.runs_forward:
            batches.append([record.values["text"] for record in inputs])
            model.batches.append(len(inputs))
            model.free.wait()
        return predict(self, predictor, inputs)

    monkeypatch.setattr(Classification, "predict", noted)
    with serving(trained("labels").folder) as server:
        during(server, model, {"prompt": ["large"] * 128}, [{"prompt": "small"}])
    assert model.batches == [32, 32, 32, 32, 1]
    assert "small" in batches[1]


PLUGIN = '''
import numpy as np
from accel_train import plugin
from accel_train.tasks.causal_lm import CausalLanguageModelling


@plugin.TASKS.register("drafts")
class Drafts(CausalLanguageModelling):
    """Guesses, decodes twice, and guesses again."""

    def predict(self, predictor, inputs):
        def guesses(rows):
            tokens = plugin.Ragged.of(rows)
            return predictor.guess(plugin.Batch(tokens, tokens.starts + tokens.lengths - 1, np.zeros(len(rows), int)))

        rows = self.encoder.column(inputs, "text").tolist()
        rows = [[*row, guess] for row, guess in zip(rows, guesses(rows))]
        for _ in range(2):
            rows = [row + new for row, new in zip(rows, predictor.generate(list(map(plugin.Prompt, rows)), [], []))]
        return [str([*row, guess]) for row, guess in zip(rows, guesses(rows))]
'''


def test_a_plugin_that_goes_back_and_forth_to_the_model_is_served_between_steps(job, model, forget_plugins):
    Path("drafts.py").write_text(PLUGIN)
    plugins = "plugins=./drafts.py"
    run = train("run", job("llama") | {"plugins": "./drafts.py", "task.name": "drafts", "train.steps": 1})
    words = [plugins, "generation.do_sample=false", "generation.max_new_tokens=2"]
    expected = json_lines(cli("generate", run.folder, *words, "--json", "--prompt", "a b", "--prompt", "c").stdout)
    with serving(run.folder, *words) as server:
        _, (_, reply) = during(server, model, asking(20), [{"prompt": ["a b", "c"]}])
    assert [choice["text"] for choice in reply["choices"]] == [row["output"] for row in expected]
    assert list(model.ended) == [1, 0]
    assert reply["usage"]["completion_tokens"] == 2 * 4
