"""An output is what a model gives for one input: a text, which may come with scores, spans, calls or a vector."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple


class Span(NamedTuple):
    """A span labels some characters of the input."""

    start: int
    """This is the index of the first character."""
    end: int
    """This is the index after the last character."""
    label: str
    """This names the kind of entity."""


class ToolCall(NamedTuple):
    """A tool call asks for a function to be run."""

    name: str
    """This is the function's name."""
    arguments: dict[str, Any]
    """This dict has the function's arguments."""


@dataclass(frozen=True)
class Output:
    """A task's `predict` returns these, or bare texts."""

    text: str = ""
    """This is printed, served and given to `eval.metrics`. For a vector, it defaults to the numbers as JSON."""
    scores: Mapping[str, float] | None = None
    """This maps each label to a number, and is `scores` in JSON output."""
    spans: Sequence[Span] | None = None
    """This lists `Span`s, and is `entities` in JSON output."""
    vector: Sequence[float] | None = None
    """This lists an embedding's numbers, and is `output` in JSON output."""
    tool_calls: Sequence[ToolCall] | None = None
    """This lists the `ToolCall`s that a chat model's text makes."""
    content: str | None = None
    """For a chat model, this is the text outside its calls, without `unfinished`. It only grows as the model writes."""
    unfinished: str = ""
    """This end of the text may still become a call. Once the model has stopped, it belongs after `content`."""

    def as_json(self) -> dict[str, Any]:
        """Returns the fields that it adds to a line of `generate --json`."""
        fields: dict[str, Any] = {"output": self.text if self.vector is None else list(map(float, self.vector))}
        if self.scores is not None:
            fields["scores"] = {str(label): float(score) for label, score in self.scores.items()}
        if self.spans is not None:
            fields["entities"] = [{"start": int(a), "end": int(b), "label": str(label)} for a, b, label in self.spans]
        if self.tool_calls:
            fields["content"] = (self.content or "") + self.unfinished
            fields["tool_calls"] = [{"name": name, "arguments": arguments} for name, arguments in self.tool_calls]
        return fields


def as_output(predicted: str | Output) -> Output:
    if not isinstance(predicted, Output):
        return Output(predicted)
    if predicted.vector is None or predicted.text:
        return predicted
    return replace(predicted, text=json.dumps([float(f"{float(each):.6g}") for each in predicted.vector]))
