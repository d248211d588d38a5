"""Loading a tokenizer, and training a new one of the same kind."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from accel_train.config.settings import Settings
from accel_train.console import say, track, warn
from accel_train.data.cache_folder import stored
from accel_train.data.corpus import Corpus
from accel_train.data.tokens.cutting import passages
from accel_train.errors import UserError
from accel_train.models.configs import model_origin
from accel_train.models.kinds import ModelKind
from accel_train.models.new_tokenizers import tokenizer_template
from accel_train.models.origin import Origin
from accel_train.models.transformers_log import muted
from accel_train.models.vocabulary import remember_vocabulary

_PROBE = "The 12 words, and\nmore."


def read_tokenizer(origin: Origin, config: PreTrainedConfig | None = None) -> PreTrainedTokenizerBase:
    """With a `config`, as it would be read from beside that."""
    with origin.opened() as arguments:
        tokenizer = AutoTokenizer.from_pretrained(**arguments, config=config)
    # Given a folder with no tokenizer files, Transformers returns one that knows only the special tokens.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"{origin.key}={origin.name} has no tokenizer.json or vocabulary. Give tokenizer.name.")
    remember_vocabulary(tokenizer, origin.location(), origin.revision)
    return tokenizer


def starting_tokenizer(
    settings: Settings, config: PreTrainedConfig, kind: ModelKind, corpus: Corpus | None
) -> PreTrainedTokenizerBase:
    """The tokenizer that the settings name or, with `tokenizer.vocab_size`, one like it for this corpus."""
    origin = model_origin(settings.model)
    if settings.tokenizer.name:
        origin = Origin("tokenizer.name", settings.tokenizer.name, None, settings.model.trust_remote_code)
    named = read_tokenizer(origin) if origin else None
    size, most = settings.tokenizer.vocab_size, settings.tokenizer.max_records
    if size is None:
        assert named is not None  # the settings refuse a model.type with no vocabulary
        return _as_saved_with(config, named, origin) if origin and settings.tokenizer.name else named
    if corpus is None:
        raise UserError(f"tokenizer.vocab_size={size} trains a tokenizer, which only `train` does. Remove it.")
    template = tokenizer_template(named, config, kind)

    def train(folder: Path) -> None:
        say(f"Training a tokenizer of {size:,} entries")
        texts = _texts(corpus, most)
        batches = iter(lambda: list(islice(texts, 100)), [])
        try:
            trained = template.train_new_from_iterator(batches, size, show_progress=False)
        except Exception as error:  # the library raises no narrower type
            if "not large enough" not in str(error):
                raise
            raise UserError(f"tokenizer.vocab_size={size} is less than the text has characters. Raise it.") from None
        trained.save_pretrained(folder)

    # Training is not deterministic, so it is done once and cached.
    sampling = (most, settings.seed) if corpus.count("train") > most else None
    key = [template.backend_tokenizer.to_str(), size, corpus.key("train"), sampling]
    folder = stored(settings.data.cache, "tokenizers", key, f"{', '.join(corpus.names('train'))} ({size:,})", train)
    cached = Origin("data.cache_dir", str(folder))
    tokenizer = _as_saved_with(config, read_tokenizer(cached), cached)
    if len(tokenizer) != size and "vocab_size" not in settings.model.config:  # or the model keeps its size anyway
        reason = "holds no more distinct words" if len(tokenizer) < size else "needs that many for its characters"
        warn(f"tokenizer.vocab_size={size}, but the tokenizer has {len(tokenizer):,} entries: the text {reason}.")
    return tokenizer


def _as_saved_with(
    config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, origin: Origin
) -> PreTrainedTokenizerBase:
    """Beside some configs, such as Qwen2's, Transformers reads any vocabulary into the architecture's own class.

    That class splits text in its own way, so training has to use it too.
    """
    with muted():
        reread = read_tokenizer(origin, config)
    if type(reread) in (type(tokenizer), PreTrainedTokenizerFast):
        return tokenizer
    if reread.decode(reread.encode(_PROBE, add_special_tokens=False)) != _PROBE:
        raise UserError(
            f"Transformers reads the tokenizer of a {config.model_type} model as a {type(reread).__name__}, which "
            f"garbles the vocabulary of {origin.key}={origin.name}. Give a tokenizer.name of that kind."
        )
    return reread


def _texts(corpus: Corpus, most: int) -> Iterator[str]:
    total = corpus.count("train")
    for record in track(corpus.sampled(corpus.records("train"), total, most), "Counting words", min(total, most)):
        for column in corpus.schema:
            value = record.values.get(column.name)
            if column.kind == "text" and isinstance(value, list) and all(isinstance(each, int) for each in value):
                raise UserError(f"{record.place}: a tokenizer cannot learn from ids. Add tokenizer.vocab_size=null.")
            if column.kind != "label":
                yield from passages(value)
