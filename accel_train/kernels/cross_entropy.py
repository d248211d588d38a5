"""The output layer and its softmax are one operation here, which never holds all the logits."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_train.kernels.matmul import compute_dtype, fp32_product, linear, no_autocast, product
from accel_train.kernels.switches import kernels_on

_CHUNK, _FUSED_CHUNK = 2**26, 2**29
"""This many logits are held at once. Each chunk makes a pass over the weight's gradient, so chunks are large."""
_PIECE_ON_CPU = 2**19
"""The softmax takes a chunk in pieces that stay in the processor's cache."""
_NEVER = -1e4
"""This logit has no probability, and is finite in fp16."""
_FP16_GAIN = 2.0**12
"""Most probabilities are below fp16's smallest normal number, and the loss scale arrives only in backward."""


class OutputLayer(NamedTuple):
    """Its logits are `hidden @ weight.T + bias`, and then `cap * tanh(logits / cap)`."""

    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None = None  # [vocabulary]
    cap: float | None = None


class Teacher(NamedTuple):
    """With one, a label's loss is (1 − weight) · cross-entropy + weight · temperature² · KL(teacher ‖ student)."""

    hidden: Tensor  # [labels, its own width]
    layer: OutputLayer | None
    """Without one, `hidden` holds its logits."""
    weight: float
    temperature: float

    def over(self, classes: int) -> Self:
        """Returns it with at least this many classes. Those that it lacks only pad a vocabulary."""
        if self.layer is None:
            return self._replace(hidden=F.pad(self.hidden, (0, max(0, classes - self.hidden.shape[1])), value=_NEVER))
        weight, bias, cap = self.layer
        if (lacking := classes - len(weight)) <= 0:
            return self
        bias = F.pad(weight.new_zeros(len(weight)) if bias is None else bias, (0, lacking), value=_NEVER)
        return self._replace(layer=OutputLayer(F.pad(weight, (0, 0, 0, lacking)), bias, cap))


def linear_cross_entropy(
    hidden: Tensor,  # [labels, width]
    layer: OutputLayer,
    targets: Tensor,  # [labels]
    weights: Tensor,  # [labels], at most 1
    teacher: Teacher | None = None,
) -> Tensor:
    """Returns the weighted sum of the labels' losses, and makes its gradients at once."""
    dtype, teacher = compute_dtype(hidden), teacher and teacher.over(len(layer.weight))
    with no_autocast(hidden):
        return _LinearCrossEntropy.apply(hidden, *layer, targets, weights, teacher, dtype)


def distilled_cross_entropy(logits: Tensor, targets: Tensor, weights: Tensor, teacher: Teacher) -> Tensor:
    """Returns the same sum for a model that gives its logits whole."""
    classes = logits.shape[1]
    taught, layer, share, temperature = teacher.over(classes)
    if layer:
        taught = soft_capped(linear(taught, layer.weight, layer.bias).float(), layer.cap)
    ours, theirs = ((each[:, :classes] / temperature).log_softmax(1) for each in (logits, taught))
    divergence = F.kl_div(ours, theirs, reduction="none", log_target=True).sum(1)
    return (F.cross_entropy(logits, targets, reduction="none").lerp(temperature**2 * divergence, share) * weights).sum()


