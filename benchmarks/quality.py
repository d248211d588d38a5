"""Loss against seconds: a pretraining recipe, beside stock models under the Transformers Trainer with AdamW.

    python benchmarks/quality.py gpt_pretrain model.depth=2 --train train.txt --held-out validation.txt \\
        --tokens 6e5,1.2e6 --baseline llama,tokens=2.4e6,lr=3e-3,batch=8 --plot quality.svg

Each point is a finished run, since rankings change while the rate cools down. All share one tokenizer and one block
length, and plain Transformers scores them. Only the steps are timed. The files have a document on each line; without
them, the text is PyTorch's Python source. A baseline also takes `beta2`, `warmup`, and any field of its config.
"""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
import transformers as tf
import yaml
from torch import Tensor

import accel_train

DEVICE, PRECISION = ("cuda", "bf16") if torch.cuda.is_available() else ("cpu", "fp32")
MASKED_SHARE = 0.15


class Point(NamedTuple):
    contestant: str
    tokens: int
    seconds: float
    loss: float


@dataclass(frozen=True)
class Course:
    """It holds what all contestants share: the text, the tokenizer, and the scoring."""

    train: list[str]
    held_out: list[str]
    is_encoder: bool
    vocabulary: int
    length: int
    seed: int

    @cached_property
    def tokenizer(self) -> tf.PreTrainedTokenizerFast:
        roles = {"eos_token": "<|endoftext|>", "bos_token": "<|endoftext|>"}
        if self.is_encoder:
            roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "cls", "sep", "mask")}
        model = tokenizers.ByteLevelBPETokenizer()
        special = list(dict.fromkeys(roles.values()))
        model.train_from_iterator(self.train[:4000], self.vocabulary, show_progress=False, special_tokens=special)
        return tf.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_str(model.to_str()), **roles)

    @property
    def model_class(self) -> Any:
        return tf.AutoModelForMaskedLM if self.is_encoder else tf.AutoModelForCausalLM

    @property
    def unit(self) -> str:
        return f"loss at {MASKED_SHARE:.0%} masking" if self.is_encoder else "bits per byte"

    @cached_property
    def training_blocks(self) -> Tensor:
        return self._blocks(self.train)

    def collator(self, seed: int) -> tf.DataCollatorForLanguageModeling | None:
        if not self.is_encoder:
            return None
        return tf.DataCollatorForLanguageModeling(self.tokenizer, mlm_probability=MASKED_SHARE, seed=seed)

    @torch.no_grad()
    def score(self, model: tf.PreTrainedModel) -> float:
        model, masking, nats, labels = model.to(DEVICE).eval(), self.collator(seed=1), 0.0, 0
        for blocks in self._blocks(self.held_out).split(32):
            batch = masking(list(blocks)) if masking else {"input_ids": blocks, "labels": blocks}
            count = int((batch["labels"] >= 0).sum())
            nats += count * model(**{key: each.to(DEVICE) for key, each in batch.items()}).loss.item()
            labels += count
        if self.is_encoder:
            return nats / labels
        tokens = sum(map(len, self.tokenizer(self.held_out).input_ids))
        return nats / labels / math.log(2) * tokens / sum(len(text.encode()) for text in self.held_out)

    def _blocks(self, texts: list[str]) -> Tensor:
        end = self.tokenizer.sep_token_id if self.is_encoder else self.tokenizer.eos_token_id
        stream = torch.tensor([token for ids in self.tokenizer(texts).input_ids for token in (*ids, end)])
        if not self.is_encoder:
            return stream.unfold(0, self.length, self.length)
        blocks = stream.unfold(0, self.length - 2, self.length - 2)
        edge = torch.ones(len(blocks), 1, dtype=torch.long)
        return torch.cat([edge * self.tokenizer.cls_token_id, blocks, edge * end], dim=1)


