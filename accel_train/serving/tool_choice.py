"""Makes a model call a tool when a request demands it, by writing the opening of the call for it."""

from contextlib import suppress
from typing import Any

from accel_train.data.records import BadRecord, Record
from accel_train.data.tokens.encoding import Encoder
from accel_train.inference.dry_run import DryRunPredictor
from accel_train.serving.protocol import ApiError, ChatCompletionRequest
from accel_train.tasks.base import Task
from accel_train.tasks.outputs import Output

_ANY_NAME = "any_function"


def call_opening(body: ChatCompletionRequest, task: Task, dry_run: DryRunPredictor, encoder: Encoder) -> list[int]:
    """Returns the tokens that the answer must begin with. Refuses tools if the model's calls could not be read.

    The task is asked how it would have a call written, and is then given that text as if the model had written it.
    """

    def example(name: str) -> tuple[Record, str]:
        call = {"id": "123456789", "type": "function", "function": {"name": name, "arguments": {"key": "value"}}}
        answer: dict[str, Any] = {"role": "assistant", "tool_calls": [call]}
        messages = [{"role": "user", "content": "A question"}, answer]
        return task.question(task.conversation(messages, "tools", body.offered_tools))

    with suppress(BadRecord):
        question, text = example(_ANY_NAME)
        if isinstance(output := dry_run.replay(task, question, [encoder.ids(text)]), Output) and output.tool_calls:
            name_start = text.index(_ANY_NAME)
            match body.demanded_tools:
                case []:
                    return []
                case [name]:  # with the token after it, or the model could make the name longer
                    whole = encoder.backend.encode(example(name)[1], add_special_tokens=False)
                    return whole.ids[: sum(start <= name_start + len(name) for start, _ in whole.offsets)]
                case _:
                    whole = encoder.backend.encode(text, add_special_tokens=False)
                    return whole.ids[: sum(end <= name_start for _, end in whole.offsets)]
    message = "This model's chat template writes no calls that the server can read. Remove tools."
    raise ApiError(400, message, param="tools", code="unsupported_parameter")
