"""Defines the HTTP routes. They never touch the model, so they answer while it decodes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from accel_train.config.resolving import RunRequest
from accel_train.serving.batcher import Batcher
from accel_train.serving.choice import Delta, PendingRequest
from accel_train.serving.protocol import (
    ApiError,
    ChatCompletionRequest,
    CompletionRequest,
    EmbeddingRequest,
    RequestBody,
)
from accel_train.serving.responses import ResponseBuilder, embeddings

MAX_BODY_BYTES = 2**20
_DRAINING_SECONDS = 3
_GONE = 499, "The client has gone."
_STOPPING = 503, "The server is stopping. Send the request again."


class Api:
    """Checks each HTTP request, hands it to the batcher, and sends back what that produces."""

    def __init__(self, batcher: Batcher, command: RunRequest, name: str, api_key: str | None) -> None:
        self._batcher, self._name, self._api_key = batcher, name, api_key
        self._generation = command.settings.generation
        self._seed = command.settings.seed if "seed" in command.typed else None
        self._listing = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "accel-train"}
        self._watchers: dict[asyncio.Task[None], PendingRequest] = {}

    def app(self) -> FastAPI:
        guarded = APIRouter(prefix="/v1", dependencies=[Depends(self._authorise)])
        guarded.get("/models")(self._models)
        guarded.get("/models/{name:path}")(self._model)
        guarded.post("/completions")(self._complete)
        guarded.post("/chat/completions")(self._chat)
        guarded.post("/embeddings")(self._embed)
        app = FastAPI(openapi_url=None, exception_handlers={ApiError: _refusal, HTTPException: _no_route})
        app.get("/health")(_health)
        app.include_router(guarded)
        return app

    def give_up(self) -> None:
        """Ends every request that is still waiting or being decoded."""
        for pending in self._watchers.values():
            pending.fail(ApiError(*_STOPPING))

    async def _authorise(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if self._api_key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(key.encode("latin-1"), self._api_key.encode())
        ):
            raise ApiError(401, "Send this server's key, as `Authorization: Bearer KEY`.", code="invalid_api_key")

    async def _models(self) -> dict[str, Any]:
        return {"object": "list", "data": [self._listing]}

    async def _model(self, name: str) -> dict[str, Any]:
        self._check_name(name)
        return self._listing

    async def _complete(self, request: Request) -> Response:
        return await self._answer(request, CompletionRequest.parse(await _body(request)))

    async def _chat(self, request: Request) -> Response:
        return await self._answer(request, ChatCompletionRequest.parse(await _body(request)))

    async def _embed(self, request: Request) -> Response:
        body = EmbeddingRequest.parse(await _body(request))
        self._check_name(body.model)
        return JSONResponse(embeddings(body, [delta async for delta in self._deltas(request, body)], self._name))

    def _check_name(self, name: str | None) -> None:
        if name not in (None, self._name):
            raise ApiError(404, f"This server has only the model {self._name}.", param="model", code="model_not_found")

    async def _answer(self, request: Request, body: RequestBody) -> Response:
        self._check_name(body.model)
        deltas, builder = self._deltas(request, body), ResponseBuilder(body, self._name, self._batcher.texts)
        if not body.stream:
            return JSONResponse(builder.whole([delta async for delta in deltas]))
        first = await anext(deltas)  # until then, it may still be refused with a status
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(builder.events(first, deltas), headers=headers, media_type="text/event-stream")

    async def _deltas(self, request: Request, body: RequestBody) -> AsyncIterator[Delta]:
        body.check(self._batcher.task)
        loop, arrivals = asyncio.get_running_loop(), asyncio.Queue[Delta | ApiError]()
        seed = next(each for each in (body.seed, self._seed, secrets.randbits(63)) if each is not None)
        generation = body.generation(self._generation, self._batcher.token_limit)
        pending = PendingRequest(
            body, generation, seed % 2**63, lambda each: loop.call_soon_threadsafe(arrivals.put_nowait, each)
        )
        self._batcher.submit(pending)
        watcher = asyncio.create_task(_close_when_gone(request, pending))
        self._watchers[watcher] = pending
        watcher.add_done_callback(self._watchers.pop)

        unfinished = body.choices
        while unfinished:
            if isinstance(delta := await arrivals.get(), ApiError):
                raise delta
            unfinished -= delta.reason is not None
            yield delta


async def _health() -> dict[str, str]:
    return {"status": "ok"}


async def _body(request: Request) -> bytes:
    """Reads the body and counts its bytes as they come, since a chunked body declares no length."""
    body, chunks = bytearray(), request.stream()
    declared = int(request.headers.get("content-length", 0))
    try:
        while max(declared, len(body)) <= MAX_BODY_BYTES:
            if (chunk := await anext(chunks, None)) is None:
                return bytes(body)
            body += chunk
        with suppress(TimeoutError):  # a client that is cut off while it sends never reads why
            async with asyncio.timeout(_DRAINING_SECONDS):
                async for _ in chunks:
                    pass
    except ClientDisconnect:
        raise ApiError(*_GONE) from None
    raise ApiError(413, f"The body is more than {MAX_BODY_BYTES:,} bytes. Send less at once.")


async def _close_when_gone(request: Request, pending: PendingRequest) -> None:
    """Closes the request at its next message, which comes once the reply is whole or the client has hung up."""
    try:
        await request.receive()
    finally:
        pending.fail(ApiError(*_GONE))


async def _refusal(_: Request, error: ApiError) -> Response:
    return JSONResponse(error.body, error.status, {"WWW-Authenticate": "Bearer"} if error.status == 401 else None)


async def _no_route(_: Request, error: HTTPException) -> Response:
    routes = "GET /health, GET /v1/models, POST /v1/completions, POST /v1/chat/completions and POST /v1/embeddings"
    refusal = ApiError(error.status_code, f"{error.detail}. The routes are {routes}.")
    return JSONResponse(refusal.body, refusal.status, error.headers)
