"""Defines OpenAI's requests and responses, and refuses the fields that are not supported."""

from __future__ import annotations

import base64
import json
import reprlib
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from accel_train.config.settings import GenerationSettings
from accel_train.data.records import Record
from accel_train.inference.dry_run import TokenCounts
from accel_train.models.kinds import ModelKind
from accel_train.tasks.base import Task

MAX_CHOICES, MAX_INPUTS = 128, 2048
_COLDEST = 1e-5
"""Below this temperature decoding is greedy, which sampling would equal if it did not overflow."""
_NO_EFFECT = ("user", "metadata", "safety_identifier", "prompt_cache_key")
"""These fields change no answer, at OpenAI either."""
_ASKS_NOTHING: dict[str, tuple[Any, ...]] = {
    "annotations": ([],),
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "include_obfuscation": (False,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "parallel_tool_calls": (False, True),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}
"""These fields are not supported, but pass at the values that clients send when they have no use for them."""


class ApiError(Exception):
    """Ends a request with an HTTP status and an error in OpenAI's format."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _asks_nothing(key: str, value: Any) -> bool:
    # `logprobs: 0` asks for something, and in Python equals False.
    idle = (each for each in _ASKS_NOTHING.get(key, ()) if isinstance(each, bool) == isinstance(value, bool))
    return value is None or key in _NO_EFFECT or value in idle


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it should be a JSON object")
        return {key: value for key, value in given.items() if not _asks_nothing(key, value)}


class _StreamOptions(_Object):
    include_usage: bool = False


class RequestBody(_Object, ABC):
    """Holds the fields that both kinds of request share."""

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=16), BeforeValidator(_listed)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate(from_json(body, allow_inf_nan=False))
        except ValidationError as failure:
            error = failure.errors()[0]
            param, reason = ".".join(map(str, error["loc"])), error["msg"].removeprefix("Value error, ")
            if error["type"] == "extra_forbidden":
                message = f"{param}={reprlib.repr(error['input'])} is not supported. Remove it."
                raise ApiError(400, message, param=param, code="unsupported_parameter") from None
            raise ApiError(400, f"{param or 'The body'}: {reason}.", param=param or None) from None
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None

    @property
    def choices(self) -> int:
        return self.n

    @property
    def samples(self) -> bool | None:
        """It says whether the request asks for sampling, and is None if it leaves that to the server."""
        if self.top_p == 0 or self.temperature is not None:
            return self.top_p != 0 and (self.temperature or 0) >= _COLDEST
        return None if self.top_p in (None, 1) else True

    def generation(self, defaults: GenerationSettings, token_limit: int) -> GenerationSettings:
        limits = self.model_dump(include={"max_tokens", "max_completion_tokens"}, exclude_none=True)
        for key, value in limits.items():
            if value > token_limit:
                raise ApiError(400, f"{key} is more than this server's {token_limit}. Lower it.", param=key)
        changes = {
            "max_new_tokens": min(limits.values(), default=min(defaults.max_new_tokens, token_limit)),
            "do_sample": self.samples,
            **({"temperature": self.temperature, "top_p": self.top_p} if self.samples is not False else {}),
        }
        return defaults.model_copy(update={key: value for key, value in changes.items() if value is not None})

    @abstractmethod
    def inputs(self, task: Task) -> list[Record]: ...


class CompletionRequest(RequestBody):
    """Holds the body of `POST /v1/completions`."""

    prompt: Annotated[list[str], Field(min_length=1, max_length=MAX_CHOICES), BeforeValidator(_listed)]

    @model_validator(mode="after")
    def _few_enough(self) -> Self:
        if self.choices > MAX_CHOICES:
            raise ValueError(f"its prompts and n make {self.choices} choices, and the most is {MAX_CHOICES}")
        return self

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)

    def inputs(self, task: Task) -> list[Record]:
        return [task.prompt(text, f"prompt.{index}") for index, text in enumerate(self.prompt)]


class EmbeddingRequest(RequestBody):
    """Holds the body of `POST /v1/embeddings`."""

    input: Annotated[
        list[Annotated[str, Field(min_length=1)]], Field(min_length=1, max_length=MAX_INPUTS), BeforeValidator(_listed)
    ]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None

    @model_validator(mode="after")
    def _nothing_is_decoded(self) -> Self:
        if given := self.model_fields_set & RequestBody.model_fields.keys() - {"model"}:
            raise ValueError(f"{min(given)} has no effect on embeddings")
        return self

    @property
    def choices(self) -> int:
        return len(self.input)

    def inputs(self, task: Task) -> list[Record]:
        if task.kind is not ModelKind.EMBEDDER:
            raise ApiError(400, "This model gives no embeddings. Use /v1/completions.", param="model")
        return [task.prompt(text, f"input.{index}") for index, text in enumerate(self.input)]

    def response(self, deltas: list[Delta], model: str) -> dict[str, Any]:
        data = [
            {"object": "embedding", "index": delta.choice, "embedding": self._encoded(delta.vector)}
            | ({"truncated_prompt_tokens": delta.size.cut_off} if delta.size.cut_off else {})
            for delta in sorted(deltas, key=lambda delta: delta.choice)
        ]
        read = sum(delta.size.read for delta in deltas)
        return {"object": "list", "model": model, "data": data, "usage": {"prompt_tokens": read, "total_tokens": read}}

    def _encoded(self, vector: Sequence[float] | None) -> list[float] | str:
        numbers = np.array(vector or (), "<f4")
        if len(numbers) < (self.dimensions or 1):
            raise ApiError(400, f"This model's vectors have {len(numbers)} dimensions.", param="dimensions")
        if self.dimensions:
            numbers = numbers[: self.dimensions] / np.linalg.norm(numbers[: self.dimensions]).clip(1e-12)
        return base64.b64encode(numbers.tobytes()).decode() if self.encoding_format == "base64" else numbers.tolist()


class _TextPart(_Object):
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_TextPart], BeforeValidator(_as_parts)]


class ChatCompletionRequest(RequestBody):
    """Holds the body of `POST /v1/chat/completions`."""

    messages: Annotated[list[_Message], Field(min_length=1)]

    def inputs(self, task: Task) -> list[Record]:
        messages = [
            {
                "role": "system" if each.role == "developer" else each.role,  # OpenAI's newer name for it
                "content": "".join(part.text for part in each.content),
            }
            for each in self.messages
        ]
        return [task.conversation(messages, "messages")]


class Delta(NamedTuple):
    """Holds more of one choice's text. A choice's last delta has a reason, and its final token counts."""

    choice: int
    text: str
    reason: Literal["stop", "length"] | None
    size: TokenCounts
    vector: Sequence[float] | None = None


class ResponseBuilder:
    """Formats a request's deltas as OpenAI's response, whole or as server-sent events."""

    def __init__(self, body: RequestBody, model: str) -> None:
        self._body, self._is_chat = body, isinstance(body, ChatCompletionRequest)
        prefix, kind = "cmpl", "text_completion"
        if self._is_chat:
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        """Returns the response to a request that does not stream, where each choice is one delta."""
        choices = [self._choice(delta, is_first=True) for delta in sorted(deltas, key=lambda delta: delta.choice)]
        return {**self._head, "choices": choices, "usage": self._usage(deltas)}

    async def events(self, first: Delta, rest: AsyncIterator[Delta]) -> AsyncIterator[str]:
        latest = {first.choice: first}
        yield _event({**self._head, "choices": [self._choice(first, is_first=True)]})
        try:
            async for delta in rest:
                yield _event({**self._head, "choices": [self._choice(delta, is_first=delta.choice not in latest)]})
                latest[delta.choice] = delta
        except ApiError as error:  # the status has gone out already
            yield _event(error.body)
            return
        if self._body.stream_options.include_usage:
            yield _event({**self._head, "choices": [], "usage": self._usage(list(latest.values()))})
        yield "data: [DONE]\n\n"

    def _choice(self, delta: Delta, *, is_first: bool) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": delta.choice, "logprobs": None, "finish_reason": delta.reason}
        if delta.size.cut_off:
            choice["truncated_prompt_tokens"] = delta.size.cut_off
        if not self._is_chat:
            return {**choice, "text": delta.text}
        role = {"role": "assistant"} if is_first else {}
        return {**choice, "delta" if self._body.stream else "message": {**role, "content": delta.text}}

    def _usage(self, endings: list[Delta]) -> dict[str, int]:
        read = sum(delta.size.read for delta in endings) // self._body.n  # a prompt counts once
        written = sum(delta.size.written for delta in endings)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _event(value: dict[str, Any]) -> str:
    """Formats an event in ASCII, since some readers also split lines at U+2028 and U+0085."""
    return f"data: {json.dumps(value)}\n\n"
