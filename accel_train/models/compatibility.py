"""Adds to a saved model what Transformers 4 needs to read it rightly, and what tools that were built on it need.

Transformers 5 renamed fields, and version 4 takes its defaults for those that it misses, without a word. Version 5
still reads the old names, as most models on the Hub have them. Only JSON is read here, so no torch is needed.
"""

from pathlib import Path
from typing import Any

from accel_train.files import read_json, write_json

Json = dict[str, Any]

_ROPE_NAMES = ("rope_theta", "partial_rotary_factor")
_OWN_ROPE_NAMES = dict.fromkeys(("gpt_neox", "gpt_neox_japanese"), ("rotary_emb_base", "rotary_pct"))
_GLOBAL_AND_LOCAL_BASES: dict[str, tuple[str, ...]] = {
    "olmo3": ("rope_theta",),
    **dict.fromkeys(("gemma3_text", "gemma3n_text"), ("rope_theta", "rope_local_base_freq")),
    **dict.fromkeys(("modernbert", "modernbert-decoder"), ("global_rope_theta", "local_rope_theta")),
}
_FRAMED_BY_FLAGS = ("Llama", "CodeLlama", "Gemma", "GPTNeoX", "Cohere")
"""In version 4 these tokenizers replace the post-processor of `tokenizer.json` with one made from two flags."""
_USUAL_ROLES = {f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}


def make_compatible(folder: Path) -> None:
    """Completes the config, if the folder has one, and the tokenizer's files. A second call changes nothing."""
    if (path := folder / "config.json").is_file():
        write_json(path, _config(read_json(path)))
    definition = read_json(folder / "tokenizer.json")
    config = _tokenizer_config(read_json(folder / "tokenizer_config.json"), definition)
    if (template := folder / "chat_template.jinja").is_file():  # which version 4 reads only since 4.47
        config["chat_template"] = template.read_text("utf-8")
    write_json(folder / "tokenizer_config.json", config)
    write_json(folder / "special_tokens_map.json", _special_tokens(config))
    size = len(definition["model"]["vocab"])
    if added := {token["content"]: token["id"] for token in definition["added_tokens"] if token["id"] >= size}:
        write_json(folder / "added_tokens.json", added)  # where llama.cpp finds what SentencePiece's model lacks


def _config(config: Json) -> Json:
    """Adds the old names to a config and to those of its parts, and removes the paths that they were read from."""
    config = {key: _config(value) if _is_config(value) else value for key, value in config.items()}
    config.pop("_name_or_path", None)
    old = _rope(config) | _layer_pattern(config) | _renamed(config)
    if config.get("rope_scaling"):  # both versions prefer it, and it is what people edit to extend the context
        return old | config
    return config | old


def _is_config(value: Any) -> bool:
    return isinstance(value, dict) and "model_type" in value


def _rope(config: Json) -> Json:
    kind, parameters = config.get("model_type", ""), config.get("rope_parameters") or {}
    if kind in _GLOBAL_AND_LOCAL_BASES and "full_attention" in parameters:
        full, local = parameters["full_attention"], parameters.get("sliding_attention") or {}
        names = _GLOBAL_AND_LOCAL_BASES[kind]
        old = dict(zip(names, (full["rope_theta"], local.get("rope_theta")), strict=False))
        # ModernBERT's one scaling holds for every layer, in both versions.
        is_sayable = names[0] == "rope_theta" or _scaling(full, config) == _scaling(local, config)
        old["rope_scaling"] = _scaling(full, config) if is_sayable else None
    elif "rope_theta" in parameters:
        old = dict(zip(_OWN_ROPE_NAMES.get(kind, _ROPE_NAMES), map(parameters.get, _ROPE_NAMES), strict=True))
        old["rope_scaling"] = _scaling(parameters, config)
    else:
        return {}
    return {key: value for key, value in old.items() if value is not None}


