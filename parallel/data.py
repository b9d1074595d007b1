"""Data parallelism: ranks with the same weights work on different tokens and add up their gradients.

Every sharding is one mechanism. The ranks form a rectangle of shards x replicas. A gradient is reduce-scattered
along the first and all-reduced along the second, each rank updates its shard, and the weights are gathered again.

    sharding     shards     full gradients    full weights    bytes per parameter in bf16, on p ranks
    none         1          stay              stay            18
    optimizer    p          stay              stay            6 + 12/p
    grad         p          transient         stay            2 + 16/p
    full         p          transient         transient       18/p
    hybrid       a node's   transient         transient       18/shards

Cost per rank and step, for gradients of G bytes, weights of W bytes, m micro-batches and f = (p-1)/p:
    none  2fG        optimizer  f(G + W)        grad  f(mG + W)        full  fm(G + 2W)
Hybrid costs `full` within a node plus `none`, on G/shards, between nodes. Recompute gathers transient weights a
third time, except for the layer that goes backward straight after it. Only a block's own matrices are ever
transient: vectors and a tied embedding cost as under `optimizer`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor, nn

from parallel.bucket import Bucket
from parallel.collectives import Group
from parallel.grid import Grid
from parallel.settings import LayoutSettings
from parallel.spec import Spec, spec_of


class Kind(NamedTuple):
    """Parameters share a bucket if they agree in all of this."""

    block: nn.Module | None  # whose own matrices they are; None for vectors and a tied embedding
    matrix: bool
    decay: bool
    copies: tuple[Group, ...]
    partial: bool
    trainable: bool


def by_kind(parameters: dict[str, nn.Parameter], blocks: Sequence[nn.Module]) -> dict[Kind, dict[str, nn.Parameter]]:
    block_of = {parameter: block for block in blocks for parameter in block.parameters()}
    members: dict[Kind, dict[str, nn.Parameter]] = defaultdict(dict)
    for name, parameter in parameters.items():
        spec = spec_of(parameter)
        block = block_of[parameter] if spec.matrix and not spec.tied else None
        partial = spec.partial and bool(spec.copies)
        kind = Kind(block, spec.matrix, spec.decay, spec.copies, partial, parameter.requires_grad)
        members[kind][name] = parameter
    return members


class ParameterStore:
    """Holds a rank's parameters. The pipeline's executor tells it which block comes next, and which is done."""

    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        blocks: Sequence[nn.Module],
        grid: Grid,
        settings: LayoutSettings,
        dtype: torch.dtype,
        wire: torch.dtype | None = None,
    ) -> None:
        self.grid, self.settings, self.wire = grid, settings, wire

        self.buckets: list[Bucket] = []
        self.of_block: dict[nn.Module | None, list[Bucket]] = defaultdict(list)  # None: those of no single block
        for kind, members in by_kind(parameters, blocks).items():
            may_go = kind.block is not None and grid.shards.size > 1
            bucket = Bucket(
                members,
                grid.shards,
                grid.replicas,
                dtype=dtype if kind.matrix else torch.promote_types(dtype, torch.float32),
                device=grid.device,
                master_device=torch.device("cpu") if settings.optimizer_cpu_offload else grid.device,
                transient_grads=may_go and settings.shards_grads,
                transient_weights=may_go and settings.shards_weights,
            )
            self.buckets.append(bucket)
            self.of_block[kind.block].append(bucket)
        self.trainable = [bucket for bucket in self.buckets if bucket.trainable]
        self.in_flight: list[tuple[Bucket, bool]] = []  # the previous block's, and whether for the last micro-batch

    # Weights

    def fill(self, whole_tensor: Callable[[str, Spec], Tensor]) -> None:
        """Set the weights from whole tensors, of which one exists at a time."""
        for bucket in self.buckets:
            for (name, spec), pieces in groupby(bucket.pieces(), lambda piece: (piece.name, piece.spec)):
                whole = whole_tensor(name, spec)
                for piece in pieces:
                    piece.view(bucket.master).copy_(whole[piece.box])
        self.use_masters()

    def use_masters(self) -> None:
        """Call this after writing to the master weights."""
        for bucket in self.buckets:
            bucket.weight_shard.copy_(bucket.master)
            bucket.mark_stale()

    def visit(self, blocks: Sequence[nn.Module], then: nn.Module | None = None) -> Iterator[nn.Module]:
        """Yield each block with its weights in place, while those of the next, or of `then`, are on their way."""
        for block, following in zip(blocks, [*blocks[1:], then]):
            needed = [bucket.gather_weights() for bucket in self.of_block[None] + self.of_block[block]]
            if self.settings.overlap_param_gather:
                for bucket in self.of_block[following]:
                    bucket.gather_weights()
            for pending in needed:
                pending.wait()
            yield block
            if block is not following:
                for bucket in self.of_block[block]:
                    bucket.release_weights()

    # Gradients

    def zero_grads(self) -> None:
        for bucket in self.trainable:
            (bucket.grad_shard if bucket.transient_grads else bucket.grads).zero_()

    def open_grads(self, block: nn.Module) -> None:
        for bucket in self.of_block[block]:
            if bucket.trainable:
                bucket.open_grads()

    def reduce(self, block: nn.Module | None, last: bool) -> None:
        """A micro-batch has added its gradients to `block`. Send them on, while the next block works."""
        self._finish_shard_sums()
        for bucket in self.of_block[block]:
            if bucket.trainable and (last or bucket.transient_grads):  # gradients that stay can wait for the last
                bucket.start_shard_sum(self.wire)
                self.in_flight.append((bucket, last))
        if self.grid.shards.size == 1 or not self.settings.overlap_grad_reduce:  # no reason to wait for the next block
            self._finish_shard_sums()
        if not self.settings.overlap_grad_reduce:
            for bucket in self.of_block[block]:
                bucket.finish_replica_sum()

    def _finish_shard_sums(self) -> None:
        """Those that are in flight. The sums over replicas follow."""
        for bucket, last in self.in_flight:
            bucket.finish_shard_sum()
            if last:
                bucket.start_replica_sum(self.wire)
        self.in_flight = []

    def finish_grads(self) -> None:
        """After this, each `grad_shard` holds the gradient of the whole global batch."""
        self.reduce(None, last=True)
        self._finish_shard_sums()
        for bucket in self.trainable:
            bucket.finish_replica_sum()
            # TP ranks, and the stages that tie an embedding, hold copies of some parameters too.
            if not (bucket.spec.partial or bucket.is_first_copy):
                bucket.grad_shard.zero_()  # each copy has the whole gradient: all take the first's, bit for bit
            for group in bucket.spec.copies:
                group.all_reduce(bucket.grad_shard).wait()

    def grad_norm(self) -> Tensor:
        """The L2 norm of the whole model's gradient, on every rank. It is not finite if any element is not."""
        counted = [b.grad_shard for b in self.trainable if b.is_first_copy and self.grid.replicas.rank == 0]
        squares = torch.zeros((), dtype=torch.float64, device=self.grid.device)
        if counted:
            exact = torch.float64 if squares.is_cpu else None  # a CPU adds in sequence, which in fp32 loses digits
            squares += torch.stack(torch._foreach_norm(counted, dtype=exact)).double().square().sum()
        return self.grid.world.all_reduce(squares).wait().sqrt()

    def whole(self, flat: Callable[[Bucket], Tensor], shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
        """The named whole tensors of a small model, on every rank. `flat` picks master weights or gradients."""
        tensors = {
            name: torch.zeros(shape, dtype=torch.float64, device=self.grid.device) for name, shape in shapes.items()
        }
        for bucket in self.buckets:
            for piece in bucket.pieces(once=True):
                if piece.name in tensors:
                    tensors[piece.name][piece.box] = piece.view(flat(bucket))
        joined = self.grid.world.all_reduce(torch.cat([tensor.flatten() for tensor in tensors.values()])).wait()
        parts = joined.split([tensor.numel() for tensor in tensors.values()])
        return {name: part.view(shapes[name]) for name, part in zip(tensors, parts)}
