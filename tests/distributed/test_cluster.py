"""What each backend would hold and send, with no launch."""

import sys

import pytest

from accel_train.distributed.cluster import Cluster, Payload
from accel_train.distributed.parallelize import backends
from accel_train.files import shipped

TWO_NODES_OF_FOUR, PAYLOAD = Cluster(8, 4), Payload(weights=16, gradients=32, micro_batches=3)


def test_each_way_to_launch_has_its_backend_even_without_deepspeed(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    monkeypatch.delitem(sys.modules, "accel_train.distributed.zero", raising=False)
    monkeypatch.delattr("accel_train.distributed.zero", raising=False)
    assert {*backends(), "single", "multinode"} == set(shipped("accelerate_configs"))


@pytest.mark.parametrize(
    ("name", "shares", "traffic"),
    [
        ("ddp", (1, 1, 1), (56, 56)),
        ("zero1", (1, 1, 1.5 / 8), (84, 84)),
        ("zero2", (1, 1 / 8, 1.5 / 8), (196, 196)),
        ("hsdp", (1 / 4, 1 / 4, 1 / 4), (144 + 8, 32)),
        ("fsdp2", (1 / 8, 1 / 8, 1 / 8), (168, 168)),
        ("zero3", (1 / 8, 1 / 8, 1.5 / 8), (168, 168)),
        ("zero3_offload", (0, 1 / 8, 0), (168, 168)),
    ],
)
def test_a_backend_says_what_it_holds_and_sends(name, shares, traffic):
    backend = backends()[name]
    assert backend.shares(TWO_NODES_OF_FOUR) == shares
    assert backend.traffic(TWO_NODES_OF_FOUR, PAYLOAD) == traffic
    assert backend.traffic(Cluster(1, 8), PAYLOAD) == (0, 0)
    assert backend.traffic(Cluster(4, 8), PAYLOAD).between_nodes == 0
