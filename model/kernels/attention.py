"""Causal attention with dropout, for GPT-2's heads: 64 wide, ungrouped and unrotated. It reads qkv as it lies.

cuDNN draws a random number per score, which at this width costs as much as the attention. Here each query and each key
of a head draws 32 bits, the key's being odd, and a score is dropped where their product is small (multiply-shift
hashing). That is one multiplication, the rate is exact, and any two scores are dropped independently.

The rest is FlashAttention: a program holds a block of 64 queries, or of keys, and walks over the other. Backward
finds the probabilities twice, for 7 matmuls in place of 5, and so needs no atomic sums. Logarithms are to base 2.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

N = tl.constexpr(64)  # the width of a head, and the positions in a block
SCALE = tl.constexpr(64**-0.5)
SCALE2 = tl.constexpr(64**-0.5 * 1.4426950408889634)
Q, K, V = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def load(x, start, part=0, PARTS: tl.constexpr = 3):
    """[N, N]: a block of this program's sequence and head. Past the end it is zero."""
    return x.load([tl.program_id(2), start, tl.program_id(1) * PARTS + part, 0]).reshape(N, N)


@triton.jit
def store(x, start, block, part=0, PARTS: tl.constexpr = 3):
    x.store([tl.program_id(2), start, tl.program_id(1) * PARTS + part, 0], block.to(x.dtype).reshape(1, N, 1, N))


@triton.jit
def vector(x, start):
    """[N] pointers into a [B, heads, L] tensor, whose L is padded to whole blocks."""
    head = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    return x + head.to(tl.int64) * tl.num_programs(0) * N + start + tl.arange(0, N)


@triton.jit
def drop(x, row_bits, column_bits, LOWEST: tl.constexpr):
    return tl.where(row_bits[:, None] * column_bits[None, :] >= LOWEST, x, 0.0)


@triton.jit
def lag():
    return tl.arange(0, N)[:, None] - tl.arange(0, N)[None, :]


@triton.jit
def attention_forward(qkv, y, lse, query_bits, key_bits, RATE: tl.constexpr, LOWEST: tl.constexpr):
    mine = (tl.num_programs(0) - 1 - tl.program_id(0)) * N  # the longest walks start first
    q, bits = load(qkv, mine, Q), tl.load(vector(query_bits, mine))
    top, total, out = tl.full([N], -1e30, tl.float32), tl.zeros([N], tl.float32), tl.zeros([N, N], tl.float32)
    for diagonal in tl.static_range(2):
        for start in range(mine if diagonal else 0, mine + N if diagonal else mine, N):
            scores = tl.dot(q, load(qkv, start, K).T)
            if diagonal:
                scores = tl.where(lag() >= 0, scores, -1e30)
            before, top = top, tl.maximum(top, tl.max(scores, 1) * SCALE2)
            p, fade = tl.exp2(scores * SCALE2 - top[:, None]), tl.exp2(before - top)
            total = total * fade + tl.sum(p, 1)
            p = drop(p, bits, tl.load(vector(key_bits, start)), LOWEST)
            out = tl.dot(p.to(q.dtype), load(qkv, start, V), out * fade[:, None])
    store(y, mine, out * (1 / (1 - RATE) / total)[:, None], PARTS=1)
    tl.store(vector(lse, mine), top + tl.log2(total))


