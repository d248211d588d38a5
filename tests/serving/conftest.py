import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from servers import serving
from support import PATIENCE

from accel_train.generation.decoding import DecodingBatch
from accel_train.serving.batcher import Batcher
from accel_train.serving.scheduler import Scheduler


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def _servers():
    with ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def served(trained, _servers):
    stack, servers = _servers

    def server(name):
        if name not in servers:
            servers[name] = stack.enter_context(serving(trained(name).folder))
        return servers[name]

    return server


@pytest.fixture
def model(monkeypatch):
    """Notes what the model's thread does, and holds it after a step while `free` is clear.

    `batches` has the rows of each step, and `ended` the number of steps by each request's last answer.
    """
    seen = SimpleNamespace(free=threading.Event(), batches=[], orders=[], ended={}, poison=None)
    step, submit = Scheduler._step, Batcher.submit
    choose = DecodingBatch._choose

    def counted(self, logits):
        seen.batches.append(len(self.decodings))
        if any(len(each.job.prompt.ids) == seen.poison and each.search.best.tokens for each in self.decodings):
            raise RuntimeError("a kernel failed")
        choose(self, logits)

    def held(self, batch):
        step(self, batch)
        assert not batch.is_running or seen.free.wait(PATIENCE)

    def noted(self, order):
        emit, number = order.emit, len(seen.orders)

        def timed(delta):
            if getattr(delta, "reason", None):
                seen.ended[number] = len(seen.batches)
            emit(delta)

        order.emit = timed
        submit(self, order)
        seen.orders.append(order)

    monkeypatch.setattr(DecodingBatch, "_choose", counted)
    monkeypatch.setattr(Scheduler, "_step", held)
    monkeypatch.setattr(Batcher, "submit", noted)
    seen.free.set()
    yield seen
    seen.free.set()
