"""A linear layer's three matmuls: the output, the input's gradient and the weight's. precision/fp8.py has others."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from precision.policy import widen

Operand = Any  # x or dy as the weight gradient's matmul wants it: a tensor here, but FP8 and LoRA have their own


class Cast(NamedTuple):
    """How to write an operand in FP8: times `scale`, raising `amax` to its largest magnitude."""

    dtype: torch.dtype
    scale: Tensor
    amax: Tensor


class Matmuls:
    """The first two also return their left operand, for the third."""

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None, channels_first: bool) -> tuple[Tensor, Operand]:
        return matmul(x, weight.T, bias, channels_first), x

    def input_grad(self, dy: Tensor, weight: Tensor, channels_first: bool) -> tuple[Tensor, Operand]:
        return matmul(dy, weight, None, channels_first), dy

    def weight_grad(self, weight: Tensor, dy: Operand, x: Operand) -> None:
        accumulate(weight, dy, x)

    # A kernel that makes x, or dy, may ask how to cast it, and save the matmuls that pass.

    def input_cast(self) -> Cast | None:
        return None

    def grad_cast(self) -> Cast | None:
        return None


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, channels_first: bool = False) -> Tensor:
    """a b + bias; or with `channels_first` a b, whose [T, n] values lie in memory as [n, T], at no cost."""
    assert bias is None or not channels_first
    if bias is not None:
        return torch.addmm(bias.to(a.dtype), a, b)
    return (b.T @ a.T).T if channels_first else a @ b


def accumulate(weight: Tensor, dy: Tensor, x: Tensor) -> None:
    """weight.grad += dyᵀ x. A frozen weight has no gradient."""
    if weight.grad is not None:
        _add_product(weight.grad, dy.T, x)


def accumulate_bias(bias: Tensor | None, dy: Tensor) -> None:
    """A bias is a weight whose input is always 1."""
    if bias is not None and bias.grad is not None:
        _add_product(bias.grad[None], dy.new_ones(1, len(dy)), dy)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Summed in the total's precision."""
    if total.is_cuda and a.dtype != total.dtype:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(widen(a), widen(b))
