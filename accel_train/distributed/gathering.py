"""Runs a sharded model for a task's `predict`, which calls it as often as it likes, and differently on each rank."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from accel_train.distributed.world import World
from accel_train.models.networks.base import Network
from accel_train.models.weights import swap

Gather = Callable[[nn.Module], AbstractContextManager[object]]
"""It makes a sharded block's parameters whole for a while. All ranks enter it together."""


class BlockByBlock:
    """Lends a copy of a network the weights of one block at a time, so that the backend's own hooks never run.

    Before each block the ranks say which one they need, and all gather those in the order of the layers. So ranks that
    are at different places fall into step, and one that has finished goes on giving its shards to the others.
    """

    def __init__(self, sharded: Network, copy: Network, world: World, gather: Gather) -> None:
        """The copy's parameters are on `meta`."""
        self._sharded, self._copy, self._world, self._gather = sharded, copy, world, gather
        self._lent, self._held, self._last = ExitStack(), -1, -1
        owners = Counter(each for block in copy.blocks for each in block.parameters())
        shared = {each for layer in copy.shared_layers for each in layer.parameters()}
        self._borrowed = {each for each, count in owners.items() if count == 1} - shared

    @contextmanager
    def running(self, whole: Callable[[Tensor], Tensor], device: torch.device) -> Iterator[Network]:
        """Yields the copy. What is outside its blocks, such as the embeddings, is whole meanwhile, as in a step."""
        model, source = self._copy.model, dict(self._sharded.model.named_parameters())
        for name, slot in model.named_parameters():
            swap(slot, (torch.empty(0) if slot in self._borrowed else whole(source[name])).to(device, slot.dtype))
        for name in dict(model.named_buffers(remove_duplicate=False)):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, self._sharded.model.get_buffer(name))
        with ExitStack() as hooks, self._lent:
            hooks.callback(_empty, model.parameters())  # rather than when the garbage collector gets to it
            for number, block in enumerate(self._copy.blocks):
                for module in block.modules():  # a caller may run a block's parts itself
                    if not self._borrowed.isdisjoint(module.parameters()):
                        hooks.enter_context(module.register_forward_pre_hook(partial(self._need, number)))
            yield self._copy
            self._wait_for(None)

    def _need(self, number: int, *_: object) -> None:
        if number != self._held:
            self._wait_for(number)
            self._lent.enter_context(self._lending(number))

    def _wait_for(self, wanted: int | None) -> None:
        """Helps to gather the others' blocks until it is this one's turn or, with none, until all have finished."""
        self._lent.close()
        numbers = range(len(self._copy.blocks))
        while any(votes := self._world.sum([each == wanted for each in numbers])):
            asked = [each for each in numbers if votes[each]]
            self._last = next((each for each in asked if each > self._last), asked[0])
            if self._last == wanted:
                return
            with self._gather(self._sharded.blocks[self._last]):
                pass

    @contextmanager
    def _lending(self, number: int) -> Iterator[None]:
        block = self._sharded.blocks[number]
        slots = {name: each for name, each in self._copy.blocks[number].named_parameters() if each in self._borrowed}
        with self._gather(block):
            for name, slot in slots.items():
                slot.data = block.get_parameter(name).data.to(slot.dtype)  # FSDP2 gathers even norms in half precision
            self._held = number
            try:
                yield
            finally:
                self._held = -1
                _empty(slots.values())


def _empty(parameters: Iterable[Tensor]) -> None:
    for each in parameters:
        each.data = each.new_empty(0)
