"""Context parallelism: each rank holds one contiguous piece, L/cp long, of every sequence.

Only the mixers look across tokens, so only they communicate.

A Hyena operator needs nothing of the past but a small state, which the ranks relay from left to right, and whose
gradient they relay back. A rank runs one operator's time behind its neighbour and then keeps that distance, so
the ranks wait once per run of Hyena layers, not once per layer.
    Cost: B * (d/tp) * (6 + m) values each way, where m is 6 (S), 127 (D) or 16 (H). It does not grow with L.

Attention gathers all keys and values. Late queries read more of them than early ones, so rank r trades the second
half of its queries with rank cp-1-r. It then holds halves 2r and 2cp-1-2r of the 2cp, whose work adds up to the
same on every rank. No head is ever split, so any number of heads will do.
    Cost, forward and backward: 2 (cp-1) * B * (L/cp) * 2g values for keys and values g wide on this rank, and
    2 * B * (L/cp) * (d/tp) for queries and outputs. Memory: B * L * 2g values per layer until its backward pass.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parallel.collectives import Group, Pair

Operator = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]  # input, state -> output, state
Attend = Callable[[Tensor, Tensor, Tensor, int], Tensor]  # queries, keys, values, the first query's position


def relay(operator: Operator, x: Tensor, empty_state: Callable[[], Tensor], cp: Group) -> Tensor:
    """This rank's piece of what `operator` gives for the whole sequence."""
    state = None
    if cp.rank > 0:
        x, state = _FromPrevious.apply(x, empty_state(), cp)
    y, state = operator(x, state)
    return _ToNext.apply(y, state, cp) if cp.rank < cp.size - 1 else y


# Both pass an activation through untouched. That ties them into the graph, so that their backward runs.
class _FromPrevious(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, state: Tensor, cp: Group) -> tuple[Tensor, Tensor]:
        ctx.cp = cp
        return x, cp.receive(state, cp.rank - 1).wait()

    @staticmethod
    def backward(ctx: Any, dx: Tensor, dstate: Tensor) -> tuple[Tensor, None, None]:
        ctx.cp.send(dstate, ctx.cp.rank - 1).wait()
        return dx, None, None


class _ToNext(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, state: Tensor, cp: Group) -> Tensor:
        ctx.cp, ctx.state = cp, cp.send(state.detach(), cp.rank + 1).wait()
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        return dy, ctx.cp.receive(torch.empty_like(ctx.state), ctx.cp.rank + 1).wait(), None


def balanced_attention(attend: Attend, q: Tensor, k: Tensor, v: Tensor, cp: Group) -> Tensor:
    """This rank's piece of causal attention over the whole sequence. All tensors are [B, L/cp, heads, e]."""
    if cp.size == 1:
        return attend(q, k, v, 0)
    mirror, half = cp.size - 1 - cp.rank, q.size(1) // 2
    swap = partial(cp.swap, partner=mirror)

    pieces = torch.stack([k, v]).movedim(2, 0)  # [L/cp, 2, B, groups, e]
    k, v = Pair.apply(pieces, cp.all_gather, cp.reduce_scatter).movedim(0, 2)  # [B, L, groups, e]
    kept, traded = q.chunk(2, 1)
    kept = attend(kept, k, v, 2 * cp.rank * half)
    traded = attend(Pair.apply(traded, swap, swap), k, v, (2 * mirror + 1) * half)
    return torch.cat([kept, Pair.apply(traded, swap, swap)], 1)
