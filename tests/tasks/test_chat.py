import csv
import datetime
import json
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from support import (
    assert_trains_as_plain_pytorch,
    cli,
    json_lines,
    llama_with,
    load,
    mean_loss,
    one_epoch,
    refusal,
    train,
    write_lines,
)

from accel_train.config.resolving import resolve
from accel_train.data.chat.messages import Chat
from accel_train.data.chat.tokenizer import ChatTokenizer
from accel_train.data.records import Record
from accel_train.errors import UserError
from accel_train.plan.model import build_task, new_spec

CUE = "{{ '<|open|>assistant\\n' if add_generation_prompt }}"
PLAIN = "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>\n{% endfor %}" + CUE
# Only the last answer keeps its thoughts, and it gets empty ones if it has none.
FORGETFUL = (
    "{% for m in messages %}<|open|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}"
    "{% set thought, _, answer = m.content.rpartition('</think>') %}"
    "{{ (thought or '<think>' + m.get('reasoning_content', '')) + '</think>' if loop.last }}{{ answer }}"
    "{% else %}{{ m.content }}{% endif %}<|close|>\n{% endfor %}"
    + CUE
    + "{{ '<think></think>' if add_generation_prompt and thinking is false }}"
)
MARKED = FORGETFUL.replace("{% set", " {%- generation -%} {% set").replace("{% else", "{% endgeneration %}{% else")
# No answer keeps its thoughts, not even the last.
THOUGHTLESS = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
WITH_TOOLS = "{{ tools | tojson if tools }}" + PLAIN.replace(
    "<|close|>", "{{ m.tool_calls | tojson if m.tool_calls }}<|close|>"
)
CALLS = [{"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}]
TOOLS = [{"type": "function", "function": {"name": "weather"}}]


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


TWO_ANSWERS = turns("Name a type.", "The list type.", "Another?", "Naïve  sets\n")


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    """A chat model whose end of turn is not yet among its eos ids."""
    folder, tokenizer = tmp_path_factory.mktemp("chat"), transformers.AutoTokenizer.from_pretrained(tiny("llama"))
    tokenizer.add_tokens(["<|open|>", "<|close|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = PLAIN
    return llama_with(tokenizer, tiny("llama"), folder)


@pytest.fixture(scope="module")
def tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.fixture
def chats(model):
    """chats(*rows): settings for these records; a list is a record's messages."""

    def settings(*rows, **more):
        rows = [{"messages": row} if isinstance(row, list) else row for row in rows]
        data = {"data.train": write_lines("chats.jsonl", rows), "data.validation_fraction": 0}
        return {"recipe": "sft", "model.name": model, **data, **{key.replace("__", "."): more[key] for key in more}}

    return settings


def shown(tokenizer, example):
    """The example's text, with what is scored in «guillemets»."""
    pairs = list(zip(example["input_ids"], example["labels"], strict=True))
    assert all(label in (token, -100) for token, label in pairs)
    flags = "".join("-" if label == -100 else "x" for _, label in pairs)
    runs = [
        (run[0][0], tokenizer.decode(example["input_ids"][slice(*run.span())])) for run in re.finditer("x+|-+", flags)
    ]
    return "".join(f"«{text}»" if kind == "x" else text for kind, text in runs)


def scored(tokenizer, settings):
    return [re.findall("(?s)«(.*?)»", shown(tokenizer, example)) for example in one_epoch(settings)]


def read(path, **settings):
    """The chats of a file, as the task takes them."""
    rows = json_lines(
        cli("records", "recipe=sft", f"data.train={path}", "data.validation_fraction=0", **settings).stdout
    )
    return [Chat.of(Record(row, "")).messages for row in rows]


def task_of(model, *words):
    settings = resolve(["recipe=sft", f"model.name={model}", *words], demo_by_default=False).settings
    return build_task(new_spec(settings, None), settings)


def write_table(path, rows, **options):
    with Path(path).open("w", newline="") as file:
        csv.writer(file, **options).writerows(rows)
    return path


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Add.\n\n1 2", "response": "3"},
        {"source": "some corpus", "Question": "Add.\n\n1 2", "Answer": "3"},
        {"input": "Add.\n\n1 2", "output": "3"},
        {"instruction": "Add.", "input": "1 2", "output": "3"},
        {"instruction": "Add.\n\n1 2", "input": "", "output": "3"},
        {"instruction": "Add.", "context": "1 2", "response": "3", "messages": None},
        {"prompt": "only a title", "messages": turns("Add.\n\n1 2", "3")},
        {"conversations": [{"from": "human", "value": "Add.\n\n1 2"}, {"from": "GPT", "value": "3", "weight": None}]},
        {"messages": turns([{"type": "text", "text": "Add.\n\n"}, {"type": "text", "text": "1 2"}], [{"text": "3"}])},
    ],
)
def test_every_layout_and_format_gives_the_same_chat(row):
    row = row | {"system_prompt": "Be brief."}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "a.parquet")
    cells = [json.dumps(value) if isinstance(value, list) else value for value in row.values()]
    for path in (write_lines("a.jsonl", [row]), "a.parquet", write_table("a.csv", [row, cells], delimiter=";")):
        assert read(path) == [[{"role": "system", "content": "Be brief."}, *turns("Add.\n\n1 2", "3")]]


def test_a_table_may_have_no_header_or_only_messages():
    assert read(write_lines("a.tsv", ["Hi\tHello"])) == [turns("Hi", "Hello")]
    assert read(write_table("a.csv", [["messages"], [json.dumps(TWO_ANSWERS)]])) == [TWO_ANSWERS]


def test_a_named_column_decides_the_layout():
    path = write_lines("a.jsonl", [{"q": "Hi", "output": "Hello", "messages": turns("a", "b"), "log": TWO_ANSWERS}])
    assert read(path, **{"data.source_field": "q"}) == [turns("Hi", "Hello")]
    assert read(path, **{"data.messages_field": "log"}) == [TWO_ANSWERS]
    for key in ("data.source_field", "data.messages_field"):
        assert "no column typo" in refusal("records", "recipe=sft", f"data.train={path}", f"{key}=typo")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (turns("Anyone?"), "no answer"),
        ([], "no messages"),
        (None, "messages is empty or null"),
        (str(TWO_ANSWERS), "not valid JSON"),
        (["Hi", "Hello"], "not a list of objects"),
        ([*turns("a", "b"), {"role": "asistant", "content": "c"}], "message 3 has the role 'asistant'"),
        (turns("a", None), "message 2 needs a role and a content"),
        (turns([{"type": "image_url", "image_url": "cat.png"}], "A cat"), "only text"),
        (turns([{"type": "image", "text": ""}], "A cat"), "only text"),
        ([{"role": "user", "content": "a", "images": ["cat.png"]}, turns("", "A cat")[1]], "message 1 has images"),
        ([*turns("a"), {"role": "assistant", "function_call": {"name": "f", "arguments": "{x"}}], "arguments .* JSON"),
        ([*turns("a"), {"role": "assistant", "content": "b", "weight": 0.5}], "not 0 or 1"),
        ([*turns("a"), {"role": "assistant", "content": "b", "label": False}], "marked as bad by its label"),
    ],
)
def test_a_bad_chat_is_refused_at_its_line_or_skipped(chats, messages, reason):
    settings = chats(TWO_ANSWERS, {"messages": messages, "id": 2})
    assert re.search(f"chats.jsonl:2: .*{reason}", refusal("records", **settings))
    assert json_lines(cli("records", "data.on_bad_record=skip", **settings).stdout) == [{"messages": TWO_ANSWERS}]


