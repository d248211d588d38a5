"""Puts the weights that a run began with back into its backend, so that no second model needs room."""

import copy
from dataclasses import replace

from accel_train.config.identity import DIGEST
from accel_train.config.privacy import WITHHELD
from accel_train.config.settings import Settings
from accel_train.data.corpus import Corpus
from accel_train.distributed.backend import Backend
from accel_train.distributed.parallelize import open_on_main
from accel_train.errors import UserError
from accel_train.models.configs import model_source, starting_config
from accel_train.models.quantization import quantize_frozen, round_tripped
from accel_train.models.spec import ModelSpec
from accel_train.plan.model import new_spec
from accel_train.runs.folder import RunFolder
from accel_train.runs.naming import base_digests


def load_starting_weights(
    settings: Settings, backend: Backend, trained: ModelSpec, run: RunFolder, corpus: Corpus | None = None
) -> None:
    """All ranks call it together. Without the corpus, tokens that the base never learned keep their rows as stored."""
    spec = backend.world.on_main(lambda: _starting_spec(settings, trained, run, corpus))
    weights = open_on_main(spec, settings, backend.world)[1]
    if settings.model.quantize and not spec.base:
        quantize_frozen(packed := spec.build_stock().requires_grad_(False))
        weights = round_tripped(packed, weights)
    if spec.base:  # whose frozen weights are in place
        trained_names = {name for name, each in backend.network.model.named_parameters() if each.requires_grad}
        weights = (each for each in weights if each[0] in trained_names)
    backend.load(weights, partial=spec.base is not None)


def _starting_spec(settings: Settings, trained: ModelSpec, run: RunFolder, corpus: Corpus | None) -> ModelSpec:
    model, unopened = settings.model, replace(trained, source=None, adapters=None, ties=None, buffers={})
    if not model.pretrained:
        return unopened
    if str(model.name).startswith(WITHHELD):
        raise UserError("This model was exported without its location. Score the run's own folder instead.")
    key, identity = f"model.name{DIGEST}", run.metadata()["identity"] if run.exists() else {}
    if len({each[key] for each in (identity, base_digests(settings)) if key in each}) > 1:
        raise UserError(f"model.name={model.name} now has other weights, config or tokenizer.")
    if corpus:
        spec = new_spec(settings, corpus)
        return spec if trained.base else replace(spec, base=None)  # a final model has its adapters merged in
    config = copy.deepcopy(trained.config)
    config.vocab_size = starting_config(model, trained.kind).vocab_size
    return replace(unopened, config=config, source=model_source(model))
