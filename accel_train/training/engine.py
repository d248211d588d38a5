"""A model on its device, ready to run batches."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch

from accel_train.config.settings import Settings
from accel_train.data.batch import Batch
from accel_train.data.dealing import Capacity, deal
from accel_train.data.hashing import Ints
from accel_train.kernels.products import use_onednn
from accel_train.models.choosing import build_network, choose_network
from accel_train.models.networks.base import Network
from accel_train.training.blueprint import Blueprint
from accel_train.training.cluster import Cluster
from accel_train.training.curriculum import Material
from accel_train.training.hardware import Hardware, tune_process
from accel_train.training.trained import Trained


@dataclass(frozen=True)
class Engine:
    blueprint: Blueprint
    network: Network
    hardware: Hardware
    cluster: Cluster

    @classmethod
    def start(cls, blueprint: Blueprint, hardware: Hardware, cluster: Cluster) -> Self:
        train, model = blueprint.settings.train, blueprint.model()
        verdicts = cluster.gather(
            choose_network(model, blueprint.kind, train.fast_path, hardware.device, hardware.dtype)
        )
        network = build_network(max(verdicts, key=lambda each: each.pads), model, train.fast_path)
        launcher_compiles = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no"
        if launcher_compiles if train.compile == "auto" else train.compile:
            network.compile_blocks()
        if train.gradient_checkpointing:
            network.checkpoint_blocks()
        return cls(blueprint, network.to(hardware.device).train(), hardware, cluster)

    @classmethod
    def of_trained(cls, trained: Trained) -> Self:
        settings, cluster = trained.settings, Cluster()
        blueprint = Blueprint.saved(settings, trained.folder) if trained.folder else Blueprint.new(settings, None)
        hardware = Hardware.choose(cluster.device, settings, blueprint.config)
        tune_process(cluster.device)
        use_onednn(hardware.prefers_onednn())
        return cls.start(blueprint, hardware, cluster)

    def capacity(self, settings: Settings) -> Capacity:
        """The same on every rank, since each works out the whole deal."""
        own = self.hardware.capacity(self.blueprint, settings, padded=self.network.pads)
        return min(self.cluster.gather(own), key=lambda each: each.tokens or 0)

    def share(self, material: Material, indices: Ints, key: int, capacity: Capacity) -> Iterator[tuple[Batch, bool]]:
        """This rank's micro-batches of these examples, and whether each is real or only keeps the rank in step."""
        lengths = material.examples.lengths(indices)
        for places in deal(lengths, self.cluster.size, capacity)[self.cluster.rank]:
            if len(places):
                yield material.collate(indices[places], key), True
            else:
                yield material.collate(indices[[lengths.argmin()]], key).weightless(), False

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.network.training
        self.network.eval()
        try:
            with torch.no_grad(), self.hardware.autocast():
                yield
        finally:
            self.network.train(was_training)
