"""Takes the cross-entropy of a chunk of logits in one Triton kernel, which also turns them into their gradient.

A row is read twice and written once, or only read once if the caller will divide it by its sum. Both kernels run on a
CPU under `TRITON_INTERPRET=1`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _WARPS = 8192, 16
_HEADROOM = 20.0
"""A logit may be this far above the one that was subtracted from its row, so rows are seldom rescaled."""


@torch.library.custom_op("accel_train::softmax_loss", mutates_args=["logits"])
def softmax_loss(
    logits: Tensor,  # [rows, padded vocabulary], contiguous, and zero in the padding
    size: int,  # the vocabulary's own
    targets: Tensor,  # [rows]
    shares: Tensor | None,  # [rows]; if given, each row becomes this multiple of its loss's gradient
    cap: float | None,
    teacher: Tensor | None,  # like `logits`
    teacher_cap: float | None,
    teacher_weight: float,
    temperature: float,
) -> Tensor:
    """Returns each row's loss."""
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    if len(logits):
        width = logits.shape[1]
        _kernel[(len(logits),)](
            *(logits, targets.contiguous(), None if shares is None else shares.contiguous(), teacher, losses),
            *(size, width, width if teacher is None else teacher.shape[1], teacher_weight, temperature),
            CAP=cap or 0,
            TEACHER_CAP=teacher_cap or 0,
            BLOCK=min(_BLOCK, triton.next_power_of_2(width)),
            num_warps=_WARPS,
        )
    return losses


@softmax_loss.register_fake
def _(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(len(logits), dtype=torch.float32)


@torch.library.custom_op("accel_train::unnormalised_softmax_loss", mutates_args=["logits"])
def unnormalised_softmax_loss(logits: Tensor, size: int, targets: Tensor, cap: float | None) -> tuple[Tensor, Tensor]:
    """Returns each row's loss and a divisor, and leaves in the row that multiple of its loss's gradient.

    The divisor is anywhere from 1 to 1e14, so the logits need fp32's range of exponents, which bf16 has too.
    """
    losses, divisors = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
    if len(logits):
        width = logits.shape[1]
        _unnormalised_kernel[(len(logits),)](
            *(logits, targets.contiguous(), losses, divisors, size, width),
            CAP=cap or 0,
            HEADROOM=_HEADROOM,
            BLOCK=min(_BLOCK, triton.next_power_of_2(width)),
            num_warps=_WARPS,
        )
    return losses, divisors


@unnormalised_softmax_loss.register_fake
def _(logits: Tensor, *_: object) -> tuple[Tensor, ...]:
    return tuple(logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))


@triton.jit
def _capped(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    if CAP != 0:
        x = (2 * tl.sigmoid(x * (2 / CAP)) - 1) * CAP
    return x


@triton.jit
def _through_cap(gradient: tl.tensor, x: tl.tensor, is_real: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    if CAP != 0:
        gradient *= tl.where(is_real, 1 - x * x / (CAP * CAP), 0.0)
    return gradient


@triton.jit
def _target_score(row: tl.tensor, target: tl.tensor, size: int, CAP: tl.constexpr) -> tl.tensor:
    # A target outside the vocabulary gives NaN, which ends the run.
    return _capped(tl.load(row + target, (target >= 0) & (target < size), float("nan")).to(tl.float32), CAP)


@triton.jit
def _scores(row: tl.tensor, at: tl.tensor, size: int, width: int, CAP: tl.constexpr) -> tl.tensor:
    # The load is masked by the padded width, since an odd bound would keep it from being vectorised.
    return tl.where(at < size, _capped(tl.load(row + at, at < width, 0.0).to(tl.float32), CAP), -float("inf"))


@triton.jit
def _log_sum_exp(so_far: tl.tensor, x: tl.tensor) -> tl.tensor:
    top = tl.maximum(so_far, tl.max(x, 0))
    return top + tl.log(tl.exp(so_far - top) + tl.sum(tl.exp(x - top), 0))


@triton.jit
def _kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    shares: tl.tensor,
    teacher: tl.tensor,
    losses: tl.tensor,
    size: int,
    width: int,
    teacher_width: int,
    weight: float,
    temperature: float,
    CAP: tl.constexpr,
    TEACHER_CAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    own, target = logits + row * width, tl.load(targets + row)
    wanted = _target_score(own, target, size, CAP)

    log_z = tl.full((), -3e38, tl.float32)  # finite, so that a first block of masked tokens gives no NaN
    soft_log_z, teacher_log_z = log_z, log_z
    for start in range(0, size, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = _scores(own, at, size, width, CAP)
        log_z = _log_sum_exp(log_z, x)
        if teacher is not None:
            taught = _scores(teacher + row * teacher_width, at, size, teacher_width, TEACHER_CAP)
            soft_log_z = _log_sum_exp(soft_log_z, x / temperature)
            teacher_log_z = _log_sum_exp(teacher_log_z, taught / temperature)

    loss = log_z - wanted
    if shares is not None:
        share, divergence = tl.load(shares + row), tl.zeros((), tl.float32)
        for start in range(0, size, BLOCK):
            at = start + tl.arange(0, BLOCK)
            x = _scores(own, at, size, width, CAP)
            gradient = tl.exp(x - log_z) - (at == target).to(tl.float32)
            if teacher is not None:
                taught = _scores(teacher + row * teacher_width, at, size, teacher_width, TEACHER_CAP)
                log_p, log_q = x / temperature - soft_log_z, taught / temperature - teacher_log_z
                q = tl.exp(log_q)
                divergence += tl.sum(q * (tl.where(q > 0, log_q, 0.0) - tl.where(q > 0, log_p, 0.0)), 0)
                gradient = (1 - weight) * gradient + weight * temperature * (tl.exp(log_p) - q)
            tl.store(own + at, share * _through_cap(gradient, x, at < size, CAP), at < width)
        if teacher is not None:
            loss = (1 - weight) * loss + weight * temperature * temperature * divergence
    tl.store(losses + row, loss)


@triton.jit
def _unnormalised_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    divisors: tl.tensor,
    size: int,
    width: int,
    CAP: tl.constexpr,
    HEADROOM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    own, target = logits + row * width, tl.load(targets + row)
    wanted = _target_score(own, target, size, CAP)

    shift, others = wanted, tl.zeros((), tl.float32)  # the sum leaves out the target, whose gradient is minus that sum
    for start in range(0, size, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = _scores(own, at, size, width, CAP)
        top = tl.max(x, 0)
        if top > shift + HEADROOM:
            tl.debug_barrier()  # so that each thread sees what the others have stored
            factor = tl.exp(shift - top)
            for done in range(0, start, BLOCK):
                written = own + done + tl.arange(0, BLOCK)
                tl.store(written, factor * tl.load(written).to(tl.float32))
            shift, others = top, factor * others
        powers = tl.where(at == target, 0.0, tl.exp(x - shift))
        others += tl.sum(powers, 0)
        tl.store(own + at, _through_cap(powers, x, at < size, CAP), at < width)

    tl.debug_barrier()
    is_real, divisor = (target >= 0) & (target < size), others + tl.exp(wanted - shift)
    tl.store(own + target, _through_cap(-others, wanted, is_real, CAP), is_real)
    tl.store(losses + row, shift - wanted + tl.log(divisor))
    tl.store(divisors + row, divisor)