class Stopwatch(tf.TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self.started


def stock_run(course: Course, entry: str, folder: Path) -> Point:
    """Trains the baseline that `entry` describes. It has no dropout unless that asks for it."""
    name, *pairs = entry.split(",")
    given = {key: yaml.safe_load(value) for key, value in (pair.split("=") for pair in pairs)}
    tokens, lr, batch = int(float(given.pop("tokens"))), float(given.pop("lr")), given.pop("batch")
    beta2, warmup = given.pop("beta2", 0.95), given.pop("warmup", 0.05)
    width = given.get("hidden_size", 128)
    fields = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": width // 32}
    fields |= {"max_position_embeddings": course.length, "vocab_size": len(course.tokenizer), "use_cache": False}
    fields |= {"intermediate_size": width // 3 * 8 if name == "llama" else 4 * width}
    fields |= {key: 0 for key in tf.AutoConfig.for_model(name).to_dict() if key.endswith(("pdrop", "dropout_prob"))}
    fields |= {f"{role}_token_id": getattr(course.tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    tf.set_seed(course.seed)
    model = course.model_class.from_config(tf.AutoConfig.for_model(name, **fields | given))
    steps = tokens // (batch * course.length)
    arguments = tf.TrainingArguments(
        str(folder),
        per_device_train_batch_size=batch,
        max_steps=steps,
        learning_rate=lr,
        warmup_steps=int(warmup * steps),
        adam_beta2=beta2,
        weight_decay=0.1,
        bf16=PRECISION == "bf16",
        use_cpu=DEVICE == "cpu",
        seed=course.seed,
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    examples = [
        {"input_ids": each} | ({} if course.is_encoder else {"labels": each}) for each in course.training_blocks
    ]
    trainer = tf.Trainer(model, arguments, course.collator(course.seed), examples, callbacks=[watch := Stopwatch()])
    trainer.remove_callback(tf.PrinterCallback)
    trainer.train()
    return Point(entry, tokens, watch.seconds, course.score(model))


def our_runs(course: Course, recipe: str, typed: list[str], budgets: list[int], folder: Path) -> Iterator[Point]:
    course.tokenizer.save_pretrained(folder / "tokenizer")
    (folder / "train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in course.train))
    settings = {
        "data": {"train": folder / "train.jsonl", "validation_fraction": 0, "max_length": course.length},
        "data.cache_dir": folder / "cache",
        "tokenizer": {"name": folder / "tokenizer", "vocab_size": None},
        "train.precision": PRECISION,
        "log": {"every": 1, "trackers": []},
        "seed": course.seed,
        **dict(word.split("=", 1) for word in typed),
    }
    for tokens in budgets:
        run = accel_train.train(recipe, settings | {"train.tokens": tokens, "output_dir": folder / str(tokens)})
        seconds = sum(row.get("perf/step_seconds", 0) for row in run.history)
        yield Point(recipe, tokens, seconds, course.score(course.model_class.from_pretrained(run.model)))


def times_sooner(baseline: Point, ours: list[Point]) -> str:
    """Reads off our time to the baseline's loss, between the two nearest runs, on a logarithmic axis of seconds."""
    ours = sorted(ours, key=lambda point: point.loss)
    losses, logs = [point.loss for point in ours], [math.log(point.seconds) for point in ours]
    ratio = baseline.seconds / math.exp(np.interp(baseline.loss, losses, logs))
    bound = "under " if baseline.loss < losses[0] else "over " if baseline.loss > losses[-1] else ""
    return f"{bound}{ratio:.2f}"


def plot(ours: list[Point], baselines: list[Point], unit: str, path: Path) -> None:
    from matplotlib.figure import Figure  # only a plot needs it

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for points in filter(None, [ours, *([each] for each in baselines)]):
        axes.plot([each.seconds for each in points], [each.loss for each in points], "o-", label=points[0].contestant)
    axes.set(xlabel="seconds of training", ylabel=unit, xlim=0)
    axes.legend(fontsize="small")
    figure.savefig(path)


def documents(train: Path | None, held_out: Path | None) -> tuple[list[str], list[str]]:
    """Returns the texts to train on and those to score: by default every fiftieth."""
    if train is None:
        texts = [path.read_text("utf-8") for path in sorted(Path(torch.__file__).parent.rglob("*.py"))]
    else:
        texts = train.read_text("utf-8").split("\n")
    texts = [text for text in texts if text.strip()]
    if held_out:
        return texts, [text for text in held_out.read_text("utf-8").split("\n") if text.strip()]
    return [text for number, text in enumerate(texts) if number % 50], texts[::50]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=["gpt_pretrain", "encoder_pretrain"])
    parser.add_argument("settings", nargs="*", help="the recipe's, such as model.depth=2")
    parser.add_argument("--tokens", default="", help="the budgets of the recipe's runs, with commas between them")
    parser.add_argument("--baseline", action="append", default=[], help="TYPE,tokens=N,lr=RATE,batch=BLOCKS,...")
    for name in ("--train", "--held-out", "--plot"):
        parser.add_argument(name, type=Path)
    for name, default in {"--vocabulary": 4096, "--length": 128, "--seed": 0}.items():
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_intermixed_args()
    is_encoder = options.recipe == "encoder_pretrain"
    texts = documents(options.train, options.held_out)
    course = Course(*texts, is_encoder, options.vocabulary, options.length, options.seed)
    budgets = sorted(int(float(each)) for each in options.tokens.split(",") if each)
    with tempfile.TemporaryDirectory() as folder:
        baselines = [stock_run(course, entry, Path(folder)) for entry in options.baseline]
        ours = list(our_runs(course, options.recipe, options.settings, budgets, Path(folder)))
    print(f"\n| contestant | tokens | seconds | {course.unit} | times sooner |\n|---|---|---|---|---|")
    for point in [*baselines, *ours]:
        sooner = times_sooner(point, ours) if ours and point in baselines else ""
        print(f"| {point.contestant} | {point.tokens:,} | {point.seconds:.0f} | {point.loss:.3f} | {sooner} |")
    if options.plot:
        plot(ours, baselines, course.unit, options.plot)


if __name__ == "__main__":
    main()
