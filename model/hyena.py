"""The Hyena mixers of Evo2: project to three streams, convolve and gate, project back.

    x1, x2, v = a 3-tap filter on each of the 3d projected channels (the featurizer)
    y = x1 * (filter * z + skip z),  where z = x2 v

The three kinds differ in the filter: S has 7 taps, D has 128 under a fixed decay, and H is a sum of 16 decaying
exponentials as long as the sequence. Channels never mix, so TP gives each rank some. model/kernels/ does the work.
"""

import torch
from torch import Tensor, nn

from model.batch import MicroBatch
from model.kernels import reference
from model.kernels.reference import HALO
from model.linear import ColumnLinear, RowLinear
from model.runtime import Runtime
from model.settings import ModelSettings
from parallel.context import relay
from parallel.spec import Init, Spec, constant, normal, uniform
from precision.rounded import RoundedMatmuls

SHORT_TAPS, MEDIUM_TAPS, MODES = 7, 128, 16
STATE = {"S": HALO + SHORT_TAPS - 1, "D": HALO + MEDIUM_TAPS - 1, "H": HALO + MODES}  # what a channel remembers


class Hyena(nn.Module):
    def __init__(self, settings: ModelSettings, kind: str, runtime: Runtime) -> None:
        super().__init__()
        d, groups, tp = settings.hidden_size, settings.filters(kind), runtime.tp
        self.kind, self.cp, self.group_width, self.kernels = kind, runtime.cp, d // groups, runtime.kernels or reference

        def per_channel(init: Init, *shape: int, decay: bool = False, trainable: bool = True) -> nn.Parameter:
            return Spec(shape, init, tp.group, axis=0, decay=decay).parameter(trainable)

        self.project = ColumnLinear(d, 3 * d, settings.input_std, tp, channels_first=True)
        if settings.fp8_hyena_projection:
            self.project.matmuls = RoundedMatmuls(tp.group)
        self.featurizer = per_channel(uniform(3**-0.5), 3 * d, 3, decay=True)
        if kind == "S":
            self.taps = per_channel(uniform(3**-0.5), groups, SHORT_TAPS)  # the last meets the current position
            self.skip = per_channel(uniform(SHORT_TAPS**-0.5), groups) if settings.use_short_conv_bias else None
        elif kind == "D":
            self.taps = per_channel(normal(1e-5 / MEDIUM_TAPS**0.5), groups, MEDIUM_TAPS)  # the first meets it
            self.decay = per_channel(_decay, groups, MEDIUM_TAPS, trainable=False)
            self.skip = per_channel(uniform(MEDIUM_TAPS**-0.5), d)
        else:
            self.p = per_channel(constant(-1), groups, MODES)
            self.gamma = per_channel(lambda x, rng: x.uniform_(0.01, 0.1, generator=rng).log_(), groups, MODES)
            self.residues = per_channel(normal(0.025), groups, MODES)
            self.skip = per_channel(uniform(settings.seq_length**-0.5), d)
        self.out = RowLinear(d, d, settings.output_std, tp, bias=True, channels_first=True)

    def forward(self, batch: MicroBatch, x: Tensor) -> Tensor:
        projected = self.project(x, batch.deferred).T.view(-1, *batch.tokens.shape)  # [3d/tp, B, L]
        if batch.cache:
            y, batch.cache.states[self] = self.operator(projected, batch.cache.states.get(self))
        else:
            state_shape = (len(projected) // 3, len(batch.tokens), STATE[self.kind])
            y = relay(self.operator, projected, lambda: self.featurizer.new_empty(state_shape), self.cp)
        return self.out(y.flatten(1).T, batch.deferred)  # y: [d/tp, B, L]

    def operator(self, projected: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        finite, modal = self.kernels.finite_operator, self.kernels.modal_operator
        if self.kind == "S":
            skip = None if self.skip is None else self.skip[:, None].expand(-1, self.group_width).flatten()
            return finite(projected, self.featurizer, self.taps.flip(1), skip, state)
        if self.kind == "D":
            return finite(projected, self.featurizer, self.taps * self.decay, self.skip, state)
        return modal(projected, self.featurizer, -(self.p + self.gamma).exp(), self.residues, self.skip, state)


def _decay(whole: Tensor, _: torch.Generator) -> Tensor:
    """The first group hardly fades over the 128 taps; the last is gone after a few."""
    rates = torch.logspace(-2, 2, len(whole), device=whole.device)
    return (-rates[:, None] * torch.linspace(0, 1, MEDIUM_TAPS, device=whole.device)).exp()
