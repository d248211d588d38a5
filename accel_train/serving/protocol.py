"""Defines OpenAI's requests, and refuses the fields that are not supported."""

from __future__ import annotations

import reprlib
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from accel_train.config.settings import GenerationSettings
from accel_train.data.records import Record
from accel_train.generation.sampling import RequestOptions
from accel_train.models.kinds import ModelKind
from accel_train.serving.raw_prompts import raw_record
from accel_train.tasks.base import Task, overrides

MAX_CHOICES, MAX_INPUTS, MAX_LOGPROBS = 128, 2048, 20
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
    "min_p": (0,),
    "modalities": (["text"],),
    "parallel_tool_calls": (True,),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "strict": (False,),
    "suffix": ("",),
    "tool_calls": ([],),
    "tool_choice": ("auto",),
    "tools": ([],),
    "top_logprobs": (0,),
}
"""Clients send these values when they have no use for a field, so they pass on any route, and for any model."""
_OF_DECODING = ("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "min_tokens", "logprobs")
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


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


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}


def _check_ids(ids: list[int], task: Task, param: str) -> None:
    size = task.encoder.vocab_size
    if outside := [token for token in ids if not 0 <= token < size]:
        message = f"{param}: token id {outside[0]} is outside the vocabulary of {size:,}. Use this model's tokenizer."
        raise ApiError(400, message, param=param)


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
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    frequency_penalty: _Penalty = 0
    presence_penalty: _Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]] = {}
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
        return None if self.top_p in (None, 1) and (self.top_k or 0) < 1 and not self.min_p else True

    @property
    def options(self) -> RequestOptions:
        return RequestOptions(self.frequency_penalty, self.presence_penalty, self.min_p, self.logit_bias)

    def check(self, task: Task) -> None:
        """Refuses what this model cannot honour."""
        if not task.reads("generation.do_sample"):
            if self.samples:
                keys = [key for key in ("temperature", "top_p", "top_k", "min_p") if key in self.model_fields_set]
                message = f"This model gives its likeliest answer, and cannot sample. Remove {' and '.join(keys)}."
                raise ApiError(400, message, param=keys[0], code="unsupported_parameter")
            if key := next((key for key in _OF_DECODING if key in self.model_fields_set), None):
                message = f"This model does not write token by token, so {key} has no meaning. Remove it."
                raise ApiError(400, message, param=key, code="unsupported_parameter")
        _check_ids(list(self.logit_bias), task, "logit_bias")

    def generation(self, defaults: GenerationSettings, token_limit: int) -> GenerationSettings:
        limits = self.model_dump(include={"max_tokens", "max_completion_tokens"}, exclude_none=True)
        for key, value in limits.items():
            if value > token_limit:
                raise ApiError(400, f"{key} is more than this server's {token_limit}. Lower it.", param=key)
        most = min(limits.values(), default=min(defaults.max_new_tokens, token_limit))
        if (self.min_tokens or 0) > most:
            raise ApiError(400, f"min_tokens is more than max_tokens, which is {most}.", param="min_tokens")
        sampling = {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k and max(self.top_k, 0)}
        changes = {
            "max_new_tokens": most,
            "min_new_tokens": self.min_tokens,
            "repetition_penalty": self.repetition_penalty,
            "do_sample": self.samples,
            **(sampling if self.samples is not False else {}),
        }
        return defaults.model_copy(update={key: value for key, value in changes.items() if value is not None})

    def is_raw(self, task: Task) -> bool:
        """Tells whether the model is to read the prompts as they are, with nothing of the task's around them."""
        return False

    @abstractmethod
    def inputs(self, task: Task) -> list[Record]: ...


