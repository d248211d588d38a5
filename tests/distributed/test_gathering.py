"""Predicting on shards, with threads for ranks. The real backends take this way in `test_backends.py`."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from support import words

from accel_train.config.resolving import resolve
from accel_train.config.settings import GenerationSettings
from accel_train.distributed.gathering import BlockByBlock
from accel_train.generation.decoding import decode
from accel_train.generation.prompt import Prompt
from accel_train.models.networks.flat import Flat
from accel_train.models.networks.openai_gpt import OpenAIGPT
from accel_train.models.networks.t5 import T5
from accel_train.models.weights import assign, open_weights
from accel_train.plan.model import new_spec

CPU = torch.device("cpu")
TOKENS = [[5], [1, 3, 2], []]  # for each rank, how many each of its prompts gets


class Threads:
    """It stands for the world. A rank that leaves out a message or a gather breaks the barrier."""

    def __init__(self, size):
        self._posted = []
        self._barrier = threading.Barrier(size, self._take, timeout=60)

    def _take(self):
        self._all, self._posted = self._posted, []

    def gather(self, value):
        self._posted.append(value)
        self._barrier.wait()
        return self._all

    def sum(self, values):
        return np.sum(self.gather(values), 0).tolist()


def generate(network, counts):
    with torch.no_grad(), network.stock() as model:
        asked = [([Prompt([20, 30 + each])], GenerationSettings(max_new_tokens=each, num_beams=2)) for each in counts]
        return [decode(model, prompts, options, end_ids=[], seeds=[0]) for prompts, options in asked]


@pytest.mark.parametrize(("name", "network_type"), [("llama", Flat), ("flan", T5), ("summaries", OpenAIGPT)])
def test_ranks_with_unequal_work_gather_the_same_blocks_one_at_a_time(job, name, network_type):
    settings = resolve(words(job(name))).settings
    spec, weights = open_weights(new_spec(settings, None), settings)
    whole, world = network_type(assign(spec.build(), weights, CPU)).eval(), Threads(len(TOKENS))

    def predict(copy, counts):
        @contextmanager
        def gather(block):
            assert set(world.gather(block)) == {block}
            assert not any(each.numel() for lent in copy.blocks for each in list(lent.parameters())[-2:])
            yield

        with BlockByBlock(whole, copy, world, gather).running(torch.clone, CPU) as network:
            return generate(network, counts)

    copies = [whole.like(spec.build()).eval() for _ in TOKENS]
    with ThreadPoolExecutor(len(TOKENS)) as ranks:
        outputs = list(ranks.map(predict, copies, TOKENS))
    assert outputs == [generate(whole, counts) for counts in TOKENS]
    assert [[len(tokens) for [tokens] in own] for own in outputs] == TOKENS
    assert not any(each.numel() for copy in copies for each in copy.parameters())
