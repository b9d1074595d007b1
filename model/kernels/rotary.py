"""Splitting qkv and rotating its queries and keys, in one pass each way. A program takes all heads of one token."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from model import rotary


@triton.jit(do_not_specialize=["length"])
def turn(
    qkv, q, k, v, table, length,
    BACKWARD: tl.constexpr, GROUPS: tl.constexpr, QUERIES: tl.constexpr, SIZE: tl.constexpr,
    HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """From qkv to q, k and v or, BACKWARD, their gradients the other way and by the opposite angles."""
    token, head, i = tl.program_id(0).to(tl.int64), tl.arange(0, HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    HALF: tl.constexpr = SIZE // 2
    group, place = token * GROUPS + head // (QUERIES + 2), head % (QUERIES + 2)
    joined = qkv + (token * GROUPS * (QUERIES + 2) + head) * SIZE
    apart = tl.where(place == QUERIES, k + group * SIZE, v + group * SIZE)
    apart = tl.where(place < QUERIES, q + (group * QUERIES + place) * SIZE, apart)
    source, target = (apart, joined) if BACKWARD else (joined, apart)
    exists = head < GROUPS * (QUERIES + 2)
    first, second = exists & (i < HALF), exists & (i < SIZE - HALF)  # without rotation, SIZE may be odd

    a, b = tl.load(source + i, first), tl.load(source + HALF + i, second)
    if table is not None:
        table += token % length * HALF + i
        cos, sin = tl.load(table, i < HALF), tl.load(table + length.to(tl.int64) * HALF, i < HALF)
        cos, sin = tl.where(place > QUERIES, 1.0, cos), tl.where(place > QUERIES, 0.0, -sin if BACKWARD else sin)
        a, b = a * cos - b * sin, b * cos + a * sin
    tl.store(target + i, a, first)
    tl.store(target + HALF + i, b, second)


def _launch(qkv: Tensor, parts: list[Tensor], table: Tensor | None, backward: bool) -> None:
    batch, length, groups, heads, size = qkv.shape
    tile = triton.next_power_of_2(groups * heads), triton.next_power_of_2(size - size // 2)
    warps = min(16, triton.cdiv(tile[0] * tile[1], 512))
    turn[(batch * length,)](qkv, *parts, table, length, backward, groups, heads - 2, size, *tile, num_warps=warps)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, table: Tensor | None) -> tuple[Tensor, ...]:
        ctx.shape, ctx.table = qkv.shape, table
        if table is None:
            return rotary.split_heads(qkv, None)
        batch, length, groups, heads, size = qkv.shape
        parts = [qkv.new_empty(batch, length, groups * count, size) for count in (heads - 2, 1, 1)]
        _launch(qkv, parts, table, backward=False)
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        d_qkv = grads[0].new_empty(ctx.shape)
        _launch(d_qkv, [x.contiguous() for x in grads], ctx.table, backward=True)
        return d_qkv, None


split_heads = _Split.apply
