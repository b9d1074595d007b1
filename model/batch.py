"""One micro-batch as the layers see it: this rank's piece of each sequence, and where in the run it stands."""

from dataclasses import dataclass

import torch
from torch import Tensor

from model.cache import Cache
from parallel.pipeline import Deferred
from parallel.shard import seed_of


@dataclass
class MicroBatch:
    tokens: Tensor  # [B, L]
    labels: Tensor  # [B, L]
    weights: Tensor  # [B, L], of each token's cross-entropy
    positions: Tensor | None  # [B, L]; None: each token's index in its sequence
    documents: list[list[int]] | None  # per row, where in the whole sequence attention starts afresh
    offset: int  # where this rank's piece starts in the whole sequence
    stream: tuple[tuple[int, int], torch.dtype]  # shape and dtype of this rank's residual stream
    place: tuple[int, ...] | None = None  # seed, step, micro-batch and piece; None: no dropout
    deferred: Deferred | None = None
    cache: Cache | None = None  # outside training: the tokens before `offset`

    def empty_stream(self) -> Tensor:
        shape, dtype = self.stream
        return torch.empty(shape, dtype=dtype, device=self.tokens.device)

    def dropout(self, rate: float, *site: int | str) -> float:
        """Seed the next dropout from its place, so that recompute and resume repeat it. Return the rate to use."""
        if self.place is None or rate == 0:
            return 0.0
        device = self.tokens.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(seed_of(*self.place, *site))
        return rate
