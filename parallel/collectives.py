"""Every byte that a training step sends goes through a `Group`, which counts it.

A call starts the transfer and returns at once; `.wait()` gives the result, so whatever stands between the two
overlaps with it. A group of one sends nothing, so a single process runs the same code as a cluster.

Cost per rank, for a whole tensor of n bytes on p ranks (ring algorithms):
    all_gather, reduce_scatter    n (p-1)/p
    all_reduce                  2 n (p-1)/p
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

# torch 2.13 renamed these two and deprecated the names that 2.11 has.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass
class Pending:
    """A tensor that may still be travelling."""

    tensor: Tensor
    work: dist.Work | None = None

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
            self.work = None
        return self.tensor


@dataclass(eq=False)
class Group:
    """Some ranks that talk to each other. Tensors are cut and joined along their first axis."""

    ranks: list[int] = field(default_factory=lambda: [0])  # the members' global ranks
    rank: int = 0  # this process's place among them
    handle: dist.ProcessGroup | None = None
    bytes_sent: int = 0

    @property
    def size(self) -> int:
        return len(self.ranks)

    def all_reduce(self, x: Tensor) -> Pending:
        """The sum over ranks, on every rank. A contiguous `x` is overwritten with it."""
        if self.size == 1:
            return Pending(x)
        x = x.contiguous()  # gloo sums a strided view wrongly, and says nothing
        self.bytes_sent += 2 * x.nbytes * (self.size - 1) // self.size
        return Pending(x, dist.all_reduce(x, group=self.handle, async_op=True))

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Pending:
        """[n, ...] on each rank -> [p*n, ...] on every rank. `x` may be this rank's part of `out`."""
        if self.size == 1:
            return Pending(x if out is None else out.copy_(x))
        if out is None:
            out = x.new_empty(self.size * len(x), *x.shape[1:])
        self.bytes_sent += x.nbytes * (self.size - 1)
        return Pending(out, _all_gather(out, x.contiguous(), group=self.handle, async_op=True))

    def reduce_scatter(self, x: Tensor) -> Pending:
        """[p*n, ...] on each rank -> this rank's [n, ...] of their sum."""
        if self.size == 1:
            return Pending(x)
        out = x.new_empty(len(x) // self.size, *x.shape[1:])
        self.bytes_sent += out.nbytes * (self.size - 1)
        return Pending(out, _reduce_scatter(out, x.contiguous(), group=self.handle, async_op=True))

    def swap(self, x: Tensor, partner: int) -> Pending:
        """Trade `x` for the partner's. All ranks call this together; one that is its own partner keeps `x`."""
        x = x.contiguous()
        out = torch.empty_like(x)
        rows = [len(x) * (rank == partner) for rank in range(self.size)]
        self.bytes_sent += x.nbytes * (partner != self.rank)
        return Pending(out, dist.all_to_all_single(out, x, rows, rows, group=self.handle, async_op=True))

    def send(self, x: Tensor, to: int) -> Pending:
        x = x.contiguous()
        self.bytes_sent += x.nbytes
        return Pending(x, dist.isend(x, self.ranks[to], group=self.handle))

    def receive(self, out: Tensor, source: int) -> Pending:
        return Pending(out, dist.irecv(out, self.ranks[source], group=self.handle))

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's small value, sent as JSON. For a group on the CPU."""
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        longest = int(self.all_gather(torch.tensor([len(text)])).wait().max())
        texts = self.all_gather(F.pad(text, (0, longest - len(text)), value=ord(" "))[None]).wait()
        return [json.loads(row.numpy().tobytes()) for row in texts]


class Pair(torch.autograd.Function):
    """Puts a collective into autograd's graph, beside the one that carries its gradient back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Callable[[Tensor], Pending], back: Callable[[Tensor], Pending]) -> Tensor:
        ctx.back = back
        return there(x).wait()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(dy).wait(), None, None