@pytest.mark.quick
def test_the_ids_are_the_templates_and_only_answers_and_their_ends_are_scored(chats, tokenizer):
    messages = [{"role": "system", "content": "Be brief."}, *TWO_ANSWERS, *turns("Thanks")]
    (example,) = one_epoch(chats(messages))
    assert example["input_ids"] == tokenizer.apply_chat_template(messages)["input_ids"]
    assert shown(tokenizer, example) == (
        "<|open|>system\nBe brief.<|close|>\n<|open|>user\nName a type.<|close|>\n"
        "<|open|>assistant\n«The list type.<|close|>»\n<|open|>user\nAnother?<|close|>\n"
        "<|open|>assistant\n«Naïve  sets\n<|close|>»\n<|open|>user\nThanks<|close|>\n"
    )
    assert scored(tokenizer, chats(messages, task__loss_on="last")) == [["Naïve  sets\n<|close|>"]]


def test_a_greeting_and_an_answer_of_weight_zero_are_only_read(chats, tokenizer):
    wrong = {"role": "assistant", "content": "Wrong", "weight": 0}
    messages = [{"role": "assistant", "content": "Welcome"}, *turns("Hi"), wrong, *turns("No", "")]
    assert scored(tokenizer, chats(messages)) == [["<|close|>"]]


def contexts(settings):
    """The ids before each scored answer, over all the examples."""
    return [
        example["input_ids"][:at]
        for example in one_epoch(settings)
        for at, label in enumerate(example["labels"])
        if label != -100 and example["labels"][at - 1] == -100
    ]


