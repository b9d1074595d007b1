"""A linear whose operands are rounded to FP8 (E4M3) by plain casts, on any device. It is no faster.

Arc trained Evo2 1b and 40b with the Hyena input projection in FP8, and those weights have come to rely on its
rounding. The weight is scaled as it was there, to the top of the format. Each token gets a power of two of its own,
so that its result does not depend on what shares its batch. Gradients pass straight through the rounding.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from parallel.collectives import Group
from precision.matmul import Matmuls, Operand, matmul
from precision.policy import widen

E4M3 = torch.float8_e4m3fn
TOP = torch.finfo(E4M3).max


@dataclass
class RoundedMatmuls(Matmuls):
    tp: Group

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None, channels_first: bool) -> tuple[Tensor, Operand]:
        scale = (TOP / _amax(x, 1)).log2().floor().exp2()  # [T, 1]
        return matmul(_round(x, scale), self._weight(weight).T, bias, channels_first), x

    def input_grad(self, dy: Tensor, weight: Tensor, channels_first: bool) -> tuple[Tensor, Operand]:
        return super().input_grad(dy, self._weight(weight), channels_first)

    def _weight(self, weight: Tensor) -> Tensor:
        return _round(weight, TOP / self.tp.all_gather(_amax(weight, None)).wait().max())


def _amax(x: Tensor, axis: int | None) -> Tensor:
    return widen(torch.linalg.vector_norm(x, torch.inf, axis, keepdim=True)).clamp(min=1e-30)


def _round(x: Tensor, scale: Tensor) -> Tensor:
    return ((widen(x) * scale).clamp(-TOP, TOP).to(E4M3).to(scale.dtype) / scale).to(x.dtype)
