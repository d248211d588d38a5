"""Puts a trained model on a port."""

import errno
import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn

from accel_train.console import say, warn
from accel_train.errors import UserError
from accel_train.garbage import rarely_collected
from accel_train.using.trained import Trained, name_of

_USUAL_MOST_TOKENS = 4096


def serve(trained: Trained, host: str, port: int, api_key: str | None, most_tokens: int | None) -> None:
    """Until a signal. Requests that are under way are then finished."""
    if api_key is not None and not (api_key and api_key == api_key.strip() and api_key.isascii()):
        raise UserError("--api-key is empty, or has characters that a header cannot hold. Give letters and digits.")
    with listen(host, port) as listener, model_server(trained, api_key, most_tokens) as server:
        address, port = listener.getsockname()[:2]
        if not (api_key or ipaddress.ip_address(address).is_loopback):
            warn(f"Anyone who can reach port {port} of this machine can use the model. Add --api-key to prevent that.")
        say(f"Serving {name_of(trained)} at http://{f'[{address}]' if ':' in address else address}:{port}/v1")
        with suppress(KeyboardInterrupt):
            server.run([listener])


def listen(host: str, port: int) -> socket.socket:
    """Comes before the model is loaded, so that a port in use is found at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"--port {port} is in use on {host}. Stop what holds it, or give another.") from None
        raise UserError(f"--host {host} --port {port} cannot be listened on: {error.strerror}. Give another.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets of its own
    return listener


@contextmanager
def model_server(trained: Trained, api_key: str | None, most_tokens: int | None) -> Iterator[uvicorn.Server]:
    """A server that is ready to run, with the model's thread behind it."""
    with rarely_collected():
        from accel_train.serving.batcher import Batcher
        from accel_train.serving.routes import Api
        from accel_train.using.loading import load_engine

    settings, engine = trained.settings, load_engine(trained)
    most_tokens = most_tokens or max(_USUAL_MOST_TOKENS, settings.data.max_length, settings.generation.max_new_tokens)
    batcher = Batcher(engine, engine.blueprint.task(settings), most_tokens)
    app = Api(batcher, trained.request, name_of(trained), api_key).app()
    with batcher.running():
        yield uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off"))
