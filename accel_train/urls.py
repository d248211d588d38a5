"""Hides the credentials in text: a URL's user, password and query, and a value whose key calls it secret."""

import re

HIDDEN = "***"
HUB_DATA = re.compile(r"hf://datasets/([^/:@]+/[^/:@]+)(?:@([^/:]+))?/?(?::([^:]*))?(?::([^:]+))?")
"""This matches `hf://datasets/owner/name[@revision][:config[:split]]`. With a path after the name, it is fsspec's."""

# A bare `token` counts and `eos_token` does not.
_SECRET_NAME = (
    r"(?:secret|password|passwd|passphrase|credentials?|authorization|connection[_-]?string"
    r"|(?:access|account|api|openai|private|secret|wandb)[_-]?keys?"
    r"|(?<![\w-])token|(?:access|api|auth|bearer|hf|hub|refresh|sas|security|session|slack|wandb)[_-]?token)"
)
_SECRET_KEY = re.compile(rf"{_SECRET_NAME}$", re.IGNORECASE)
_VALUE = r"""\S*[^\s.,:;'")\]]"""  # without the punctuation of the sentence around it
_ASSIGNED = re.compile(rf"({_SECRET_NAME}=)(?!…){_VALUE}", re.IGNORECASE)
_SIGNATURE = re.compile(rf"([?&](?:[\w-]*(?:{_SECRET_NAME}|signature|token)|sig|key|auth)=)[^\s&]+", re.IGNORECASE)
_OF_A_SIGNING = re.compile(r"(x-amz-|x-goog-|expires|policy|key-pair-id|awsaccess|googleaccess|s[a-z]{1,4}=)", re.I)

# Not `urlsplit`: fsspec chains URLs, `Path` drops one of their slashes, and people type what a URL may not hold.
_USER = re.compile(
    r"""(?:
        (?:(?<=://)|(?<=\w\w:/)) [^\s/:]* :  # a user, who may be an email address, and then
        (?: (?!\d{2,5}/) (?:(?!://)\S)*      # a password with a slash or an @, which a port and a path are not,
          | (?![\d\s]) [^/\n@]* )            # or one with a space
      | (?<=://) (?<!abfs://) (?<!abfss://) (?<!az://) (?<!oci://) [^\s/@]+  # a token, but no `bucket@account`
    )(?=@)""",
    re.VERBOSE,
)
# In a store, a `?` that no `name=` follows is a glob's.
_QUERY = re.compile(rf"(https?:/[^\s?]*\?|://[^\n?]*\?(?=[^\s/]*=))({_VALUE})")
_OPEN_QUERY = re.compile(r"((download|dl|raw|format|ref|revision|version|versionId)=[\w.-]+(&|$))+")
"""This matches a query that only says how the file is wanted, and so need not be hidden."""
_LOCATION = re.compile(r"(\w+::)*[A-Za-z][\w+.-]*://")


def is_secret_key(key: str) -> bool:
    return bool(_SECRET_KEY.search(key))


def is_url(value: str) -> bool:
    return bool(_LOCATION.match(value))


def redacted(text: str) -> str:
    """Returns a location or a message with everything hidden that may be a credential."""
    text = _QUERY.sub(lambda url: url[0] if _OPEN_QUERY.fullmatch(url[2]) else url[1] + HIDDEN, unsigned(text))
    return _ASSIGNED.sub(rf"\1{HIDDEN}", text)


def unsigned(text: str) -> str:
    """Hides only what is surely a credential, so that the links in a prompt or a template stay whole."""
    return _SIGNATURE.sub(rf"\1{HIDDEN}", _USER.sub(HIDDEN, text))


def is_redacted(value: str) -> bool:
    """Tells whether a location, or a link in other text, has lost its credentials."""
    return bool(re.search(r"://\*{3}@|[?=]\*{3}" if is_url(value) else r"://\*{3}@|[?&][\w-]+=\*{3}", value))


def lasting_query(url: str) -> list[str]:
    """Returns the parameters that say what is asked for, and so stay the same when the URL is signed again."""
    parameters = unsigned(url).partition("?")[2].split("&")
    is_signed = any(each.endswith(HIDDEN) for each in parameters)
    return [each for each in parameters if each and not (is_signed and (HIDDEN in each or _OF_A_SIGNING.match(each)))]


def bare(location: str) -> str:
    """Returns only the `host/path` of a URL, or of the last in a chain of URLs. A plain path stays as it is."""
    if "://" not in location:
        return location
    last = _QUERY.sub(rf"\1{HIDDEN}", _USER.sub(HIDDEN, location)).partition(f"?{HIDDEN}")[0].rpartition("://")[2]
    return last.removeprefix(f"{HIDDEN}@").partition("#")[0]
