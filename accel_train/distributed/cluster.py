"""Describes a launch that need not exist, so that a backend can say what it would hold and send there."""

from typing import NamedTuple


class Payload(NamedTuple):
    """A backend's collectives move these in one step."""

    weights: float
    """These are the bytes of all the weights, in the precision that the run computes in."""
    gradients: float
    """These are the bytes of the trained weights in fp32, and so of their gradients."""
    micro_batches: int
    """Each device runs this many."""


class Traffic(NamedTuple):
    """So many bytes are sent in one step."""

    per_device: float
    between_nodes: float
    """This many leave each node, from all its devices together."""


class Cluster(NamedTuple):
    """It has so many devices in all, and at most so many in a node."""

    devices: int
    per_node: int

    @property
    def nodes(self) -> int:
        return -(-self.devices // self.per_node)

    @property
    def node(self) -> "Cluster":
        """Returns one node alone."""
        return Cluster(min(self.devices, self.per_node), self.per_node)

    def ring(self, size: float) -> Traffic:
        """Returns what an all-gather or a reduce-scatter of `size` bytes sends. An all-reduce is one of each."""
        sent = size * (self.devices - 1) / self.devices
        return Traffic(sent, sent if self.nodes > 1 else 0)
