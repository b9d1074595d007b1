"""The residual stream's bookkeeping: add the last branch's output to it, and normalise it for the next branch.

The two are one function because a kernel then does both in one pass over the stream, which is all that they cost.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.batch import NO_DROPOUT, Dropout
from model.runtime import Runtime
from model.settings import ModelSettings
from parallel.spec import Spec, constant
from precision.policy import widen


class Norm(nn.Module):
    def __init__(self, settings: ModelSettings, runtime: Runtime) -> None:
        super().__init__()
        tp, self.eps, self.dtype = runtime.tp, settings.layernorm_epsilon, runtime.dtype
        self.add_norm = runtime.kernels.add_norm if runtime.kernels else add_norm

        def vector(value: float) -> nn.Parameter:  # with sequence parallelism, each copy sees only some tokens
            return Spec((settings.hidden_size,), constant(value), tp.group, partial=tp.sequence_parallel).parameter()

        self.weight = vector(1)
        self.bias = vector(0) if settings.normalization == "LayerNorm" else None

    def forward(self, x: Tensor, branch: Tensor | None = None, dropout: Dropout = NO_DROPOUT) -> tuple[Tensor, Tensor]:
        return self.add_norm(x, branch, dropout, self.weight, self.bias, self.eps, self.dtype)


def add(x: Tensor, branch: Tensor, dropout: Dropout) -> Tensor:
    return x + dropout(branch.to(x.dtype))


def add_norm(
    x: Tensor,
    branch: Tensor | None,
    dropout: Dropout,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The new stream, and its norm in `dtype`: LayerNorm with a bias, RMSNorm without. All are [T/tp or T, d]."""
    if branch is not None:
        x = add(x, branch, dropout)
    if bias is None:
        return x, F.rms_norm(widen(x), weight.shape, weight, eps).to(dtype)
    return x, F.layer_norm(widen(x), weight.shape, weight, bias, eps).to(dtype)