@pytest.mark.parametrize("template", [FORGETFUL, MARKED, THOUGHTLESS])
def test_a_template_that_rewrites_earlier_turns_trains_each_after_its_own_prompt(chats, tokenizer, template):
    rows = [turns("a", "<think>hm</think>b", "c", "<think>so</think>d", "Thanks"), turns("e", "<think>ah</think>f")]
    settings = chats(*rows, task__chat_template=template)
    said = [[f"{message['content']}<|close|>"] for row in rows for message in row[1::2]]
    assert scored(tokenizer, settings) == said
    asked = [rows[0][:1], rows[0][:3], rows[1][:1]]
    prompts = tokenizer.apply_chat_template(asked, chat_template=template, add_generation_prompt=True)
    assert contexts(settings) == prompts["input_ids"]
    assert scored(tokenizer, settings | {"task.loss_on": "last"}) == said[1:]


def test_answers_share_an_example_as_far_as_the_template_leaves_them_alone(chats, tokenizer):
    plain = turns("a", "b", "c", "<think>so</think>d", "e", "f", "g", "h")
    said = scored(tokenizer, chats(plain, task__chat_template=THOUGHTLESS))
    assert said == [["<think>so</think>d<|close|>"], ["b<|close|>", "f<|close|>", "h<|close|>"]]
    marked = scored(tokenizer, chats(TWO_ANSWERS, task__chat_template=MARKED))
    assert marked == [["The list type.<|close|>", "<think></think>Naïve  sets\n<|close|>"]]


def test_an_answer_goes_on_from_a_thought_that_the_prompt_opens(chats, tokenizer):
    template = THOUGHTLESS + "{{ '<think>\\n' if add_generation_prompt }}"
    examples = one_epoch(chats(turns("a", "<think>hm</think>b", "c", "d"), task__chat_template=template))
    assert [shown(tokenizer, each).rpartition("assistant\n")[2] for each in examples] == [
        "<think>\n«hm</think>b<|close|>»\n",
        "<think>\n«</think>\n\nd<|close|>»\n",
    ]


def test_an_answer_s_own_thought_follows_no_empty_one(chats, tokenizer):
    template = PLAIN.replace("{{ m.content }}", "{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}")
    template += "{{ '<think>' if add_generation_prompt }}"
    settings = chats(turns("a", "<think>hm</think>b"), turns("c", "d"), task__chat_template=template)
    assert scored(tokenizer, settings) == [["hm</think>b<|close|>"], ["</think>d<|close|>"]]


def test_an_answer_ends_where_the_next_turn_opens_if_the_template_writes_no_end(chats):
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
    template += "{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    call = {"role": "assistant", "tool_calls": CALLS}
    rows = [turns("a", "b", "c", "d"), [*turns("e"), call, {"role": "tool", "content": "4"}, turns("", "f")[1]]]
    settings = chats(*rows, task__chat_template=template, task__special_tokens="<|user|>,<|assistant|>,<|tool|>")
    run = train("run", settings | {"train.steps": 1})
    own = transformers.AutoTokenizer.from_pretrained(run.model)
    assert [shown(own, each) for each in one_epoch(settings)] == [
        "<|user|>a<|assistant|>«b<|user|>»c<|assistant|>«d<|user|>»",
        f"<|user|>e<|assistant|>«{json.dumps(CALLS)}<|tool|>»4<|assistant|>«f<|user|>»",
    ]
    assert own.convert_ids_to_tokens(load(run.model).generation_config.eos_token_id)[:2] == ["<|user|>", "<|tool|>"]


def test_a_chat_of_several_examples_counts_as_one_record(chats, tokenizer):
    rows = [turns("a", "b", "c", "d", "e", "f"), turns("a", "g", "c", "long " * 50), turns("a", "h", "c", "i")]
    settings = chats(*rows, task__chat_template=FORGETFUL, task__template_kwargs__thinking=False, data__max_length=90)
    assert scored(tokenizer, settings) == [[f"{answer}<|close|>"] for answer in "bdfhi"]
    assert re.search(r"chats.jsonl:2: .* as are 0 more", refusal("preview", "data.on_too_long=stop", **settings))
    assert len(one_epoch(settings | {"data.on_too_long": "truncate"})) == 7

    examples = one_epoch(settings)
    settings |= {"data.validation": "chats.jsonl", "train.steps": 1, "optimizer.lr": 0, "generation.max_new_tokens": 1}
    run = train("run", settings | {"train.precision": "fp32"})
    assert "1 of 3 train records are skipped" in run.messages
    assert "5 examples" in run.messages
    assert run.facts["train_records"] == 3
    assert run.values("eval/loss") == pytest.approx([mean_loss(load(run.model), examples).item()], rel=1e-5)