def _scaling(parameters: Json, config: Json) -> Json | None:
    if (kind := parameters.get("rope_type", "default")) == "default":
        return None
    scaling = {key: value for key, value in parameters.items() if key not in _ROPE_NAMES}
    if config["model_type"] in ("phi3", "phi4_multimodal"):  # which refuse more than a `type` and their two factors
        elsewhere = ("rope_type", "original_max_position_embeddings")
        return {key: value for key, value in scaling.items() if key not in elsewhere} | {"type": kind}
    return scaling


def _layer_pattern(config: Json) -> Json:
    """Returns version 4's field for which layers attend globally: every n-th, where version 5 lists them."""
    kind, layers = config.get("model_type", ""), config.get("layer_types") or []
    full = [number for number, layer in enumerate(layers) if layer == "full_attention"]
    if layers and kind.startswith("modernbert"):
        return {"global_attn_every_n_layers": [*full[1:], len(layers)][0]}
    if layers and kind in ("gemma3_text", "cohere2"):
        return {"sliding_window_pattern": [*full, len(layers)][0] + 1}
    if layers and kind == "granitemoehybrid":
        old = {"linear_attention": "mamba", "full_attention": "attention"}
        return {"layer_types": [old.get(layer, layer) for layer in layers]}
    return {}


def _renamed(config: Json) -> Json:
    kind = config.get("model_type")
    old = {"torch_dtype": config["dtype"]} if config.get("dtype") else {}
    if kind in ("t5", "mt5", "umt5", "longt5"):
        # Version 5 always says that the head is tied. Version 4 would then drop Flan-T5's own, and scale its input.
        scales = config.get("scale_decoder_outputs", kind != "mt5" and config.get("tie_word_embeddings", True))
        old["tie_word_embeddings"] = scales
    if kind == "qwen3_moe" and "num_local_experts" in config:
        old["num_experts"] = config["num_local_experts"]
    return old


def _tokenizer_config(config: Json, definition: Json) -> Json:
    config = dict(config)
    if isinstance(config.get("extra_special_tokens"), list):  # in version 4, a dict of tokens by their roles
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    config.pop("model_specific_special_tokens", None)  # each has a key of its own as well
    if roles := {role: token for role, token in _by_role(config).items() if role not in _USUAL_ROLES}:
        config["extra_special_tokens"] = roles
    config["added_tokens_decoder"] = {
        str(token["id"]): {key: value for key, value in token.items() if key != "id"}
        for token in definition["added_tokens"]
    }
    return _for_its_class(config, definition)


def _for_its_class(config: Json, definition: Json) -> Json:
    """Makes the class's options agree with `tokenizer.json`, since version 4 lets them override it."""
    family = config.get("tokenizer_class", "").removesuffix("Fast").removesuffix("Tokenizer")
    # Given this option, these read a SentencePiece file in place of tokenizer.json. Null is true in both versions.
    if family in ("Llama", "T5") and config.get("add_prefix_space"):
        config["add_prefix_space"] = None
    if family == "TokenizersBackend" or (family == "Llama" and config.get("add_prefix_space") is False):
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])  # or it adds token types
        config["add_prefix_space"] = (definition["pre_tokenizer"] or {}).get("add_prefix_space", False)
    elif family in _FRAMED_BY_FLAGS:
        config |= _framing(definition["post_processor"] or {})
    return config


def _framing(processor: Json) -> Json:
    steps = processor.get("processors", [processor])
    pieces: list[Json] = next((step["single"] for step in steps if step.get("single")), [{}])
    return {"add_bos_token": "SpecialToken" in pieces[0], "add_eos_token": "SpecialToken" in pieces[-1]}


def _special_tokens(config: Json) -> Json:
    more = config.get("additional_special_tokens")
    return _by_role(config) | ({"additional_special_tokens": more} if more else {})


def _by_role(config: Json) -> dict[str, str]:
    return {key: token for key, token in config.items() if key.endswith("_token") and isinstance(token, str)}
