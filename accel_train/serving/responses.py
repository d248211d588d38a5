"""Formats a request's deltas as OpenAI's response, whole or as server-sent events."""

import base64
import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from itertools import starmap
from typing import Any

import numpy as np

from accel_train.generation.logprobs import TokenLogprob
from accel_train.serving.choice import Delta, ScoredToken
from accel_train.serving.protocol import ApiError, ChatCompletionRequest, EmbeddingRequest, RequestBody
from accel_train.serving.token_texts import TokenTexts
from accel_train.tasks.outputs import ToolCall


class ResponseBuilder:
    """Builds the response to a request for completions or for a chat's next message."""

    def __init__(self, body: RequestBody, model: str, texts: TokenTexts) -> None:
        self._body, self._is_chat, self._texts = body, isinstance(body, ChatCompletionRequest), texts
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
        if delta.tokens is not None:
            choice["logprobs"] = (self._chat_logprobs if self._is_chat else self._text_logprobs)(delta.tokens)
        if not self._is_chat:
            return {**choice, "text": delta.text}
        message: dict[str, Any] = {"role": "assistant"} if is_first else {}
        message["content"] = delta.text
        if delta.calls:
            message |= {"content": delta.text or None, "tool_calls": list(starmap(self._call, enumerate(delta.calls)))}
        return {**choice, "delta" if self._body.stream else "message": message}

    def _call(self, index: int, call: ToolCall) -> dict[str, Any]:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        # Mistral's templates take only ids of nine letters and digits.
        whole = {"id": uuid.uuid4().hex[:9], "type": "function", "function": function}
        return {"index": index, **whole} if self._body.stream else whole

    def _text_logprobs(self, tokens: Sequence[ScoredToken]) -> dict[str, Any]:
        def top(score: TokenLogprob, name: str) -> dict[str, float]:
            """Holds the chosen token too. Where two tokens are spelled alike, the likelier stays."""
            named: dict[str, float] = {}
            for token, logprob in [*score.top, score[:2]]:
                named.setdefault(name if token == score.token else self._texts.name(token), logprob)
            return named

        return {
            "tokens": [each.name for each in tokens],
            "token_logprobs": [each.score and each.score.logprob for each in tokens],
            "top_logprobs": [each.score and top(each.score, each.name) for each in tokens],
            "text_offset": [each.offset for each in tokens],
        }

    def _chat_logprobs(self, tokens: Sequence[ScoredToken]) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {"token": self._texts.name(token), "logprob": logprob, "bytes": list(self._texts.bytes_of(token))}

        scores = (each.score for each in tokens if each.score)
        content = [entry(*each[:2]) | {"top_logprobs": [entry(*other) for other in each.top]} for each in scores]
        return {"content": content, "refusal": None}

    def _usage(self, endings: list[Delta]) -> dict[str, int]:
        read = sum(delta.size.read for delta in endings) // self._body.n  # a prompt counts once
        written = sum(delta.size.written for delta in endings)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def embeddings(body: EmbeddingRequest, deltas: list[Delta], model: str) -> dict[str, Any]:
    data = [
        {"object": "embedding", "index": delta.choice, "embedding": _encoded(body, delta.vector)}
        | ({"truncated_prompt_tokens": delta.size.cut_off} if delta.size.cut_off else {})
        for delta in sorted(deltas, key=lambda delta: delta.choice)
    ]
    read = sum(delta.size.read for delta in deltas)
    return {"object": "list", "model": model, "data": data, "usage": {"prompt_tokens": read, "total_tokens": read}}


def _encoded(body: EmbeddingRequest, vector: Sequence[float] | None) -> list[float] | str:
    numbers = np.array(vector or (), "<f4")
    if len(numbers) < (body.dimensions or 1):
        raise ApiError(400, f"This model's vectors have {len(numbers)} dimensions.", param="dimensions")
    if body.dimensions:
        numbers = numbers[: body.dimensions] / np.linalg.norm(numbers[: body.dimensions]).clip(1e-12)
    return base64.b64encode(numbers.tobytes()).decode() if body.encoding_format == "base64" else numbers.tolist()


def _event(value: dict[str, Any]) -> str:
    """Formats an event in ASCII, since some readers also split lines at U+2028 and U+0085."""
    return f"data: {json.dumps(value)}\n\n"