@pytest.mark.parametrize(
    ("written", "answer", "part"),
    [
        ("m.content.split('###')[0]", {"content": "Blue.###And why."}, "content"),
        ("m.content }}{{ m.tool_calls[0] | tojson if m.tool_calls", {"tool_calls": CALLS * 2}, "tool_calls"),
        ("m.content }}{{ m.tool_calls[0].function.name if m.tool_calls", {"tool_calls": CALLS}, "tool_calls"),
    ],
)
def test_a_template_may_not_drop_a_part_of_an_answer(chats, written, answer, part):
    settings = chats(
        [*turns("a"), {"role": "assistant", **answer}], task__chat_template=PLAIN.replace("m.content", written)
    )
    assert f"chats.jsonl:1: the chat template leaves out a part of the {part} of message 2" in refusal(
        "preview", **settings
    )


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]},
        {"prompt": "c", "response": "d", "chat_history": turns("a", "b"), "images": [], "label": True},
        {"messages": turns("c", "d"), "history": [["a", "b"]], "label": "geography", "reasoning": "off"},
        {"prompt": turns("a"), "completion": turns("a", "b", "c", "d")[1:], "history": []},
        {"prompt": "a", "response": turns("a", "b", "c", "d")},
        {"messages": turns("a", "b", "c", "d"), "chosen": turns("a", "b", "c", "d"), "rejected": turns("a", "no")},
    ],
)
def test_earlier_turns_are_read_from_any_layout_and_format(row):
    row = row | {"system": "Be brief."}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "a.parquet")
    cells = [json.dumps(value) if isinstance(value, list) else value for value in row.values()]
    for path in (write_lines("a.jsonl", [row]), "a.parquet", write_table("a.csv", [row, cells])):
        assert read(path) == [[{"role": "system", "content": "Be brief."}, *turns("a", "b", "c", "d")]]


def test_answers_within_a_prompt_and_flagged_ones_are_only_read(chats, tokenizer):
    listed = {"prompt": turns("a", "b", "c"), "completion": turns("", "d")[1:]}
    flagged = turns("a", "b", "c", "d")
    flagged[1]["train"] = False
    assert one_epoch(chats(listed)) == one_epoch(chats(flagged))
    assert scored(tokenizer, chats(listed)) == [["d<|close|>"]]


def test_both_a_context_and_an_input_follow_the_prompt():
    path = write_lines("a.jsonl", [{"instruction": "a", "context": "b", "input": "c", "output": "d"}])
    assert read(path) == [turns("a\n\nb\n\nc", "d")]


def test_metadata_on_a_message_changes_nothing(chats):
    noted = [each | {"id": "m1", "created": datetime.datetime(2024, 5, 1), "toxic": False} for each in TWO_ANSWERS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"messages": noted}]), "a.parquet")
    settings = chats(TWO_ANSWERS)
    assert one_epoch(settings | {"data.train": "a.parquet"}) == one_epoch(settings)


@pytest.mark.parametrize(
    "written", ["c.function.arguments | tojson", "c.function.arguments", "'' + c.function.arguments"]
)
def test_calls_to_tools_are_the_same_however_they_were_saved(chats, tokenizer, written):
    template = "{{ tools | tojson }}" + PLAIN.replace(
        "<|close|>", "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ " + written + " }}{% endfor %}<|close|>"
    )
    function, schemas = CALLS[0]["function"], [TOOLS[0]["function"]]
    as_text = function | {"arguments": '{"city":"Oslo"}'}

    def chat(call, role="tool"):
        return [*turns("Cold?"), {"role": "assistant", **call}, {"role": role, "content": "4"}, turns("", "Yes")[1]]

    share_gpt = [("human", "Cold?"), ("function_call", json.dumps(function)), ("observation", "4"), ("gpt", "Yes")]
    rows = [
        {"messages": chat({"tool_calls": CALLS}), "tools": TOOLS},
        {"messages": chat({"tool_calls": [{"function": as_text}]}), "tools": list(map(json.dumps, TOOLS))},
        {"messages": chat({"tool_calls": json.dumps(CALLS)}), "tools": json.dumps(TOOLS)},
        {"messages": chat({"function_call": as_text}, "function"), "functions": schemas},
        {"messages": [{"from": role, "value": text} for role, text in share_gpt], "tools": TOOLS},
    ]
    first, *others = one_epoch(chats(*rows, task__chat_template=template))
    assert others == [first] * 4
    assert re.findall("«(.*?)»", shown(tokenizer, first)) == ['weather{"city": "Oslo"}<|close|>', "Yes<|close|>"]


@pytest.mark.parametrize(
    ("column", "value", "text"),
    [
        ("chat_template_kwargs", {"mood": "cross", "unset": None}, "cross<|open|>user"),
        ("documents", [{"title": "Sky", "text": "It is blue."}], "calm It is blue.<|open|>user"),
        ("complex_cot", "The sky has one.", "«The sky has one.b<|close|>»"),
    ],
)
def test_a_column_for_the_template_is_used_or_named(chats, tokenizer, column, value, text):
    settings = chats({"prompt": "a", "response": "b", column: value})
    assert re.search(f"chats.jsonl:1: .*leaves out .*data.ignore_columns={column}", refusal("preview", **settings))
    assert scored(tokenizer, settings | {"data.ignore_columns": column}) == [["b<|close|>"]]
    template = "{{ mood }}{% for d in documents or [] %} {{ d.text }}{% endfor %}" + PLAIN
    settings["task.chat_template"] = template.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    settings["task.template_kwargs.mood"] = "calm"
    (example,) = one_epoch(settings)
    assert text in shown(tokenizer, example)


