"""The one linear map, y = x Wᵀ + b, with the collectives of tensor parallelism (parallel/tensor.py) around it.

              forward                    input gradient               weight gradient
    column    y = spread(x) Wᵀ           dx = collect(dy W)           dW += dyᵀ spread(x)
    row       y = collect(x Wᵀ)          dx = spread(dy) W            dW += spread(dy)ᵀ x

In a column linear's backward pass, each collective runs beside the matmul that does not need it. The matmul itself
adds dW into the fp32 gradient, so that is never rounded or copied, and a zero-bubble pipeline may put it off.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from parallel.pipeline import Deferred
from parallel.shard import Shard, constant, normal
from parallel.tensor import TensorParallel
from precision.matmul import Matmuls


def now_or_later(work: Callable[[], object], deferred: Deferred | None) -> None:
    if deferred is None:
        work()
    else:
        deferred.append(work)


class ColumnLinear(nn.Module):
    """[T/tp or T, inputs] -> [T, outputs/tp]"""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        std: float,
        tp: TensorParallel,
        *,
        bias: bool = False,
        parts: int = 1,
        channels_first: bool = False,
    ) -> None:
        super().__init__()
        self.tp, self.channels_first, self.matmuls = tp, channels_first, Matmuls()
        self.weight = Shard((outputs, inputs), normal(std), tp.group, 0, parts, matrix=True, decay=True).parameter()
        self.bias = Shard((outputs,), constant(0), tp.group, 0, parts).parameter() if bias else None

    def forward(self, x: Tensor, deferred: Deferred | None = None) -> Tensor:
        return _Column.apply(x, self.weight, self.bias, self, deferred)


class RowLinear(nn.Module):
    """[T, inputs/tp] -> [T/tp or T, outputs]"""

    def __init__(self, inputs: int, outputs: int, std: float, tp: TensorParallel, *, bias: bool = False) -> None:
        super().__init__()
        self.tp, self.matmuls = tp, Matmuls()
        self.weight = Shard((outputs, inputs), normal(std), tp.group, 1, matrix=True, decay=True).parameter()
        self.bias = Shard((outputs,), constant(0), tp.group).parameter() if bias else None

    def forward(self, x: Tensor, deferred: Deferred | None = None) -> Tensor:
        return _Row.apply(x, self.weight, self.bias, self, deferred)


def _bias_grad(bias: Tensor | None, dy: Tensor) -> Tensor | None:
    return None if bias is None else dy.sum(0, dtype=bias.dtype)


class _Column(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: ColumnLinear, deferred: Deferred | None
    ) -> Tensor:
        x = x.detach()
        y, all_x = layer.matmuls.output(layer.tp.spread(x).wait(), weight, bias, layer.channels_first)
        ctx.layer, ctx.deferred = layer, deferred
        ctx.x = x if layer.tp.sequence_parallel else all_x  # keeping all tokens would undo sequence parallelism
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        layer, dbias = ctx.layer, _bias_grad(ctx.layer.bias, dy)
        all_x, ctx.x = layer.tp.spread(ctx.x), None
        dx, dy = layer.matmuls.input_grad(dy, layer.weight, channels_first=False)
        summing, x = layer.tp.collect(dx), all_x.wait()
        now_or_later(lambda: layer.matmuls.weight_grad(layer.weight, dy, x), ctx.deferred)
        return summing.wait(), None, dbias, None, None


class _Row(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: RowLinear, deferred: Deferred | None
    ) -> Tensor:
        ctx.layer, ctx.deferred, ctx.channels_first = layer, deferred, not x.is_contiguous()
        once = bias if layer.tp.group.rank == 0 else None  # the sum over ranks must hold it once
        y, ctx.x = layer.matmuls.output(x.detach(), weight, once, channels_first=False)
        return layer.tp.collect(y).wait()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        layer, x, ctx.x = ctx.layer, ctx.x, None
        dy = layer.tp.spread(dy).wait()
        dbias = _bias_grad(layer.bias, dy)
        dx, dy = layer.matmuls.input_grad(dy, layer.weight, ctx.channels_first)  # laid out as x is
        now_or_later(lambda: layer.matmuls.weight_grad(layer.weight, dy, x), ctx.deferred)
        return dx, None, dbias, None, None
