"""Keeps the candidates for one prompt's output. Greedy decoding and sampling are a search with one beam."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from accel_train.generation.logprobs import TokenLogprob


class Beam(NamedTuple):
    """Holds one output, finished or not, and its score."""

    score: float
    tokens: list[int]
    """An end token is left out."""
    parent: int = 0
    """This is the stepper's row for the beam that this one extends."""
    logprobs: tuple[TokenLogprob, ...] = ()
    """If they were asked for, each token has one, and so has an end token."""


class Proposal(NamedTuple):
    """Holds the best tokens to follow one beam."""

    row: int
    scores: list[float]
    tokens: list[int]
    logprobs: Sequence[TokenLogprob] = ()


@dataclass
class BeamSearch:
    """Keeps one prompt's beams, and ranks and stops as Transformers does by default. A width of 1 is greedy."""

    width: int
    max_tokens: int
    end_ids: Collection[int]
    length_penalty: float
    beams: list[Beam] = field(default_factory=lambda: [Beam(0.0, [])])
    """They are unfinished, best first: one at the start, then exactly `width`, and none once the search is over."""
    finished: list[Beam] = field(default_factory=list)
    """These are the best `width` outputs with their normalised scores, best first."""

    @property
    def best(self) -> Beam:
        """This is the output or, until the search is over, the beam that leads."""
        return (self.beams or self.finished)[0]

    def stop(self) -> None:
        """Ends the search where it stands, with its best beam as the output."""
        self.finished, self.beams = [self.best], []

    def extend(self, proposals: Iterable[Proposal]) -> None:
        """Takes one step, given a proposal for each beam."""
        length = len(self.beams[0].tokens) + 1
        scale = length**self.length_penalty
        candidates = [
            (beam.score + score, beam, proposal, column)
            for beam, proposal in zip(self.beams, proposals, strict=True)
            for column, score in enumerate(proposal.scores)
            if beam.score + score > -math.inf
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        if not candidates:  # every token is ruled out, so the output ends here
            self.finished.append(self.beams[0]._replace(score=self.beams[0].score / scale))

        beams: list[Beam] = []
        for rank, (score, beam, proposal, column) in enumerate(candidates):
            token = proposal.tokens[column]
            is_last = token in self.end_ids or length == self.max_tokens
            if (rank if is_last else len(beams)) < self.width:
                tokens = beam.tokens if token in self.end_ids else [*beam.tokens, token]
                logprobs = (*beam.logprobs, *proposal.logprobs[column : column + 1])
                longer = Beam(score / scale if is_last else score, tokens, proposal.row, logprobs)
                (self.finished if is_last else beams).append(longer)
        self.finished = sorted(self.finished, key=lambda beam: -beam.score)[: self.width]

        to_beat = self.finished[-1].score if len(self.finished) == self.width else -math.inf
        if beams and beams[0].score / scale > to_beat:
            self.beams = beams + [beams[0]._replace(score=-math.inf)] * (self.width - len(beams))
        else:
            self.beams = []
