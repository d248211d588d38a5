"""Settings as they may be shown to others."""

import re
from collections.abc import Mapping
from typing import Any

_HIDDEN = "***"
_USER = re.compile(r"(?<=://)(?:[^\s/:@]*:(?:(?!://)\S)*|[^\s/@]+)(?=@)")  # a password may hold a slash or an @
_QUERY = re.compile(r"(://[^\s?]*\?)\S*=[^\s'\"`]*")  # with no `=`, the `?` is a glob's
_SECRET_KEY = re.compile(r"(secret|password|(api|access|secret)_key|(\.|access_|auth_|api_|hf_|hub_)token)$")


def redacted(text: str) -> str:
    """`text` less the credentials and signatures in its URLs."""
    return _QUERY.sub(rf"\1{_HIDDEN}", _USER.sub(_HIDDEN, text))


def without_secrets(value: Any, key: str = "") -> Any:
    """A tree of settings, `redacted`, and less the values whose keys call them secret."""
    if isinstance(value, Mapping):
        return {name: without_secrets(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, key) for item in value]
    if isinstance(value, str):
        return _HIDDEN if _SECRET_KEY.search(key) else redacted(value)
    return value


def shown_settings(tree: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, as they are typed and as sweeps name them."""
    return _flat(without_secrets(tree), "")


def _flat(tree: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat
