"""Makes two chats of a record of preferences, wherever its layout keeps their prompt."""

import re
from dataclasses import replace
from typing import Any

from accel_train.data.chat.messages import Chat, Message, answers
from accel_train.data.records import BadRecord, Record

SIDES = ("chosen", "rejected")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
"""Anthropic's HH data, and the many sets in its form, write a whole chat as one text."""


def compared_chats(record: Record) -> tuple[Chat, Chat]:
    """Returns the chosen chat and the rejected one, in which only the answers after their common turns are scored."""
    chats = [_chat(record, side) for side in SIDES]
    turns = [list(map(_unweighted, chat.messages)) for chat in chats]
    if turns[0] == turns[1]:
        raise BadRecord("the chosen and the rejected answer are the same", "Remove the record")
    shared = next((at for at, (one, other) in enumerate(zip(*turns, strict=False)) if one != other), None)
    if shared is None:
        raise BadRecord("one answer is the other with more turns, so no two answers are compared")
    if not shared or any(each[shared]["role"] != "assistant" for each in turns):
        raise BadRecord(f"the two chats differ in message {shared + 1}, which is no answer", "Give both one prompt")
    prompt = [each | {"weight": 0} if each["role"] == "assistant" else each for each in chats[0].messages[:shared]]
    chosen, rejected = (replace(chat, messages=prompt + chat.messages[shared:]) for chat in chats)
    if not (answers(chosen.messages) and answers(rejected.messages)):
        raise BadRecord("an answer has the weight 0, so it cannot be compared")
    return chosen, rejected


def _chat(record: Record, side: str) -> Chat:
    values: dict[str, Any] = {name: value for name, value in record.values.items() if name not in SIDES}
    answer: Any = record.values[side]
    if isinstance(answer, str) and not answer.strip():
        raise BadRecord(f"the {side} answer is empty", "Remove the record")
    if isinstance(answer, str):
        answer = _transcript(answer)
    turns = values.pop("messages", None)
    if isinstance(answer, list) and answer[0]["role"] in ("system", "developer", "user"):
        if not isinstance(values.get("source"), list):  # a text beside a whole chat is a copy of its question
            return Chat.of(record._replace(values=values | {"messages": answer}))
    elif turns and turns[-1]["role"] != "assistant":
        values = {name: value for name, value in values.items() if name not in ("context", "input")} | {"source": turns}
    elif turns and "source" not in values:
        raise BadRecord("the messages end with an answer already", "End them with the turn that is to be answered")
    if "source" not in values:
        raise BadRecord("there is no prompt", "Name its column with data.source_field or data.messages_field")
    if isinstance(values["source"], str):
        values["source"] = _transcript(values["source"].rstrip().removesuffix("\n\nAssistant:"), values["source"])
    return Chat.of(record._replace(values=values | {"target": answer}))


def _transcript(text: str, otherwise: str | None = None) -> str | list[Message]:
    before, *parts = _SPEAKER.split(text)
    if before or parts[:1] != ["Human"]:
        return otherwise or text
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
    return [{"role": role, "content": said.strip()} for role, said in zip(roles, parts[1::2], strict=True)]


def _unweighted(message: Message) -> Message:
    kept = {key: value for key, value in message.items() if key != "weight"}
    return kept | {"content": message["content"].strip()}
