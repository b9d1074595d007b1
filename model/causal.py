"""Causal attention for a run of queries that may start anywhere, over sequences that may hold several documents.

PyTorch's fused kernels do the arithmetic, in memory linear in the length. This file only cuts the work into shapes
that they take, and never builds a mask. (The CPU kernel has no dropout: with dropout, PyTorch builds the scores.)

    queries from 0       later queries           documents
    | \\          |       |#####|\\    |           | \\          |
    |###\\        |       |#####|##\\  |           |###\\        |
    |#####\\      |       |#####|####\\|           |     |\\     |
    one causal call      a full tile and a       each on its own; on a GPU
                         causal one, merged      all in one call
"""

from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

aten = torch.ops.aten
FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, offset: int, documents: list[list[int]] | None = None, dropout: float = 0.0
) -> Tensor:
    """q: [B, n, A, e], at positions `offset` and on. k, v: [B, L, groups, e], from position 0. Returns q's shape."""
    end = offset + q.size(1)
    if documents is None:
        return _suffix(q, k[:, :end], v[:, :end], dropout)

    # A span is a document that has queries here, cut off after the last of them.
    starts = [[max(s for s in row if s <= offset), *(s for s in row if offset < s < end)] for row in documents]
    spans = [span for row in starts for span in pairwise([*row, end])]
    q_lengths, k_lengths = [b - max(a, offset) for a, b in spans], [b - a for a, b in spans]
    k, v = (torch.cat([x[row[0] : end] for x, row in zip(whole, starts)]) for whole in (k, v))  # [keys, groups, e]
    queries = q.flatten(0, 1)
    if _has_flash(q):
        edges = torch.tensor([[0, *accumulate(n)] for n in (q_lengths, k_lengths)], dtype=torch.int32, pin_memory=True)
        bounds = (*edges.to(q.device, non_blocking=True), max(q_lengths), max(k_lengths))
        return aten._flash_attention_forward(queries, k, v, *bounds, dropout, True, False)[0].view_as(q)
    parts = zip(queries[None].split(q_lengths, 1), k[None].split(k_lengths, 1), v[None].split(k_lengths, 1))
    return torch.cat([_suffix(*part, dropout) for part in parts], 1).view_as(q)


def _has_flash(q: Tensor) -> bool:
    """Whether the half-precision GPU kernels apply: FlashAttention and cuDNN's."""
    fits = q.is_cuda and q.element_size() == 2 and q.size(-1) % 8 == 0 and q.size(-1) <= 128
    return fits and torch.cuda.get_device_capability(q.device) >= (8, 0)


def _suffix(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    """The queries belong to the last positions of the keys."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # [B, heads, length, e]
    flash, repeats = _has_flash(q), q.size(1) // k.size(1)
    cudnn = flash and not torch.are_deterministic_algorithms_enabled()  # its backward pass adds in no fixed order
    if repeats > 1 and not flash:
        k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)

    if q.size(2) == k.size(2):
        with sdpa_kernel(FASTEST_FIRST, set_priority=True):
            y = F.scaled_dot_product_attention(q, k, v, None, dropout, is_causal=True, enable_gqa=flash)
    elif (cudnn and min(q.size(2), k.size(2) - q.size(2)) > 1) or (q.is_cpu and not dropout):
        y = _TwoTiles.apply(q, k, v, dropout)
    else:
        from torch.nn.attention.bias import causal_lower_right  # slow to import

        mask = causal_lower_right(q.size(2), k.size(2))  # a description, which GPU kernels do not expand
        y = F.scaled_dot_product_attention(q, k, v, mask, dropout, enable_gqa=flash)
    return y.transpose(1, 2)


class _TwoTiles(torch.autograd.Function):
    """Attend to the earlier keys and to the queries' own apart, and weigh the results by their softmax sums.

    The kernels' backward passes rebuild each probability as exp(score - logsumexp). Given the merged output and
    logsumexp, each therefore returns exactly its tile's share of the gradient.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        outputs, sums, ctx.extras, ctx.dropout = [], [], [], dropout
        for keys, values, causal in _tiles(q, k, v):
            if q.is_cuda:
                y, lse, *extra = aten._scaled_dot_product_cudnn_attention(q, keys, values, None, True, dropout, causal)
            else:
                y, lse, *extra = aten._scaled_dot_product_flash_attention_for_cpu(q, keys, values, 0.0, causal)
            outputs.append(y)
            sums.append(lse)
            ctx.extras.append(extra)
        lse = torch.logaddexp(*sums)
        share = (sums[0] - lse).exp().reshape(*q.shape[:3], 1)
        y = torch.empty_like(outputs[0]).copy_(outputs[0] * share + outputs[1] * (1 - share))
        ctx.save_for_backward(q, k, v, y, lse)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, y, lse = ctx.saved_tensors
        grads = []
        for (keys, values, causal), extra in zip(_tiles(q, k, v), ctx.extras):
            tensors = (dy, q, keys, values, y, lse)
            if q.is_cuda:
                lengths, generator = extra[:4], extra[4:6]
                backward = aten._scaled_dot_product_cudnn_attention_backward
                grads.append(backward(*tensors, *generator, None, *lengths, ctx.dropout, causal))
            else:
                grads.append(aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, causal))
        dq, dk, dv = zip(*grads)
        return dq[0] + dq[1], torch.cat(dk, 2), torch.cat(dv, 2), None


def _tiles(q: Tensor, k: Tensor, v: Tensor) -> list[tuple[Tensor, Tensor, bool]]:
    sizes = [k.size(2) - q.size(2), q.size(2)]
    return list(zip(k.split(sizes, 2), v.split(sizes, 2), (False, True)))
