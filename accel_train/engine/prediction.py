"""Gets a model's outputs. The ranks share the inputs."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from accel_train.console import track
from accel_train.data.hashing import key_of
from accel_train.data.schema import Record
from accel_train.engine.engine import Engine, out_of_memory
from accel_train.inference.predictor import Predictor
from accel_train.tasks.base import Task

_INPUTS_PER_BATCH = 16


class Interrupted(Exception):
    """An evaluation was given up, on all ranks, because one was told to stop."""


def input_text(task: Task, record: Record) -> str:
    return "\t".join(map(task.encoder.text, record.values.values()))


def predict(
    engine: Engine,
    task: Task,
    inputs: Sequence[Record],
    numbers: Sequence[int],
    signalled: Callable[[], bool] = lambda: False,
) -> tuple[list[str], int]:
    """The task's output for each input, and how many inputs were truncated.

    What is sampled for an input follows from the seed and its number.
    """
    if not inputs:
        return [], 0
    settings, cluster = engine.blueprint.settings, engine.cluster
    size = _INPUTS_PER_BATCH if settings.train.micro_batch_size == "auto" else settings.train.micro_batch_size
    by_length = sorted(range(len(inputs)), key=lambda place: -len(input_text(task, inputs[place])))
    own, truncated = by_length[cluster.rank :: cluster.size], 0
    outputs: dict[int, str] = {}

    def heed_signal(*_: object) -> None:
        if signalled():
            raise Interrupted

    with (
        out_of_memory(size, "; or, in training, eval.generate_examples=0"),
        engine.predicting() as network,
        network.model.get_input_embeddings().register_forward_pre_hook(heed_signal),  # at every token
        suppress(Interrupted),
    ):
        for places in track([own[start : start + size] for start in range(0, len(own), size)], "Generating"):
            seeds = [key_of(settings.seed, numbers[place]) for place in places]
            predictor = Predictor(network, engine.hardware.device, settings.generation, seeds)
            outputs |= dict(zip(places, task.predict(predictor, [inputs[place] for place in places]), strict=True))
            truncated += len(predictor.truncated)
    if cluster.any(signalled()):
        raise Interrupted
    gathered = {place: output for each in cluster.gather(outputs) for place, output in each.items()}
    return [gathered[place] for place in range(len(inputs))], sum(cluster.gather(truncated))