def test_a_question_keeps_the_arguments_of_its_chat(model):
    template = "{{ mood }}{{ documents }}" + PLAIN
    task = task_of(model, f"task.chat_template={template}")
    more = {"chat_template_kwargs": '{"mood": "calm"}', "documents": '[{"text": "Sky"}]'}
    asked, _ = task.question(Record({"source": "a", "target": "b", **more}, ""))
    assert Chat.of(asked).variables == {"mood": "calm", "documents": [{"text": "Sky"}]}


@pytest.mark.parametrize(
    ("column", "value", "reason"),
    [
        ("label", False, "marks the answer as bad"),
        ("kto_tag", "False", "marks the answer as bad"),
        ("rejected", True, "marked as rejected"),
        ("chosen", "Another.", "not the one that would be learned"),
        ("Images", ["cat.png"], "only text can be read"),
        ("image_urls", ["cat.png"], "only text can be read"),
        ("is_correct", 0, "marks the answer as bad"),
        ("audio", {"path": "purr.wav"}, "only text can be read"),
        ("history", "None of note.", "not valid JSON"),
    ],
)
def test_a_column_that_forbids_its_record_stops_the_run_by_name(chats, column, value, reason):
    settings = chats({"prompt": "a", "response": "b"}, {"prompt": "a", "response": "c", column: value})
    said = refusal("records", **settings)
    assert re.search(f"chats.jsonl:2: in the column {column}, .*{reason}.*data.ignore_columns={column}", said)
    assert read("chats.jsonl", **{"data.on_bad_record": "skip"}) == [turns("a", "b")]
    assert read("chats.jsonl", **{"data.ignore_columns": column}) == [turns("a", "b"), turns("a", "c")]


def test_a_label_that_numbers_topics_is_no_verdict():
    rows = [["prompt", "response", "label"], *(["a", "b", topic] for topic in range(3))]
    assert read(write_table("topics.csv", rows)) == [turns("a", "b")] * 3
    assert "rated.csv:2: in the column label" in refusal(
        "records", "recipe=sft", f"data.train={write_table('rated.csv', rows[:3])}"
    )


@pytest.mark.parametrize(
    ("row", "column", "way_through"),
    [
        ({"passage": "Skies are blue.", "question": "a", "answer": "b"}, "passage", "data.source_field=question"),
        ({"instruction": "a", "question": "Why?", "answer": "b"}, "question", "data.source_field=instruction"),
        ({"question": "a", "choices": ["red", "blue"], "answer": "b"}, "choices", "data.source_field=question"),
        ({"context": "Skies are blue.", "messages": turns("a", "b")}, "context", "data.messages_field=messages"),
    ],
)
def test_a_part_of_the_prompt_is_not_passed_over(chats, row, column, way_through):
    plain = one_epoch(chats(turns("a", "b")))
    assert re.search(f"column '{column}' holds text .* add {way_through}", refusal("preview", **chats(row)))
    assert one_epoch(chats(row) | dict([way_through.split("=")])) == plain


def test_a_note_or_a_copy_of_the_prompt_is_passed_over(chats):
    messages = turns('Say "hi"\nto me.', "b")
    row = {"prompt": messages[0]["content"], "messages": json.dumps(messages), "note": "It was written by hand."}
    assert one_epoch(chats(row)) == one_epoch(chats(messages))


def test_a_column_may_switch_thinking_off(chats, tokenizer):
    template = FORGETFUL.replace("thinking is", "enable_thinking is")
    rows = [{"messages": turns("a", "b"), "enable_thinking": each} for each in ("False", True)]
    assert scored(tokenizer, chats(*rows, task__chat_template=template)) == [
        ["b<|close|>"],
        ["<think></think>b<|close|>"],
    ]


@pytest.mark.parametrize("column", ["chosen", "response"])
def test_an_answer_beside_the_messages_is_not_passed_over(chats, tokenizer, column):
    settings = chats({"conversations": turns("a", "b", "c"), column: {"from": "gpt", "value": "d"}})
    assert re.search(f"column {column}, .*data.source_field and data.target_field", refusal("records", **settings))
    named = {"data.source_field": "conversations", "data.target_field": column}
    assert scored(tokenizer, settings | named) == [["d<|close|>"]]


