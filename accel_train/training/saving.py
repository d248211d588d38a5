"""Writes a model's folder: the final model, LoRA's adapter, and the files that a checkpoint has in common with them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from accel_train.config.identity import as_recipe
from accel_train.errors import RunError
from accel_train.files import new_folder, unused
from accel_train.models.compatibility import make_compatible
from accel_train.models.lora import PeftModel, add_adapters, merged, set_trained
from accel_train.models.vocabulary import save_vocabulary
from accel_train.runs.checkpoints import TrainState
from accel_train.runs.folder import SETTINGS_FILE
from accel_train.runs.integrity import CARD_FILE, write_digests
from accel_train.training.engine import Engine
from accel_train.training.model_card import model_card


def write_model(folder: Path, engine: Engine, name: str, state: TrainState, metrics: Mapping[str, float]) -> None:
    """A plain Transformers model. Adapters are merged into the base, which is read again for its fp32 weights."""

    def write(model: PreTrainedModel) -> None:
        with _written_anew(folder) as draft:
            _save_weights(model, draft)
            save_description(engine, draft, state.stage)
            (draft / CARD_FILE).write_text(model_card(engine.blueprint, name, state, metrics), "utf-8")

    if engine.outline.base:
        blueprint, trained = replace(engine.blueprint, base=engine.outline.base), _trained_on_main(engine)
        engine.world.on_main(lambda: write(merged(_adapted(blueprint.model(), engine, trained))))
        return
    with engine.backend.whole_network(torch.device("cpu") if engine.world.is_main else None) as network:

        def write_whole() -> None:
            assert network is not None
            with network.stock() as model:
                write(model)

        engine.world.on_main(write_whole)


def write_adapter(folder: Path, engine: Engine) -> None:
    """Under LoRA, writes what PEFT opens, the tokenizer and the generation config. It does not read the base."""
    if engine.outline.base is None:
        return
    trained = _trained_on_main(engine)

    def write() -> None:
        wrapper = _adapted(engine.outline.blank_stock(), engine, trained)
        with _written_anew(folder) as draft:
            wrapper.save_pretrained(draft, save_embedding_layers=False)  # the added tokens' rows are in the adapter
            _save_text_handling(engine, draft)

    engine.world.on_main(write)


def _trained_on_main(engine: Engine) -> dict[str, Tensor]:
    """Every rank takes part in gathering them."""
    return {name: tensor.cpu() for name, tensor in engine.backend.trained_weights() if engine.world.is_main}


def _adapted(stock: PreTrainedModel, engine: Engine, trained: Mapping[str, Tensor]) -> PeftModel:
    outline = engine.outline
    assert outline.base is not None
    wrapper = add_adapters(stock, outline.kind, outline.settings, outline.base)
    set_trained(stock, trained)
    return wrapper


@contextmanager
def _written_anew(folder: Path) -> Iterator[Path]:
    if folder.exists():  # a run that was killed just before it could say that it had finished
        folder.rename(unused(folder.with_name(f"{folder.name}.old")))
    with reporting_failure(folder), new_folder(folder) as draft:
        yield draft
        write_digests(draft)


def save_description(engine: Engine, folder: Path, stage: str) -> None:
    """All that `from_pretrained` needs besides the weights."""
    outline, blueprint = engine.outline, engine.blueprint
    outline.config.architectures = [type(blueprint.skeleton).__name__]
    outline.config.save_pretrained(folder)
    _save_text_handling(engine, folder)
    (folder / SETTINGS_FILE).write_text(as_recipe(blueprint.settings, saved_in_stage=stage), "utf-8")


def _save_text_handling(engine: Engine, folder: Path) -> None:
    """Writes the tokenizer and the generation config, and then what older readers need of the folder."""
    if generation := engine.outline.generation_config:
        # `save_pretrained` refuses a temperature without `do_sample`, which many bases have and vLLM obeys.
        generation.to_json_file(folder / GENERATION_CONFIG_NAME)
    engine.blueprint.tokenizer.save_pretrained(folder)
    save_vocabulary(engine.blueprint.tokenizer, folder)
    make_compatible(folder)


def _save_weights(model: PreTrainedModel, folder: Path) -> None:
    """Sets the generation config aside meanwhile, which `_save_text_handling` writes."""
    if not model.can_generate():
        model.save_pretrained(folder)
        return
    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = own


@contextmanager
def reporting_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"{path} could not be written: {error}. The earlier checkpoints are intact; "
            "make room on the disk, then run the same command again."
        ) from error
