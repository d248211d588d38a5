"""A task's `predict` runs again for each streamed token, and must not prepare its prompt again."""

import pytest

from accel_train.data.chat.tokenizer import ChatTokenizer
from accel_train.data.tokens.encoding import Encoder
from accel_train.serving.raw_prompts import RawCompletion

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # how openai marks completions
WATCHED = [{"stream": True}, {"stop": ["zzzz"]}]
LONG = {"n": 2, "max_tokens": 6, "temperature": 0, "extra_body": {"min_tokens": 6}}


def calls_of(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)

    def noted(self, given, *others, **named):
        calls.append(given)
        return method(self, given, *others, **named)

    monkeypatch.setattr(owner, name, noted)
    return calls


@pytest.mark.parametrize("watched", WATCHED)
@pytest.mark.parametrize("name", ["llama", "t5", "summaries", "chat"])
def test_a_prompt_is_tokenised_once(served, monkeypatch, name, watched):
    tokenising = (RawCompletion, "_tokens") if name == "chat" else (Encoder, "column")
    server, calls = served(name), calls_of(monkeypatch, *tokenising)
    list(server.complete(["the sky", "a cat"], **LONG, **watched))
    assert len(calls) == 2


@pytest.mark.parametrize("watched", WATCHED)
def test_a_chat_is_tokenised_once(served, monkeypatch, watched):
    server, calls = served("chat"), calls_of(monkeypatch, ChatTokenizer, "prompt")
    messages = [{"role": "user", "content": "Count."}]
    list(server.client.chat.completions.create(model=server.name, messages=messages, **LONG, **watched))
    assert sum("Count." in text for text in calls) == 1