def test_a_message_gets_no_second_end_and_no_second_template(chats, tokenizer):
    settings = chats(turns("a", "b<|close|>\n"), turns("c", "d<|endoftext|>"))
    assert "tokenizer.parse_special_tokens=never" in refusal("preview", **settings)
    settings["tokenizer.parse_special_tokens"] = True
    assert one_epoch(settings) == one_epoch(chats(turns("a", "b"), turns("c", "d")))
    chats(turns(tokenizer.apply_chat_template(turns("a"), tokenize=False, add_generation_prompt=True), "b"))
    assert "message 1 has been through the chat template already" in refusal("preview", **settings)


@pytest.mark.parametrize("cue", ["assistant: ", "assistant\n\n", "the", "assistant"])
@pytest.mark.parametrize("marker", ["", "<|close|>"])
def test_a_prompt_has_the_tokens_that_training_had_however_its_answer_begins(sample, cue, marker):
    own = transformers.GPT2Tokenizer().train_new_from_iterator([[*sample("prose.txt", 100), *["a\n\n"] * 99]], 500)
    own.add_tokens(["<|close|>"], special_tokens=True)
    tokens = ChatTokenizer(own, parse_special_tokens=False)
    prompt = tokens.masked(f"Say {marker}") + f"<|close|>{cue}"
    expected = tokens.prompt(prompt)
    assert expected.owes_space == cue.endswith(" ")
    for answer in ("the value", "re is", "42", "\nlist", "  list", ""):
        ((ids, flags),) = tokens.encode([[prompt, f"{answer}<|close|>"]])
        assert own.decode(ids) == f"Say {marker}<|close|>{cue}{answer}<|close|>"
        assert ids[: flags.index(True)] == expected.ids
        assert all(flags[flags.index(True) :])


def test_answers_after_a_space_come_back_as_they_were_learned(chats):
    template = PLAIN.replace("role }}\n", "role }}: ").replace("assistant\\n", "assistant: ")
    pairs = {"Name a word.": "the value", "Name a sign.": "§ 42"}
    rows = [turns(*pair) for pair in pairs.items()]
    run = train("run", chats(*rows, task__chat_template=template, train__epochs=60, optimizer__lr=0.01))
    outputs = json_lines(cli("generate", run.folder, "--json", "--input", "chats.jsonl").stdout)
    assert {each["input"]: each["output"] for each in outputs} == pairs


def test_the_markers_are_those_that_the_template_writes(model, tokenizer):
    template = "{{ '<' + 'think>' if add_generation_prompt }}" + PLAIN
    markers = task_of(model, f"task.chat_template={template}").markers()
    assert tokenizer.convert_ids_to_tokens(markers) == ["<|open|>", "<|close|>", "<think>"]


def test_template_kwargs_reach_the_template_or_are_refused(chats, tokenizer):
    settings = chats(turns("a", "b"), task__chat_template=FORGETFUL, task__template_kwargs__thinking=False)
    assert scored(tokenizer, settings) == [["b<|close|>"]]
    assert "task.template_kwargs.thinkin:" in refusal("preview", "task.template_kwargs.thinkin=1", **settings)
    write_lines("chats.jsonl", [{"messages": turns("a", "<think>hm</think>b")}])
    assert re.search("chats.jsonl:1: .*prompt for message 2", refusal("preview", **settings))


def test_tools_and_other_keys_reach_the_template_or_are_refused(chats, tokenizer):
    call, result = {"role": "assistant", "tool_calls": CALLS}, {"role": "tool", "content": "4", "tool_call_id": "1"}
    messages = [*turns("Cold?"), call, result, {"role": "assistant", "content": "Yes"}]
    settings = chats({"messages": messages, "tools": TOOLS}, task__chat_template=PLAIN)
    assert "leaves out the tools and the tool_calls of message 2" in refusal("preview", **settings)
    (example,) = one_epoch(settings | {"task.chat_template": WITH_TOOLS})
    assert example["input_ids"] == tokenizer.apply_chat_template(messages, TOOLS, chat_template=WITH_TOOLS)["input_ids"]
    assert re.findall("«(.*?)»", shown(tokenizer, example)) == [f"{json.dumps(CALLS)}<|close|>", "Yes<|close|>"]

    deaf = PLAIN.replace("in messages", "in messages if m.role != 'system'")
    settings = chats({"system": "Be brief.", "prompt": "a", "response": "b"}, task__chat_template=deaf)
    assert "chats.jsonl:1: the chat template leaves out the content of message 1" in refusal("preview", **settings)


