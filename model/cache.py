"""What a model remembers of the tokens so far, so that a sequence can be fed piece by piece, or token by token.

A Hyena layer remembers a state of fixed size. Attention remembers all keys and values: 2 * L * d values per layer,
fewer with grouped queries.
"""

from dataclasses import dataclass, field

from torch import Tensor, nn


@dataclass
class Cache:
    capacity: int  # positions
    length: int = 0  # of those, filled
    states: dict[nn.Module, Tensor] = field(default_factory=dict)

    def extend(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append a piece's keys and values, [B, n, groups, e], and return those of all positions."""
        if k.size(1) == self.capacity:  # no piece follows
            return k, v
        if layer not in self.states:
            self.states[layer] = k.new_empty(2, len(k), self.capacity, *k.shape[2:])
        keys, values = self.states[layer]
        keys[:, self.length : self.length + k.size(1)] = k
        values[:, self.length : self.length + k.size(1)] = v
        return keys, values
