"""Decides which examples each step trains on, and in which micro-batch of which rank.

Both are pure functions of the step, so resuming is a seek, and no rank has to ask another.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from accel_train.config.settings import Settings
from accel_train.data.batch import Batch
from accel_train.data.budget import TokenCounter, steps_to_reach
from accel_train.data.hashing import Ints, key_of, permute
from accel_train.data.mixture import Mixture


class StageShape(NamedTuple):
    """Gives the sampler a stage's share of the run, and the sizes of its data and its batches."""

    share: float | None
    examples: int
    batch_size: int
    sources: Sequence[int] = ()
    """Each source has this many examples. If there are several, they are mixed."""
    weights: Sequence[float] = ()
    """These are the sources' shares, which by default follow their sizes."""
    counters: Sequence[TokenCounter] = ()
    """A budget counts each source's tokens with these."""
    collate: Callable[[Ints, int], Batch] | None = None
    """It is given if the examples' lengths do not tell their tokens. A budget then has to count every batch."""


@dataclass(frozen=True)
class Step:
    """Says which examples one optimizer step trains on."""

    number: int
    """It counts from 1."""
    stage: int
    indices: Ints
    key: int
    """It seeds the random parts of these examples, and is the same throughout an epoch."""
    epochs: float
    """This many epochs are done after this step."""
    ends_epoch: bool
    ends_stage: bool