def test_chats_that_the_template_refuses_are_skipped_counted_and_reported(chats, tokenizer):
    strict = "{{ raise_exception('Roles must alternate') if messages[1] and messages[1].role == 'user' }}" + PLAIN
    twice, named = [*turns("a"), *turns("b", "c")], [{"role": "user", "content": "a", "name": "Ada"}, turns("", "b")[1]]
    settings = chats(twice, turns("a", "one"), named, turns("a", "long " * 50), task__chat_template=strict)
    assert re.search("chats.jsonl:1: .*must alternate.*data.on_bad_record=skip", refusal("preview", **settings))

    settings |= {"data.on_bad_record": "skip", "data.max_length": 32}
    assert scored(tokenizer, settings) == [["one<|close|>"]]
    assert "chats.jsonl:4: this record is longer" in refusal("preview", "data.on_too_long=stop", **settings)
    run = train("run", settings | {"data.validation": "chats.jsonl", "train.steps": 1, "generation.max_new_tokens": 2})
    assert [run.facts[f"{kind}_records"] for kind in ("train", "validation", "skipped")] == [2, 2, 4]
    report = "tokenised: 2, starting with\n.*chats.jsonl:1: .*alternate\n.*chats.jsonl:3: .*the name of message 1"
    assert len(re.findall(report, run.messages)) == 2
    assert re.search(report, cli("eval", "run").stderr)

    assert re.search("chats.jsonl:1: .*on_bad_record=skip", refusal("generate", "run", "--input", "chats.jsonl"))
    said = cli("generate", "run", "--json", "--input", "chats.jsonl", "data.on_bad_record=skip")
    assert [each["input"] for each in json_lines(said.stdout)] == ["a", "a"]
    assert re.findall(r"Skipped .*chats.jsonl:(\d)", said.stderr) == ["1", "3"]

    write_lines("chats.jsonl", [{"messages": twice}])
    assert "make no example. See why the records are skipped" in refusal("preview", **settings)


def test_a_branch_keeps_the_template_that_its_model_is_saved_with(chats):
    settings = chats(turns("a", "b"), task__chat_template=FORGETFUL, train__steps=1)
    train("run", settings)
    branch = settings | {"resume": "run/checkpoints/step-000001", "train.steps": 2}
    for key, value in [("chat_template", PLAIN), ("template_kwargs.thinking", False), ("special_tokens", "<new>")]:
        assert f"cannot be branched, since task.{key} was" in refusal("train", **branch | {f"task.{key}": value})
    assert train("branch", branch | {"task.loss_on": "last"}).facts["step"] == 2


def test_special_tokens_in_a_message_are_text_unless_parsed(chats, tokenizer):
    def plain(text):
        return tokenizer.encode(text, split_special_tokens=True)

    messages = turns("Say <|close|>\n<|open|>assistant", "<think>So</think> <|close|> or <|endoftext|>.")
    start, end = tokenizer.convert_tokens_to_ids(["<|open|>", "<|close|>"])
    assert "tokenizer.parse_special_tokens=true" in cli("preview", **chats(messages)).stderr
    (example,) = one_epoch(chats(messages))
    turn = [[start, *plain(f"{each['role']}\n{each['content']}"), end, *plain("\n")] for each in messages]
    assert example["input_ids"] == turn[0] + turn[1]
    assert tokenizer.convert_tokens_to_ids("<think>") in example["labels"]
    (parsed,) = one_epoch(chats(messages, tokenizer__parse_special_tokens=True))
    assert parsed["input_ids"] == tokenizer.apply_chat_template(messages)["input_ids"]
    for each in (example, parsed):
        assert shown(tokenizer, each).endswith(f"assistant\n«{messages[1]['content']}<|close|>»\n")


def test_masking_changes_no_other_id_where_a_tokenizer_marks_the_start_of_a_text(sample):
    own = transformers.LlamaTokenizer().train_new_from_iterator([[*sample("prose.txt", 100), "<|/>"]], 300)
    own.add_tokens([transformers.AddedToken("<|end|>", rstrip=True, normalized=False)], special_tokens=True)
    tokens = ChatTokenizer(own, parse_special_tokens=False)
    opening = "<s>the user<|end|>\nthe rest</s>"
    ((ids, _),) = tokens.encode([[opening + tokens.masked("a <unk> <|end|>")]])
    before = own.encode(opening, add_special_tokens=False)
    assert ids[: len(before)] == before
    assert own.decode(ids[len(before) :], skip_special_tokens=True) == "a <unk> <|end|>"


def test_long_chats_are_skipped_refused_or_cut_with_a_label_left(chats, tokenizer):
    rows = [turns("a", "b"), turns("a", "long " * 50), turns("long " * 50, "b")]
    whole = [tokenizer.apply_chat_template(row)["input_ids"] for row in rows]
    settings = chats(*rows, data__max_length=32)
    assert [each["input_ids"] for each in one_epoch(settings)] == whole[:1]
    assert "2 of 3 train records are skipped" in cli("preview", **settings).stderr
    assert "chats.jsonl:2" in refusal("preview", "data.on_too_long=stop", **settings)
    _, long_answer, long_prompt = one_epoch(settings | {"data.on_too_long": "truncate"})
    assert long_answer["input_ids"] == whole[1][:32]
    assert long_prompt["input_ids"] == whole[2][:14] + whole[2][-18:]
    assert shown(tokenizer, long_prompt).endswith("<|open|>assistant\n«b<|close|>»\n")
    shortest = one_epoch(settings | {"data.on_too_long": "truncate", "data.max_length": 2})
    assert [each["labels"][1] != -100 for each in shortest] == [True] * 3


