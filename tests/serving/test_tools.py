import json

import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from servers import serving
from support import load, train, write_lines


def tool(name):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(name, city):
    return {"id": "123456789", "type": "function", "function": {"name": name, "arguments": {"city": city}}}


def user(text):
    return {"role": "user", "content": text}


TOOLS = [tool("weather"), tool("time")]
ONE, TWO = [call("weather", "Oslo")], [call("weather", "Oslo"), call("time", "Rome")]
CHATS = [
    [
        user("Weather?"),
        {"role": "assistant", "tool_calls": ONE},
        {"role": "tool", "tool_call_id": "123456789", "content": "cold"},
        {"role": "assistant", "content": "It is cold."},
    ],
    [user("Both, please!"), {"role": "assistant", "content": "Let me look.", "tool_calls": TWO}],
    [user("Time"), {"role": "assistant", "tool_calls": TWO[1:]}],
    [user("Hi"), {"role": "assistant", "content": "Hello."}],
]


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """ask(messages, **options): the choice of a tiny model that has learned the chats. A stream must give the same."""
    folder = tmp_path_factory.mktemp("tools")
    rows = write_lines(folder / "chats.jsonl", [{"messages": each, "tools": TOOLS} for each in CHATS])
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    settings = {"recipe": "sft", "data.train": rows, "data.validation_fraction": 0, "data.max_length": 600}
    settings |= {"model.name": None, "model.type": "llama", "model.pretrained": False}
    settings |= {f"model.config.{key}": value for key, value in shape.items()}
    settings |= {"tokenizer.vocab_size": 400, "optimizer.lr": 5e-3, "train.precision": "fp32"}
    run = train(folder / "run", settings | {"train.epochs": None, "train.steps": 150, "train.batch_size": 4})

    def choice(messages, **options):
        chats = server.client.chat.completions
        options = {"model": server.name, "messages": messages, "tools": TOOLS} | options
        [whole] = chats.create(**options).choices
        state = ChatCompletionStreamState()
        for chunk in chats.create(**options, stream=True):
            state.handle_chunk(chunk)
        [streamed] = state.current_completion_snapshot.choices
        assert summary(streamed) == summary(whole)
        return streamed if options.get("user") == "streams" else whole

    choice.model, choice.end_id = run.model, load(run.model).config.eos_token_id
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        with serving(run.folder) as server:
            yield choice


def summary(choice):
    calls = [
        (each.function.name, *json.loads(each.function.arguments).values()) for each in choice.message.tool_calls or ()
    ]
    return choice.message.content, calls, choice.finish_reason


@pytest.mark.parametrize("client", ["waits", "streams"])
def test_a_call_is_made_and_its_result_is_answered(ask, client):
    choice = ask([user("Weather?")], user=client)
    assert summary(choice) == (None, [("weather", "Oslo")], "tool_calls")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "cold"}
    assert summary(ask([user("Weather?"), choice.message, result])) == ("It is cold.", [], "stop")


def test_several_calls_follow_a_text_unless_only_one_is_wanted(ask):
    both = ask([user("Both, please!")])
    assert summary(both) == ("Let me look.", [("weather", "Oslo"), ("time", "Rome")], "tool_calls")
    assert len({each.id for each in both.message.tool_calls}) == 2
    first = ask([user("Both, please!")], parallel_tool_calls=False)
    assert summary(first) == ("Let me look.", [("weather", "Oslo")], "tool_calls")


def test_a_model_that_was_then_tuned_on_preferences_still_calls(ask):
    pairs = write_lines("pairs.jsonl", [{"prompt": "Hi", "chosen": "Hello.", "rejected": "It is cold."}])
    settings = {"recipe": "dpo", "model.name": ask.model, "data.train": pairs, "data.max_length": 600}
    run = train("run", settings | {"data.validation_fraction": 0, "train.steps": 1, "train.batch_size": 1})
    with serving(run.folder) as server:
        answer = server.client.chat.completions.create(model=server.name, messages=[user("Weather?")], tools=TOOLS)
    assert summary(answer.choices[0]) == (None, [("weather", "Oslo")], "tool_calls")


def test_tool_choice_is_honoured(ask):
    assert summary(ask([user("Hi")], tool_choice="auto")) == ("Hello.", [], "stop")
    _, calls, reason = summary(ask([user("Hi")], tool_choice="required"))
    assert (calls[0][0] in ("weather", "time"), reason) == (True, "tool_calls")
    named = ask([user("Weather?")], tool_choice={"type": "function", "function": {"name": "time"}})
    assert [each.function.name for each in named.message.tool_calls] == ["time"]
    unarmed = summary(ask([user("Weather?")], tool_choice="none", max_tokens=60))
    assert unarmed == summary(ask([user("Weather?")], tools=[], max_tokens=60))
    assert unarmed[1] == []


def test_a_call_that_is_cut_short_is_text_and_one_that_goes_wrong_is_an_error(ask):
    content, calls, reason = summary(ask([user("Weather?")], max_tokens=16))
    assert (content.startswith("<tool_call>"), calls, reason) == (True, [], "length")
    with pytest.raises(openai.BadRequestError, match="demands a call to weather or time, and the model wrote"):
        ask([user("Hi")], tool_choice="required", logit_bias={ask.end_id: 100})


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "other"}}}, "not among the tools"),
        ({"tool_choice": "required", "tools": []}, "not among the tools"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": "time", "strict": True}}]}, "strict=True is not"),
        ({"messages": [user("a") | {"tool_calls": ONE}]}, "only an assistant's"),
        ({"messages": [user("a"), {"role": "assistant"}]}, "needs a content"),
    ],
)
def test_what_cannot_be_honoured_is_refused(ask, options, said):
    with pytest.raises(openai.BadRequestError, match=said):
        ask(**{"messages": [user("Hi")]} | options)


def test_a_model_whose_template_has_no_tools_refuses_them(served):
    server = served("chat")
    with pytest.raises(openai.BadRequestError, match="leaves out the tools"):
        server.client.chat.completions.create(model=server.name, messages=[user("Hi")], tools=TOOLS)
