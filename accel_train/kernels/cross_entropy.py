"""The output layer and its softmax are one operation here, which never holds all the logits."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_train.kernels.matmul import product

_CHUNK_ON_CPU, _CHUNK_ON_GPU = 2**26, 2**28
"""This many logits are held at once. Each chunk makes a pass over the weight's gradient, so chunks are large."""
_PIECE_ON_CPU = 2**19
"""The softmax takes a chunk in pieces that stay in the processor's cache."""
_FP16_GAIN = 2.0**12
"""Most probabilities are below fp16's smallest normal number, and the loss scale arrives only in backward."""


def linear_cross_entropy(
    hidden: Tensor,  # [labels, width]
    weight: Tensor,  # [vocabulary, width]
    bias: Tensor | None,  # [vocabulary]
    targets: Tensor,  # [labels]
    weights: Tensor,  # [labels], at most 1
    cap: float | None = None,  # the logits become cap * tanh(logits / cap)
) -> Tensor:
    """Returns the weighted sum of the labels' losses, and makes its gradients at once."""
    dtype = _product_dtype(hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        return _LinearCrossEntropy.apply(hidden, weight, bias, targets, weights, cap, dtype)


@torch.no_grad()
def linear_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, cap: float | None = None
) -> tuple[Tensor, Tensor]:
    """Returns each label's loss and likeliest class."""
    head = _Head(weight, bias, cap, _product_dtype(hidden))
    with torch.autocast(hidden.device.type, enabled=False):
        return head.losses(hidden, targets, guesses := torch.empty_like(targets)), guesses


def linear_log_probs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, cap: float | None = None
) -> Tensor:
    """Returns each target's log-probability, in fp32. The backward pass makes the logits again."""
    dtype = _product_dtype(hidden)
    with torch.autocast(hidden.device.type, enabled=False):
        return _LinearLogProbs.apply(hidden, weight, bias, targets, cap, dtype)


def soft_capped(logits: Tensor, cap: float | None) -> Tensor:
    """Returns `cap * tanh(logits / cap)` by way of the sigmoid, which on a CPU took a sixth of the time."""
    return (logits * (2 / cap)).sigmoid_().sub(0.5).mul_(2 * cap) if cap else logits


