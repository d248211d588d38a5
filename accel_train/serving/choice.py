"""Follows one choice of a request from its input to its end, and sends its text as that comes."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Literal, NamedTuple, cast

from accel_train.config.settings import GenerationSettings
from accel_train.data.hashing import key_of
from accel_train.data.records import Record
from accel_train.errors import UserError
from accel_train.generation.decoding import Decoding, Job
from accel_train.generation.logprobs import TokenLogprob
from accel_train.generation.sampling import RequestOptions
from accel_train.inference.dry_run import DryRunPredictor, Predicts, TokenCounts
from accel_train.serving.protocol import ApiError, ChatCompletionRequest, CompletionRequest, RequestBody
from accel_train.serving.token_texts import TokenTexts
from accel_train.tasks.outputs import Output, ToolCall

Reason = Literal["stop", "length", "tool_calls"]

_log = logging.getLogger(__name__)


class ScoredToken(NamedTuple):
    """Holds a token for `logprobs`. A prompt's first has no score."""

    token: int
    offset: int
    name: str
    score: TokenLogprob | None


class Delta(NamedTuple):
    """Holds more of one choice's text. A choice's last delta has a reason, and its final token counts."""

    choice: int
    text: str
    reason: Reason | None
    size: TokenCounts
    tokens: Sequence[ScoredToken] | None = None
    vector: Sequence[float] | None = None
    calls: Sequence[ToolCall] = ()


@dataclass(eq=False)
class PendingRequest:
    """Carries a request between the server's thread and the model's."""

    body: RequestBody
    generation: GenerationSettings
    seed: int
    emit: Callable[[Delta | ApiError], object]
    is_open: bool = True

    def fail(self, error: ApiError) -> None:
        if self.is_open:
            self.is_open = False
            self.emit(error)


@contextmanager
def failing(pending: PendingRequest) -> Iterator[None]:
    """Turns any error inside into the failure of this request, and of no other."""
    try:
        yield
    except ApiError as error:
        pending.fail(error)
    except UserError as error:
        pending.fail(ApiError(400, str(error)))
    except Exception:
        _log.exception("A request failed.")
        pending.fail(ApiError(500, "The model failed on this request. The server's log says why."))


class Served(NamedTuple):
    """Holds what the choices of a request need of the model."""

    task: Predicts
    options: RequestOptions
    dry_run: DryRunPredictor
    texts: TokenTexts
    positions: int | None


@dataclass
class _Sent:
    """Counts what the client has of an answer, besides any echo."""

    characters: int = 0
    tokens: int = 0
    has_echo: bool = False


