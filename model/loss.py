"""The head: the last norm, the logits and the weighted cross-entropy, with their gradients in the same pass.

The logits, [T, V], can be larger than all other activations together. So they are made a few rows at a time, turned
into their own gradient, weight * (softmax - one_hot), and dropped. Under TP each rank has some of the vocabulary,
and the ranks exchange just two numbers per token: their log-sum-exp, and the label's logit if they have it.
"""

import math

import torch
from torch import Tensor, nn

from model.batch import MicroBatch
from model.embedding import ROW_MULTIPLE
from model.norm import Norm
from model.settings import ModelSettings
from parallel.shard import Shard, constant
from parallel.tensor import TensorParallel
from precision.fused import fused, widen
from precision.matmul import accumulate, matmul

LOGITS_AT_ONCE = {"cuda": 2**29, "cpu": 2**24}


class Head(nn.Module):
    def __init__(self, settings: ModelSettings, weight: nn.Parameter, tp: TensorParallel, dtype: torch.dtype) -> None:
        super().__init__()
        self.norm, self.weight, self.tp = Norm(settings, tp, dtype), weight, tp
        bias = Shard((settings.vocabulary,), constant(0), tp.group, 0, multiple=ROW_MULTIPLE)
        self.bias = bias.parameter() if settings.add_bias_output else None
        self.first_row = tp.group.rank * len(weight)
        self.real_rows = settings.vocabulary - self.first_row  # rows past these are padding

    def logits(self, x: Tensor) -> Tensor:
        """This rank's columns of the logits, whole: [T, V/tp]."""
        _, n = self.norm(x)
        return matmul(self.tp.spread(n).wait(), self.weight.T, self.bias)[:, : max(self.real_rows, 0)]

    def forward(self, batch: MicroBatch, x: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the sum of weight * cross-entropy and, given a scale, that multiple of its gradient for x."""
        with torch.set_grad_enabled(scale is not None):
            x = x.detach().requires_grad_(scale is not None)
            _, normed = self.norm(x)
        with torch.no_grad():
            n = self.tp.spread(normed.detach()).wait()  # [T, d]
            labels, weights = batch.labels.flatten() - self.first_row, batch.weights.flatten()
            chunks = math.ceil(len(n) * len(self.weight) / LOGITS_AT_ONCE[x.device.type])
            rows = 8 * math.ceil(len(n) / chunks / 8)
            parts = zip(n.split(rows), labels.split(rows), weights.split(rows))
            losses, grads = zip(*(self._rows(*part, scale) for part in parts))
        if scale is not None:
            normed.backward(self.tp.collect(torch.cat(grads)).wait())
        return torch.stack(losses).sum(), x.grad

    def _rows(self, n: Tensor, labels: Tensor, weights: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        logits = matmul(n, self.weight.T, self.bias)  # [rows, V/tp]
        mine = _statistics(logits, labels, self.real_rows)  # [1, 2, rows]
        sums, picked = self.tp.group.all_gather(mine).wait().unbind(1)  # [tp, rows] twice
        lse = sums.logsumexp(0)
        loss = (weights * (lse - picked.sum(0))).where(weights != 0, 0).sum()  # 0 * inf must not count
        if scale is None:
            return loss, None
        _to_gradient(logits, labels, self.real_rows, lse, weights.to(lse.dtype) * scale)
        accumulate(self.weight, logits, n)
        if self.bias is not None and self.bias.grad is not None:
            self.bias.grad += logits.sum(0, dtype=self.bias.dtype)
        return loss, matmul(logits, self.weight)


def _without_padding(logits: Tensor, real_rows: int) -> tuple[Tensor, Tensor]:
    columns = torch.arange(logits.size(1), device=logits.device)
    return widen(logits).masked_fill(columns >= real_rows, -math.inf), columns


@fused
def _statistics(logits: Tensor, labels: Tensor, real_rows: int) -> Tensor:
    here = (labels >= 0) & (labels < logits.size(1))
    picked = widen(logits.gather(1, (labels * here)[:, None]))[:, 0].where(here, 0)
    return torch.stack([_without_padding(logits, real_rows)[0].logsumexp(1), picked])[None]


@fused
def _to_gradient(logits: Tensor, labels: Tensor, real_rows: int, lse: Tensor, weights: Tensor) -> None:
    wide, columns = _without_padding(logits, real_rows)
    error = (wide - lse[:, None]).exp() - (columns == labels[:, None]).to(wide.dtype)
    logits.copy_((weights[:, None] * error).where(weights[:, None] != 0, 0))