@torch.no_grad()
def linear_scores(hidden: Tensor, layer: OutputLayer, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each label's loss and likeliest class."""
    head = _Head(layer, compute_dtype(hidden))
    with no_autocast(hidden):
        return head.losses(hidden, targets, guesses := torch.empty_like(targets)), guesses


def linear_log_probs(hidden: Tensor, layer: OutputLayer, targets: Tensor) -> Tensor:
    """Returns each target's log-probability, in fp32. The backward pass makes the logits again."""
    dtype = compute_dtype(hidden)
    with no_autocast(hidden):
        return _LinearLogProbs.apply(hidden, *layer, targets, dtype)


def soft_capped(logits: Tensor, cap: float | None) -> Tensor:
    """Returns `cap * tanh(logits / cap)` by way of the sigmoid, which on a CPU took a sixth of the time."""
    return (logits * (2 / cap)).sigmoid_().sub(0.5).mul_(2 * cap) if cap else logits


def workspace_bytes(labels: int, vocabulary: int, width: int, device: torch.device) -> int:
    """Returns the most that the loss holds of logits, and of the weight's copies and gradients."""
    is_fused = kernels_on(device).fused_loss
    logits = min(labels * vocabulary, _FUSED_CHUNK if is_fused else _CHUNK)
    return logits * (4 if is_fused or device.type == "cpu" else 16) + 10 * vocabulary * width


class _Head:
    """It holds the output layer in the precision of the products."""

    def __init__(self, layer: OutputLayer, dtype: torch.dtype) -> None:
        weight, bias, self.cap = layer
        self.size, self._on_cpu = len(weight), weight.device.type == "cpu"
        self._is_fused = kernels_on(weight.device).fused_loss
        # Products are slow on an odd vocabulary. Padding copies the weight, which on a CPU only a cast pays for.
        is_padded = dtype != weight.dtype or (dtype.itemsize == 2 and not self._on_cpu)
        rows = -(-self.size // 64) * 64 if is_padded else self.size
        self.weight = _resized(weight, rows, dtype)
        self.bias = None if bias is None else _resized(bias, rows, dtype)
        self.gain = _FP16_GAIN if dtype == torch.float16 else 1.0

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns [rows, padded vocabulary], which is zero in the padding."""
        return product(hidden.to(self.weight.dtype), self.weight, self.bias)

    def losses(self, hidden: Tensor, targets: Tensor, guesses: Tensor | None = None) -> Tensor:
        """Returns each label's loss, and fills `guesses` with the likeliest classes."""
        losses = torch.empty_like(targets, dtype=torch.float32)
        for chunk in self._chunks(len(hidden)):
            logits, wanted = self.logits(hidden[chunk]), targets[chunk]
            if guesses is not None:
                guesses[chunk] = logits[:, : self.size].argmax(1)
            if self._is_fused:
                losses[chunk] = _fused_loss(logits, self.size, wanted, None, self.cap)
            else:
                for rows in self._pieces(len(logits)):
                    losses[chunk][rows] = F.cross_entropy(self._scores(logits[rows]), wanted[rows], reduction="none")
            del logits  # before the next chunk's are made
        return losses

    def loss_and_gradients(
        self, hidden: Tensor, targets: Tensor, weights: Tensor, needed: Sequence[bool], teacher: Teacher | None = None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Returns the loss, and `gain` times its gradients for `hidden`, the weight and the bias."""
        losses, shares = torch.empty_like(targets, dtype=torch.float32), weights * self.gain
        # The softmax's divisor can go on the narrow side of each product, which spares a pass over the logits.
        divides_late = self._is_fused and self.weight.dtype != torch.float16 and not teacher
        d_hidden = torch.empty_like(hidden, dtype=hidden.dtype if divides_late else torch.float32)
        d_weight = d_bias = None
        teachers_head = teacher and teacher.layer and _Head(teacher.layer, self.weight.dtype)
        for chunk in self._chunks(len(hidden)):
            rows, lesson = hidden[chunk].to(self.weight.dtype), None
            if teacher:
                taught, cap = teacher.hidden[chunk].contiguous(), None
                if teachers_head:
                    taught, cap = teachers_head.logits(taught), teachers_head.cap
                lesson = _Lesson(taught, cap, teacher.weight, teacher.temperature)
            logits = self.logits(rows)
            if divides_late:
                losses[chunk], divisors = _unnormalised_loss(logits, self.size, targets[chunk], self.cap)
                factors = (shares[chunk] / divisors)[:, None]
                torch.mul(fp32_product(logits, self.weight.T), factors, out=d_hidden[chunk])
                rows = torch.mul(rows, factors, out=torch.empty_like(rows)) if needed[1] else rows
            else:
                losses[chunk] = self._to_gradient(logits, targets[chunk], shares[chunk], lesson)
                d_hidden[chunk] = fp32_product(logits, self.weight.T)
            if needed[1]:
                d_weight = fp32_product(logits.T, rows.T, d_weight)
            if needed[2] and divides_late:
                d_bias = fp32_product(logits.T, factors.T.to(logits.dtype))[:, 0] + (0 if d_bias is None else d_bias)
            elif needed[2]:
                d_bias = logits.sum(0, dtype=torch.float32) + (0 if d_bias is None else d_bias)
            del logits
        unpadded = (each if each is None else _first_rows(each, self.size) for each in (d_weight, d_bias))
        return (losses * weights).sum(), [d_hidden, *unpadded]

    def _to_gradient(self, logits: Tensor, targets: Tensor, shares: Tensor, lesson: "_Lesson | None") -> Tensor:
        """Returns each row's loss, and turns its logits into `shares` times their gradient."""
        if self._is_fused:
            return _fused_loss(logits, self.size, targets, shares, self.cap, lesson)
        losses = torch.empty_like(shares, dtype=torch.float32)
        for rows in self._pieces(len(logits)):
            scores, wanted, share = self._scores(logits[rows]), targets[rows, None], shares[rows, None]
            error = scores.softmax(1)
            # Through the likeliest class, whose probability cannot underflow. It spares a second exponential.
            loss = scores.amax(1) - scores.gather(1, wanted)[:, 0] - error.amax(1).log_()
            error.scatter_add_(1, wanted, error.new_full(wanted.shape, -1))
            if lesson:
                taught = soft_capped(lesson.logits[rows, : self.size].float(), lesson.cap)
                log_p, q = (scores / lesson.temperature).log_softmax(1), (taught / lesson.temperature).softmax(1)
                loss.lerp_(lesson.temperature**2 * F.kl_div(log_p, q, reduction="none").sum(1), lesson.weight)
                error.lerp_(log_p.exp_().sub_(q).mul_(lesson.temperature), lesson.weight)
            if self.cap:
                error.addcmul_(scores.square_(), error, value=-(self.cap**-2))
            losses[rows] = loss
            torch.mul(error, share, out=logits[rows, : self.size])
        return losses

    def _scores(self, logits: Tensor) -> Tensor:
        return soft_capped(logits[:, : self.size].float(), self.cap)

    def _chunks(self, labels: int) -> Iterator[slice]:
        """Yields one even for no labels, whose gradients are zeros."""
        rows = max(1, (_FUSED_CHUNK if self._is_fused else _CHUNK) // self.size)
        return _slices(max(1, labels), rows // 128 * 128 or rows)

    def _pieces(self, rows: int) -> Iterator[slice]:
        return _slices(rows, max(1, _PIECE_ON_CPU // self.size if self._on_cpu else rows))


class _Lesson(NamedTuple):
    """This is the teacher's side of one chunk."""

    logits: Tensor
    cap: float | None
    weight: float
    temperature: float


class _LinearCrossEntropy(torch.autograd.Function):
    """Makes the gradients during the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cap: float | None,
        targets: Tensor,
        weights: Tensor,
        teacher: Teacher | None,
        dtype: torch.dtype,
    ) -> Tensor:
        head = _Head(OutputLayer(weight, bias, cap), dtype)
        loss, ctx.gradients = head.loss_and_gradients(hidden, targets, weights, ctx.needs_input_grad, teacher)
        ctx.gain = head.gain
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Scaled in place and let go, so that autograd can keep the weight's gradient without copying it.
        gradients, ctx.gradients = ctx.gradients, None
        return *_scaled(gradients, grad / ctx.gain), *[None] * 5


class _LinearLogProbs(torch.autograd.Function):
    """Its gradient is that of a cross-entropy whose weights arrive only in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cap: float | None,
        targets: Tensor,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.cap, ctx.dtype = cap, dtype
        return -_Head(OutputLayer(weight, bias, cap), dtype).losses(hidden, targets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        head = _Head(OutputLayer(weight, bias, ctx.cap), ctx.dtype)
        largest = torch.cat([grad.abs(), grad.new_full((1,), 1e-30)]).max()  # weights above 1 would overflow fp16
        _, gradients = head.loss_and_gradients(hidden, targets, grad / largest, ctx.needs_input_grad)
        return *_scaled(gradients, -largest / head.gain), None, None, None


def _scaled(gradients: Sequence[Tensor | None], factor: Tensor) -> list[Tensor | None]:
    """Multiplies in place. A factor with no dimension would first be rounded to a gradient's own type."""
    return [each if each is None else each.mul_(factor[None]) for each in gradients]


def _fused_loss(
    logits: Tensor, size: int, targets: Tensor, shares: Tensor | None, cap: float | None, lesson: _Lesson | None = None
) -> Tensor:
    from accel_train.kernels.triton_softmax import softmax_loss  # Triton comes only with PyTorch's GPU builds

    return softmax_loss(logits, size, targets, shares, cap, *lesson or (None, None, 0.0, 1.0))


def _unnormalised_loss(logits: Tensor, size: int, targets: Tensor, cap: float | None) -> tuple[Tensor, Tensor]:
    from accel_train.kernels.triton_softmax import unnormalised_softmax_loss

    return unnormalised_softmax_loss(logits, size, targets, cap)


def _slices(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))


def _first_rows(tensor: Tensor, rows: int) -> Tensor:
    """Shrinks it in place, since autograd would copy a gradient that is a view."""
    return tensor.resize_(rows, *tensor.shape[1:])


def _resized(tensor: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    if rows == len(tensor):
        return tensor.to(dtype)
    padded = tensor.new_empty((rows, *tensor.shape[1:]), dtype=dtype)
    padded[: len(tensor)], padded[len(tensor) :] = tensor, 0
    return padded
