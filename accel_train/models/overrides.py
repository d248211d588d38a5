"""Changes a Transformers config's fields, so that those which Transformers derives from them follow."""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig

from accel_train.config.settings import ModelSettings
from accel_train.errors import UserError, suggest
from accel_train.models.transformers_log import muted, token_ids_unchecked

_INVALID = (StrictDataclassError, ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError)
_SHAPELESS = ("layer_types", "sliding_window")
"""These derived fields change no shape, so they may follow even under pretrained weights."""


def with_overrides(config: PreTrainedConfig, overrides: Mapping[str, Any], settings: ModelSettings) -> PreTrainedConfig:
    """Returns the config that `model.config.*` asks for."""
    if not overrides:
        return config
    known = [*config.to_dict(), *config.attribute_map]
    if unknown := [key for key in overrides if key not in known and not hasattr(config, key)]:
        model = config.model_type
        problems = [f"model.config.{key}: {model} has no such field. {suggest(key, known)}" for key in unknown]
        if settings.aspect_ratio and "intermediate_size" in unknown:
            problems.append("That one follows from model.depth. Add model.aspect_ratio=null, and type the sizes.")
        raise UserError(*problems)
    try:
        if settings.pretrained:
            result = edited(config, overrides, _SHAPELESS)
        else:
            with token_ids_unchecked():  # the tokenizer's take their place
                is_default = settings.type == config.model_type
                result = _of_fields(config, overrides) if is_default else edited(config, overrides, None)
    except _INVALID as error:
        raise misconfigured(overrides, error) from error
    _refuse_overruled(config, result, overrides)
    _check_heads(config, result, settings)
    return result


def edited(
    config: PreTrainedConfig, changes: Mapping[str, Any], following: Collection[str] | None = ()
) -> PreTrainedConfig:
    """Returns a copy with `changes`. Derived fields that are in `following`, or all if it is None, are derived again.

    A field counts as derived if Transformers would give it the same value, were it left out.
    """
    cls, values = type(config), _given_values(config, following)
    changes = {cls.attribute_map.get(key, key): value for key, value in changes.items()}
    if layers := changes.get(cls.attribute_map.get("num_hidden_layers", "num_hidden_layers")):
        for key, value in list(values.items()):  # lists with an entry for each layer
            if "layer" in key and isinstance(value, list) and len(value) == config.num_hidden_layers:
                values[key] = value[:layers] if layers <= len(value) else None
    for key, change in changes.items():
        old = _field(config, key)
        if isinstance(old, PreTrainedConfig) and isinstance(change, dict):
            values[key] = edited(old, change, following).to_dict()
        else:
            values[key] = _merged(old, change)
    return cls(**copy.deepcopy(values))


def misconfigured(overrides: Mapping[str, Any], error: Exception) -> UserError:
    typed = " ".join(f"model.config.{key}={value}" for key, value in overrides.items())
    return UserError(f"{typed}: Transformers cannot build this model. {' '.join(str(error).split())}")


def _of_fields(default: PreTrainedConfig, fields: Mapping[str, Any]) -> PreTrainedConfig:
    """Returns what Transformers makes of these fields alone. A plain mapping among them keeps its other defaults."""
    values = {key: _merged(_field(default, key), value) for key, value in fields.items()}
    heads, shared = (_field(default, key) for key in ("num_attention_heads", "num_key_value_heads"))
    typed = values.get("num_attention_heads")
    if isinstance(typed, int) and isinstance(shared, int) and shared == heads and typed % shared:
        values.setdefault("num_key_value_heads", typed)  # Qwen's default shares no heads, but is a fixed number
    return type(default)(**{default.attribute_map.get(key, key): copy.deepcopy(values[key]) for key in values})


@muted()
def _given_values(config: PreTrainedConfig, following: Collection[str] | None) -> dict[str, Any]:
    """Returns the config's values, without those that Transformers derives."""
    cls, stored = type(config), config.to_dict()
    defaults = {field.name: field.default for field in dataclasses.fields(cls)}

    def built(values: Mapping[str, Any]) -> dict[str, Any]:
        return cls(**copy.deepcopy(values)).to_dict()

    plain = built({key: value for key, value in stored.items() if key in defaults})
    given = {key: value for key, value in stored.items() if key in defaults or plain.get(key) != value}
    whole = built(given)
    # Those with no default go first: while `layer_types` is given, what it is derived from seems to have no effect.
    for key in sorted(given, key=lambda key: defaults.get(key, ...) is not None):
        if following is None or key in following:
            rest = {name: value for name, value in given.items() if name != key}
            try:
                given = rest if built(rest) == whole else given
            except _INVALID:
                continue
    return given


def _field(config: PreTrainedConfig, key: str, default: Any = None) -> Any:
    """Returns a field as it is stored, since `getattr` refuses one that may differ from layer to layer."""
    return vars(config).get(config.attribute_map.get(key, key), default)


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return {**old, **{key: _merged(old.get(key), value) for key, value in new.items()}}
    return new


def _refuse_overruled(before: PreTrainedConfig, after: PreTrainedConfig, overrides: Mapping[str, Any]) -> None:
    """Refuses a typed number that Transformers recomputes, or clears unless another field turns it on."""
    for key, typed in overrides.items():
        if (
            type(typed) in (int, float)
            and typed != (held := _field(after, key, typed))
            and isinstance(held, int | None)
        ):
            raise UserError(
                f"model.config.{key}={typed} has no effect: given the other fields, Transformers sets it to {held} in "
                f"a {before.model_type} model. Remove it, or also set the field that governs it."
            )


def _check_heads(before: PreTrainedConfig, after: PreTrainedConfig, settings: ModelSettings) -> None:
    """Refuses head counts that cannot work. Other heads would cut the same weights differently, in the same shapes."""
    heads, shared = (_field(after, key) for key in ("num_attention_heads", "num_key_value_heads"))
    if not isinstance(heads, int):
        return
    if settings.pretrained and settings.strict and heads != (trained := _field(before, "num_attention_heads")):
        raise UserError(
            f"model.config.* asks for {heads} attention heads, and the weights of model.name={settings.name} were "
            f"trained as {trained}. Leave that setting out, or add model.pretrained=false."
        )
    rotates = not settings.pretrained and heads > 0 and _rotates_whole_heads(after)
    if rotates and (size := after.hidden_size // heads) % 2:
        raise UserError(
            f"A width of {after.hidden_size} leaves each of {heads} attention heads {size} features, and rotary "
            "positions need an even number. Change model.config.hidden_size or model.config.num_attention_heads."
        )
    if isinstance(shared, int) and shared > 0 and heads % shared:
        raise UserError(
            f"The model's {heads} attention heads cannot share {shared} heads of keys and values. "
            f"Give a model.config.num_key_value_heads that divides {heads}."
        )


def _rotates_whole_heads(config: PreTrainedConfig) -> bool:
    """Tells whether rotary positions turn all of each head, whose size is the width over the heads."""
    rope = _field(config, "rope_parameters") or {}
    return "rope_theta" in rope and rope.get("partial_rotary_factor", 1) == 1 and not _field(config, "head_dim")
