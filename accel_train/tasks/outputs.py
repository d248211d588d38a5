"""An output is what a model gives for one input: a text, which may come with scores, spans, calls or a vector."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple


class Span(NamedTuple):
    """It labels the characters of the input from `start` up to `end`."""

    start: int
    end: int
    label: str


class ToolCall(NamedTuple):
    """It asks for a function to be run with these arguments."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Output:
    """A task's `predict` returns these, or bare texts."""

    text: str = ""
    """It is printed, served and given to `eval.metrics`. A vector's is by default its numbers, as JSON."""
    scores: Mapping[str, float] | None = None
    spans: Sequence[Span] | None = None
    vector: Sequence[float] | None = None
    tool_calls: Sequence[ToolCall] | None = None
    content: str | None = None
    """A chat's is the text outside its calls, less `unfinished`. It only grows as the model writes."""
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
