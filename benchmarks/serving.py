"""How long a short request waits at a busy server, and the server's throughput against fixed batches of 32.

RUN is a model that writes text: a run folder, or a Hub id with recipe=causal_lm.
"""

import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import click
import httpx
from common import describe

from accel_train.generation.predictor import Predictor
from accel_train.inference.generate import find_generator
from accel_train.inference.loading import load_model
from accel_train.inference.saved_model import SavedModel
from accel_train.plan.model import build_task
from accel_train.serving.server import listen, model_server

PROMPT, BATCH, CHOICES = "The history of the city begins with", 32, 128


@contextmanager
def client_of(saved: SavedModel) -> Iterator[httpx.Client]:
    with listen("127.0.0.1", 0) as listener, model_server(saved, None, None) as server:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        with httpx.Client(base_url=url, timeout=None, trust_env=False) as client:
            yield client
        server.should_exit = True
        thread.join()


@click.command(help=__doc__)
@click.argument("run")
@click.argument("words", nargs=-1)
@click.option("--tokens", default=16, help="The most in an answer. No answer ends before its limit.")
@click.option("--rounds", default=3)
@click.option("--cpu-time", is_flag=True, help="Count this process's own time, for one thread on a shared machine.")
def main(run: str, words: tuple[str, ...], tokens: int, rounds: int, cpu_time: bool) -> None:
    clock = time.process_time if cpu_time else time.perf_counter

    def seconds(work: Callable[[], object]) -> float:
        started = clock()
        work()
        return clock() - started

    lengths = [f"generation.{end}_new_tokens={tokens}" for end in ("min", "max")]
    saved = find_generator(run, [*words, *lengths], None)
    backend = load_model(saved)
    task = build_task(backend.spec, saved.settings)
    describe(backend.hardware)
    mixed = random.Random(0).choices(range(1, tokens + 1), k=CHOICES)

    def in_fixed_batches(limits: list[int]) -> None:
        """Pays for no HTTP. Each batch runs whole until its longest answer ends."""
        with backend.predicting() as network:
            for start in range(0, len(limits), BATCH):
                settings = saved.settings.generation.model_copy(update={"max_new_tokens": max(limits[start:][:BATCH])})
                predictor = Predictor(network, backend.hardware.device, settings, range(BATCH))
                task.predict(predictor, [task.prompt(PROMPT, "prompt")] * BATCH)

    with client_of(saved) as client, ThreadPoolExecutor(BATCH) as clients:

        def ask(max_tokens: int, **more: Any) -> None:
            client.post("/completions", json={"prompt": PROMPT, "max_tokens": max_tokens, **more}).raise_for_status()

        def waits() -> Iterator[float]:
            large = clients.submit(ask, tokens, n=CHOICES)
            while time.sleep(random.uniform(1, 2) * 5 * step) or not large.done():
                yield seconds(lambda: ask(1))

        ask(2)
        cases = {
            f"One request for {CHOICES} choices": (lambda: ask(tokens, n=CHOICES), [tokens] * CHOICES),
            f"{BATCH} clients, 1 to {tokens} tokens": (lambda: list(clients.map(ask, mixed)), mixed),
        }
        times = []
        for name, (served, limits) in cases.items():
            pairs = [(seconds(served), seconds(lambda own=limits: in_fixed_batches(own))) for _ in range(rounds)]
            ours, fixed = map(min, zip(*pairs, strict=True))
            print(f"{name}: {sum(limits) / ours:,.0f} tokens a second, {fixed / ours:.2f} times that of fixed batches")
            times.append(ours)

        step = times[0] / (CHOICES // BATCH * tokens)
        idle, busy = min(seconds(lambda: ask(1)) for _ in range(5)), list(waits())
    wait = statistics.median(busy)
    print(f"One token beside the {CHOICES} choices, which take {times[0]:.1f} s: {1e3 * wait:,.0f} ms ", end="")
    print(f"(the median of {len(busy)}) against {1e3 * idle:,.0f} ms alone, ", end="")
    print(f"a wait of {(wait - idle) / step:.1f} steps of {1e3 * step:.0f} ms")


if __name__ == "__main__":
    main()
