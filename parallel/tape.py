"""An autograd graph per block (the embedding, or a layer), so that their backward passes can be run one by one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

Stream = Sequence[Tensor]  # what one block hands the next; between segments it is the residual stream alone
Deferred = list[Callable[[], object]]  # weight gradients that have yet to be computed


class Record:
    """One block's forward pass, kept for its backward pass. It holds only what the block itself saved."""

    def __init__(self) -> None:
        self.input_grads: list[Tensor] = []
        self.deferred: Deferred = []

    def forward(self, block: nn.Module, batch: object, stream: Stream) -> Stream:
        anchor = torch.empty(0, requires_grad=True)  # autograd records nothing unless some input asks for a gradient
        outputs = block(batch, *_Entry.apply(anchor, self.input_grads, *stream))
        self.edges = [get_gradient_edge(x) for x in outputs]
        return [x.detach() for x in outputs]

    def backward(self, grads: Stream) -> Stream:
        """From the gradients of the block's outputs to those of its inputs."""
        torch.autograd.backward(self.edges, grads)
        grads = list(self.input_grads)
        self.input_grads.clear()
        return grads


Tape = dict[nn.Module, Record]


class _Entry(torch.autograd.Function):
    """Starts a block's graph and catches the gradients that leave it. Leaf tensors would keep the inputs alive."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, caught: list[Tensor], *stream: Tensor) -> tuple[Tensor, ...]:
        ctx.caught = caught
        return tuple(x.detach() for x in stream)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        ctx.caught += grads
        return (None,) * (2 + len(grads))
