"""Makes the built-in sample: Python's own documentation, written out in the formats that recipes read."""

import ast
import builtins
import json
import platform
import re
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

from accel_train.data.cache_folder import verified_folder
from accel_train.data.hashing import key_of

_VERSION = 5
_PACKAGES = ("", "asyncio", "email", "http", "importlib", "logging", "multiprocessing", "tkinter", "unittest", "urllib")
_LABELLED = ("asyncio", "email", "tkinter")


def sample_folder(cache: Path) -> Path:
    """Returns the folder of its files, one for each kind of data."""
    return verified_folder(cache / "sample" / f"v{_VERSION}-python{platform.python_version()}", "the sample", _write)


def _write(folder: Path) -> None:
    docstrings = {package: list(dict.fromkeys(_docstrings(package))) for package in _PACKAGES}
    texts = [paragraphs for each in docstrings.values() for paragraphs in each]
    manual = [paragraph for topic in topics.values() for paragraph in _prose(topic)]
    short = list(dict.fromkeys(each[0] for each in texts if len(each[0]) <= 100))

    _write_lines(folder / "prose.txt", dict.fromkeys([*manual, *(paragraph for each in texts for paragraph in each)]))
    _write_lines(folder / "tweets.jsonl", (json.dumps({"tweet": line}) for line in short))
    _write_lines(folder / "pairs.tsv", (f"{_garbled(line, number)}\t{line}" for number, line in enumerate(short)))
    # A text opens with its summary, as news does: to find where that ends is all that a demo has time to learn.
    summaries = ({"text": " ".join(each), "summary": each[0]} for each in texts if each[1:] and len(each[0]) <= 100)
    _write_lines(folder / "summaries.jsonl", map(json.dumps, summaries))
    labelled = ({"text": " ".join(each), "label": package} for package in _LABELLED for each in docstrings[package])
    _write_lines(folder / "labels.jsonl", map(json.dumps, labelled))
    lines = [(package, each[0]) for package in _LABELLED for each in docstrings[package] if len(each[0]) <= 100]
    _write_lines(folder / "chats.jsonl", (json.dumps(chat) for each in lines for chat in _chats(*each)))
    _write_lines(folder / "preferences.jsonl", (json.dumps(_preference(*each)) for each in lines))
    _write_lines(folder / "tags.conll", (row for line in short for row in _tagged(line)))
    halves = ({"anchor": each[0], "positive": each[1]} for each in texts if each[1:] and len(each[0]) <= 100)
    _write_lines(folder / "passages.jsonl", map(json.dumps, halves))


def _docstrings(package: str) -> Iterator[tuple[str, ...]]:
    """Yields the paragraphs of each docstring. They are parsed from the source, since importing a module runs it."""
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
        for node in _definitions(ast.parse(path.read_bytes())):
            if paragraphs := tuple(_prose(ast.get_docstring(node) or "")):
                yield paragraphs


def _definitions(node: ast.Module | ast.ClassDef) -> Iterator[ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef]:
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield child
        if isinstance(child, ast.ClassDef):
            yield from _definitions(child)


def _prose(text: str) -> Iterator[str]:
    """Yields the paragraphs that are sentences, rather than code, tables or headings."""
    for paragraph in re.split(r"\n\s*\n", text):
        line = " ".join(re.sub(r'[*"`]', "", paragraph).split())
        is_sentence = line[:1].isupper() and line.endswith(".") and line.count(" ") >= 3
        if is_sentence and line.isprintable() and len(re.findall(r"[A-Za-z ]", line)) > 0.9 * len(line):
            yield line


def _garbled(line: str, number: int) -> str:
    """Returns the line with one word typed twice and no full stop."""
    words = line.removesuffix(".").split()
    place = key_of(number) % len(words)
    return " ".join([*words[: place + 1], *words[place:]])


def _chats(package: str, line: str) -> Iterator[dict[str, str]]:
    yield {"prompt": f"{line} Where is that from?", "response": f"That is from the {package} package."}
    yield {"prompt": f"Quote the documentation of {package}.", "response": f"The {package} package says: {line}"}


def _preference(package: str, line: str) -> dict[str, str]:
    other = _LABELLED[(_LABELLED.index(package) + 1 + len(line) % 2) % len(_LABELLED)]
    chosen, rejected = (f"That is from the {each} package." for each in (package, other))
    return {"prompt": f"{line} Where is that from?", "chosen": chosen, "rejected": rejected}


def _tagged(line: str) -> Iterator[str]:
    """Yields CoNLL's lines, in which Python's constants and names of built-in types are entities."""
    for word in re.findall(r"\w+|\S", line):
        kind = (
            "constant"
            if word in ("True", "False", "None")
            else isinstance(getattr(builtins, word, None), type) and "type"
        )
        yield f"{word}\t{f'B-{kind}' if kind else 'O'}"
    yield ""


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
