from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from accel_train.config.resolving import resolve
from accel_train.data.hashing import permute
from accel_train.data.sampler import MicroBatchLimit, Sampler, StageShape, split_step

BASE = resolve(["recipe=bert_mlm", "data.train=corpus"]).settings


def order(shapes, steps=None, epochs=None):
    train = BASE.train.model_copy(update={"steps": steps, "epochs": epochs})
    return Sampler(BASE.model_copy(update={"train": train}), [StageShape(*shape) for shape in shapes])


@given(st.integers(1, 3000), st.integers(0, 2**63 - 1))
def test_a_permutation_reaches_every_index_once(size, key):
    assert sorted(permute(np.arange(size), size, key)) == list(range(size))


def test_a_permutation_favours_no_place():
    counts = np.zeros((10, 10))
    for key in range(3000):
        counts[np.arange(10), permute(np.arange(10), 10, key)] += 1
    assert np.abs(counts - 300).max() < 70  # four standard deviations


@pytest.mark.quick
@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 12), st.integers(1, 3), st.sampled_from([0.1, 0.5, 0.9]))
def test_each_epoch_has_every_example_once_across_stages(size, first_batch, second_batch, epochs, share):
    planned = order([(share, size, first_batch), (None, size, second_batch)], epochs=epochs)
    steps = list(planned.steps())
    assert [step.number for step in steps] == list(range(1, planned.total_steps + 1))
    seen = np.concatenate([step.indices for step in steps]).reshape(epochs, size)
    assert (np.sort(seen) == np.arange(size)).all()
    assert sum(step.ends_epoch for step in steps) == epochs


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 12), st.integers(1, 50), st.data())
def test_seeking_gives_the_steps_of_an_unbroken_run(first_size, second_size, batch, total, data):
    planned = order([(0.6, first_size, batch), (None, second_size, batch)], steps=total)
    after = data.draw(st.integers(0, total))

    def plain(steps):
        return [(step.number, step.stage, step.key, step.indices.tolist()) for step in steps]

    assert planned.total_steps == total
    assert plain(planned.steps(after)) == plain(islice(planned.steps(), after, None))


@pytest.mark.quick
def test_a_seek_into_the_published_run_needs_no_table():
    planned = order([(0.9, 30_000_000, 256), (None, 8_000_000, 256)], steps=10**6)
    last_short, first_long = islice(planned.steps(899_999), 2)
    assert (last_short.stage, last_short.ends_stage, first_long.stage, first_long.number) == (0, True, 1, 900_001)
    assert last_short.epochs == pytest.approx(900_000 * 256 / 30e6, rel=1e-4)


@pytest.mark.quick
def test_each_epoch_has_its_own_order_and_a_short_last_batch():
    steps = list(order([(None, 10, 4)], epochs=2).steps())
    assert [len(step.indices) for step in steps] == [4, 4, 2, 4, 4, 2]
    assert steps[0].indices.tolist() != steps[3].indices.tolist()
    assert steps[0].key == steps[2].key != steps[3].key


@given(
    st.lists(st.integers(1, 100), min_size=1, max_size=40),
    st.integers(1, 5),
    st.builds(MicroBatchLimit, st.none() | st.integers(1, 6), st.none() | st.integers(1, 300), st.booleans()),
)
def test_a_deal_is_whole_even_and_within_capacity(lengths, ranks, capacity):
    lengths = np.array(lengths)
    hands = split_step(lengths, ranks, capacity)
    assert sorted(np.concatenate([np.concatenate(hand) for hand in hands])) == list(range(len(lengths)))
    assert len({len(hand) for hand in hands}) == 1
    assert np.ptp([lengths[np.concatenate(hand)].sum() for hand in hands]) <= lengths.max()
    for batch in (lengths[places] for hand in hands for places in hand if len(places) > 1):
        assert len(batch) <= (capacity.examples or np.inf)
        assert (len(batch) * batch.max() if capacity.padded else batch.sum()) <= (capacity.tokens or np.inf)
