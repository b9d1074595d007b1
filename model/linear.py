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

from parallel.pipeline import Deferred
from parallel.shard import Shard, constant, normal
from parallel.tensor import TensorParallel
from precision.matmul import Matmuls, accumulate_bias


def now_or_later(work: Callable[[], object], deferred: Deferred | None) -> None:
    if deferred is None:
        work()
    else:
        deferred.append(work)


class ByHand(torch.autograd.Function):
    """Puts a layer that knows its own `output` and `gradients` into autograd's graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any, deferred: Deferred | None) -> Tensor:
        ctx.layer, ctx.deferred = layer, deferred
        y, ctx.saved = layer.output(x.detach())
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        saved, ctx.saved = ctx.saved, None
        return ctx.layer.gradients(dy, saved, ctx.deferred), None, None


class Linear(nn.Module):
    """`output` also returns what `gradients` will need. That adds to the parameters' gradients, and returns dx."""

    def __init__(self, weight: Shard, bias: Shard | None, tp: TensorParallel, channels_first: bool) -> None:
        super().__init__()
        self.tp, self.channels_first, self.matmuls = tp, channels_first, Matmuls()
        self.weight, self.bias = weight.parameter(), bias.parameter() if bias else None

    def forward(self, x: Tensor, deferred: Deferred | None = None) -> Tensor:
        return ByHand.apply(x, self, deferred)

    def weight_grad(self, dy: Any, x: Any, deferred: Deferred | None) -> None:
        now_or_later(lambda: self.matmuls.weight_grad(self.weight, dy, x), deferred)

    @property
    def learns_bias(self) -> bool:
        return self.bias is not None and self.bias.requires_grad


class ColumnLinear(Linear):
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
        weight = Shard((outputs, inputs), normal(std), tp.group, 0, parts, matrix=True, decay=True)
        super().__init__(
            weight, Shard((outputs,), constant(0), tp.group, 0, parts) if bias else None, tp, channels_first
        )

    def output(self, x: Tensor) -> tuple[Tensor, Any]:
        y, all_x = self.matmuls.output(self.tp.spread(x).wait(), self.weight, self.bias, self.channels_first)
        return y, x if self.tp.sequence_parallel else all_x  # keeping all tokens would undo sequence parallelism

    def gradients(self, dy: Tensor, x: Any, deferred: Deferred | None, dy_sums: Tensor | None = None) -> Tensor:
        """Whoever made dy may have summed its rows on the way, into fewer."""
        all_x = self.tp.spread(x)
        accumulate_bias(self.bias, dy if dy_sums is None else dy_sums)
        dx, dy = self.matmuls.input_grad(dy, self.weight, channels_first=False)
        summing = self.tp.collect(dx)
        self.weight_grad(dy, all_x.wait(), deferred)
        return summing.wait()


class RowLinear(Linear):
    """[T, inputs/tp] -> [T/tp or T, outputs]"""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        std: float,
        tp: TensorParallel,
        *,
        bias: bool = False,
        channels_first: bool = False,
    ) -> None:
        weight = Shard((outputs, inputs), normal(std), tp.group, 1, matrix=True, decay=True)
        super().__init__(weight, Shard((outputs,), constant(0), tp.group) if bias else None, tp, channels_first)

    def output(self, x: Tensor) -> tuple[Tensor, Any]:
        once = self.bias if self.tp.group.rank == 0 else None  # the sum over ranks must hold it once
        y, x = self.matmuls.output(x, self.weight, once, channels_first=False)
        return self.tp.collect(y).wait(), x

    def input_grad(self, dy: Tensor) -> tuple[Tensor, Any]:
        """dx, and dy as `weight_grad` wants it."""
        dy = self.tp.spread(dy).wait()
        accumulate_bias(self.bias, dy)
        return self.matmuls.input_grad(dy, self.weight, self.channels_first)

    def gradients(self, dy: Tensor, x: Any, deferred: Deferred | None) -> Tensor:
        dx, dy = self.input_grad(dy)
        self.weight_grad(dy, x, deferred)
        return dx
