"""The pieces of an answer, in the shapes of OpenAI's replies: whole, or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from accel_train.serving.answers import Piece
from accel_train.serving.bodies import ApiError, Body, ChatBody


class Reply:
    def __init__(self, body: Body, model: str) -> None:
        self._body, self._is_chat = body, isinstance(body, ChatBody)
        prefix, kind = "cmpl", "text_completion"
        if self._is_chat:
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}

    def whole(self, pieces: list[Piece]) -> dict[str, Any]:
        """Of a request that does not stream, where each choice is one piece."""
        choices = [self._choice(piece, is_first=True) for piece in sorted(pieces, key=lambda piece: piece.choice)]
        return {**self._head, "choices": choices, "usage": self._usage(pieces)}

    async def events(self, first: Piece, rest: AsyncIterator[Piece]) -> AsyncIterator[str]:
        latest = {first.choice: first}
        yield _event({**self._head, "choices": [self._choice(first, is_first=True)]})
        try:
            async for piece in rest:
                yield _event({**self._head, "choices": [self._choice(piece, is_first=piece.choice not in latest)]})
                latest[piece.choice] = piece
        except ApiError as error:  # the status has gone out already
            yield _event(error.body)
            return
        if self._body.stream_options.include_usage:
            yield _event({**self._head, "choices": [], "usage": self._usage(list(latest.values()))})
        yield "data: [DONE]\n\n"

    def _choice(self, piece: Piece, *, is_first: bool) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": piece.choice, "logprobs": None, "finish_reason": piece.reason}
        if piece.size.cut_off:
            choice["truncated_prompt_tokens"] = piece.size.cut_off
        if not self._is_chat:
            return {**choice, "text": piece.text}
        role = {"role": "assistant"} if is_first else {}
        return {**choice, "delta" if self._body.stream else "message": {**role, "content": piece.text}}

    def _usage(self, endings: list[Piece]) -> dict[str, int]:
        read = sum(piece.size.read for piece in endings) // self._body.n  # a prompt counts once
        written = sum(piece.size.written for piece in endings)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _event(value: dict[str, Any]) -> str:
    """In ASCII, since some readers also split lines at U+2028 and U+0085."""
    return f"data: {json.dumps(value)}\n\n"
