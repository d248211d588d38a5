"""Finds the tokens with which a sequence begins as the one before it does. A decoder has the same states at both."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged


class SharedPrefixes(NamedTuple):
    """Maps a batch's tokens to the distinct ones among them, and back."""

    distinct: Ints  # [distinct tokens]: each one's first index in the batch
    places: Ints  # [tokens]: each one's index in `distinct`


def shared_prefixes(tokens: Ragged, *others: NDArray[np.integer] | None) -> SharedPrefixes:
    """Two tokens are the same if they and all before them agree, also in the `others`, such as their positions."""
    own, previous = np.arange(len(tokens.values)), np.concatenate([[0], tokens.lengths[:-1]])[tokens.row]
    above, differs = own - previous, tokens.column >= previous
    for values in (each for each in (tokens.values, *others) if each is not None):
        differs |= values != values[above]
    differences = np.concatenate([[0], np.cumsum(differs)])
    is_distinct = differences[1:] > differences[tokens.starts][tokens.row]
    first = np.where(is_distinct, own, above)
    while not is_distinct[first].all():  # a system prompt runs through every sequence; each turn doubles the reach
        first = first[first]
    return SharedPrefixes(np.flatnonzero(is_distinct), (np.cumsum(is_distinct) - 1)[first])
