"""Passes Transformers' warnings on as our own: each once, and none about a case that is handled here."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

import transformers

from accel_train.console import warn

_HANDLED = re.compile(
    "|".join(
        [
            r"LOAD REPORT|but both are absent from the checkpoint",  # `pretrained.py` judges the same findings
            r"The new (embeddings|lm_head weights) will be initialized",  # which is what `grow_embeddings` asks for
            r"specifies to tie shared\.weight to lm_head\.weight",  # every T5 config claims a tied head
            r"Token indices sequence length is longer",  # a text is cut into examples after it is tokenised
        ]
    )
)


def relay_warnings() -> None:
    """Replaces Transformers' own handler from here on, and turns off its progress bars."""
    transformers.logging.disable_default_handler()
    transformers.logging.disable_progress_bar()
    library = transformers.logging.get_logger()
    library.handlers = [*(each for each in library.handlers if not isinstance(each, _Relay)), _Relay()]
    _forget_what_was_said()


@contextmanager
def warnings_relayed() -> Iterator[None]:
    """Relays warnings only inside the block, so a caller's own use of Transformers keeps its handlers and bars."""
    library = transformers.logging.get_logger()
    handlers, had_bars = list(library.handlers), transformers.logging.is_progress_bar_enabled()
    relay_warnings()
    try:
        yield
    finally:
        library.handlers = handlers
        if had_bars:
            transformers.logging.enable_progress_bar()


@contextmanager
def muted() -> Iterator[None]:
    """Silences Transformers for a trial config or model, about which a warning would tell the user nothing."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        _forget_what_was_said()


@contextmanager
def token_ids_unchecked() -> Iterator[None]:
    """Silences warnings of special ids that lie beyond the vocabulary, for a config whose ids will be replaced."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "_token_id must be" not in record.getMessage()

    logger = transformers.logging.get_logger("transformers.configuration_utils")
    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)
        _forget_what_was_said()


class _Relay(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = " ".join(str(record.getMessage()).split())
        if message not in self._said and not _HANDLED.search(message):
            self._said.add(message)
            warn(f"Transformers says: {message}")


def _forget_what_was_said() -> None:
    """Lets Transformers repeat the warnings that it gives once in a process, even if nobody heard them."""
    transformers.logging.warning_once.cache_clear()
