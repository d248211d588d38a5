"""Finds the tokens that a run uses and its base never trained, and gives their rows a sound start."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

# Each is a share of the rows' spread about their mean.
_BLANK = 1e-4
"""A row this near to zero, to the mean or to another holds nothing."""
_SHORT = 1 / 3
"""A row this short is still as it was drawn, while the others have grown."""
_ALIKE = 0.1
"""Unused rows drift together. SmolLM2's chat markers are 0.03 from another row in the base, and 0.17 once tuned."""
_NOISE = 1e-3
_SAMPLE = 4096


@dataclass(frozen=True)
class TaskTokens:
    """Holds the ids of the tokens that a task brings to a pretrained model."""

    added: list[int]
    """These are new to the tokenizer."""
    markers: list[int]
    """These are added tokens that it had already, and that the task or the data put into examples."""
    never_predicted: list[int]
    """These markers only open a text. A well-trained output layer has no use for their rows."""
    known: int
    """This many rows belong to the base's own tokens. Any further ones only pad its matrices."""


@torch.no_grad()
def prepare_untrained(model: PreTrainedModel, tokens: TaskTokens, base_rows: int) -> list[int]:
    """Returns the markers that the base never trained. `base_rows` is the size of its matrices as it was saved.

    Blank rows, and spare ones that added tokens land on, start again near the mean. At zero a row would give the
    first norm a huge gradient, and a token would share its probability with every other whose row is the same.
    """
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = head is not None and head.weight is embeddings.weight
    padding = None if is_tied else getattr(embeddings, "padding_idx", None)  # its row is zero by design
    layers = [(embeddings.weight, [each for each in tokens.markers if each != padding])]
    if head is not None and not is_tied:
        layers.append((head.weight, [each for each in tokens.markers if each not in tokens.never_predicted]))
    spare = tokens.added if tokens.added and tokens.added[0] < base_rows else []
    untrained = set[int]()
    for matrix, markers in layers:
        known = matrix[: tokens.known]
        faint, blank = _faint_and_blank(known, markers)
        untrained.update(faint)
        if rows := blank + spare:
            matrix[rows] = _near_the_mean(known, len(rows))
    return sorted(untrained)


def _faint_and_blank(matrix: Tensor, tokens: list[int]) -> tuple[list[int], list[int]]:
    """Returns the tokens whose rows look untrained, and those among them whose rows hold nothing at all."""
    if not tokens:
        return [], []
    sample, rows = _sample(matrix), matrix[tokens]
    mean = matrix.mean(0)  # where Transformers puts a token that is added
    spread = (sample - mean).norm(dim=1).median()
    rough = torch.cdist(rows, matrix)  # by a matrix product, which is too coarse to tell a twin from a neighbour
    rough[range(len(tokens)), tokens] = torch.inf
    nearest = matrix[rough.topk(min(8, len(matrix) - 1), largest=False).indices]
    apart = torch.minimum((nearest - rows[:, None]).norm(dim=2).amin(1), (rows - mean).norm(dim=1)) / spread
    length, ids = rows.norm(dim=1) / spread, torch.tensor(tokens)
    return ids[(length < _SHORT) | (apart < _ALIKE)].tolist(), ids[torch.minimum(length, apart) < _BLANK].tolist()


def _near_the_mean(matrix: Tensor, count: int) -> Tensor:
    noise = torch.randn(count, matrix.shape[1], generator=torch.Generator().manual_seed(0))
    return matrix.mean(0) + _NOISE * _sample(matrix).std() * noise


def _sample(matrix: Tensor) -> Tensor:
    return matrix[:: max(1, len(matrix) // _SAMPLE)]
