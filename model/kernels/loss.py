"""Cross-entropy and its gradient. A program reads a token's logits for their log-sum-exp, and again to overwrite them.

Without TP both passes are one launch, and the second finds some of the row still in the cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from model.loss import join_ranks
from parallel.collectives import Group


@triton.jit(do_not_specialize=["tokens", "real_rows"])
def loss(logits, labels, weights, statistics, known_lse, tokens, real_rows, WIDTH: tl.constexpr, THREADS: tl.constexpr):
    """Without `known_lse`, write this rank's statistics. With weights, write the gradient."""
    token = tl.program_id(0).to(tl.int64)
    logits += token * WIDTH
    label, tile = tl.load(labels + token), tl.arange(0, THREADS)[:, None] * 8 + tl.arange(0, 8)[None, :]
    if known_lse is None:
        top, total = tl.full([THREADS], -1e30, tl.float32), tl.zeros([THREADS], tl.float32)  # of each thread so far
        for start in range(0, WIDTH, THREADS * 8):
            x = tl.load(logits + start + tile, start + tile < WIDTH, eviction_policy="evict_last").to(tl.float32)
            x = tl.where(start + tile < tl.minimum(real_rows, WIDTH), x, -1e30)
            before, top = top, tl.maximum(top, tl.max(x, 1))
            total = total * tl.exp(before - top) + tl.sum(tl.exp(x - top[:, None]), 1)
        lse = tl.max(top) + tl.log(tl.sum(total * tl.exp(top - tl.max(top))))
        tl.store(statistics + token, lse)
        tl.store(statistics + tokens + token, tl.load(logits + label, (label >= 0) & (label < WIDTH), 0.0))
        tl.debug_barrier()  # the label's logit is read before any is overwritten
    else:
        lse = tl.load(known_lse + token)
    if weights is not None:
        weight = tl.load(weights + token).to(tl.float32)
        counted = tl.where(weight == 0, 0, real_rows)  # 0 * inf must not count
        for done in range(0, WIDTH, THREADS * 8):  # from the end, which the cache still holds
            column = tile + (WIDTH - 1) // (THREADS * 8) * (THREADS * 8) - done
            error = tl.exp(tl.load(logits + column, column < WIDTH, eviction_policy="evict_first").to(tl.float32) - lse)
            grad = tl.where(column < counted, weight * tl.where(column == label.to(tl.int32), error - 1, error), 0.0)
            tl.store(logits + column, grad, column < WIDTH, eviction_policy="evict_first")


def cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor | None, real_rows: int, tp: Group) -> Tensor:
    tokens, width = logits.shape
    threads = min(512, max(32, triton.next_power_of_2(width // 8)))
    statistics = logits.new_empty(2, tokens, dtype=torch.float32)

    def launch(weights: Tensor | None, lse: Tensor | None) -> None:
        sizes = tokens, real_rows, width, threads
        loss[(tokens,)](logits, labels, weights, statistics, lse, *sizes, num_warps=threads // 32)

    launch(weights if tp.size == 1 else None, None)
    lse, picked = join_ranks(statistics, tp)
    if weights is not None and tp.size > 1:
        launch(weights, lse)
    return lse - picked
