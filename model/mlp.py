"""The MLP: widen, activate, narrow. A gated one widens to two halves [a, b] and passes on act(a) * b."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from model.batch import MicroBatch
from model.linear import ColumnLinear, RowLinear
from model.settings import ModelSettings
from parallel.tensor import TensorParallel
from precision.fused import fused

_gelu_tanh = partial(F.gelu, approximate="tanh")
ACTIVATIONS = {"gelu": F.gelu, "gelu_tanh": _gelu_tanh, "swiglu": F.silu, "geglu": F.gelu, "geglu_tanh": _gelu_tanh}


class MLP(nn.Module):
    def __init__(self, settings: ModelSettings, layer: int, tp: TensorParallel) -> None:
        super().__init__()
        d, width, bias, self.gated = settings.hidden_size, settings.mlp_width, settings.add_bias_linear, settings.gated
        self.activation = None if layer and settings.remove_activation_post_first_layer else settings.mlp_activation
        parts = 2 if self.gated else 1
        self.fc1 = ColumnLinear(d, parts * width, settings.input_std, tp, bias=bias, parts=parts)
        self.fc2 = RowLinear(width, d, settings.output_std, tp, bias=bias)

    def forward(self, batch: MicroBatch, x: Tensor) -> Tensor:
        x = self.fc1(x, batch.deferred)  # [T, F/tp], or [T, 2F/tp]
        return self.fc2(_activate(x, self.activation, self.gated), batch.deferred)


@fused
def _activate(x: Tensor, activation: str | None, gated: bool) -> Tensor:
    a, b = x.chunk(2, -1) if gated else (x, None)
    if activation:
        a = ACTIVATIONS[activation](a)  # type: ignore[operator]
    return a if b is None else a * b
