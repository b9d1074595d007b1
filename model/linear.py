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
from precision.fused import widen


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, channels_first: bool = False) -> Tensor:
    """a b + bias. With `channels_first`, the [T, n] result lies in memory as [n, T], at no cost."""
    if bias is not None:
        return torch.addmm(bias.to(a.dtype), a, b)
    return (b.T @ a.T).T if channels_first else a @ b


def accumulate(weight: Tensor, dy: Tensor, x: Tensor) -> None:
    """weight.grad += dyᵀ x, summed in the gradient's precision."""
    grad = weight.grad
    assert grad is not None
    if x.is_cuda and x.dtype != grad.dtype:
        torch.addmm(grad, dy.T, x, out_dtype=grad.dtype, out=grad)
    else:
        grad.addmm_(widen(dy).T, widen(x))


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
        self.tp, self.channels_first = tp, channels_first
        self.weight = Shard((outputs, inputs), normal(std), tp.group, 0, parts, matrix=True, decay=True).parameter()
        self.bias = Shard((outputs,), constant(0), tp.group, 0, parts).parameter() if bias else None

    def forward(self, x: Tensor, deferred: Deferred | None = None) -> Tensor:
        return _Column.apply(x, self.weight, self.bias, self, deferred)


class RowLinear(nn.Module):
    """[T, inputs/tp] -> [T/tp or T, outputs]"""

    def __init__(self, inputs: int, outputs: int, std: float, tp: TensorParallel, *, bias: bool = False) -> None:
        super().__init__()
        self.tp = tp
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
        ctx.layer, ctx.deferred = layer, deferred
        ctx.save_for_backward(x)
        return matmul(layer.tp.spread(x).wait(), weight.T, bias, layer.channels_first)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        layer, (x,) = ctx.layer, ctx.saved_tensors
        all_x = layer.tp.spread(x)
        dx = layer.tp.collect(matmul(dy, layer.weight))
        now_or_later(lambda: accumulate(layer.weight, dy, all_x.wait().detach()), ctx.deferred)
        return dx.wait(), None, _bias_grad(layer.bias, dy), None, None


class _Row(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: RowLinear, deferred: Deferred | None
    ) -> Tensor:
        ctx.layer, ctx.deferred = layer, deferred
        ctx.save_for_backward(x)
        return layer.tp.collect(matmul(x, weight.T, bias if layer.tp.group.rank == 0 else None)).wait()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        layer, (x,) = ctx.layer, ctx.saved_tensors
        dy = layer.tp.spread(dy).wait()
        dx = matmul(dy, layer.weight, channels_first=not x.is_contiguous())  # laid out as x is
        now_or_later(lambda: accumulate(layer.weight, dy, x.detach()), ctx.deferred)
        return dx, None, _bias_grad(layer.bias, dy), None, None
