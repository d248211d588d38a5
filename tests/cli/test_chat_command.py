import os
import pty
import select
import signal
import subprocess
import sys
import time

import pytest
from click.testing import CliRunner
from support import PATIENCE, cli, json_lines, refusal, write_lines

from accel_train.cli.main import main
from accel_train.console import printable
from accel_train.data.chat.tokenizer import ChatTokenizer
from accel_train.generation.decoding import DecodingBatch
from accel_train.tasks.chat import InstructionTuning

ROOMY = ("generation.max_new_tokens=4", "data.max_length=500")


@pytest.fixture
def chat(trained):
    folder = trained("chat").folder

    def run(text, *words, status=0):
        result = CliRunner().invoke(main, ["chat", str(folder), *words], input=text, catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result

    return run


@pytest.fixture
def asked(chat, monkeypatch):
    """The chats that the model has answered, each as its messages' contents."""
    chats, latest, conversation, start = [], [], InstructionTuning.conversation, DecodingBatch.__init__

    def noted(self, messages, *others):
        latest[:] = [each["content"] for each in messages]
        return conversation(self, messages, *others)

    monkeypatch.setattr(InstructionTuning, "conversation", noted)
    monkeypatch.setattr(DecodingBatch, "__init__", lambda *given: (chats.append([*latest]), start(*given))[1])
    return chats


def test_each_answer_follows_the_history_as_in_generate(chat, trained):
    messages, expected = [{"role": "system", "content": "Be brief."}], ""
    for text in ("Count.", "Again, café."):
        messages.append({"role": "user", "content": text})
        file = write_lines("chat.jsonl", [{"messages": messages}])
        [row] = json_lines(cli("generate", trained("chat").folder, "--input", file, "--json", *ROOMY).stdout)
        messages.append({"role": "assistant", "content": row["output"]})
        expected += printable(row["output"]) + "\n"
    result = chat("\ufeffCount.\r\n\r\nAgain, café.".encode(), "--system", "Be brief.", *ROOMY)
    assert result.stdout == expected
    assert "generation.max_new_tokens=4" in result.stderr


def test_each_message_is_tokenised_once(chat, monkeypatch):
    texts, prompt = [], ChatTokenizer.prompt
    monkeypatch.setattr(ChatTokenizer, "prompt", lambda self, text: (texts.append(text), prompt(self, text))[1])
    chat("Count.\nAgain.\n", *ROOMY, "generation.min_new_tokens=4")
    assert ["Again." in text for text in texts if "Count." in text] == [False, True]


def test_commands_start_afresh_and_leave(chat, asked):
    chat("one\n/new\n/usr is two\n/system Be kind.\nthree\n/new\nfour\n/exit\nfive\n", *ROOMY)
    assert asked == [["one"], ["/usr is two"], ["Be kind.", "three"], ["Be kind.", "four"]]


def test_the_oldest_turns_go_when_the_context_is_full_and_the_system_prompt_stays(chat, asked):
    result = chat("".join(f"turn {each}\n" for each in range(6)), "--system", "Rule", ROOMY[0], "data.max_length=100")
    assert all(each[0] == "Rule" and each[-1] == f"turn {number}" for number, each in enumerate(asked))
    kept = asked[-1][1::2]
    assert 1 < len(kept) < 6
    assert kept == [f"turn {each}" for each in range(6 - len(kept), 6)]
    assert "forgets the oldest 1 exchange" in result.stderr


def test_a_message_that_cannot_be_read_whole_is_refused(chat):
    assert "data.max_length is 64" in chat("word " * 100, status=2).stderr
    assert "so it is cut" in chat("word " * 100, "data.on_too_long=truncate", ROOMY[0]).stderr
    assert "not UTF-8" in chat(b"caf\xe9", status=2).stderr


def test_the_model_cannot_drive_the_terminal(chat, monkeypatch):
    monkeypatch.setattr(
        ChatTokenizer, "decode", lambda _, ids, **__: "".join(["\x1b[2J", "\r", "\x9b", "."][: len(ids)])
    )
    assert chat("Hi\n", *ROOMY).stdout == "\\x1b[2J\\r\\x9b.\n"


def test_ctrl_c_ends_only_the_answer_and_what_was_shown_is_kept(chat, asked, monkeypatch):
    whole, steps, step = chat("one\n", "generation.max_new_tokens=3").stdout, [], DecodingBatch.step

    def interrupted(self):
        steps.append(self)
        if len(steps) == 4:
            signal.raise_signal(signal.SIGINT)
        step(self)

    monkeypatch.setattr(DecodingBatch, "step", interrupted)
    result = chat("one\ntwo\n", "generation.max_new_tokens=9")
    assert result.stdout.startswith(whole)
    assert [printable(each) for each in asked[-1]] == ["one", whole[:-1], "two"]
    assert len(steps) == 4 + 9


def test_a_model_that_holds_no_chats_is_told_apart(trained):
    assert "task causal_lm, which holds no chats" in refusal("chat", trained("llama").folder)


@pytest.mark.slow
def test_in_a_terminal_without_the_serve_extra(trained):
    script = "import sys; sys.modules.update(fastapi=None, uvicorn=None); from accel_train.cli.main import main; main()"
    command = [sys.executable, "-c", script, "chat", trained("chat").folder, "generation.max_new_tokens=100000"]
    ours, its = pty.openpty()

    def read_until(text, least=0):
        seen, deadline = b"", time.monotonic() + PATIENCE
        while text not in seen or len(seen) < least:
            assert select.select([ours], [], [], max(0, deadline - time.monotonic()))[0], seen
            assert time.monotonic() < deadline, seen[:200]
            seen += os.read(ours, 4096)

    with subprocess.Popen([*command, "generation.min_new_tokens=100000"], stdin=its, stdout=its, stderr=its) as process:
        os.close(its)
        try:
            read_until(b"> ")
            os.write(ours, b"word " * 100 + b"\n")
            read_until(b"Shorten it")
            os.write(ours, b"Count\\\nto three.\n")
            read_until(b"three.", least=300)  # far more than the prompts and the echoes, so the answer has begun
            process.send_signal(signal.SIGINT)
            read_until(b"The answer was stopped")
            os.write(ours, b"/exit\n")
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
            os.close(ours)
