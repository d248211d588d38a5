"""A launch across two machines, each a network namespace."""

import shutil
import subprocess
import uuid
from pathlib import Path

import pytest
from support import (
    ADAM,
    PATIENCE,
    Run,
    free_port,
    launched,
    train,
)


@pytest.fixture
def two_hosts():
    """Two network namespaces joined by a cable, at 10.99.0.1 and 10.99.0.2."""
    hosts = [f"accel-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", hosts[0]], capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    commands = [f"netns add {hosts[1]}", f"link add cable netns {hosts[0]} type veth peer cable netns {hosts[1]}"]
    for number, host in enumerate(hosts, 1):
        commands += [
            f"-n {host} {each}"
            for each in (f"addr add 10.99.0.{number}/24 dev cable", "link set cable up", "link set lo up")
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield hosts
    finally:
        for host in hosts:
            subprocess.run(["ip", "netns", "delete", host], check=False)


@pytest.mark.launch
def test_two_nodes_with_separate_disks_train_and_resume(job, two_hosts):
    settings = job("bert") | ADAM | {"model.pretrained": False, "tokenizer.vocab_size": 200, "train.steps": 4}
    settings |= {"data.cache_dir": "cache"}
    runs, port = {"run": settings | {"train.stop_after": 2}, "./run": settings}, free_port()

    def node(rank, disk):
        Path(disk).mkdir(exist_ok=True)
        flags = ["--num_machines", 2, "--machine_rank", rank, "--main_process_ip", "10.99.0.1"]
        prefix = ["ip", "netns", "exec", two_hosts[rank], "env", "-C", disk, "-u", "GLOO_SOCKET_IFNAME"]
        return launched(runs, "multinode", 2, flags, port, prefix)

    with node(0, "disk0") as first, node(1, "disk1") as second:
        assert (first.wait(PATIENCE), second.wait(PATIENCE)) == (0, 0), first.log.read_text() + second.log.read_text()
    run, alone = Run("disk0/run"), train("alone", settings | {"data.cache_dir": "disk0/cache"})
    assert (run.facts["backend"], run.facts["world_size"]) == ("ddp", 2)
    assert "Resuming from run/checkpoints/step-000002" in first.log.read_text()
    assert run.values("train/loss") == pytest.approx(alone.values("train/loss"), rel=1e-5)
    assert [path.name for path in Path("disk1").iterdir()] == ["cache"]

    with node(0, "disk1") as first, node(1, "disk0") as second:
        assert (first.wait(PATIENCE), second.wait(PATIENCE)) == (1, 1)
    assert "Give that node --machine_rank 0" in first.log.read_text()
