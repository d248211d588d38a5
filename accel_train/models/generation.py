"""The generation config that is saved with a model."""

from transformers import GenerationConfig, PreTrainedModel

from accel_train.config.settings import Settings


def generation_config(model: PreTrainedModel, settings: Settings) -> GenerationConfig:
    """What makes Transformers' own `generate` decode as the run does."""
    ids = {key: value for key, value in model.generation_config.to_dict().items() if key.endswith("_token_id")}
    ids |= {key: value for key in ids if (value := getattr(model.config, key, None)) is not None}
    options = settings.generation.in_effect()
    if not model.config.is_encoder_decoder:  # there it would also ban the prompt's n-grams
        options.pop("no_repeat_ngram_size", None)
    return GenerationConfig(**ids, **options)
