"""Decides, before each step, which choices begin to be decoded and which batch they join.

A choice that has begun gets a token at every step, so no later request starves it. Requests take turns to begin theirs,
and each has a share of the places even when they are all taken, so a large request holds up no small one.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from transformers import PreTrainedModel

from accel_train.console import warn
from accel_train.generation.decoding import Decoding, DecodingBatch
from accel_train.serving.choice import Choice, PendingRequest, failing

MAX_BATCHES = 4
"""This many batches take their steps in turn, which bounds the memory of their caches."""
BATCH_TOKENS = 2**15
_READ_TOKENS = 2**11
"""The prompts that are read between two steps have no more tokens than this, unless there is only one."""
_FEW_TOKENS, STEPS_PER_READ, SAVED_READS = 256, 8, 4
"""Reading a few tokens costs as much as a step, so a busy server earns one such read in some steps, and saves a few.

Without that, 32 clients with short answers got a fifth fewer tokens a second from t5-small on a CPU.
"""


def in_turn(waiting: Iterable[Choice], running: Iterable[Choice] = ()) -> list[tuple[int, Choice]]:
    """Orders choices by how many of their own request's go before them, and then by age. Gives each with that count."""
    ahead, turns = Counter[PendingRequest](choice.pending for choice in running), []
    for choice in waiting:
        turns.append((ahead[choice.pending], choice))
        ahead[choice.pending] += 1
    return sorted(turns, key=lambda turn: turn[0])


class Scheduler:
    """Holds the batches that are being decoded."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._batches: list[DecodingBatch] = []
        self._running: dict[Decoding, Choice] = {}
        self._can_join = True
        self._credit = SAVED_READS * STEPS_PER_READ

    @property
    def running(self) -> int:
        return len(self._running)

    def step(self, model: PreTrainedModel, choices: Sequence[Choice]) -> None:
        """Reads the prompts of some choices that wait, and gives each running choice another token."""
        self.drop_unwanted()
        self._credit = min(self._credit + 1, SAVED_READS * STEPS_PER_READ)
        if (newcomers := self._newcomers(choices)) and self._pays_for(newcomers):
            self._running |= newcomers
            self._batches.append(batch := DecodingBatch(model, list(newcomers)))
            self._step(batch)
            self.drop_unwanted()
        self._join_batches()
        for batch in self._batches:
            self._step(batch)
        self.drop_unwanted()

    def drop_unwanted(self) -> None:
        for decoding, choice in list(self._running.items()):
            if not (choice.is_wanted and choice.decoding is decoding):
                decoding.search.stop()
                del self._running[decoding]
        self._batches = [batch for batch in self._batches if batch.is_running]

    def _newcomers(self, choices: Sequence[Choice]) -> dict[Decoding, Choice]:
        waiting = [choice for choice in choices if choice.decoding and choice.decoding not in self._running]
        share = max(1, self._batch_size // len({choice.pending for choice in choices}))
        group: dict[Decoding, Choice] = {}
        for ahead, choice in in_turn(waiting, self._running.values()):
            assert choice.decoding is not None
            if len(self._running) + len(group) >= self._batch_size and ahead >= share:
                break
            if not group:
                # A request that is under way leaves the spare batches to those that are not.
                first, may_open = choice, ahead == 0 and len(self._batches) < MAX_BATCHES
            elif not _start_alike(choice, first):
                continue
            if not self._has_room([*group, choice.decoding], first, may_open=may_open):
                break  # it keeps its turn, or a run of smaller ones could pass it for ever
            group[choice.decoding] = choice
        return group

    def _pays_for(self, group: dict[Decoding, Choice]) -> bool:
        """Spends credit on a small read, or has it wait for company. The last credit is for new requests."""
        if 2 * len(self._running) <= self._batch_size or sum(each.length for each in group) >= _FEW_TOKENS:
            return True
        if any(each.search.max_tokens <= 1 for each in group):  # the read is its whole answer
            return True
        under_way = {choice.pending for choice in self._running.values()}
        if self._credit < STEPS_PER_READ * (2 if all(each.pending in under_way for each in group.values()) else 1):
            return False
        self._credit -= STEPS_PER_READ
        return True

    def _has_room(self, group: list[Decoding], first: Choice, *, may_open: bool) -> bool:
        if not self._fit(group, _READ_TOKENS if self._can_join else BATCH_TOKENS):
            return False
        if first.goes_alone:
            return len(self._batches) < MAX_BATCHES
        return may_open or any(self._takes(batch, group) for batch in self._batches)

    def _join_batches(self) -> None:
        joined: list[DecodingBatch] = []
        for batch in self._batches:
            own = self._members(batch)
            host = next((each for each in joined if self._is_open(batch) and self._takes(each, own)), None)
            if host is None:
                joined.append(batch)
                continue
            try:
                host.join(batch)
            except Exception as error:
                self._retry_alone([*self._members(host), *own], error)
        self._batches = [batch for batch in joined if batch.is_running]

    def _takes(self, batch: DecodingBatch, group: list[Decoding]) -> bool:
        own = self._members(batch)
        return self._is_open(batch) and own[0].batch_key == group[0].batch_key and self._fit(own + group, BATCH_TOKENS)

    def _is_open(self, batch: DecodingBatch) -> bool:
        own = self._members(batch)
        return bool(own) and not self._running[own[0]].goes_alone and batch.can_join

    def _fit(self, decodings: list[Decoding], tokens: int) -> bool:
        count = len(decodings)
        return count == 1 or (count <= self._batch_size and count * max(each.length for each in decodings) <= tokens)

    def _members(self, batch: DecodingBatch) -> list[Decoding]:
        return [each for each in batch.decodings if each in self._running]

    def _step(self, batch: DecodingBatch) -> None:
        try:
            batch.step()
        except Exception as error:
            self._retry_alone(self._members(batch), error)
            return
        self._can_join = batch.can_join
        for decoding in batch.decodings:
            if (choice := self._running[decoding]).is_wanted:
                with failing(choice.pending):
                    choice.follow(decoding)

    def _retry_alone(self, decodings: list[Decoding], error: Exception) -> None:
        """Starts each choice again. Its seed gives it the same tokens, and it sends none of them twice."""
        if len(decodings) > 1:
            warn(f"A batch of {len(decodings)} failed ({error!r}), so each input is tried alone.")
        for decoding in dict.fromkeys(decodings):
            decoding.search.stop()
            choice = self._running.pop(decoding)
            with failing(choice.pending):
                if len(decodings) == 1:
                    raise error
                choice.goes_alone = True
                choice.take(decoding.job)


def _start_alike(one: Choice, other: Choice) -> bool:
    """Keeps apart the prompts that are scored, since they take logits at every position."""
    keys = {(each.decoding.batch_key, each.decoding.options.scores_prompt) for each in (one, other) if each.decoding}
    return len(keys) == 1 and not (one.goes_alone or other.goes_alone)
