"""A budget in tokens ends a run with the first step that reaches it."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import OBJECTIVES, train, with_objective, write_lines

from accel_train.config.resolving import resolve
from accel_train.data.budget import TokenCounter
from accel_train.data.examples import Blocks
from accel_train.data.mixture import ConcatExamples
from accel_train.data.sampler import Sampler, StageShape

BASE = resolve(["recipe=bert_mlm", "data.train=corpus", "train.tokens=2e9"]).settings


@dataclass
class Records:
    sizes: list
    read: int = 0

    def __len__(self):
        return len(self.sizes)

    def lengths(self, indices):
        self.read += len(indices)
        return np.array(self.sizes)[indices]


def blocks(tokens, size):
    return Blocks({"text": SimpleNamespace(stream=range(tokens))}, size, size)


def order(sources, stages, budget, shuffle=True):
    sizes, counters = list(map(len, sources)), list(map(TokenCounter, sources))
    shapes = [StageShape(share, sum(sizes), batch, sizes, weights, counters) for share, batch, weights in stages]
    return Sampler(BASE.replacing(train={"tokens": budget}, data={"shuffle": shuffle}), shapes)


SOURCE = st.builds(Records, st.lists(st.integers(1, 60), min_size=1, max_size=30)) | st.builds(
    blocks, st.integers(1, 400), st.integers(2, 30)
)


@pytest.mark.slow
@given(st.lists(SOURCE, min_size=1, max_size=3), st.integers(1, 9), st.integers(1, 4000), st.booleans())
def test_each_stage_ends_with_the_first_step_that_reaches_its_share(sources, batch, budget, shuffle):
    planned = order(sources, [(0.25, batch, []), (None, 4, [3, 1, 0][: len(sources)])], budget, shuffle)
    totals = np.cumsum([ConcatExamples(sources).lengths(step.indices).sum() for step in planned.steps()])
    assert planned.stage_ends == [np.searchsorted(totals, share * budget) + 1 for share in (0.25, 1)]
    assert planned.tokens == totals[-1]


@pytest.mark.quick
def test_a_huge_budget_is_planned_without_going_through_it():
    assert (BASE.train.tokens, BASE.train.steps) == (2_000_000_000, None)
    assert order([blocks(10**12, 1000)], [(None, 500, [])], 10**12).total_steps == 2_000_000
    assert order([blocks(10**12 - 1, 1000)], [(None, 500, [])], 10**12).total_steps == 2_000_001

    records = Records(list(range(1, 101)))
    assert order([records], [(None, 10, [])], 5050 * 10**8).total_steps == 10**9
    assert records.read < 50 * len(records)


def assert_spends(run, budget):
    *_, short, enough = run.values("train/tokens")
    assert short < budget <= enough
    assert f"{enough:,} tokens for a budget of {budget:,}" in run.messages


@pytest.mark.parametrize("name", ["bert", "gpt2", "summaries", "t5", "spans", "labels", "chat"])
def test_every_task_s_lengths_are_its_tokens(job, name):
    settings = job("llama" if name == "chat" else name, lines=10) | {"train.steps": None, "train.tokens": "7e2"}
    if name == "chat":
        chats = [{"prompt": "Count. " * each, "response": "1 " * each} for each in range(1, 11)]
        settings |= {"recipe": "sft", "data.train": write_lines("chats.jsonl", chats)}
    run = train("run", settings)
    assert_spends(run, 700)
    assert "collated" not in run.messages


def test_a_task_that_makes_more_tokens_than_its_lengths_say_is_counted_by_its_batches(job, forget_plugins):
    plain = 'self.encoder.frame().around(examples.rows(indices, "text"))'
    write_lines("objectives.py", [line.replace(plain, f"Ragged.joined({plain}, [5] * 20)") for line in OBJECTIVES])
    run = train("run", with_objective(job, "likelihood", lines=10) | {"train.steps": None, "train.tokens": 1000})
    assert_spends(run, 1000)
    assert "every batch is collated" in run.messages
