"""Works out which of a template's text is the assistant's, and makes a chat's examples of it.

Each answer is learned after the text that comes before it at inference. A template that rewrites earlier turns gives
each answer another such text, and the chat then makes several examples.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from accel_train.data.chat.messages import REASONING_KEYS, Chat, Message, functions_called
from accel_train.data.chat.template import OTHER_TEMPLATE, ChatTemplate
from accel_train.data.records import BadRecord
from accel_train.data.tokens.long_texts import passages

_THINK, _THOUGHT_END = "<think>", "</think>"
_PLACEHOLDER = "\ud802"  # half a surrogate pair, which no valid text holds
_TAG = re.compile(r"</?[\w:]+>")
_WORD, _ASCII_WORD = re.compile(r"\w+|\S"), re.compile(r"\w+", re.ASCII)


class _Turn(NamedTuple):
    """An answer's own words and end of turn are `text[start:end]`."""

    text: str
    start: int
    end: int


def example_pieces(template: ChatTemplate, chat: Chat, answers: Sequence[int]) -> list[list[str]]:
    """Returns the text of each of the chat's examples, cut before and after each of these answers that it scores."""
    chat = template.prepared(chat)
    whole = template.checked(chat)
    marks = template.marked_starts(chat, whole)
    turns = [_turn(template, chat, index, whole, marks) for index in answers]
    examples: list[tuple[str, list[int]]] = [(whole, [])]
    for text, start, end in reversed(turns):
        written = text[:end]
        sharing = (cuts for other, cuts in examples if other.startswith(written) and end <= min(cuts, default=end))
        if (cuts := next(sharing, None)) is None:
            examples.append((text, [start, end]))
        else:
            cuts[:0] = [start, end]
    return [
        [text[start:end] for start, end in pairwise([0, *cuts, len(text)])] for text, cuts in reversed(examples) if cuts
    ]


def _turn(template: ChatTemplate, chat: Chat, index: int, whole: str, marks: dict[int, int]) -> _Turn:
    """Finds the answer where the template marks it in the whole chat, or else in the chat that it ends."""
    message, prompt = chat.messages[index], template.render(chat.before(index), add_generation_prompt=True)
    if marks and whole.startswith(prompt) and (end := _end(template, message, whole, start := marks[index])):
        following = min((each for each in marks.values() if each > start), default=end)
        if end <= following and not _lost_part(message, whole[min(len(prompt), start) : end]):
            return _Turn(whole, len(prompt) if whole[len(prompt) : start].isspace() else start, end)
    ended = chat.before(index + 1)
    text = whole if len(ended.messages) == len(chat.messages) else template.render(ended)
    return _found(template, ended, _after_prompt(template, ended, text, prompt), len(prompt))


def _after_prompt(template: ChatTemplate, chat: Chat, text: str, prompt: str) -> str:
    """Returns the chat's text as it would be if the model had written its last message after the prompt."""
    answer, cue = chat.messages[-1], prompt.rstrip()
    if text.startswith(cue) and not text.startswith(prompt):
        text = prompt + text[len(cue) :].lstrip()
    follows = bool(prompt) and text.startswith(prompt)
    if follows and not _mistreats_thought(answer, text[len(prompt) :]):
        return text
    if restored := _with_thought(template, chat, prompt):
        return restored
    if follows:
        return text
    raise BadRecord(
        f"the chat template's prompt for message {len(chat.messages)}, which ends in {prompt[-40:]!r}, is not what it "
        "writes before that message, so the assistant's tokens cannot be told",
        f"Set its options with task.template_kwargs, or {OTHER_TEMPLATE}",
        chat.place,
    )


def _mistreats_thought(answer: Message, written: str) -> bool:
    """Tells whether a template drops the thought in an answer's content, or closes an empty one before it."""
    thoughts = answer["content"].count(_THOUGHT_END)
    is_doubled = written.lstrip().startswith(_THOUGHT_END) and written.count(_THOUGHT_END) > thoughts
    return bool(thoughts and (is_doubled or _lost_part(answer, written)))


def _with_thought(template: ChatTemplate, chat: Chat, prompt: str) -> str | None:
    """Restores the thought for templates like DeepSeek's, which drop even the last, and may open one in the prompt."""
    answer = chat.messages[-1]
    text = template.render(chat.with_message(len(chat.messages) - 1, answer | {"content": _PLACEHOLDER}))
    (before, found, after), content = text.rpartition(_PLACEHOLDER), answer["content"]
    if found and prompt.rstrip().endswith(_THINK):
        if _THOUGHT_END not in content:
            content = _THOUGHT_END + "\n\n" * prompt.endswith("\n") + content
        return prompt + content.lstrip().removeprefix(_THINK).lstrip() + after
    if found and before == prompt and not prompt.rstrip().endswith(_THOUGHT_END):
        return prompt + content + after
    return None


def _found(template: ChatTemplate, chat: Chat, text: str, start: int) -> _Turn:
    """Locates the chat's last message, which must be whole in its text and have an end."""
    message, number = chat.messages[-1], len(chat.messages)
    if not (end := _end(template, message, text, start)):
        raise BadRecord(
            f"the chat template does not end message {number} with {' or '.join(template.ends)}, so the model would "
            "not learn to stop",
            f"Correct the chat, or {OTHER_TEMPLATE}",
            chat.place,
        )
    if lost := _lost_part(message, text[start:end]):
        reason = f"the chat template leaves out a part of the {lost} of message {number} (assistant)"
        raise BadRecord(reason, f"Remove that from the chat, or {OTHER_TEMPLATE}", chat.place)
    return _Turn(text, start, end)


def _end(template: ChatTemplate, message: Message, text: str, start: int) -> int:
    """Returns where the answer's end of turn ends, past any that its content holds; or 0 if it has none."""
    ends = [match.end() for match in template.ending.finditer(text, start)]
    return next(iter(ends[len(template.ending.findall(message["content"])) :]), 0)


def _lost_part(message: Message, written: str) -> str | None:
    """Returns the key of an answer that is not all in what the template wrote, which may change spacing and tags."""
    for key in ("content", *REASONING_KEYS):
        said = message.get(key)
        if isinstance(said, str) and said.strip() not in written:
            words = _WORD.findall(_TAG.sub(" ", said).lower())
            if not _in_order(words, written.lower()):
                return key
    functions = functions_called(message)
    values = _ASCII_WORD.findall(" ".join(passages([each.get("arguments") for each in functions])))
    names = [str(each.get("name", "")) for each in functions]
    return None if _in_order(names, written) and all(word in written for word in values) else "tool_calls"


def _in_order(words: Sequence[str], text: str) -> bool:
    at = 0
    for word in words:
        if (at := text.find(word, at)) < 0:
            return False
        at += len(word)
    return True
