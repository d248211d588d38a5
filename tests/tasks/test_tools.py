import json
import math
import re
from pathlib import Path

import pytest
import transformers
from support import cli, json_lines, llama_with, one_epoch, train, write_lines

from accel_train.config.resolving import resolve
from accel_train.data.chat.calls import CallFormat
from accel_train.data.chat.messages import Chat
from accel_train.data.chat.template import ChatTemplate
from accel_train.data.chat.tokenizer import ChatTokenizer
from accel_train.data.records import Record
from accel_train.inference.dry_run import DryRunPredictor
from accel_train.metrics.calls import call_scorer
from accel_train.plan.model import build_task, new_spec
from accel_train.tasks.outputs import ToolCall

MARKERS = ["<|open|>", "<|close|>", "[CALLS]", "[ARGS]", "<|q|>"]


def template(calls="", before="", after=""):
    """A template in which `calls` writes the function `f`."""
    loop = "{% for c in m.tool_calls %}{% set f = c.function %}" + calls + "{% endfor %}"
    written = "{% if m.tool_calls %}" + before + loop + after + "{% endif %}" if calls else ""
    return (
        "{{ tools | tojson if tools }}" * bool(calls)
        + "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}"
        + written
        + "<|close|>\n{% endfor %}{{ '<|open|>assistant\\n' if add_generation_prompt }}"
    )


