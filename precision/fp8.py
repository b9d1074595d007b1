"""FP8 matmuls: twice bf16's rate, from operands with three bits of mantissa (E4M3), or two for gradients (E5M2).

So little range needs a scale per tensor that puts its largest value, its amax, at the top of the format. Current
scaling measures the tensor first, which costs a pass. Delayed scaling takes the largest amax of the last 16 steps,
and the cast notes the new one as it goes; the first step, which has no history, measures.

Scales change only between steps, and amaxes combine by maximum over micro-batches and ranks. A recomputed forward
pass therefore repeats the first exactly and records nothing new, and the scales are the same on every rank.
Weights, gradients and collectives stay as in bf16. Cost: a cast per operand, reading 2 bytes and writing 1 or 2,
except for the MLP's wide ones, which the activation's kernel writes in FP8 to begin with.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from parallel.collectives import Group
from precision import engine
from precision.engine import Float8
from precision.matmul import Cast, Matmuls, Operand, accumulate

HISTORY = 16
INPUT, WEIGHT, GRAD = range(3)
FORMATS = (torch.float8_e4m3fn, torch.float8_e4m3fn, torch.float8_e5m2)
SMALLEST_AMAX = 1e-30  # keeps the scale of a tensor of zeros finite


class Fp8:
    """The scales of all the model's linears."""

    def __init__(self, linears: int, device: torch.device, delayed: bool, wgrad: bool, keep_weights: bool) -> None:
        self.delayed, self.wgrad, self.keep_weights = delayed, wgrad, keep_weights
        self.amax = torch.zeros(linears, 3, device=device)  # of this step: input, weight, gradient
        self.history = torch.zeros(HISTORY, linears, 3, device=device)  # newest first
        self.scale = torch.zeros(linears, 3, device=device)  # 0: not known yet
        self.tops = torch.tensor([torch.finfo(dtype).max for dtype in FORMATS], device=device)
        self.weights: dict[int, Float8] = {}  # cast once per step
        self.known = False

    def state(self) -> dict[str, Tensor]:
        return {"amax_history": self.history, "scale": self.scale} if self.delayed else {}

    def start_step(self) -> None:
        """Forget what validation has noted."""
        self.amax.zero_()
        self.weights.clear()
        self.known = self.known or (self.delayed and bool(self.scale.all()))  # after a resume

    def finish_step(self, world: Group) -> None:
        self.weights.clear()
        if self.delayed:
            amax = world.all_gather(self.amax[None]).wait().amax(0, keepdim=True)
            self.history.copy_(torch.cat([amax, self.history[:-1]]))
            self.scale.copy_(self.tops / self.history.amax(0).clamp(min=SMALLEST_AMAX))
            self.known = True

    def plan(self, linear: int, role: int) -> Cast:
        """Its scale holds only once `known`."""
        return Cast(FORMATS[role], self.scale[linear, role : role + 1], self.amax[linear, role : role + 1])

    def cast(self, x: Tensor | Float8, linear: int, role: int, both_ways: bool) -> Float8:
        """Row by row and, with `both_ways`, column by column too."""
        if isinstance(x, Float8):
            return x
        if not x.is_contiguous():  # channels first
            return self.cast(x.T.contiguous(), linear, role, both_ways=True).T
        dtype, scale, amax = self.plan(linear, role)
        if not self.known:
            scale = self.tops[role : role + 1] / torch.linalg.vector_norm(x, torch.inf).float().clamp(min=SMALLEST_AMAX)
        return engine.cast(x, dtype, scale, amax, both_ways)


@dataclass
class Fp8Matmuls(Matmuls):
    fp8: Fp8
    linear: int  # its number in the whole model

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None, channels_first: bool) -> tuple[Tensor, Operand]:
        x8 = self.fp8.cast(x, self.linear, INPUT, self.fp8.wgrad)
        y = _matmul(x8, self._weight(weight).T, bias, channels_first, forward=True)
        return y, replace(x8, rows=None) if self.fp8.wgrad else x

    def input_grad(self, dy: Tensor, weight: Tensor, channels_first: bool) -> tuple[Tensor, Operand]:
        dy8 = self.fp8.cast(dy, self.linear, GRAD, self.fp8.wgrad)
        dx = _matmul(dy8, self._weight(weight), None, channels_first, forward=False)
        return dx, replace(dy8, rows=None) if self.fp8.wgrad else dy

    def weight_grad(self, weight: Tensor, dy: Operand, x: Operand) -> None:
        if not (self.fp8.wgrad and weight.requires_grad):
            accumulate(weight, dy, x)
            return
        x = self.fp8.cast(x, self.linear, INPUT, both_ways=True)  # it may have been gathered, or made, anew
        engine.matmul(dy.T, x, add_to=weight.grad)

    def input_cast(self) -> Cast | None:
        return self.fp8.plan(self.linear, INPUT) if self.fp8.known and self.fp8.wgrad else None

    def grad_cast(self) -> Cast | None:
        return self.fp8.plan(self.linear, GRAD) if self.fp8.known and self.fp8.wgrad else None

    def _weight(self, weight: Tensor) -> Float8:
        cast = self.fp8.weights.get(self.linear) or self.fp8.cast(weight.detach(), self.linear, WEIGHT, both_ways=True)
        if self.fp8.keep_weights:
            self.fp8.weights[self.linear] = cast
        return cast


def _matmul(a: Float8, b: Float8, bias: Tensor | None, channels_first: bool, forward: bool) -> Tensor:
    if channels_first:
        return engine.matmul(b.T, a.T, fast=forward).T
    return engine.matmul(a, b, None if bias is None else bias.bfloat16(), fast=forward)
