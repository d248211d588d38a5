"""The batch builder alone, on one core: from a step's number to the tensors that the network takes."""

import time

import torch
from common import workload

from accel_train.bench.job import DEFAULT_RECIPES
from accel_train.data.sampler import MicroBatchLimit, split_step
from accel_train.distributed.world import World
from accel_train.models.fast_path import choose_network
from accel_train.models.transformers_log import relay_warnings

BATCH_SIZES = {"bert_mlm": 256, "gpt2_tweets": 32, "gpt_summarization": 64, "t5_denoising": 32}
"""The recipes' own."""
CPU = torch.device("cpu")


def tokens_per_second(recipe: str, world: World) -> float:
    plan = workload(recipe, f"train.batch_size={BATCH_SIZES[recipe]}", steps=300).prepare(world)
    chosen = choose_network(plan.spec.skeleton, plan.spec.kind, True)
    network, dataset = chosen(plan.spec.skeleton, fused=True), plan.stages[0].train
    tokens, started = 0, time.perf_counter()
    for step in plan.sampler.steps():
        dataset.prefetch(step.indices)
        for places in split_step(dataset.examples.lengths(step.indices), 1, MicroBatchLimit(tokens=65_536))[0]:
            batch = dataset.collate(step.indices[places], step.key)
            network.load(batch, CPU)
            plan.spec.costs.flops(batch)
            tokens += batch.token_count
    return tokens / (time.perf_counter() - started)


if __name__ == "__main__":
    relay_warnings()
    torch.set_num_threads(1)
    with World() as world:
        for recipe in DEFAULT_RECIPES:
            print(f"{recipe:<20} {tokens_per_second(recipe, world) / 1e6:5.1f} million tokens/s")
