"""Processes, ranks and Ray share the shards, and make the same examples."""

import ipaddress
import os
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from support import PATIENCE, cli, launch, one_epoch, refusal, write_lines

from accel_train.data import ray_cluster, workers
from accel_train.errors import UserError

FILES, RECORDS = 6, 50
COUNTING = """
import os, time
from pathlib import Path
from accel_train import plugin

@plugin.TASKS.register("counting")
class Counting(plugin.TASKS["causal_lm"]):
    def encode(self, records):
        with open("encoded", "a") as log:
            log.write(f"{os.getpid()} {len(records)}\\n")
        while Path("together").exists() and len({line.split()[0] for line in open("encoded")}) < 2:
            time.sleep(0.01)
        while Path("stalled").exists() and os.environ.get("DOOMED"):
            Path("doomed").touch()
            time.sleep(0.01)
        if Path("fuse").exists() and records[0].place.startswith("corpus/5"):
            os._exit(9)
        return super().encode(records)
"""


@pytest.fixture
def settings(job, forget_plugins):
    Path("corpus").mkdir()
    for file in range(FILES):
        write_lines(f"corpus/{file}.txt", [f"Line {line} of the file {file}." for line in range(RECORDS)])
    Path("counting.py").write_text(COUNTING)
    own = {"data.train": "corpus", "data.cache_dir": "cache", "plugins": "./counting.py", "task.name": "counting"}
    return job("llama") | own


def encoded():
    """How many records each process has tokenised since this was last asked."""
    counts = Counter()
    for process, records in map(str.split, Path("encoded").read_text().splitlines()):
        counts[int(process)] += int(records)
    Path("encoded").write_text("")
    return counts


def assert_shared(settings, extra=0):
    Path("together").unlink()
    counts = encoded()
    assert len(counts) >= 2
    assert os.getpid() not in counts
    assert FILES * RECORDS <= counts.total() <= FILES * RECORDS + extra
    examples = one_epoch(settings)
    assert not encoded()
    assert examples == one_epoch(settings | {"data.cache_dir": "alone"})


def test_a_small_corpus_starts_no_process(settings):
    cli("prepare", **settings)
    assert encoded() == {os.getpid(): FILES * RECORDS}


def test_a_large_one_starts_as_many_as_repay_and_fit(monkeypatch):
    memory = psutil.virtual_memory()._replace(available=40 << 30)
    monkeypatch.setattr(workers, "_cores", lambda: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    cases = [(None, 100, 100 << 20, 1), (None, 100, 640 << 20, 1), (None, 100, 1 << 40, 1), (None, 100, 1 << 40, 8)]
    cases += [(None, 3, 1 << 40, 1), (1, 100, 1 << 40, 1), (16, 100, 1, 8)]
    assert [workers._process_count(*each) for each in cases] == [0, 10, 40, 5, 3, 0, 2]


@pytest.mark.slow
def test_processes_share_the_shards_and_one_that_dies_costs_only_those_under_way(settings):
    Path("together").touch()
    Path("fuse").touch()
    assert "has died" in cli("prepare", status=1, **settings, **{"prepare.workers": 2}).stderr
    assert len(list(Path("cache/shards").glob("[!.]*"))) >= FILES - 2
    Path("fuse").unlink()
    first = Path("encoded").read_text()
    cli("prepare", **settings)
    assert 0 < encoded()[os.getpid()] <= 2 * RECORDS
    Path("encoded").write_text(first)
    assert_shared(settings)


@pytest.mark.slow
def test_a_worker_names_a_bad_record(settings):
    write_lines("corpus/3.jsonl", [{"text": "Good."}, {"text": "Good."}, "{"])
    assert "corpus/3.jsonl:3: this is not valid JSON" in refusal("records", **settings, **{"prepare.workers": 2})


@pytest.mark.launch
def test_the_ranks_of_a_launch_share_the_shards(settings):
    Path("together").touch()
    launch({"run": settings})
    assert_shared(settings)


def listening_addresses():
    connections = (each for child in psutil.Process().children(recursive=True) for each in child.net_connections())
    addresses = (ipaddress.ip_address(each.laddr.ip) for each in connections if each.status == psutil.CONN_LISTEN)
    return [getattr(each, "ipv4_mapped", None) or each for each in addresses]


@pytest.mark.slow
def test_a_cluster_that_is_started_stays_on_loopback_and_has_no_dashboard(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    addresses, commands = [], []

    def work():
        with ray_cluster.ray_tasks(pow, 2, 1, Path()) as (submit, _), ExitStack() as stack:
            assert submit(5).result(PATIENCE) == 32
            addresses.extend(listening_addresses())
            commands.extend(" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True))
            mark = next(Path().glob(".ray-*"))
            stack.callback(mark.rename("away").rename, mark)
            submit(5).result(PATIENCE)

    with pytest.raises(UserError, match=r"^The Ray node .* does not share the cache"):
        work()
    assert addresses
    assert all(address.is_loopback for address in addresses)
    assert not [command for command in commands if "dashboard/dashboard.py" in command]


@pytest.mark.slow
def test_ray_shares_the_shards_between_nodes_and_outlives_one(settings, monkeypatch):
    from ray.cluster_utils import Cluster

    def kill_once_busy():
        deadline = time.monotonic() + PATIENCE
        while not Path("doomed").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        raylet = psutil.Process(doomed.all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            process.kill()

    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_failure_threshold": 5}
    with ray_cluster.private_nodes():
        node = {"num_cpus": 1, "object_store_memory": 100 << 20, "include_dashboard": False}
        cluster = Cluster(initialize_head=True, head_node_args=node | {"_system_config": quick})
        try:
            with monkeypatch.context() as only_there:
                only_there.setenv("DOOMED", "1")
                doomed = cluster.add_node(**node)
            monkeypatch.setenv("RAY_ADDRESS", cluster.address)
            Path("together").touch()
            Path("stalled").touch()
            threading.Thread(target=kill_once_busy, daemon=True).start()
            cli("prepare", **settings, **{"prepare.executor": "ray"})
        finally:
            cluster.shutdown()
    assert Path("doomed").exists()
    assert_shared(settings, extra=RECORDS)
