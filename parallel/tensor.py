"""Tensor parallelism: each rank holds a slice of every matrix.

A mixer or an MLP is a column linear (outputs cut over the ranks), work that treats those outputs separately
(heads, Hyena channels, the activation), then a row linear (inputs cut), whose results add up to the whole.
So it needs all tokens on the way in (`spread`) and a sum on the way out (`collect`). Each of the two is the
other's gradient; model/linear.py calls them.

With sequence parallelism a rank keeps only T/tp of the T tokens between these stretches, which divides the
memory of the norms and the residual stream by tp as well.

Cost per rank, layer and micro-batch, forward and backward, in units of T * d * (tp-1)/tp values:
    without sequence parallelism     8    four all-reduces
    with it                         10    four reduce-scatters and six all-gathers, two of which fetch a column
                                          linear's input again for its weight gradient
The embedding and the head add 4 units together, and the loss gathers two numbers per token.
"""

from dataclasses import dataclass, field

from torch import Tensor

from parallel.collectives import Group, Pending


@dataclass(frozen=True)
class TensorParallel:
    group: Group = field(default_factory=Group)
    sequence_parallel: bool = False

    @property
    def token_rank(self) -> int:
        """Which part of the tokens this rank holds between the matmuls."""
        return self.group.rank if self.sequence_parallel else 0

    def own_tokens(self, x: Tensor) -> Tensor:  # [T, ...] -> [T/tp or T, ...]
        return x.chunk(self.group.size)[self.group.rank] if self.sequence_parallel else x

    def spread(self, x: Tensor) -> Pending:  # [T/tp or T, d] -> [T, d]
        return self.group.all_gather(x) if self.sequence_parallel else Pending(x)

    def collect(self, x: Tensor) -> Pending:  # a summand [T, d] -> the sum [T/tp or T, d]
        return self.group.reduce_scatter(x) if self.sequence_parallel else self.group.all_reduce(x)
