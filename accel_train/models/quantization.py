"""Quantized checkpoints. Training needs plain weights, so a quantization is undone as it is loaded, or refused."""

from typing import Any

from transformers import PreTrainedConfig

from accel_train.errors import UserError
from accel_train.models.origin import Origin

_REVERSIBLE = ("fp8", "mxfp4")
"""The methods that Transformers can undo on a CPU, with no other library."""


def require_reversible(config: PreTrainedConfig, origin: Origin) -> None:
    """Given a method that it does not know, Transformers would read the quantized numbers as plain weights."""
    if (quantization := _quantization(config)) and (method := quantization.get("quant_method")) not in _REVERSIBLE:
        raise UserError(
            f"{origin.key}={origin.name} is quantized (its quantization_config has the method {method}), and only "
            f"{' and '.join(_REVERSIBLE)} can be undone. Give the model that it was made from."
        )


def dequantizing(config: PreTrainedConfig) -> dict[str, Any]:
    """The fields under which the weights of a checkpoint with this config are loaded as plain ones."""
    quantization = _quantization(config)
    is_reversible = quantization.get("quant_method") in _REVERSIBLE
    return {"quantization_config": {**quantization, "dequantize": True}} if is_reversible else {}


def forget_quantization(config: PreTrainedConfig) -> None:
    """Or a reader of the trained model would take its plain weights for quantized ones."""
    vars(config).pop("quantization_config", None)


def _quantization(config: PreTrainedConfig) -> dict[str, Any]:
    parts = (config, getattr(config, "text_config", None))
    return next(filter(None, (getattr(each, "quantization_config", None) for each in parts)), {})
