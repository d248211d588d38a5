"""What a run reads from its cache, and when."""

import numpy as np
import pytest
from support import cli, train

from accel_train.config.resolving import resolve
from accel_train.data.corpus import find_corpus
from accel_train.data.reading import digests, stores
from accel_train.data.sampler import MicroBatchLimit
from accel_train.data.tokens import cache, stream
from accel_train.plan.plan import make_plan


def plan_of(settings):
    resolved = resolve([f"{key}={value}" for key, value in settings.items()]).settings
    return make_plan(resolved, find_corpus(resolved))


def test_clearing_takes_nothing_from_a_run_that_has_started(job):
    validation = plan_of(job("t5") | {"data.cache_dir": "cache", "data.validation_fraction": 0.3}).stages[0].validation
    cli("cache", "clear", "data.cache_dir=cache")
    source = validation.cache.records()[0].values["source"]
    assert validation.cache["source"].rows(np.arange(1), 999).tolist() == [validation.task.encoder.ids(source)]


@pytest.mark.parametrize("name", ["bert", "t5", "labels"])
def test_a_warm_start_opens_no_source(job, name, monkeypatch):
    monkeypatch.setattr(digests, "SETTLING_SECONDS", -1)
    settings = job(name) | {"data.cache_dir": "cache", "data.validation_fraction": 0.3}
    cold = cli("preview", **settings).stdout
    monkeypatch.setattr(stores.File, "open", lambda file: pytest.fail(f"{file.name} was opened"))
    assert cli("preview", **settings).stdout == cold


def test_a_validation_parses_only_the_records_that_it_generates_for(job, monkeypatch):
    parsed, original = [], cache.StoredRecords.__getitem__
    settings = job("t5") | {"data.validation_fraction": 0.5, "eval.every": 0, "checkpoint.best": None}
    cli("prepare", **settings)
    monkeypatch.setattr(cache.StoredRecords, "__getitem__", lambda *given: parsed.append(1) or original(*given))
    assert train("run", settings).values("eval/loss")
    assert not parsed


@pytest.mark.parametrize("name", ["bert", "t5"])
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_rank_prefetches_all_that_it_collates_and_no_more(job, name, ranks, monkeypatch):
    asked, read = set(), set()

    def will_need(content, start, size):
        asked.update((id(content), place) for place in range(start, start + size))

    def noting(own, number, start, count, original=stream.Stream._read):
        read.update((id(own._contents[number]), place) for place in range(2 * start, 2 * (start + count)))
        return original(own, number, start, count)

    settings = job(name, lines=300)
    settings |= {"data.train": f"{settings['data.train']},{job(name)['data.train']}", "data.weights": "1,1"}
    plan = plan_of(settings)
    monkeypatch.setattr(stream, "will_need", will_need)
    monkeypatch.setattr(stream.Stream, "_read", noting)
    step, dataset = next(plan.sampler.steps()), plan.stages[0].train
    dataset.prefetch(step.indices, ranks - 1, ranks)
    list(dataset.micro_batches(step.indices, step.key, MicroBatchLimit(), ranks - 1, ranks))
    assert read
    assert read <= asked
    assert len(asked) < 2 * len(read)  # it does not know that a target is cut shorter than a source
