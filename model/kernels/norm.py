"""Dropout, the residual addition and the norm, in one pass each way: 12 bytes per value forward, and 16 backward.

Backward draws the dropout mask and finds the norm's statistics again, so neither is kept.
Each of its programs sums the gains' gradients over its own tokens, and those shares are added in a fixed order.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from model.batch import Dropout

BACKWARD_PROGRAMS = 792  # six for each multiprocessor of an H100


@triton.jit
def drop(x, token, seed, RATE: tl.constexpr):
    """The mask is a function of the seed, the token and the channel. One counter yields four random numbers."""
    if RATE > 0:
        a, b, c, d = tl.rand4x(seed, tl.arange(0, x.shape[0] // 4) + token * (x.shape[0] // 4))
        draws = tl.join(tl.join(a, b), tl.join(c, d)).reshape(x.shape[0])
        x = tl.where(draws >= RATE, x * (1 / (1 - RATE)), 0.0)
    return x


@triton.jit
def standardize(x, inside, eps, WIDTH: tl.constexpr, CENTRE: tl.constexpr):
    """x with a mean square of 1, and the factor that made it so."""
    if CENTRE:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    factor = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    return x * factor, factor


@triton.jit(do_not_specialize=["seed"])
def norm_forward(
    x, branch, weight, bias, total, normed, eps, seed: tl.int64,
    RATE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = token * WIDTH + channel, channel < WIDTH
    stream = tl.load(x + at, inside, 0.0)
    if branch is not None:
        added = drop(tl.load(branch + at, inside, 0.0).to(tl.float32), token, seed, RATE)
        stream = (stream + added).to(stream.dtype)
        tl.store(total + at, stream, inside)
    if weight is not None:
        y, _ = standardize(stream.to(tl.float32), inside, eps, WIDTH, bias is not None)
        y *= tl.load(weight + channel, inside)
        if bias is not None:
            y += tl.load(bias + channel, inside)
        tl.store(normed + at, y, inside)


@triton.jit(do_not_specialize=["tokens", "seed"])
def norm_backward(
    total, weight, d_total, d_normed, d_x, d_branch, d_weight, d_bias, tokens, eps, seed: tl.int64,
    RATE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    program, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = channel < WIDTH
    weight_sum, bias_sum = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for token in range(program, tokens, tl.num_programs(0)):
        at, grad = token * WIDTH + channel, tl.zeros([BLOCK], tl.float32)
        if d_total is not None:
            grad += tl.load(d_total + at, inside, 0.0)
        if d_normed is not None:
            x, dy = tl.load(total + at, inside, 0.0).to(tl.float32), tl.load(d_normed + at, inside, 0.0).to(tl.float32)
            unit, factor = standardize(x, inside, eps, WIDTH, d_bias is not None)
            weight_sum, bias_sum = weight_sum + dy * unit, bias_sum + dy
            dy *= tl.load(weight + channel, inside, 0.0)
            grad += factor * (dy - unit * (tl.sum(dy * unit) / WIDTH))
            if d_bias is not None:
                grad -= factor * (tl.sum(dy) / WIDTH)
        rounded = grad.to(d_x.dtype.element_ty)  # first, so that the branch gets the same wherever it was added
        tl.store(d_x + at, rounded, inside)
        if d_branch is not None:
            tl.store(d_branch + at, drop(rounded.to(tl.float32), token, seed, RATE), inside)
    if d_weight is not None:
        tl.store(d_weight + program * WIDTH + channel, weight_sum, inside)
    if d_bias is not None:
        tl.store(d_bias + program * WIDTH + channel, bias_sum, inside)


class _AddNorm(torch.autograd.Function):
    """Without a branch it only normalises; without a weight it only adds."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        branch: Tensor | None,
        dropout: Dropout,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor | None]:
        (tokens, width), block = x.shape, max(4, triton.next_power_of_2(x.size(1)))
        ctx.options = {"eps": eps, "seed": dropout.seed, "RATE": dropout.rate, "WIDTH": width, "BLOCK": block}
        ctx.options["num_warps"] = min(16, triton.cdiv(block, 256))
        ctx.branch_dtype, ctx.centred = None if branch is None else branch.dtype, bias is not None
        total = x if branch is None else torch.empty_like(x)
        normed = None if weight is None else torch.empty_like(x, dtype=dtype)
        norm_forward[(tokens,)](x, branch, weight, bias, total, normed, **ctx.options)
        ctx.save_for_backward(None if weight is None else total, weight)
        ctx.set_materialize_grads(False)
        return total, normed

    @staticmethod
    def backward(ctx: Any, d_total: Tensor | None, d_normed: Tensor | None) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        d_total, d_normed = (x if x is None else x.contiguous() for x in (d_total, d_normed))
        d_x = torch.empty_like(d_total if total is None else total)
        d_branch = ctx.branch_dtype and torch.empty_like(d_x, dtype=ctx.branch_dtype)
        programs = min(len(d_x), BACKWARD_PROGRAMS)
        d_weight = None if weight is None else weight.new_empty(programs, len(weight))  # a share per program
        d_bias = torch.empty_like(d_weight) if ctx.centred else None
        norm_backward[(programs,)](
            total, weight, d_total, d_normed, d_x, d_branch, d_weight, d_bias, len(d_x), **ctx.options
        )
        d_weight, d_bias = (x if x is None else x.sum(0) for x in (d_weight, d_bias))
        return d_x, d_branch, None, d_weight, d_bias, None, None


add_norm = _AddNorm.apply


def add(x: Tensor, branch: Tensor, dropout: Dropout) -> Tensor:
    return add_norm(x, branch, dropout, None, None, 0.0, x.dtype)[0]
