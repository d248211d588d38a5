"""Scores a trained model on tasks of lm-evaluation-harness. Torch is imported only once the request is checked."""

from __future__ import annotations

import math
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from accel_train.console import say, warn
from accel_train.errors import UserError, explained, require_extra
from accel_train.gc_tuning import reduced_gc
from accel_train.inference.saved_model import SavedModel, find_saved_model
from accel_train.models.kinds import ModelKind
from accel_train.registry import TASKS

if TYPE_CHECKING:
    from accel_train.distributed.backend import Backend

_BACKENDS = {ModelKind.CAUSAL: "causal", ModelKind.SEQ2SEQ: "seq2seq"}
_DECIDED_BY_THE_TASK = ("data.", "eval.", "generation.", "seed")
_RESAMPLES = 1000
"""This gives a bootstrapped standard error to about 2%. The harness's own 100,000 take minutes for an F1."""

Scores = dict[str, float | None]


@dataclass(frozen=True)
class Benchmark:
    """Names the tasks to score, and says how to put them to the model."""

    tasks: Sequence[str]
    """Each is the name of a task, group or tag, a task file, or a folder of task files."""
    shots: int | None = None
    limit: int | None = None
    chat_template: bool = False
    trust_task_code: bool = False


def find_benchmarked(run: str, words: Sequence[str], checkpoint: str | None) -> SavedModel:
    """Finds a model that the harness can score. It runs in fp32 by default, so that scores compare across machines."""
    require_extra("harness", "--harness", "lm_eval")
    saved = find_saved_model(run, words, checkpoint, defaults=["train.precision=fp32"])
    if TASKS[task := saved.settings.task.name].kind not in _BACKENDS:
        raise UserError(
            f"--harness scores models that write text: decoders and encoder-decoders. {run} is a model for {task}. "
            "To score it on a file of records, give data.test=FILE in place of --harness."
        )
    if idle := sorted(key for key in saved.request.typed - {"data.cache_dir"} if key.startswith(_DECIDED_BY_THE_TASK)):
        raise UserError(
            *(f"{key} has no effect with --harness, whose tasks bring their data and their decoding." for key in idle)
        )
    return saved


def score_benchmark(saved: SavedModel, benchmark: Benchmark) -> Scores:
    """Returns `harness/TASK/METRIC` and its `_stderr`, with each task's numbers of `records` and `shots`."""
    with redirect_stdout(sys.stderr):  # the harness and its tasks print as they go
        with reduced_gc():
            from lm_eval.evaluator import evaluate

            from accel_train.inference.harness_tasks import load_tasks, untrusted_code_refused
            from accel_train.inference.loading import load_model

        with untrusted_code_refused(trusted=benchmark.trust_task_code):
            _seed_as_the_harness_does()
            loaded = load_tasks(benchmark.tasks, trusted=benchmark.trust_task_code)
            _set_shots(loaded["tasks"], benchmark.shots)
            backend = load_model(saved)
            _check_tokenizer(backend.spec.tokenizer, benchmark)
            with (
                _harness_model(saved, backend) as model,
                explained("The harness could not score the model", "Check that the tasks suit it."),
            ):
                results = evaluate(
                    lm=model,
                    task_dict=loaded,
                    limit=benchmark.limit,
                    bootstrap_iters=_RESAMPLES,
                    log_samples=False,
                    apply_chat_template=benchmark.chat_template,
                    fewshot_as_multiturn=benchmark.chat_template,
                    confirm_run_unsafe_code=benchmark.trust_task_code,
                )
    return {f"harness/{name}/{key}": value for name in results["results"] for key, value in _scores(results, name)}


def _seed_as_the_harness_does() -> None:
    """Some tasks shuffle their choices as they load."""
    import numpy as np
    from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)


def _set_shots(tasks: Mapping[str, Any], shots: int | None) -> None:
    from lm_eval.defaults import DEFAULT_OTHER_SEED

    for name, task in tasks.items():
        own = task.get_config("num_fewshot")
        if shots and own == 0:
            warn(f"--shots {shots} has no effect on {name}, whose file allows no examples in the prompt.")
        task.set_config(key="num_fewshot", value=(own or 0) if shots is None or own == 0 else shots)
        task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)


def _check_tokenizer(tokenizer: Any, benchmark: Benchmark) -> None:
    if tokenizer.eos_token_id is None:
        raise UserError("The harness needs a tokenizer with an end token, and this has none. Give data.test=FILE.")
    if benchmark.chat_template and not tokenizer.chat_template:
        raise UserError("--chat-template needs a chat model, and this one has no chat template. Remove the option.")
    if tokenizer.chat_template and not benchmark.chat_template:
        say("The prompts are plain text. To put them in this model's chat template, add --chat-template.")


@contextmanager
def _harness_model(saved: SavedModel, backend: Backend) -> Iterator[Any]:
    """Yields the stock model in the harness's own wrapper, so that its scores compare with published ones."""
    import torch
    from lm_eval.defaults import DEFAULT_OTHER_SEED
    from lm_eval.models.huggingface import HFLM, eval_logger

    hardware, kind = backend.hardware, backend.spec.kind
    with backend.predicting() as network, network.stock() as model:
        model.generation_config.max_new_tokens = None  # the run's limit would override each task's
        # The wrapper warns of any model that it did not load, and ties a head that Flan-T5 keeps apart.
        with patch.object(eval_logger, "disabled", True), patch.object(model, "tie_weights"):
            wrapped = HFLM(
                model,
                tokenizer=backend.spec.tokenizer,
                backend=_BACKENDS[kind],
                batch_size=_batch_size(saved, backend),
                softmax_dtype=torch.float32,
                mixed_precision_dtype=hardware.dtype if hardware.is_half else None,
            )
        torch.manual_seed(DEFAULT_OTHER_SEED)
        yield wrapped


def _batch_size(saved: SavedModel, backend: Backend) -> int | str:
    """The harness finds a size by running out of memory, which only a GPU survives. It pads encoders on the left."""
    size = saved.settings.train.micro_batch_size
    if "train.micro_batch_size" in saved.request.typed and size != "auto":
        return size
    return "auto" if backend.hardware.device.type == "cuda" and backend.spec.kind is ModelKind.CAUSAL else 1


def _scores(results: Mapping[str, Any], name: str) -> Iterator[tuple[str, float | None]]:
    """Yields the numbers of a task or a group. A metric has its filter's name only if it has a filter."""
    own = results["results"][name]
    metrics = {key.removesuffix(",none"): value for key, value in own.items() if "," in key}
    for key, value in metrics.items():
        yield key, float(value) if isinstance(value, Real) and math.isfinite(value) else None
    if metrics:  # a group need not add its tasks up
        yield "records", own.get("sample_len")
        yield "shots", results["n-shot"].get(name)
