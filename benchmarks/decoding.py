"""Validation decoding for gpt_summarization, against Transformers' `generate`, which has no cache for OpenAI GPT."""

from itertools import islice

import click
import torch
from common import describe, seconds, workload

from accel_train.data.corpus import find_corpus
from accel_train.distributed.ddp import DDP
from accel_train.distributed.hardware import Hardware, tune_process
from accel_train.distributed.parallelize import parallelize
from accel_train.distributed.world import World
from accel_train.models.transformers_log import relay_warnings
from accel_train.training.evaluation import predict

ARTICLES, NEW_TOKENS = 16, 110


@click.command(help=__doc__)
@click.option("--stock-articles", default=1, help="How many Transformers gets. On a CPU each takes minutes.")
def main(stock_articles: int) -> None:
    relay_warnings()
    world, job = World(), workload("gpt_summarization").changed(f"generation.min_new_tokens={NEW_TOKENS}")
    plan = job.prepare(world)
    hardware, task = Hardware.choose(world.device, job.settings, plan.spec.config), plan.stages[0].train.task
    tune_process(world.device)
    describe(hardware)
    backend = parallelize(plan.spec, plan.settings, world, hardware, DDP)
    inputs = [task.question(each)[0] for each in islice(find_corpus(job.settings).records("train"), ARTICLES)]
    # Articles of the mean length, which spares it the padding.
    length = round(task.encoder.column(inputs, "source").lengths.mean()) + 2
    ids = torch.randint(100, 1000, (stock_articles, length), device=hardware.device)

    def stock() -> None:
        with backend.predicting() as network, network.stock() as model:
            options = {"num_beams": 3, "no_repeat_ngram_size": 3, "use_cache": False}
            model.generate(ids, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, **options)

    ours = seconds(lambda: predict(plan.settings, backend, task, inputs, range(ARTICLES))) / ARTICLES
    theirs = seconds(stock) / stock_articles
    print(f"Beam 3, {NEW_TOKENS} tokens after {length}: {ours:.2f} s an article against {theirs:.2f} s, ", end="")
    print(f"{theirs / ours:.0f} times as fast")


if __name__ == "__main__":
    main()