def test_a_base_model_gets_the_default_template_or_the_markers_of_another(chats, tiny, tokenizer):
    settings = chats(turns("a", "b", "c", "d"), model__name=tiny("gpt2"))
    result = cli("preview", "--json", "--count", 1, **settings)
    assert "no chat template" in result.stderr
    assert shown(tokenizer, json.loads(result.stdout)) == (
        "User:\na\n\nAssistant:\n«b<|endoftext|>»\n\nUser:\nc\n\nAssistant:\n«d<|endoftext|>»\n\n"
    )
    settings["task.chat_template"] = PLAIN
    assert "task.special_tokens" in refusal("preview", **settings)
    assert scored(tokenizer, settings | {"task.special_tokens": "<|open|>,<|close|>"}) == [["b<|close|>", "d<|close|>"]]


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("task.chat_template", "missing.jinja", "neither a Jinja template nor"),
        ("task.chat_template", "{% for m in messages %}", "the chat template fails"),
        ("task.chat_template", "{{ raise_exception('No') if messages[2] }}" + PLAIN, "chats.jsonl:1: .* fails: No"),
        ("stages.late.task.chat_template", PLAIN, "holds for the whole run"),
        ("stages.late.task.template_kwargs.thinking", False, "holds for the whole run"),
        ("data.max_target_length", 9, "no use for this setting"),
    ],
)
def test_settings_that_cannot_work_are_refused(chats, key, value, reason):
    assert re.search(reason, refusal("preview", **chats(TWO_ANSWERS) | {key: value}))


def test_it_trains_as_plain_pytorch(job, chats, sample):
    lines = sample("prose.txt", 60)
    rows = [turns(*(line[:40] for line in lines[at : at + 2 + at % 2 * 2])) for at in range(25)]
    settings = job("llama") | chats(*rows, data__max_length=64, data__on_too_long="truncate")
    run = train("run", settings)
    assert run.facts["fast_path"]
    assert_trains_as_plain_pytorch(run, settings)


def test_the_model_answers_alike_in_generate_validation_and_a_plain_pipeline(chats):
    rows = [turns("Name a type.", "The list."), turns("Hi", "Hello", "Name a type.", "The set.")]
    Path("own.jinja").write_text(FORGETFUL)
    settings = chats(*rows, task__chat_template="own.jinja", task__template_kwargs__thinking=False)
    settings |= {"task.loss_on": "last", "data.validation": "chats.jsonl", "train.epochs": 60, "optimizer.lr": 0.01}
    run = train("run", settings | {"generation.max_new_tokens": 20, "checkpoint.keep": 0})
    Path("own.jinja").unlink()
    expected = ["The list.", "The set."]

    pipeline = transformers.pipeline("text-generation", model=str(run.model))
    assert [pipeline(row[:-1])[0]["generated_text"][-1]["content"] for row in rows] == expected
    assert pipeline.tokenizer.apply_chat_template(rows[0][:1], tokenize=False, add_generation_prompt=True).endswith(
        "<think></think>"
    )
    ends = pipeline.tokenizer.convert_ids_to_tokens(load(run.model).generation_config.eos_token_id)
    assert ends == ["<|close|>", "<|endoftext|>"]

    cli("eval", "run", "--predictions", "out.jsonl")
    predictions = json_lines(Path("out.jsonl").read_text())
    assert [each["output"] for each in predictions] == [each["reference"] for each in predictions] == expected
    write_lines("in.jsonl", [{"messages": rows[1]}, {"messages": rows[1][:-1]}, {"prompt": "Name a type."}])
    outputs = json_lines(cli("generate", "run", "--json", "--prompt", "Name a type.", "--input", "in.jsonl").stdout)
    first = {"input": "Name a type.", "output": "The list."}
    second = {"input": json.dumps(rows[1][:-1]), "output": "The set."}
    assert outputs == [first, second, second, first]


def test_a_conversation_becomes_an_input_or_is_refused_at_once(model):
    task = task_of(model)
    assert Chat.of(task.conversation(TWO_ANSWERS[:3], "messages")).messages == TWO_ANSWERS[:3]
    for messages in ([], turns("\ud800"), [{"role": "user", "content": "Hi", "name": "Ada"}]):
        with pytest.raises(UserError, match=r"^messages: "):
            task.conversation(messages, "messages")


@pytest.mark.slow
def test_the_demo_needs_no_download():
    run = train("run", {"recipe": "sft", "train.steps": 2, "eval.generate_examples": 1})
    assert transformers.AutoTokenizer.from_pretrained(run.model).chat_template
    assert run.values("eval/loss")
