"""Follows the tutorials as a reader would, on tiny models, and checks the output that they show."""

import calendar
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest
import transformers
from markdown_it import MarkdownIt
from support import PATIENCE, ROOT, cli, free_port

CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\n"
    "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHORTER = {"train.tokens=1e5": "train.tokens=2e4", "train.tokens=2.5e5": "train.tokens=4e4"}
FIGURE = rf"(?:-?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?[kKMBsm]?|{'|'.join(calendar.month_abbr[1:])})"
INTERVAL = rf" \({FIGURE} to {FIGURE}\)"


@pytest.fixture
def _tiny_models(tiny, monkeypatch, forget_plugins):
    """A folder that has a Hub model's name is read in its place."""
    shutil.copytree(tiny("encoder"), "sentence-transformers/all-MiniLM-L6-v2")
    folder = shutil.copytree(tiny("llama"), "HuggingFaceTB/SmolLM2-135M-Instruct")
    model, tokenizer = (
        transformers.LlamaForCausalLM.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    tokenizer.add_special_tokens({"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"})
    tokenizer.chat_template = CHATML
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def steps(page):
    """Saves each block that begins with a file's name, and yields each console command with the lines shown for it."""
    for block in MarkdownIt().parse(page):
        if block.type == "fence" and (named := re.match(r"# (\w+\.\w+)\n", block.content)):
            Path(named[1]).write_text(block.content, "utf-8")
        elif block.info == "console":
            for step in re.split(r"^\$ ", block.content.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
                command, *shown = step.splitlines()
                yield command, shown


@contextmanager
def served(words, port):
    """Yields what the server has printed by the time that it answers."""
    log = Path("serve.log")
    with log.open("w") as output, subprocess.Popen([*words, "--port", port], stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + PATIENCE
            while f":{port}" not in log.read_text():
                assert server.poll() is None, log.read_text()
                assert time.monotonic() < deadline
                time.sleep(0.1)
            with httpx.Client(transport=httpx.HTTPTransport(retries=8), timeout=PATIENCE) as client:
                client.get(f"http://127.0.0.1:{port}/health").raise_for_status()
            yield log.read_text()
        finally:
            server.kill()


def run(command, port, servers):
    """Returns what a command prints. Plain ones run in this process, which has imported torch already."""
    words = [SHORTER.get(word, word) for word in shlex.split(command)]
    if words[:2] == ["accel-train", "serve"]:
        return servers.enter_context(served(words, port))
    if words[0] == "accel-train" and not {"|", ">"} & set(words):
        return cli(*words[1:]).output
    shell = ["bash", "-o", "pipefail", "-c", command.replace(":8000/", f":{port}/")]
    return subprocess.check_output(shell, stderr=subprocess.STDOUT, encoding="utf-8-sig")


def pattern(line):
    """Any figure or date may stand for another, and anything for an ellipsis. An interval is optional."""
    parts = re.split(f"({FIGURE}|…| +)", re.sub(INTERVAL, "", line.strip()))
    figure, loose = f"{FIGURE}(?:{INTERVAL})?", {"…": ".*", " ": " +"}
    return "".join(figure if re.fullmatch(FIGURE, part) else loose.get(part[:1], re.escape(part)) for part in parts)


def missing(shown, printed):
    """Returns the first line that was not printed in its turn."""
    lines = map(str.strip, printed.splitlines())
    wanted = (line for line in shown if line.strip(" …"))
    return next((line for line in wanted if not any(re.fullmatch(pattern(line), each) for each in lines)), None)


def keys(value):
    if isinstance(value, dict):
        return {key: keys(each) for key, each in value.items()}
    return list(map(keys, value)) if isinstance(value, list) else None


@pytest.mark.slow
@pytest.mark.usefixtures("_tiny_models")
@pytest.mark.parametrize("page", ["tutorial-classify", "tutorial-chat", "tutorial-pretrain", "plugins"])
def test_its_commands_work_and_print_what_it_shows(page, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")  # as wide as the pages
    port, checked = str(free_port()), 0
    with ExitStack() as servers:
        for command, shown in steps((ROOT / f"docs/{page}.md").read_text("utf-8")):
            printed = run(command, port, servers)
            if command.startswith("accel-train generate"):  # a tiny model has other things to say
                assert printed.strip()
            elif command.startswith("curl"):
                assert keys(json.loads(printed)) == keys(json.loads("".join(shown)))
            else:
                assert missing(shown, printed) is None, f"{command}\n{printed}"
                checked += len(shown)
    assert checked


def test_shown_lines_may_differ_only_in_their_figures():
    printed = "Run a\n  records   1,041 train\nstep 10/116  loss 1.07\nDone"
    assert missing(["records 9 train", "…", "step 1/2  loss …"], printed) is None
    assert missing(["records 9 test"], printed) == "records 9 test"
    assert missing(["Done", "Run a"], printed) == "Run a"