PAIRS = "{% for k, v in f.arguments.items() %}"
BARE = "{{ v if v is string else v | tojson }}"
COMMA = "{{ ', ' if not loop.last }}"
OWN_QUOTES = (
    "{% macro show(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
# Each writes its calls as the family does.
FAMILIES = {
    "hermes": template("{{ '\\n' }}<tool_call>\n{{ f | tojson }}\n</tool_call>"),
    "llama": "{{ raise_exception('One call') if messages[-1].tool_calls | length > 1 }}"
    + template("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"),
    "mistral": template("{{ dict(f, id=c.id) | tojson }}" + COMMA, "[CALLS] [", "]"),
    "mistral small": template("[CALLS]{{ f.name }} id {{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
    "deepseek": template("<call>{{ f.name }}\n```json\n{{ '' + f.arguments }}\n```</call>", "[CALLS]", "</calls>"),
    "qwen coder": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + (PAIRS + "<parameter={{ k }}>\n" + BARE + "\n</parameter>\n{% endfor %}")
        + "</function>\n</tool_call>"
    ),
    "glm": template("[CALLS]{{ f.name }}" + PAIRS + "<key>{{ k }}</key><v>" + BARE + "</v>{% endfor %}</call>"),
    "gemma": OWN_QUOTES + template("[CALLS]call:{{ f.name }}{{ show(f.arguments) }}</call>"),
    "python": template(
        "{{ f.name }}(" + PAIRS + "{{ k }}={{ '%r' % (v,) }}" + COMMA + "{% endfor %})" + COMMA, "[CALLS][", "]"
    ),
}
ARGUMENTS = {"city": ' São "Paulo"\n日本 } ', "zip": "01", "code": "7", "days": -2.5, "on": [True, {"at": None}, "a"]}
PROPERTIES = {"code": {"type": "string"}, "days": {"type": "number"}}
TOOLS = [{"type": "function", "function": {"name": "get.weather", "parameters": {"properties": PROPERTIES}}}]


def calling(*calls, content=""):
    made = [
        {"id": f"call{at:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for at, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": made}


def said(role, content):
    return {"role": role, "content": content}


def hermes(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


CHAT = [
    said("user", "Cold?"),
    calling(("weather", {"city": "Oslo"}), ("time", {})),
    said("tool", "4"),
    said("tool", "noon"),
    said("assistant", "Yes."),
]
WEATHER = [{"type": "function", "function": {"name": "weather"}}]


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    """A chat model whose template knows no tools."""
    folder, tokenizer = tmp_path_factory.mktemp("chat"), transformers.AutoTokenizer.from_pretrained(tiny("llama"))
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.chat_template = template()
    return llama_with(tokenizer, tiny("llama"), folder)


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.fixture(scope="module")
def opened(tokenizer):
    tokens = ChatTokenizer(tokenizer, parse_special_tokens=False)
    return lambda text: ChatTemplate(tokenizer, tokens, text, {}, [])


@pytest.fixture(scope="module")
def hermes_format(opened):
    return CallFormat.of(opened(FAMILIES["hermes"]))


def task_of(model, *words, recipe="sft"):
    settings = resolve([f"recipe={recipe}", f"model.name={model}", *words], demo_by_default=False).settings
    return build_task(new_spec(settings, None), settings)


def sft(model, *rows):
    data = {"data.train": write_lines("chats.jsonl", rows), "data.validation_fraction": 0}
    return {"recipe": "sft", "model.name": model, "data.max_length": 400, **data}


def marked(settings):
    """The first example, with what is scored in brackets."""
    return cli("preview", "--count", 1, **settings | {"data.shuffle": False}).stdout


@pytest.mark.parametrize("family", FAMILIES)
def test_calls_come_back_from_a_family_s_tokens_and_none_of_them_is_streamed_as_text(model, tokenizer, family):
    Path("own.jinja").write_text(FAMILIES[family])
    task, is_single = task_of(model, "task.chat_template=own.jinja"), family == "llama"
    calls = [ToolCall("get.weather", ARGUMENTS), ToolCall("now", {}), ToolCall("add", {"a": 1})][
        : 1 if is_single else 3
    ]
    answer = calling(*calls, content="" if is_single else "One <b>moment</b>.")
    record = Record({"messages": [said("user", "Hi"), answer], "tools": json.dumps(TOOLS)}, "")
    ((asked, reference),) = task.questions(record)
    ids = task.encode([record])["target"].values.tolist()
    ids = ids[: ids.index(tokenizer.convert_tokens_to_ids("<|close|>"))]

    def output(tokens):
        return task.predict(DryRunPredictor(None, None, None, [0], outputs=[tokens]), [asked])[0]

    whole = output(ids)
    assert (whole.tool_calls, whole.content, whole.unfinished) == (calls, answer["content"], "")
    assert whole.text == reference
    for so_far in (output(ids[:end]) for end in range(len(ids))):
        assert whole.content.startswith(so_far.content)
        assert calls[: len(so_far.tool_calls or [])] == (so_far.tool_calls or [])
        assert so_far.tool_calls or so_far.content + so_far.unfinished == so_far.text
    assert output(tokenizer.encode("Plain<|open|> words")).text == "Plain words"


@pytest.mark.parametrize(
    "bad",
    [
        '{"name": "f", "arguments": {"a": }}',
        '{"name": "f", "arguments": {"a": "b}}',
        '{"name": "f", "arguments": [1]}',
        '{"name": 3, "arguments": {}}',
        '{"name": "f"}',
        '{"name": "f", "arguments": {"a": NaN}}',
        '{"name": "f", "arguments": {"a": "\\ud800"}}',
        '{"name": "f", "arguments": {}} and more',
        pytest.param('{"a": ' + "[" * 5000, id="deep"),
        "f()",
    ],
)
def test_a_malformed_call_stays_text_beside_a_sound_one(hermes_format, bad):
    text = f"So <tool_call>\n{bad}\n</tool_call>"
    assert hermes_format.read(text) == (text, [], "")
    assert hermes_format.read(f"{text}\n{hermes('g')} Done.") == (f"{text}\nDone.", [("g", {})], "")


def test_a_call_is_read_however_its_json_is_laid_out_unless_it_is_only_thought_of(hermes_format):
    text = '<tool_call>{ "arguments": "{\\"a\\": \\"</tool_call>\\"}",\n"name":"f"}</tool_call>'
    assert hermes_format.read(text) == ("", [("f", {"a": "</tool_call>"})], "")
    thought = f"<think>{hermes('f')}</think>"
    assert hermes_format.read(thought + hermes("g")) == (thought, [("g", {})], "")
    assert hermes_format.read(f"{hermes('f')}\nAnd {hermes('g')[:20]}") == ("And", [("f", {})], f" {hermes('g')[:20]}")


def test_json_that_is_no_call_is_an_answer_where_calls_have_no_marker(opened):
    read = CallFormat.of(opened(FAMILIES["llama"])).read
    for text in ('{"name": "Ada"}', 'Write {"name": "f", "parameters": {}}'):
        assert read(text) == (text, [], "")


def test_a_format_that_would_be_read_wrongly_is_not_read(opened):
    assert CallFormat.of(opened(template())) is None
    assert CallFormat.of(opened(template("[CALLS]{{ f.name }}{{ f.arguments | tojson | upper }}"))) is None


def test_calls_are_scored_as_values(hermes_format):
    wanted = hermes("f", a=1, b={"c": [True], "d": "x"})
    rows = [
        (f"Sure. {hermes('f', b={'d': 'x', 'c': [True]}, a=1.0)}", wanted),
        (hermes("g") + hermes("f"), hermes("f") + hermes("g")),
        (hermes("f", a=1, b={"c": [1], "d": "x"}), wanted),
        (hermes("f", a="1", b={"c": [True], "d": "x"}), wanted),
        (hermes("g", a=1, b={"c": [True], "d": "x"}), wanted),
        (wanted + wanted, wanted),
        (wanted[:-5], wanted),
        ("No.", wanted),
        ("Hello.", "Hi."),
        (wanted, "Hi."),
        (wanted[:20], "Hi."),
    ]
    score = call_scorer(hermes_format)
    expected = {"call_accuracy": 2 / 8, "call_name_accuracy": 4 / 8, "no_call_accuracy": 1 / 3}
    assert score(*zip(*rows, strict=True)) == score(*zip(*rows * 2, strict=True)) == expected
    undefined = {"call_accuracy": math.nan, "call_name_accuracy": math.nan, "no_call_accuracy": 1}
    assert score(["a"], ["b"]) == pytest.approx(undefined, nan_ok=True)


def test_a_template_without_tools_gets_them_and_other_chats_keep_their_tokens(model, tiny):
    listed = f"You can call these functions:\n<tools>\n{json.dumps(WEATHER[0])}\n</tools>\nWrite each call as:\n"
    calls = f"{hermes('weather', city='Oslo')}\n{hermes('time')}"
    results = "<tool_response>\n4\n</tool_response>\n<tool_response>\nnoon\n</tool_response>"
    with_tools = {"messages": CHAT, "tools": WEATHER}
    text = marked(sft(model, with_tools | {"system": "Be brief."}))
    assert f"<|open|>system\nBe brief.\n\n{listed}" in text
    assert f"⟦{calls}<|close|>⟧\n<|open|>user\n{results}<|close|>\n<|open|>assistant\n⟦Yes.<|close|>⟧" in text
    text = marked(sft(tiny("gpt2"), with_tools))
    assert f"System:\n{listed}" in text
    assert f"⟦{calls}<|endoftext|>⟧\n\nUser:\n{results}\n\nAssistant:\n⟦Yes." in text

    plain = [{"messages": [said("system", "A"), CHAT[0], CHAT[2], CHAT[-1]]}] * 1001  # so the tools come late
    for base in (model, tiny("gpt2")):
        assert one_epoch(sft(base, *plain, with_tools))[0] == one_epoch(sft(base, plain[0]))[0]


def test_a_template_gets_only_what_it_lacks(opened):
    def extended(text):
        preamble = opened(text).tool_preamble()
        return opened(preamble + text).checked(Chat(CHAT, WEATHER, ""))

    assert opened(FAMILIES["hermes"]).tool_preamble() == ""
    no_tools = extended(FAMILIES["glm"].replace("tools | tojson if tools", "''"))
    assert "<tools>" in no_tools
    assert "<tool_call>" not in no_tools
    assert "<tools>" not in extended("{{ tools | tojson }}" + template())
    no_system = extended("{{ raise_exception('No system') if messages[0].role == 'system' }}" + template())
    assert re.match(r"(?s)<\|open\|>user\nYou can call .*</tool_call>\n\nCold\?", no_system)


def test_every_scored_answer_is_asked_for_after_its_true_history(model):
    messages = [said("assistant", "Hello."), *CHAT[:-1], CHAT[-1] | {"weight": 0}, CHAT[0], said("assistant", "No.")]
    record = Record({"messages": [*messages, said("user", "Bye.")], "tools": json.dumps(WEATHER)}, "")

    def asked(task, record):
        return [(Chat.of(each).messages, Chat.of(each).tools, answer) for each, answer in task.questions(record)]

    first = (messages[:2], WEATHER, f"{hermes('weather', city='Oslo')}\n{hermes('time')}")
    assert asked(task_of(model), record) == [first, (messages[:-1], WEATHER, "No.")]
    assert asked(task_of(model, "task.loss_on=last"), record) == [(messages[:-1], WEATHER, "No.")]
    pair = Record({"source": CHAT[:1], "chosen": [calling(("time", {}))], "rejected": "Yes."}, "")
    assert asked(task_of(model, recipe="dpo"), pair) == [(CHAT[:1], None, hermes("time"))]


def test_a_conversation_is_taken_in_openai_s_form(model):
    sent = calling(("weather", '{"city": "Oslo"}'), ("time", ""), content=None) | {"refusal": None}
    result = {"role": "tool", "tool_call_id": "call00000", "content": [{"type": "text", "text": "4"}]}
    chat = Chat.of(task_of(model).conversation([CHAT[0], sent, result], "messages", WEATHER))
    assert (chat.messages, chat.tools) == ([*CHAT[:2], CHAT[2] | {"tool_call_id": "call00000"}], WEATHER)


def test_a_model_learns_to_call_and_is_scored_on_it_only_where_the_data_has_tools(model):
    rows = [CHAT[:2], CHAT, [said("user", "Hi"), said("assistant", "Hello.")]]
    settings = sft(model, *({"messages": row, "tools": WEATHER} for row in rows)) | {"data.validation": "chats.jsonl"}
    run = train("run", settings | {"train.epochs": 120, "optimizer.lr": 0.01, "generation.max_new_tokens": 120})
    assert [run.values(f"eval/{name}_accuracy") for name in ("call", "call_name", "no_call")] == [[1], [1], [1]]
    [card] = json.loads((run.folder / "scores.json").read_text())
    assert card["scores"]["call_accuracy"]["baselines"]["never calling a tool"]["value"] == 0
    assert len(card["worst"]) == len(rows)

    calls = [each["function"] for each in CHAT[1]["tool_calls"]]
    outputs = json_lines(cli("generate", "run", "--json", "--input", "chats.jsonl").stdout)
    assert [each.get("tool_calls") for each in outputs] == [calls, None, None]
    assert [each["output"] for each in outputs[1:]] == ["Yes.", "Hello."]

    pipeline = transformers.pipeline("text-generation", model=str(run.model), max_new_tokens=120)
    sent = calling(("weather", '{"city": "Oslo"}'), ("time", "{}"), content=None)
    for messages, output in zip((CHAT[:1], [CHAT[0], sent, *CHAT[2:4]]), outputs, strict=False):
        assert pipeline(messages, tools=WEATHER)[0]["generated_text"][-1]["content"] == output["output"]

    plain = train("plain", sft(model, {"messages": rows[2]}) | {"data.validation": "chats.jsonl", "train.steps": 1})
    assert plain.values("eval/loss")
    assert not plain.values("eval/no_call_accuracy")
    assert transformers.AutoTokenizer.from_pretrained(plain.model).chat_template == template()
