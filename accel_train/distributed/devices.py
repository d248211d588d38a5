"""Lists the GPUs that a run can be planned for, with their makers' figures."""

from typing import NamedTuple


class GPU(NamedTuple):
    """Its rates are for dense products, in TFLOP/s."""

    gib: float
    """About this much is left to programs, which is less than some names say."""
    half: float
    fp32: float
    from_ampere: bool = True
    """It then has bf16, TF32 and flash attention."""

    def flops(self, precision: str) -> float:
        return 1e12 * {"fp32": self.fp32, "tf32": self.half / 2}.get(precision, self.half)


GPUS = {
    "b200-180gb": GPU(178, 2250, 75),
    "h200-141gb": GPU(139, 989, 67),
    "h100-80gb": GPU(79, 989, 67),
    "a100-80gb": GPU(79, 312, 19.5),
    "a100-40gb": GPU(39, 312, 19.5),
    "l40s-48gb": GPU(44, 362, 91),
    "rtx4090-24gb": GPU(23, 165, 83),
    "a10g-24gb": GPU(22, 70, 31),
    "l4-24gb": GPU(22, 121, 30),
    "v100-32gb": GPU(31, 125, 15.7, from_ampere=False),
    "t4-16gb": GPU(14.5, 65, 8.1, from_ampere=False),
}
