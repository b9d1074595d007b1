"""One micro-batch as the layers see it: this rank's piece of each sequence, and where in the run it stands."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from model.cache import Cache
from parallel.spec import seed_of
from parallel.tape import Deferred


@dataclass(frozen=True)
class Dropout:
    """Its mask is a function of the seed, so recompute and resume repeat it."""

    rate: float = 0.0
    seed: int = 0

    def prepare(self, device: torch.device) -> float:
        """Seed PyTorch's generator for an operator that draws from it, and return the rate to give that operator."""
        if self.rate:
            on_gpu = device.type == "cuda"
            (torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator).manual_seed(self.seed)
        return self.rate

    def __call__(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.prepare(x.device))


NO_DROPOUT = Dropout()


@dataclass
class MicroBatch:
    tokens: Tensor  # [B, L]
    labels: Tensor  # [B, L]
    loss_weights: Tensor  # [B, L], of each token's cross-entropy
    positions: Tensor | None  # [B, L]; None: each token's index in its sequence
    documents: list[list[int]] | None  # per row, where in the whole sequence attention starts afresh
    offset: int  # where this rank's piece starts in the whole sequence
    stream_format: tuple[tuple[int, int], torch.dtype]  # shape and dtype of this rank's residual stream
    dropout_key: tuple[int, ...] | None = None  # seed, step, micro-batch and piece; None: no dropout
    deferred: Deferred | None = None
    cache: Cache | None = None  # outside training: the tokens before `offset`

    def empty_stream(self) -> Tensor:
        shape, dtype = self.stream_format
        return torch.empty(shape, dtype=dtype, device=self.tokens.device)

    def dropout(self, rate: float, *site: int | str) -> Dropout:
        return Dropout(rate, seed_of(*self.dropout_key, *site)) if rate and self.dropout_key else NO_DROPOUT
