"""The residual stream's bookkeeping: add the last branch's output to it, and normalise it for the next branch.

The two are one function because they then cost one pass over the stream, which is all that they cost.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.settings import ModelSettings
from parallel.shard import Shard, constant
from parallel.tensor import TensorParallel
from precision.fused import fused
from precision.policy import widen


class Norm(nn.Module):
    def __init__(self, settings: ModelSettings, tp: TensorParallel, dtype: torch.dtype) -> None:
        super().__init__()
        self.eps, self.dtype = settings.layernorm_epsilon, dtype

        def vector(value: float) -> nn.Parameter:  # with sequence parallelism, each copy sees only some tokens
            return Shard((settings.hidden_size,), constant(value), tp.group, partial=tp.sequence_parallel).parameter()

        self.weight = vector(1)
        self.bias = vector(0) if settings.normalization == "LayerNorm" else None

    def forward(self, x: Tensor, branch: Tensor | None = None, dropout: float = 0.0) -> tuple[Tensor, Tensor]:
        """Return x + dropout(branch), and the norm of that in the compute dtype. All are [T/tp or T, d]."""
        if branch is None:
            return x, _only_norm(x, self.weight, self.bias, self.eps, self.dtype)
        return _add_norm(x, branch, dropout, self.weight, self.bias, self.eps, self.dtype)


def _add(x: Tensor, branch: Tensor, dropout: float) -> Tensor:
    return x + F.dropout(branch.to(x.dtype), dropout)


def _norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    if bias is None:
        return F.rms_norm(widen(x), weight.shape, weight, eps).to(dtype)
    return F.layer_norm(widen(x), weight.shape, weight, bias, eps).to(dtype)


@fused
def _add_norm(
    x: Tensor, branch: Tensor, dropout: float, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    x = _add(x, branch, dropout)
    return x, _norm(x, weight, bias, eps, dtype)


add, _only_norm = fused(_add), fused(_norm)
