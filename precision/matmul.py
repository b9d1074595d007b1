"""A linear layer's three matmuls: the output, the input's gradient and the weight's. precision/fp8.py has others."""

from typing import Any

import torch
from torch import Tensor

from precision.policy import widen


class Matmuls:
    """The first two also return their left operand in the form in which the third will want it."""

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None, channels_first: bool) -> tuple[Tensor, Any]:
        return matmul(x, weight.T, bias, channels_first), x

    def input_grad(self, dy: Tensor, weight: Tensor, channels_first: bool) -> tuple[Tensor, Any]:
        return matmul(dy, weight, None, channels_first), dy

    def weight_grad(self, weight: Tensor, dy: Any, x: Any) -> None:
        accumulate(weight, dy, x)


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, channels_first: bool = False) -> Tensor:
    """a b + bias. With `channels_first`, the [T, n] result lies in memory as [n, T], at no cost."""
    if bias is not None:
        return torch.addmm(bias.to(a.dtype), a, b)
    return (b.T @ a.T).T if channels_first else a @ b


def accumulate(weight: Tensor, dy: Tensor, x: Tensor) -> None:
    """weight.grad += dyᵀ x, summed in the gradient's precision. A frozen weight has none."""
    grad = weight.grad
    if grad is None:
        return
    if x.is_cuda and x.dtype != grad.dtype:
        torch.addmm(grad, dy.T, x, out_dtype=grad.dtype, out=grad)
    else:
        grad.addmm_(widen(dy).T, widen(x))
