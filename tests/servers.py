"""Runs a server in this process, and talks to it as a client does."""

import json
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
from support import PATIENCE

from accel_train.inference.generate import find_generator
from accel_train.serving.server import listen, model_server


class Served:
    def __init__(self, port, key="none"):
        self.port = port
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0)
        self.name = self.client.models.list().data[0].id

    def complete(self, prompt, **options):
        return self.client.completions.create(model=self.name, prompt=prompt, **options)

    def texts(self, prompt, **options):
        return [choice.text for choice in self.complete(prompt, **options).choices]

    def call(self, route, body=None):
        """With a client that sends all of a body before it reads, and chunks one that is an iterator."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{route}", data)
        try:
            with urllib.request.urlopen(request, timeout=PATIENCE) as reply:
                return reply.status, json.load(reply)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)


@contextmanager
def serving(folder, *words):
    trained = find_generator(str(folder), words, None)
    with listen("127.0.0.1", 0) as listener, model_server(trained, None, None) as server:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        port = listener.getsockname()[1]
        thread.start()
        try:
            yield Served(port)
        finally:
            server.should_exit = True
            thread.join(PATIENCE)
            assert not thread.is_alive()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def during(server, model, first, bodies):
    """The replies to `first`, and to requests that all arrive once that has had its first token."""
    model.free.clear()
    model.orders.clear()
    model.batches.clear()
    model.ended.clear()
    with ThreadPoolExecutor(len(bodies) + 1) as clients:
        try:
            replies = [clients.submit(server.call, "/v1/completions", first)]
            until(lambda: model.batches)
            for body in bodies:
                replies.append(clients.submit(server.call, "/v1/completions", body))
                until(lambda: len(model.orders) == len(replies))
            assert server.call("/health") == (200, {"status": "ok"})
        finally:
            model.free.set()
    return [reply.result() for reply in replies]
