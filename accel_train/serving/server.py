"""Puts a trained model on a port."""

from __future__ import annotations

import asyncio
import errno
import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import uvicorn

from accel_train.console import say
from accel_train.errors import UserError
from accel_train.gc_tuning import reduced_gc
from accel_train.inference.saved_model import SavedModel, name_of

if TYPE_CHECKING:
    from accel_train.serving.batcher import Batcher
    from accel_train.serving.routes import Api

GRACE_SECONDS = 5
"""Requests have this long to finish after a signal. All of stopping fits in the ten seconds that Docker allows."""
_CLOSING_SECONDS = 1
_DEFAULT_TOKEN_LIMIT = 4096


class Server(uvicorn.Server):
    """Ends late requests with a reason. Uvicorn itself waits for every client, and its timeout does not say why."""

    def __init__(self, api: Api, batcher: Batcher) -> None:
        limit = GRACE_SECONDS + 2 * _CLOSING_SECONDS
        config = uvicorn.Config(
            api.app(), log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=limit
        )
        super().__init__(config)
        self._api, self.batcher = api, batcher

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(GRACE_SECONDS, self._api.give_up)
        loop.call_later(GRACE_SECONDS + _CLOSING_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def serve(saved: SavedModel, host: str, port: int, api_key: str | None, token_limit: int | None) -> None:
    """Serves until a signal comes. Requests that are under way then have a few seconds to finish."""
    with listen(host, port) as listener, model_server(saved, api_key, token_limit) as server:
        address, port = listener.getsockname()[:2]
        say(f"Serving {name_of(saved)} at http://{f'[{address}]' if ':' in address else address}:{port}/v1")
        with suppress(KeyboardInterrupt):
            server.run([listener])
    if server.batcher.is_alive:  # in one long call, which nothing interrupts, and Python's own exit would abort in
        os._exit(0)


def checked_address(host: str, api_key: str | None, *, allow_anonymous: bool) -> str:
    """Returns the address to listen on, and refuses one that would serve other machines by accident."""
    if api_key is not None and not (api_key and api_key == api_key.strip() and api_key.isascii()):
        raise UserError("--api-key is empty, or has characters that a header cannot hold. Give letters and digits.")
    if api_key and allow_anonymous:
        raise UserError("--allow-anonymous has no effect with a key. Remove it, or --api-key and ACCEL_TRAIN_API_KEY.")
    try:
        address = host if ":" in host else socket.gethostbyname(host)
        is_loopback = ipaddress.ip_address(address).is_loopback
    except (OSError, ValueError) as error:
        raise UserError(f"--host {host} is not an address ({error}). Give one such as 127.0.0.1.") from None
    if not (is_loopback or api_key or allow_anonymous):
        raise UserError(
            f"--host {host} would let anyone who can reach this machine use the model. Set ACCEL_TRAIN_API_KEY or add "
            "--api-key KEY or, where the network is trusted, add --allow-anonymous."
        )
    return address


def listen(host: str, port: int) -> socket.socket:
    """Opens the port. It is called before the model is loaded, so that a port in use is found at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"--port {port} is in use on {host}. Stop what holds it, or give another.") from None
        raise UserError(f"--host {host} --port {port} cannot be listened on: {error.strerror}. Give another.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets of its own
    return listener


@contextmanager
def model_server(saved: SavedModel, api_key: str | None, token_limit: int | None) -> Iterator[Server]:
    """Yields a server that is ready to run, with the model's thread behind it."""
    with reduced_gc():
        from accel_train.inference.loading import load_model
        from accel_train.plan.model import build_task
        from accel_train.serving.batcher import Batcher
        from accel_train.serving.routes import Api

    settings, backend = saved.settings, load_model(saved)
    token_limit = token_limit or max(_DEFAULT_TOKEN_LIMIT, settings.data.max_length, settings.generation.max_new_tokens)
    batcher = Batcher(backend, build_task(backend.spec, settings), settings, token_limit)
    with batcher.running():
        yield Server(Api(batcher, saved.request, name_of(saved), api_key), batcher)
