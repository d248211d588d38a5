"""The parts of a URL that may hold credentials: its user, its password and its query."""

import re

HIDDEN = "***"
HUB_DATA = re.compile(r"hf://datasets/([^/:@]+/[^/:@]+)(?:@([^/:]+))?/?(?::([^:]*))?(?::([^:]+))?")
"""`hf://datasets/owner/name[@revision][:config[:split]]`. With a path after the name, it is an fsspec URL."""

# Not `urlsplit`: fsspec chains URLs, and a password as people type it may hold a slash or an @. A port is no password.
_USER = re.compile(r"(?<=://)(?:[^\s/:@]*:(?!\d{2,5}/)(?:(?!://)\S)*|[^\s/@]+)(?=@)")
_QUERY = re.compile(r"(https?://[^\s?]*\?|://[^\n?]*\?(?=\S*=))\S+")  # in a store, a `?` with no `=` is a glob's


def redacted(text: str) -> str:
    """`text` with those parts of its URLs hidden."""
    return _QUERY.sub(rf"\1{HIDDEN}", _USER.sub(HIDDEN, text))


def bare(location: str) -> str:
    """Of a URL only `host/path`, and of a chain of them the last one's. A path stays as it is."""
    if "://" not in location:
        return location
    last = redacted(location).partition(f"?{HIDDEN}")[0].rpartition("://")[2]
    return last.removeprefix(f"{HIDDEN}@").partition("#")[0]