@triton.jit
def attention_backward_queries(
    qkv, y, dy, d_qkv, lse, means, query_bits, key_bits, RATE: tl.constexpr, LOWEST: tl.constexpr
):
    """Also writes `means`: the mean, under each query's softmax, of the probabilities' gradient."""
    mine = (tl.num_programs(0) - 1 - tl.program_id(0)) * N
    q, d_out = load(qkv, mine, Q), load(dy, mine, PARTS=1)
    bits, log_total = tl.load(vector(query_bits, mine)), tl.load(vector(lse, mine))
    mean, dq = tl.sum(d_out.to(tl.float32) * load(y, mine, PARTS=1), 1) * (1 - RATE), tl.zeros([N, N], tl.float32)
    tl.store(vector(means, mine), mean)
    for diagonal in tl.static_range(2):
        for start in range(mine if diagonal else 0, mine + N if diagonal else mine, N):
            k = load(qkv, start, K)
            p = tl.exp2(tl.dot(q, k.T) * SCALE2 - log_total[:, None])
            if diagonal:
                p = tl.where(lag() >= 0, p, 0.0)
            dp = drop(tl.dot(d_out, load(qkv, start, V).T), bits, tl.load(vector(key_bits, start)), LOWEST)
            dq = tl.dot((p * (dp - mean[:, None])).to(q.dtype), k, dq)
    store(d_qkv, mine, dq * (SCALE / (1 - RATE)), Q)


@triton.jit
def attention_backward_keys(qkv, dy, d_qkv, lse, means, query_bits, key_bits, RATE: tl.constexpr, LOWEST: tl.constexpr):
    """Here a row is a key, and a column a query."""
    mine = tl.program_id(0) * N
    k, v, bits = load(qkv, mine, K), load(qkv, mine, V), tl.load(vector(key_bits, mine))
    dk, dv = tl.zeros([N, N], tl.float32), tl.zeros([N, N], tl.float32)
    for later in tl.static_range(2):
        for start in range(mine + N if later else mine, tl.num_programs(0) * N if later else mine + N, N):
            q, d_out = load(qkv, start, Q), load(dy, start, PARTS=1)
            p = tl.exp2(tl.dot(k, q.T) * SCALE2 - tl.load(vector(lse, start))[None, :])
            if not later:
                p = tl.where(lag() <= 0, p, 0.0)
            kept, dp = drop(p, bits, tl.load(vector(query_bits, start)), LOWEST), tl.dot(v, d_out.T)
            dv = tl.dot(kept.to(k.dtype), d_out, dv)
            dk = tl.dot((kept * dp - p * tl.load(vector(means, start))[None, :]).to(k.dtype), q, dk)
    store(d_qkv, mine, dk * (SCALE / (1 - RATE)), K)
    store(d_qkv, mine, dv * (1 / (1 - RATE)), V)


def draw_bits(batch: int, heads: int, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The queries' and the keys', from PyTorch's generator."""
    shape = 2, batch, heads, triton.cdiv(length, N.value) * N.value
    query_bits, key_bits = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=device)
    return query_bits, key_bits | 1


def _launch(kernel: Any, blocked: list[Tensor], vectors: list[Tensor], rate: float, stages: int = 3) -> None:
    batch, heads, length = vectors[0].shape
    blocks = [TensorDescriptor.from_tensor(x.flatten(2, -2), [1, N.value, 1, N.value]) for x in blocked]
    lowest = round(rate * 2**32) - 2**31  # of the signed products that are kept
    kernel[(length // N.value, heads, batch)](*blocks, *vectors, rate, lowest, num_stages=stages)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, rate: float) -> Tensor:  # [B, L, heads, 3, 64] -> [B, L, heads, 64]
        batch, length, heads, _, size = qkv.shape
        bits = draw_bits(batch, heads, length, qkv.device)
        y, lse = qkv.new_empty(batch, length, heads, size), torch.empty_like(bits[0], dtype=torch.float32)
        _launch(attention_forward, [qkv, y], [lse, *bits], rate)
        ctx.save_for_backward(qkv, y, lse, *bits)
        ctx.rate = rate
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        qkv, y, lse, *bits = ctx.saved_tensors
        dy, d_qkv, vectors = dy.contiguous(), torch.empty_like(qkv), [lse, torch.empty_like(lse), *bits]
        _launch(attention_backward_queries, [qkv, y, dy, d_qkv], vectors, ctx.rate)
        _launch(attention_backward_keys, [qkv, dy, d_qkv], vectors, ctx.rate, stages=2)
        return d_qkv, None


attention_with_dropout = _Attention.apply