@dataclass(frozen=True)
class StageSpan:
    """Locates a stage in the endless sequence of epochs, counted in its own examples."""

    size: int
    batch_size: int
    start: int
    end: int

    @property
    def steps(self) -> int:
        if self.end <= self.start:
            return 0
        epoch, last = divmod(self.end - 1, self.size)
        if epoch == self.start // self.size:
            return math.ceil((self.end - self.start) / self.batch_size)
        whole_epochs = epoch - self.start // self.size - 1
        return self._first_epoch_steps + whole_epochs * self._epoch_steps + last // self.batch_size + 1

    def position(self, steps: int) -> int:
        """Returns where the stage stands after this many steps. A batch never crosses the end of an epoch."""
        if steps < self._first_epoch_steps:
            return self.start + steps * self.batch_size
        epochs, rest = divmod(steps - self._first_epoch_steps, self._epoch_steps)
        return (self.start // self.size + 1 + epochs) * self.size + rest * self.batch_size

    @property
    def _epoch_steps(self) -> int:
        return math.ceil(self.size / self.batch_size)

    @property
    def _first_epoch_steps(self) -> int:
        return math.ceil((self.size - self.start % self.size) / self.batch_size)


class Sampler:
    """Yields a run's steps. A stage goes on where the last left the data, so stages with the same data share epochs."""

    def __init__(self, settings: Settings, stages: Sequence[StageShape]) -> None:
        self._seed, self._shuffle = settings.seed, settings.data.shuffle
        self.spans: list[StageSpan] = []
        self._mixtures: list[Mixture | None] = []
        self.tokens = 0
        """Under `train.tokens` the run has this many. Otherwise they are not counted."""
        epochs, done = Fraction(0), Fraction(0)
        passes = [Fraction(0)] * len(stages[0].sources)
        for number, stage in enumerate(stages, 1):
            done = Fraction(1) if number == len(stages) else min(Fraction(1), done + Fraction(str(stage.share)))
            weights = [Fraction(str(weight)) for weight in stage.weights or stage.sources]
            mixture = Mixture(stage.sources, weights, passes) if len(stage.sources) > 1 else None
            size = mixture.epoch if mixture else stage.examples
            start = round(epochs * size)
            unbounded = StageSpan(size, stage.batch_size, start, start)
            if settings.train.tokens:
                budget = math.ceil(done * settings.train.tokens) - self.tokens
                steps, tokens = steps_to_reach(budget, partial(self._count_tokens, stage, unbounded, mixture))
                end, self.tokens = unbounded.position(steps), self.tokens + tokens
            elif settings.train.steps is None:
                end = math.ceil(done * Fraction(str(settings.train.epochs)) * size)
            else:
                end = unbounded.position(round(done * settings.train.steps) - self.total_steps)
            self.spans.append(StageSpan(size, stage.batch_size, start, end))
            self._mixtures.append(mixture)
            epochs = Fraction(end, size)
            passes = mixture.passes(max(0, end - start)) if mixture else [epochs]
        self.epochs = float(epochs)
        self.passes = [float(each) for each in passes]
        """The run makes this many passes over each source of a mixture, or else over all as one."""

    @property
    def total_steps(self) -> int:
        return sum(span.steps for span in self.spans)

    @property
    def stage_ends(self) -> list[int]:
        return list(accumulate(span.steps for span in self.spans))

    def steps(self, after: int = 0) -> Iterator[Step]:
        before = 0
        for stage, span in enumerate(self.spans):
            for done in range(max(0, after - before), span.steps):
                start, end = span.position(done), min(span.position(done + 1), span.end)
                indices, key = self._draw(span, self._mixtures[stage], start, end)
                yield Step(
                    number=before + done + 1,
                    stage=stage,
                    indices=indices,
                    key=key,
                    epochs=end / span.size,
                    ends_epoch=end % span.size == 0,
                    ends_stage=end == span.end,
                )
            before += span.steps

    def _count_tokens(self, stage: StageShape, span: StageSpan, mixture: Mixture | None, after: int, last: int) -> int:
        """Counts those of a stage's steps that follow the step `after`, up to the step `last`."""
        if stage.collate:
            bounds = pairwise(map(span.position, range(after, last + 1)))
            return sum(stage.collate(*self._draw(span, mixture, *each)).token_count for each in bounds)
        start, end, seed = span.position(after), span.position(last), self._seed
        if mixture:
            return mixture.tokens(start - span.start, end - span.start, seed, stage.counters, shuffle=self._shuffle)
        return stage.counters[0].between(start, end, partial(key_of, seed) if self._shuffle else None)

    def _draw(self, span: StageSpan, mixture: Mixture | None, start: int, end: int) -> tuple[Ints, int]:
        if mixture:  # its indices tell one pass from the next, so the key need not
            drawn = mixture.indices(start - span.start, end - span.start, self._seed, shuffle=self._shuffle)
            return drawn, key_of(self._seed)
        epoch, first = divmod(start, span.size)
        indices, key = np.arange(first, first + end - start), key_of(self._seed, epoch)
        return permute(indices, span.size, key) if self._shuffle else indices, key


@dataclass(frozen=True)
class MicroBatchLimit:
    """Limits what one forward pass may hold. A single example is always allowed."""

    examples: int | None = None
    tokens: int | None = None
    padded: bool = False
    """If it is true, each example costs as many tokens as the longest."""
    apart_above: int | None = None
    """Examples with more tokens share no pass with the others."""


def deal(lengths: Ints, ranks: int) -> tuple[Ints, Ints]:
    """Returns the indices into `lengths`, rank after rank and each rank's from long to short, and where ranks end."""
    turn, owner = np.divmod(np.arange(len(lengths)), ranks)
    owner = np.where(turn % 2, ranks - 1 - owner, owner)  # back and forth, so that no rank always gets the longer one
    by_length = np.argsort(-lengths, kind="stable")
    by_owner = np.argsort(owner.astype(np.min_scalar_type(ranks)), kind="stable")  # a narrow type gets a radix sort
    return by_length[by_owner], np.bincount(owner, minlength=ranks).cumsum()


def split_step(lengths: Ints, ranks: int, limit: MicroBatchLimit) -> Sequence[list[Ints]]:
    """Returns each rank's micro-batches, as indices into `lengths`.

    Ranks get about as many tokens, and exactly as many micro-batches, so the last ones may be empty. Within each,
    examples go from long to short, which keeps padding and attention's groups small. All the ranks' are filled at
    once, since a loop over a thousand would outlast the step.
    """
    places, ends = deal(lengths, ranks)
    own, cuts = np.append(lengths[places], 0), [np.append(0, ends[:-1])]
    totals = np.append(0, own.cumsum())
    long_so_far = np.append(0, (own > (limit.apart_above or np.inf)).cumsum())
    long_ends = cuts[0] + long_so_far[ends] - long_so_far[cuts[0]]
    while ((at := cuts[-1]) < ends).any():
        stop = np.minimum(np.where(at < long_ends, long_ends, ends), at + (limit.examples or len(places)))
        if limit.tokens and limit.padded:
            stop = np.minimum(stop, at + np.where(own[at], np.maximum(1, limit.tokens // own[at].clip(1)), len(places)))
        elif limit.tokens:
            stop = np.minimum(stop, np.maximum(at + 1, np.searchsorted(totals, totals[at] + limit.tokens, "right") - 1))
        cuts.append(stop)
    return _MicroBatches(places, np.column_stack(cuts))


@dataclass(frozen=True)
class _MicroBatches(Sequence[list[Ints]]):
    """Cuts out a rank's micro-batches only when they are asked for."""

    places: Ints
    cuts: Ints  # [ranks, micro-batches + 1]

    def __len__(self) -> int:
        return len(self.cuts)

    def __getitem__(self, rank: Any) -> Any:
        return [self.places[start:end] for start, end in pairwise(self.cuts[rank].tolist())]