class CompletionRequest(RequestBody):
    """Holds the body of `POST /v1/completions`."""

    prompt: Annotated[list[str] | list[list[int]], Field(min_length=1, max_length=MAX_CHOICES)]
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    echo: bool = False
    logprobs: _TopLogprobs | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, given: Any) -> Any:
        prompts = [given] if isinstance(given, str) or _is_ids(given) else given
        if isinstance(prompts, list) and (all(map(_is_ids, prompts)) or all(type(each) is str for each in prompts)):
            return prompts
        raise ValueError("it should be a text or a list of token ids, or a list of either")

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens=0 would give nothing, unless echo is true")
        if self.choices > MAX_CHOICES:
            raise ValueError(f"its prompts and n make {self.choices} choices, and the most is {MAX_CHOICES}")
        return self

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)

    @property
    def options(self) -> RequestOptions:
        scores_prompt = self.echo and self.logprobs is not None
        return replace(super().options, top_logprobs=self.logprobs, scores_prompt=scores_prompt)

    def check(self, task: Task) -> None:
        super().check(task)
        if self.options.scores_prompt and task.kind is not ModelKind.CAUSAL:
            message = "An encoder-decoder gives its prompt no probability. Remove echo or logprobs."
            raise ApiError(400, message, param="echo", code="unsupported_parameter")
        for index, ids in enumerate(self.prompt):
            if isinstance(ids, list):
                if not task.reads("generation.do_sample"):
                    raise ApiError(400, "This model takes no token ids. Send the text.", param="prompt")
                _check_ids(ids, task, f"prompt.{index}")

    def is_raw(self, task: Task) -> bool:
        return isinstance(self.prompt[0], list) or overrides(task, "conversation")

    def inputs(self, task: Task) -> list[Record]:
        make: Any = raw_record if self.is_raw(task) else task.prompt
        return [make(prompt, f"prompt.{index}") for index, prompt in enumerate(self.prompt)]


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


class _TextPart(_Object):
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Named(_Object):
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")]


class _CalledFunction(_Named):
    arguments: str | dict[str, Any]


class _Call(_Object):
    id: str | None = None
    index: Annotated[int | None, Field(exclude=True)] = None  # a message that was put together from a stream has it
    type: Literal["function"] = "function"
    function: _CalledFunction


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_TextPart], BeforeValidator(_as_parts)] = []
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if "content" not in self.model_fields_set and not self.tool_calls:
            raise ValueError("it needs a content")
        if (self.tool_calls and self.role != "assistant") or (self.tool_call_id and self.role != "tool"):
            raise ValueError("only an assistant's message has tool_calls, and only a tool's has a tool_call_id")
        return self

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role  # OpenAI's newer name for it
        return self.model_dump(exclude_none=True) | {"role": role, "content": "".join(one.text for one in self.content)}


class _Function(_Named):
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(_Object):
    type: Literal["function"]
    function: _Function


def _checked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Keeps the client's own object, since templates write its keys in their order."""
    _Tool.model_validate(tool)
    return tool


class _NamedChoice(_Object):
    type: Literal["function"]
    function: _Named


class ChatCompletionRequest(RequestBody):
    """Holds the body of `POST /v1/chat/completions`."""

    messages: Annotated[list[_Message], Field(min_length=1)]
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    tools: list[Annotated[dict[str, Any], AfterValidator(_checked_tool)]] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedChoice = "auto"
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.tool_choice not in ("auto", "none") and not self.demanded_tools:
            raise ValueError("tool_choice demands a call to a function that is not among the tools")
        return self

    @property
    def options(self) -> RequestOptions:
        return replace(super().options, top_logprobs=self.top_logprobs if self.logprobs else None)

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        """The model is shown these, and only then is its answer searched for calls."""
        return [] if self.tool_choice == "none" else self.tools

    @property
    def demanded_tools(self) -> list[str]:
        """If there are any, the answer must call one of these functions."""
        names = [tool["function"]["name"] for tool in self.tools]
        if isinstance(self.tool_choice, _NamedChoice):
            return [name for name in dict.fromkeys(names) if name == self.tool_choice.function.name]
        return names if self.tool_choice == "required" else []

    @property
    def takes_one_call(self) -> bool:
        return isinstance(self.tool_choice, _NamedChoice) or not self.parallel_tool_calls

    def inputs(self, task: Task) -> list[Record]:
        return [task.conversation([each.for_template() for each in self.messages], "messages", self.offered_tools)]
