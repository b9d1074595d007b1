"""The MLP: widen, activate, narrow. A gated one widens to two halves [a, b] and passes on h = act(a) * b.

It keeps its input and the widened values for the backward pass, but not h: the activation's backward pass reads all
that h is made of, and so makes it again for the price of writing it. That saves a sixth of a layer's activations.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.batch import MicroBatch
from model.linear import ColumnLinear, RowLinear, WithOwnGradients
from model.runtime import Runtime, half_on_hopper
from model.settings import ModelSettings
from parallel.tape import Deferred
from precision.matmul import Matmuls, Operand
from precision.policy import widen

ACTIVATIONS = {"gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh"), "silu": F.silu, "none": lambda a: a}
GATES = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}
LARGE = 2**24  # values of h, from which on a matmul of ours keeps a GPU as busy as cuBLAS does
WIDE = 4096  # from this d on, the gate is too small a part of the matmuls for ours to gain


class MLP(nn.Module):
    def __init__(self, settings: ModelSettings, layer: int, runtime: Runtime) -> None:
        super().__init__()
        d, width, bias, self.gated = settings.hidden_size, settings.mlp_width, settings.add_bias_linear, settings.gated
        self.activation = GATES.get(settings.mlp_activation, settings.mlp_activation)
        if layer > 0 and settings.remove_activation_post_first_layer:
            self.activation = "none"
        self.kernels, self.tp = runtime.kernels, runtime.tp
        self.activate = self.kernels.activate if self.kernels else activate
        self.activate_backward = self.kernels.activate_backward if self.kernels else activate_backward
        parts = 2 if self.gated else 1
        self.fc1 = ColumnLinear(d, parts * width, settings.input_std, runtime.tp, bias=bias, parts=parts)
        self.fc2 = RowLinear(width, d, settings.output_std, runtime.tp, bias=bias)

    def forward(self, batch: MicroBatch, x: Tensor) -> Tensor:
        return WithOwnGradients.apply(x, self, batch.deferred)

    def output(self, x: Tensor) -> tuple[Tensor, tuple[Operand, Tensor]]:
        if self.kernels and self._gate_joins_matmuls(x):
            kept_x, (wide, h) = x, self.kernels.widen_and_gate(self.tp.spread(x).wait(), self.fc1.weight)
        else:
            wide, kept_x = self.fc1.output(x)  # [T, F/tp], or [T, 2F/tp]
            h = self.activate(wide, self.activation, self.gated, self.fc2.matmuls.input_cast())  # [T, F/tp]
        y, _ = self.fc2.output(h)
        return y, (kept_x, wide)

    def gradients(self, dy: Tensor, kept: tuple[Operand, Tensor], deferred: Deferred | None) -> Tensor:
        kept_x, wide = kept
        if self.kernels and self._gate_joins_matmuls(dy):
            kept_dy, sums = self.tp.spread(dy).wait(), None
            h, d_wide = self.kernels.gate_gradients(kept_dy, self.fc2.weight, wide)
        else:
            dh, kept_dy = self.fc2.input_grad(dy)
            bias, casts = self.fc1.learns_bias, (self.fc2.matmuls.input_cast(), self.fc1.matmuls.grad_cast())
            h, d_wide, sums = self.activate_backward(wide, dh, self.activation, self.gated, bias, *casts)
        self.fc2.weight_grad(kept_dy, h, deferred)
        return self.fc1.gradients(d_wide, kept_x, deferred, sums)

    def _gate_joins_matmuls(self, x: Tensor) -> bool:
        """The one case in which a matmul of ours beats cuBLAS's: Evo2's linear gate, without FP8 or adapters."""
        plain = all(type(linear.matmuls) is Matmuls and linear.bias is None for linear in (self.fc1, self.fc2))
        d, width = self.fc2.weight.shape
        fits = d < WIDE and d % 8 == 0 and width % 8 == 0 and len(x) * width >= LARGE
        return self.activation == "none" and plain and fits and half_on_hopper(x)


# A cast is an offer: a kernel may write its result in FP8 at once (precision/fp8.py). These leave that to the linears.


def activate(wide: Tensor, activation: str, gated: bool, cast: object = None) -> Tensor:
    a, *b = widen(wide).chunk(2 if gated else 1, -1)
    h = ACTIVATIONS[activation](a)  # type: ignore[operator]
    return (h * b[0] if gated else h).to(wide.dtype)


def activate_backward(
    wide: Tensor, dh: Tensor, activation: str, gated: bool, bias: bool, *casts: object
) -> tuple[Tensor, Tensor, Tensor | None]:
    """h, the gradient of `wide` and, with `bias`, sums of its rows. The kernel overwrites `dh` and `wide`."""
    with torch.enable_grad():
        wide = wide.detach().requires_grad_()
        h = activate(wide, activation, gated)
    (d_wide,) = torch.autograd.grad(h, wide, dh)
    return h.detach(), d_wide, widen(d_wide).sum(0, keepdim=True) if bias else None
