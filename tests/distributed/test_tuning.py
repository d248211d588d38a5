import psutil
import pytest
from support import Run, assert_trains_as_plain_pytorch, launch


@pytest.mark.launch
def test_a_launched_process_uses_every_core_and_not_the_launchers_one_thread(job, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    settings, cores = job("bert"), min(psutil.cpu_count(logical=False), len(psutil.Process().cpu_affinity()))
    assert f"CPU, {cores} thread" in launch({"run": settings}, "single", 1)
    assert_trains_as_plain_pytorch(Run("run"), settings)
