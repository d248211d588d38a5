"""Writes a model's folder: the final model, LoRA's adapter, and the files that a checkpoint has in common with them."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from accel_train.config.identity import as_recipe
from accel_train.config.settings import Settings
from accel_train.distributed.backend import Backend
from accel_train.errors import RunError
from accel_train.files import new_folder, unused
from accel_train.models.compatibility import make_compatible
from accel_train.models.merging import adapted, merged_weights
from accel_train.models.sentence_transformers import CONFIG_FIELD, Pooler
from accel_train.models.spec import ModelSpec
from accel_train.models.structure import Tensors
from accel_train.models.vocabulary import save_vocabulary
from accel_train.models.weights import open_weights
from accel_train.models.writing import write_weights
from accel_train.runs.checkpoints import TrainState
from accel_train.runs.folder import SETTINGS_FILE
from accel_train.runs.integrity import CARD_FILE, write_digests
from accel_train.training.model_card import model_card


def write_final_model(
    folder: Path, settings: Settings, backend: Backend, name: str, state: TrainState, metrics: Mapping[str, float]
) -> None:
    """Writes it on the first rank, as all gather it. Adapters are merged into the base, which is read again."""
    spec, gathered = backend.spec, backend.saved_weights()

    def write() -> None:
        tensors = gathered
        try:
            if spec.base:
                trained = {name: tensor.cpu() for name, tensor in gathered}
                base = open_weights(spec, settings, on_disk=backend.shards_weights)[1]
                tensors = merged_weights(spec, dict(base) | trained)
            write_model(folder, settings, spec, tensors, name, state, metrics)
        finally:
            deque(gathered, 0)  # after a failure, the others still wait for this rank's shards

    if not backend.world.is_main:
        deque(gathered, 0)
    backend.world.on_main(write)


def write_model(
    folder: Path,
    settings: Settings,
    spec: ModelSpec,
    tensors: Tensors,
    name: str,
    state: TrainState,
    metrics: Mapping[str, float],
) -> None:
    """Writes a plain Transformers model from a stream of its tensors."""
    model = spec.build_stock()
    if model.can_generate():
        model.generation_config = GenerationConfig()  # `_save_text_handling` writes the real one
    with _written_anew(folder) as draft:
        model.save_pretrained(draft, state_dict={})  # for its remote code, if it has any
        write_weights(draft, model, tensors)
        save_description(draft, spec, settings, state.stage)
        if pooler := getattr(spec.config, CONFIG_FIELD, None):
            Pooler(**pooler).write(draft, spec.config.hidden_size)
        (draft / CARD_FILE).write_text(model_card(spec, settings, name, state, metrics), "utf-8")


def write_adapter(folder: Path, backend: Backend) -> None:
    """Under LoRA, writes what PEFT opens, the tokenizer and the generation config. It does not read the base."""
    if backend.spec.base is None:
        return
    spec, tensors = backend.spec, {name: each.cpu() for name, each in backend.saved_weights() if backend.world.is_main}

    def write() -> None:
        with _written_anew(folder) as draft:
            adapted(spec, tensors).save_pretrained(draft, save_embedding_layers=False)  # it has the added tokens' rows
            _save_text_handling(draft, spec)

    backend.world.on_main(write)


def save_description(folder: Path, spec: ModelSpec, settings: Settings, stage: str) -> None:
    """Writes all that `from_pretrained` needs besides the weights, and the run's settings."""
    spec.config.save_pretrained(folder)
    _save_text_handling(folder, spec)
    (folder / SETTINGS_FILE).write_text(as_recipe(settings, saved_in_stage=stage), "utf-8")


@contextmanager
def reporting_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"{path} could not be written: {error}. The earlier checkpoints are intact; "
            "make room on the disk, then run the same command again."
        ) from error


@contextmanager
def _written_anew(folder: Path) -> Iterator[Path]:
    if folder.exists():  # a run that was killed just before it could say that it had finished
        folder.rename(unused(folder.with_name(f"{folder.name}.old")))
    with reporting_failure(folder), new_folder(folder) as draft:
        yield draft
        write_digests(draft)


def _save_text_handling(folder: Path, spec: ModelSpec) -> None:
    """Writes the tokenizer and the generation config, and then what older readers need of the folder."""
    if spec.generation_config:
        # `save_pretrained` refuses a temperature without `do_sample`, which many bases have and vLLM obeys.
        spec.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME)
    spec.tokenizer.save_pretrained(folder)
    save_vocabulary(spec.tokenizer, folder)
    make_compatible(folder)
