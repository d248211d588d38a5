"""Beam search for one prompt, on the host. It knows nothing of other prompts, so no batch can change it."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class Draft(NamedTuple):
    score: float
    tokens: list[int]
    parent: int
    """The stepper's row for the draft that this one extends."""


@dataclass
class Search:
    """Ranks and stops as Transformers does by default. With a width of 1 it is greedy."""

    width: int
    max_tokens: int
    end_ids: Collection[int]
    length_penalty: float
    drafts: list[Draft] = field(default_factory=lambda: [Draft(0.0, [], 0)])
    """The unfinished ones, best first: one at the start, then exactly `width`, and none once the search is over."""
    finished: list[tuple[float, list[int]]] = field(default_factory=list)
    """The best `width` outputs with their normalised scores, best first."""

    @property
    def output(self) -> list[int]:
        return self.finished[0][1]

    def stop(self) -> None:
        """Ends an unfinished search where it stands, with its best draft as the output."""
        self.finished, self.drafts = [(self.drafts[0].score, self.drafts[0].tokens)], []

    def extend(self, offers: Iterable[tuple[int, list[float], list[int]]]) -> None:
        """Takes one step, given for each draft its row and the scores and ids of its best next tokens."""
        length = len(self.drafts[0].tokens) + 1
        scale = length**self.length_penalty
        candidates = [
            (draft.score + score, token, row, draft.tokens)
            for draft, (row, scores, tokens) in zip(self.drafts, offers, strict=True)
            for score, token in zip(scores, tokens, strict=True)
            if draft.score + score > -math.inf
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        if not candidates:  # every token is ruled out, so the output ends here
            self.finished.append((self.drafts[0].score / scale, self.drafts[0].tokens))

        drafts: list[Draft] = []
        for rank, (score, token, row, before) in enumerate(candidates):
            if token in self.end_ids or length == self.max_tokens:
                if rank < self.width:
                    self.finished.append((score / scale, before if token in self.end_ids else [*before, token]))
            elif len(drafts) < self.width:
                drafts.append(Draft(score, [*before, token], row))
        self.finished = sorted(self.finished, key=lambda output: -output[0])[: self.width]

        to_beat = self.finished[-1][0] if len(self.finished) == self.width else -math.inf
        if drafts and drafts[0].score / scale > to_beat:
            self.drafts = drafts + [drafts[0]._replace(score=-math.inf)] * (self.width - len(drafts))
        else:
            self.drafts = []
