"""`adamw.update` as one Triton kernel, so that each value crosses memory once."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024


@triton.jit
def adamw(
    master, mean, square, rounded, grad, size, factor, mean_rate, square_rate, step_size, unbias, eps, shrink,
    BLOCK: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    g, w = tl.load(grad + at, inside) * factor, tl.load(master + at, inside)
    m, v = tl.load(mean + at, inside), tl.load(square + at, inside)
    m += mean_rate * (g - m)
    v += square_rate * (g * g - v)
    w = w - shrink * w - step_size * m / (tl.sqrt_rn(v) * unbias + eps)
    tl.store(mean + at, m, inside)
    tl.store(square + at, v, inside)
    tl.store(master + at, w, inside)
    tl.store(rounded + at, w, inside)


def update(master: Tensor, mean: Tensor, square: Tensor, rounded: Tensor, grad: Tensor, rule: tuple) -> None:
    adamw[(triton.cdiv(len(master), BLOCK),)](
        master, mean, square, rounded, grad, len(master), *rule, BLOCK, num_warps=8
    )
