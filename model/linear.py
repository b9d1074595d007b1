"""The one linear map, y = x Wᵀ + b, with the collectives of tensor parallelism (parallel/tensor.py) around it.

              forward                    input gradient               weight gradient
    column    y = spread(x) Wᵀ           dx = collect(dy W)           dW += dyᵀ spread(x)
    row       y = collect(x Wᵀ)          dx = spread(dy) W            dW += spread(dy)ᵀ x

In a column linear's backward pass, each collective runs beside the matmul that does not need it. The matmul itself
adds dW into the fp32 gradient, so that is never rounded or copied, and a zero-bubble pipeline may put it off.
With `channels_first`, a column linear's output and a row linear's input lie in memory as [channels, T].
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from parallel.spec import Spec, constant, normal
from parallel.tape import Deferred
from parallel.tensor import TensorParallel
from precision.matmul import Matmuls, Operand, accumulate_bias


def now_or_later(work: Callable[[], object], deferred: Deferred | None) -> None:
    if deferred is None:
        work()
    else:
        deferred.append(work)


class WithOwnGradients(torch.autograd.Function):
    """Puts a layer that knows its own `output` and `gradients` into autograd's graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any, deferred: Deferred | None) -> Tensor:
        ctx.layer, ctx.deferred = layer, deferred
        y, ctx.kept = layer.output(x.detach())
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        kept, ctx.kept = ctx.kept, None
        return ctx.layer.gradients(dy, kept, ctx.deferred), None, None


class Linear(nn.Module):
    """`output` also returns x as `gradients` will want it. That adds to the parameters' gradients, and returns dx."""

    axis: int  # of the [outputs, inputs] matrix, that TP cuts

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
        matrix = Spec((outputs, inputs), normal(std), tp.group, self.axis, parts, matrix=True, decay=True)
        vector = Spec((outputs,), constant(0), tp.group, 0 if self.axis == 0 else None, parts)
        self.weight, self.bias = matrix.parameter(), vector.parameter() if bias else None

    def forward(self, x: Tensor, deferred: Deferred | None = None) -> Tensor:
        return WithOwnGradients.apply(x, self, deferred)

    def weight_grad(self, dy: Operand, x: Operand, deferred: Deferred | None) -> None:
        now_or_later(lambda: self.matmuls.weight_grad(self.weight, dy, x), deferred)

    @property
    def learns_bias(self) -> bool:
        return self.bias is not None and self.bias.requires_grad


class ColumnLinear(Linear):
    """[T/tp or T, inputs] -> [T, outputs/tp]"""

    axis = 0

    def output(self, x: Tensor) -> tuple[Tensor, Operand]:
        y, all_x = self.matmuls.output(self.tp.spread(x).wait(), self.weight, self.bias, self.channels_first)
        return y, x if self.tp.sequence_parallel else all_x  # keeping all tokens would undo sequence parallelism

    def gradients(self, dy: Tensor, kept_x: Operand, deferred: Deferred | None, sums: Tensor | None = None) -> Tensor:
        """Whoever made dy may have added its rows up on the way, into the fewer rows of `sums`."""
        gathering = self.tp.spread(kept_x)
        accumulate_bias(self.bias, dy if sums is None else sums)
        dx, kept_dy = self.matmuls.input_grad(dy, self.weight, channels_first=False)
        summing = self.tp.collect(dx)
        self.weight_grad(kept_dy, gathering.wait(), deferred)
        return summing.wait()


class RowLinear(Linear):
    """[T, inputs/tp] -> [T/tp or T, outputs]"""

    axis = 1

    def output(self, x: Tensor) -> tuple[Tensor, Operand]:
        once = self.bias if self.tp.group.rank == 0 else None  # the sum over ranks must hold it once
        y, kept_x = self.matmuls.output(x, self.weight, once, channels_first=False)
        return self.tp.collect(y).wait(), kept_x

    def input_grad(self, dy: Tensor) -> tuple[Tensor, Operand]:
        """dx, and dy as `weight_grad` wants it."""
        dy = self.tp.spread(dy).wait()
        accumulate_bias(self.bias, dy)
        return self.matmuls.input_grad(dy, self.weight, self.channels_first)

    def gradients(self, dy: Tensor, kept_x: Operand, deferred: Deferred | None) -> Tensor:
        dx, kept_dy = self.input_grad(dy)
        self.weight_grad(kept_dy, kept_x, deferred)
        return dx