class Choice:
    """Runs the task's `predict` again each time that the model has done what it last asked for.

    So a task is served in pieces, between other requests' steps, though it is written as one call.
    """

    def __init__(self, served: Served, pending: PendingRequest, index: int, record: Record) -> None:
        """Measures the input, and raises what the task would for it."""
        self.pending, self.record, self.seed, self.size = pending, record, key_of(pending.seed, index), TokenCounts()
        self._served, self._index, self._body = served, index, pending.body
        has_tools = isinstance(self._body, ChatCompletionRequest) and self._body.offered_tools
        self._with_tools = cast(ChatCompletionRequest, self._body) if has_tools else None
        self._dry_run = replace(served.dry_run, generation=pending.generation, seeds=[self.seed], size=self.size)
        self.outputs: list[list[int]] = []
        """The model has written these for the task's calls of `generate` so far."""
        self.decoding: Decoding | None = None
        """The task waits for this or, if there is none, for a forward pass."""
        self.goes_alone = False
        self._last: Decoding | None = None
        self._sent, self._is_finished, self._grows_at_end = _Sent(), False, False
        self._first_need = self._dry_run.run(served.task, record)

    @property
    def is_wanted(self) -> bool:
        return self.pending.is_open and not self._is_finished

    def begin(self) -> None:
        if isinstance(self._first_need, Job):
            self.take(self._first_need)
        elif self._served.options.top_logprobs is not None:
            raise ApiError(400, "This model's task gives no logprobs. Remove them.", param="logprobs")

    def take(self, result: Output | Job | None) -> None:
        """Goes on from where the task's `predict` has got to."""
        self.decoding = None
        if isinstance(result, Output):
            self._finish(result)
        elif result is not None:
            model = self._dry_run.network.model
            self._last = self.decoding = Decoding(model, result, self._served.positions, self._served.options)
            # Beams change their minds, and a text with gaps is filled in its middle: neither is known before its end.
            is_watched = (
                self._body.stream or bool(self._body.stop) or self._takes_one_call
            ) and result.settings.beams == 1
            self._grows_at_end = is_watched and isinstance(empty := self._replay([]), Output) and not empty.text

    def run_forward(self) -> None:
        self.take(replace(self._dry_run, runs_forward=True).replay(self._served.task, self.record, self.outputs))

    def follow(self, decoding: Decoding) -> None:
        """Sends what is new after a step."""
        tokens = decoding.search.best.tokens
        self.size.written = sum(map(len, self.outputs)) + len(tokens)
        if not decoding.search.beams:
            self.size.written += not self._ran_out  # the end token
            result = self._replay(tokens)
            self.outputs.append(tokens)
            self.take(result)
        elif self._grows_at_end and isinstance(output := self._replay(tokens), Output):
            self._grow(output)

    @property
    def _ran_out(self) -> bool:
        return self._last is not None and len(self._last.search.best.tokens) == self._last.search.max_tokens

    @property
    def _takes_one_call(self) -> bool:
        return self._with_tools is not None and self._with_tools.takes_one_call

    def _replay(self, tokens: list[int]) -> Output | Job | None:
        return self._dry_run.replay(self._served.task, self.record, [*self.outputs, tokens])

    def _grow(self, output: Output) -> None:
        text, stops = (output.content or "") if self._with_tools else output.text, self._body.stop
        if text.endswith("\ufffd"):  # in the middle of a character
            return
        if any(stop in text for stop in stops) or (output.tool_calls and self._takes_one_call):
            self._finish(output)
        elif self._body.stream:
            certain = len(text) - max(map(len, stops), default=1) + 1  # the rest may be the start of a stop
            if certain > self._sent.characters:
                self.pending.emit(self._delta(text, certain, is_last=False))

    def _finish(self, output: Output) -> None:
        if not self.is_wanted:
            return
        text = (output.content or "") + output.unfinished if self._with_tools else output.text
        end = min((text.index(stop) for stop in self._body.stop if stop in text), default=None)
        calls = self._calls(output)
        is_cut = self._ran_out and end is None and not (calls and self._takes_one_call)
        reason: Reason = "length" if is_cut else "tool_calls" if calls else "stop"
        self._is_finished = True
        delta = self._delta(text, end, is_last=True)
        self.pending.emit(delta._replace(reason=reason, vector=output.vector, calls=calls))

    def _calls(self, output: Output) -> Sequence[ToolCall]:
        """Only a call's opening can be forced, so the request fails if the model has not made it a demanded one."""
        if self._with_tools is None:
            return ()
        calls, demanded = (
            (output.tool_calls or ())[: 1 if self._takes_one_call else None],
            self._with_tools.demanded_tools,
        )
        if demanded and not ((calls or self._ran_out) and all(call.name in demanded for call in calls)):
            message = f"tool_choice demands a call to {' or '.join(demanded)}, and the model wrote {output.text!r}."
            raise ApiError(400, message, param="tool_choice", code="tool_use_failed")
        return calls

    def _delta(self, text: str, end: int | None, *, is_last: bool) -> Delta:
        """Returns what is unsent of the text up to `end`, and the tokens that begin there."""
        sent, body = self._sent, self._body
        new, tokens = text[sent.characters : end], self._tokens(text, end, is_last=is_last)[sent.tokens :]
        sent.characters, sent.tokens = sent.characters + len(new), sent.tokens + len(tokens)
        if isinstance(body, CompletionRequest) and body.echo and not sent.has_echo:
            new, tokens, sent.has_echo = self._prompt_text + new, self._prompt_tokens() + tokens, True
        return Delta(self._index, new, None, self.size, None if self._served.options.top_logprobs is None else tokens)

    def _tokens(self, text: str, end: int | None, *, is_last: bool) -> list[ScoredToken]:
        if self._last is None or not (scores := self._last.search.best.logprobs):
            return []
        if not isinstance(self._body, CompletionRequest):  # a message has no end token, and a completion does
            scores = scores[: len(self._last.search.best.tokens)]
        # The prompt's last space may have been left for the first token to begin with.
        owed = " " if self._last.job.prompt.banned_first and self._prompt_text.endswith(" ") else ""
        places = self._served.texts.placed((each.token for each in scores), owed + text)
        settled = places if is_last else takewhile(lambda place: not place.may_grow, places)
        return [
            ScoredToken(each.token, len(self._prompt_text) - len(owed) + place.offset, place.name, each)
            for each, place in zip(scores, settled, strict=False)
            if end is None or place.offset < len(owed) + end
        ]

    def _prompt_tokens(self) -> list[ScoredToken]:
        """Leaves out the special tokens that the client did not send, so that the tokens line up with its own."""
        if self._last is None or not self._last.options.scores_prompt:
            return []
        texts, ids = self._served.texts, self._last.job.prompt.ids
        own = texts.unframed(ids, self._prompt_text)
        places, scores = texts.placed(ids[own], self._prompt_text), [None, *self._last.prompt_logprobs[own]]
        return [
            ScoredToken(token, place.offset, place.name, score)
            for token, place, score in zip(ids[own], places, scores, strict=False)
        ]

    @cached_property
    def _prompt_text(self) -> str:
        prompt = self._body.prompt[self._index // self._body.n] if isinstance(self._body, CompletionRequest) else ""
        return prompt if isinstance(prompt, str) else self._served.texts.text(prompt)