class _Head:
    """It holds the output layer in the precision of the products."""

    def __init__(self, weight: Tensor, bias: Tensor | None, cap: float | None, dtype: torch.dtype) -> None:
        self.size, self.cap, self._on_cpu = len(weight), cap, weight.device.type == "cpu"
        # Products are slow on an odd vocabulary. Padding copies the weight, which on a CPU only a cast pays for.
        is_padded = dtype != weight.dtype or (dtype.itemsize == 2 and not self._on_cpu)
        rows = -(-self.size // 64) * 64 if is_padded else self.size
        self.weight = _resized(weight, rows, dtype)
        self.bias = None if bias is None else _resized(bias, rows, dtype)
        self.gain = _FP16_GAIN if dtype == torch.float16 else 1.0

    def chunks(self, labels: int) -> list[slice]:
        count = max(1, -(-labels * self.size // (_CHUNK_ON_CPU if self._on_cpu else _CHUNK_ON_GPU)))
        return [slice(labels * each // count, labels * (each + 1) // count) for each in range(count)]

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns [rows, padded vocabulary], which is zero in the padding."""
        return product(hidden.to(self.weight.dtype), self.weight, self.bias)

    def pieces(self, logits: Tensor, *columns: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Yields views of some rows of the real logits at a time, with the same rows of `columns`."""
        rows = max(1, _PIECE_ON_CPU // self.size if self._on_cpu else len(logits))
        return zip(*(each.split(rows) for each in (logits[:, : self.size], *columns)), strict=True)

    def losses(self, hidden: Tensor, targets: Tensor, guesses: Tensor | None = None) -> Tensor:
        """Returns each label's loss, and fills `guesses` with the likeliest classes."""
        losses = torch.empty_like(targets, dtype=torch.float32)
        columns = [targets, losses] if guesses is None else [targets, losses, guesses]
        for chunk in self.chunks(len(hidden)):
            for piece, wanted, own, *best in self.pieces(
                self.logits(hidden[chunk]), *(each[chunk] for each in columns)
            ):
                own.copy_(F.cross_entropy(soft_capped(piece.float(), self.cap), wanted, reduction="none"))
                for each in best:
                    each.copy_(piece.argmax(1))
        return losses

    def loss_and_gradients(
        self, hidden: Tensor, targets: Tensor, weights: Tensor, needed: Sequence[bool]
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Returns the cross-entropy, and `gain` times its gradients for `hidden`, the weight and the bias."""
        loss = weights.new_zeros(())
        d_hidden, d_weight, d_bias = torch.empty_like(hidden, dtype=torch.float32), None, None
        for chunk in self.chunks(len(hidden)):
            rows = hidden[chunk].to(self.weight.dtype)
            logits = self.logits(rows)
            for piece, wanted, share in self.pieces(logits, targets[chunk, None], weights[chunk, None]):
                scores = soft_capped(piece.float(), self.cap)
                error = scores.softmax(1)
                # Through the likeliest class, whose probability cannot underflow. It spares a second exponential.
                log_p = scores.gather(1, wanted) - scores.amax(1, True) + error.amax(1, True).log_()
                loss -= (log_p * share).sum()
                error.scatter_add_(1, wanted, torch.full_like(share, -1))
                if self.cap:
                    error.addcmul_(scores.square_(), error, value=-(self.cap**-2))
                torch.mul(error, share * self.gain, out=piece)  # the logits become their own gradient
            d_hidden[chunk] = _fp32_product(logits, self.weight.T)
            if needed[1]:
                d_weight = _added(d_weight, _fp32_product(logits.T, rows.T, self.size))
            if needed[2]:
                d_bias = _added(d_bias, logits.sum(0, dtype=torch.float32)[: self.size])
        return loss, [d_hidden, d_weight, d_bias]


class _LinearCrossEntropy(torch.autograd.Function):
    """Makes the gradients during the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        weights: Tensor,
        cap: float | None,
        dtype: torch.dtype,
    ) -> Tensor:
        head = _Head(weight, bias, cap, dtype)
        loss, ctx.gradients = head.loss_and_gradients(hidden, targets, weights, ctx.needs_input_grad)
        ctx.gain = head.gain
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place and let go, so that autograd can keep the weight's gradient without copying it.
        gradients, ctx.gradients = ctx.gradients, None
        return *(each if each is None else each.mul_(grad / ctx.gain) for each in gradients), None, None, None, None


class _LinearLogProbs(torch.autograd.Function):
    """Its gradient is that of a cross-entropy whose weights arrive only in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        cap: float | None,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.cap, ctx.dtype = cap, dtype
        return -_Head(weight, bias, cap, dtype).losses(hidden, targets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        head = _Head(weight, bias, ctx.cap, ctx.dtype)
        largest = torch.cat([grad.abs(), grad.new_full((1,), 1e-30)]).max()  # weights above 1 would overflow fp16
        _, gradients = head.loss_and_gradients(hidden, targets, grad / largest, ctx.needs_input_grad)
        return *(each if each is None else each.mul_(-largest / head.gain) for each in gradients), None, None, None


def _product_dtype(hidden: Tensor) -> torch.dtype:
    device = hidden.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype


def _fp32_product(a: Tensor, b: Tensor, rows: int | None = None) -> Tensor:
    """Returns the first `rows` of `a @ b.T`, in fp32: sums over thousands of labels overflow fp16."""
    if a.is_cuda and a.dtype != torch.float32:
        return torch.mm(a, b.T, out_dtype=torch.float32)[:rows]
    if a.dtype == torch.bfloat16:  # cut before the cast, since autograd copies a gradient that is a view
        return product(a, b)[:rows].float()
    return product(a[:rows].float(), b.float())


def _added(total: Tensor | None, part: Tensor) -> Tensor:
    return part if total is None else total.add_(part)


def _resized(tensor: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    if rows == len(tensor):
        return tensor.to(dtype)
    padded = tensor.new_empty((rows, *tensor.shape[1:]), dtype=dtype)
    padded[: len(tensor)], padded[len(tensor) :] = tensor, 0
    return padded
