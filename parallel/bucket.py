"""Parameters that are treated alike, laid end to end so that one collective and one kernel serve them all.

    weights   | qkv          | proj   | fc1              | fc2       |pad|    compute dtype; parameters are views
    grads     |              |        |                  |           |   |    fp32; each `.grad` is a view
    shards    |    rank 0      |    rank 1      |    rank 2     | rank 3 |

A rank owns one shard, wherever that cuts the parameters: its master weights, its summed gradient and its Adam
moments. The full-length buffers either stay, or are transient and exist only while their block runs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from parallel.collectives import Group, Pending
from parallel.spec import Box, Spec, spec_of

ALIGNMENT = 64  # elements: matmuls and collectives are fastest on aligned addresses


@dataclass(frozen=True)
class Piece:
    """A box of one whole tensor, and where it lies in a rank's shard of a bucket."""

    name: str
    spec: Spec
    box: Box
    offset: int
    strides: tuple[int, ...]

    def view(self, flat: Tensor) -> Tensor:
        """The box's values in `flat`: the master weights, the gradient or a moment."""
        return flat[self.offset :].as_strided([side.stop - side.start for side in self.box], self.strides)


class Bucket:
    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        shards: Group,
        replicas: Group,
        *,
        dtype: torch.dtype,
        device: torch.device,
        master_device: torch.device,
        transient_grads: bool,
        transient_weights: bool,
    ) -> None:
        self.parameters, self.shards, self.replicas = parameters, shards, replicas
        self.transient_grads, self.transient_weights = transient_grads, transient_weights
        first = next(iter(parameters.values()))
        self.spec, self.trainable = spec_of(first), first.requires_grad  # all are of one kind; see parallel/data.py

        self.offsets, end = {}, 0
        for name, parameter in parameters.items():
            self.offsets[name] = end
            end += _round_up(parameter.numel(), ALIGNMENT)
        size = _round_up(end, ALIGNMENT * shards.size)
        self.start = shards.rank * size // shards.size
        mine = slice(self.start, self.start + size // shards.size)

        self.weights = torch.zeros(size, dtype=dtype, device=device)
        self.weight_shard = self.weights[mine].clone() if transient_weights else self.weights[mine]
        for name, parameter in parameters.items():
            parameter.data = self._view(self.weights, name)
        self.gathering: Pending | None = None  # None: the other ranks' shards of `weights` are missing or old
        self.release_weights()

        self.master = self.weight_shard  # frozen weights have neither a master nor a gradient
        self.over_shards: Pending | None = None  # the gradient's two sums, while they are under way
        self.over_replicas: Pending | None = None
        if self.trainable:
            wide = torch.promote_types(dtype, torch.float32)
            self.master = torch.zeros_like(self.weight_shard, dtype=wide, device=master_device)
            self.grads = torch.zeros(size, dtype=wide, device=device)
            self.grad_shard = self.grads[mine].clone() if transient_grads else self.grads[mine]
            for name, parameter in parameters.items():
                parameter.grad_dtype = wide  # type: ignore[attr-defined]
                parameter.grad = self._view(self.grads, name)
            if transient_grads:
                _free(self.grads)

    def _view(self, flat: Tensor, name: str) -> Tensor:
        parameter = self.parameters[name]
        return flat.narrow(0, self.offsets[name], parameter.numel()).view(parameter.shape)

    @property
    def is_first_copy(self) -> bool:
        """Of the TP ranks and pipeline stages that hold the same slices, one speaks for all."""
        return all(group.rank == 0 for group in self.spec.copies)

    def gather_weights(self) -> Pending:
        if self.gathering is None:
            _allocate(self.weights)
            self.gathering = self.shards.all_gather(self.weight_shard, out=self.weights)
        return self.gathering

    def mark_stale(self) -> None:
        """The ranks have changed their shards, so the next use must gather the weights again."""
        self.gathering = None

    def release_weights(self) -> None:
        if self.transient_weights:
            _free(self.weights)
            self.gathering = None

    def open_grads(self) -> None:
        """Make `grads` ready to be added to."""
        self.finish_shard_sum()
        if self.transient_grads:
            _allocate(self.grads).zero_()

    # A gradient is summed over the shard group, each rank getting its shard, and then over that shard's replicas.
    # `wire` is a narrower dtype to send.

    def start_shard_sum(self, wire: torch.dtype | None) -> None:
        if self.shards.size > 1:
            self.over_shards = self.shards.reduce_scatter(self.grads.to(dtype=wire))

    def finish_shard_sum(self) -> None:
        if self.over_shards is None:
            return
        summed, self.over_shards = self.over_shards.wait(), None
        if self.transient_grads:
            self.grad_shard += summed
            _free(self.grads)
        else:
            self.grad_shard.copy_(summed)

    def start_replica_sum(self, wire: torch.dtype | None) -> None:
        if self.replicas.size > 1:
            self.over_replicas = self.replicas.all_reduce(self.grad_shard.to(dtype=wire))

    def finish_replica_sum(self) -> None:
        if self.over_replicas is not None:
            self.grad_shard.copy_(self.over_replicas.wait())
            self.over_replicas = None

    def pieces(self, once: bool = False) -> Iterator[Piece]:
        """What this rank's shard holds. With `once`, ranks that hold the same divide it: no value comes up twice."""
        start, stop = self.start, self.start + len(self.master)
        if once:
            share = math.ceil(len(self.master) / self.replicas.size) * self.is_first_copy
            start, stop = start + self.replicas.rank * share, min(stop, start + (self.replicas.rank + 1) * share)
        for name, parameter in self.parameters.items():
            spec, offset, strides = spec_of(parameter), self.offsets[name], parameter.stride()
            first, last = max(start - offset, 0), min(stop - offset, parameter.numel())
            if first < last:
                for local, whole in spec.slices(first, last):
                    corner = sum(side.start * stride for side, stride in zip(local, strides))
                    yield Piece(name, spec, whole, offset + corner - self.start, strides)


def _round_up(n: int, multiple: int) -> int:
    return math.ceil(n / multiple) * multiple


# Resizing the storage under a buffer keeps all views of it valid, those that autograd has saved included.
def _free(flat: Tensor) -> None:
    flat.untyped_storage().resize_(0)


def _allocate(flat: Tensor) -> Tensor:
    if flat.untyped_storage().size() == 0:
        flat.untyped_storage().resize_(flat.nbytes)
    return flat
