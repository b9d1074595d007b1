"""Tokens to vectors. Each TP rank holds some of the vocabulary's rows and answers with zeros for the others."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.batch import MicroBatch
from model.linear import now_or_later
from model.settings import ModelSettings
from parallel.collectives import Group, Pair
from parallel.spec import Spec, normal
from parallel.tape import Deferred
from parallel.tensor import TensorParallel
from precision.policy import widen

ROW_MULTIPLE = 64  # rows per rank are padded to this for the matmul's sake; no token or softmax sees the padding


def vocabulary_matrix(settings: ModelSettings, tp: Group, tied: Group | None) -> nn.Parameter:
    shape, init = (settings.vocabulary, settings.hidden_size), normal(settings.input_std)
    return Spec(shape, init, tp, 0, multiple=ROW_MULTIPLE, tied=tied, partial=True, matrix=True, decay=True).parameter()


class Embedding(nn.Module):
    def __init__(self, settings: ModelSettings, weight: nn.Parameter, tp: TensorParallel) -> None:
        super().__init__()
        self.weight, self.tp, self.dropout = weight, tp, settings.hidden_dropout
        self.positions = None
        if settings.position_embedding_type == "learned_absolute":
            shape = (settings.max_position_embeddings or settings.seq_length, settings.hidden_size)
            init, partial = normal(settings.input_std), tp.sequence_parallel
            self.positions = Spec(shape, init, tp.group, partial=partial, matrix=True, decay=True).parameter()

    def forward(self, batch: MicroBatch) -> tuple[Tensor]:
        tp, (_, residual) = self.tp, batch.stream_format
        rows = batch.tokens.flatten() - tp.group.rank * len(self.weight)  # [T]
        if tp.group.size == 1:
            x = _Lookup.apply(rows, self.weight, residual, batch.deferred)  # [T, d]
        else:
            mine = (rows >= 0) & (rows < len(self.weight))
            x = _Lookup.apply(rows * mine, self.weight, self.weight.dtype, batch.deferred) * mine[:, None]
            x = Pair.apply(x, lambda x: tp.collect(x.clone()), tp.spread).to(residual)  # [T/tp or T, d]
        if self.positions is not None:
            positions = batch.positions
            if positions is None:
                positions = torch.arange(batch.tokens.size(1), device=x.device) + batch.offset
                positions = positions.clamp(max=len(self.positions) - 1).expand_as(batch.tokens)  # padding lies beyond
            x = x + _Lookup.apply(tp.own_tokens(positions.flatten()), self.positions, residual, batch.deferred)
        return (batch.dropout(self.dropout, "embedding", tp.token_rank)(x),)


class _Lookup(torch.autograd.Function):
    """weight[rows], with a weight gradient that behaves like a linear's: summed in fp32, now or later."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, dtype: torch.dtype, deferred: Deferred | None) -> Tensor:
        ctx.rows, ctx.weight, ctx.deferred = rows, weight, deferred
        return F.embedding(rows, weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, ...]:
        rows, grad = ctx.rows, ctx.weight.grad
        now_or_later(lambda: grad.index_add_(0, rows, widen(dy)), ctx.deferred)
        return None, None, None, None
