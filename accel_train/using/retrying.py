"""Tries a request to the Hub or to a store again, where its failure may pass."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

PAUSES = (0.5, 1, 2, 4, 8)
"""In seconds, before each further try."""
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


def retried(request: Callable[[], T]) -> T:
    """Returns what `request` does, which must be safe to repeat."""
    for pause in PAUSES:
        try:
            return request()
        except Exception as error:
            if not _may_pass(error):
                raise
            time.sleep(pause)
    return request()


def status_of(error: BaseException) -> int | None:
    """The HTTP status, in whichever way the client keeps it."""
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None) or getattr(error, "status", None)


def _may_pass(error: Exception) -> bool:
    # By name, since the Hub's client has changed the HTTP library that these come from.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    is_cut_off = kinds & {"ConnectionError", "TimeoutError", "TransportError"} and "OfflineModeIsEnabled" not in kinds
    return bool(is_cut_off) or status_of(error) in _PASSING_STATUSES or getattr(error, "errno", None) == errno.EBUSY
