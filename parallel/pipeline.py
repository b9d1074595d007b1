"""The executor: it walks a stage's list of operations (parallel/schedule.py). No pipeline is the one-stage case.

Each block (the embedding, or a layer) gets an autograd graph of its own, and the executor runs their backward
passes one by one. So what happens between blocks stands here in plain sight, not in hooks: fetching weights,
sending gradients off, recomputing.

Cost per micro-batch: the residual stream, B * (L/cp) * d values (over tp with sequence parallelism), crosses each
of the pp*v - 1 boundaries between chunks once forward and once backward.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from parallel.collectives import Group, Pending
from parallel.data import DataParallel
from parallel.schedule import Op, Transfer, program

Stream = Sequence[Tensor]  # what one block hands the next; between segments it is the residual stream alone
Deferred = list[Callable[[], object]]  # weight gradients that have yet to be computed


class MicroBatch(Protocol):
    deferred: Deferred | None  # where blocks leave their weight gradients; None: they compute them at once

    def empty_stream(self) -> Tensor: ...


@dataclass
class Record:
    """What a block's forward pass leaves for its backward pass."""

    outputs: list[GradientEdge] = field(default_factory=list)
    input_grads: list[Tensor] = field(default_factory=list)
    deferred: Deferred = field(default_factory=list)


Tape = dict[nn.Module, Record]


@dataclass
class Kept:
    """What a segment's forward pass leaves: its tape, or the input from which to redo that, or neither."""

    tape: Tape | None = None
    input: Stream | None = None


@dataclass
class Pipeline:
    # This stage's chunks by number, each a list of segments of blocks: block(batch, *stream) -> stream.
    # A segment is the unit of recompute.
    chunks: dict[int, list[list[nn.Module]]]
    head: nn.Module | None  # on the last stage: head(batch, x, scale) -> the loss and, given a scale, x's gradient
    store: DataParallel
    group: Group
    recompute: bool = False
    split_backward: bool = False
    keep_every: int = 1  # recompute keeps the input of every so many segments, and finds the others again

    def __post_init__(self) -> None:
        # Frozen blocks at the very start need no backward pass.
        blocks = chain.from_iterable(self.chunks.get(0, []))
        self.inert = set(takewhile(lambda block: not any(p.requires_grad for p in block.parameters()), blocks))

    def run(self, batches: Sequence[MicroBatch], scale: Tensor | None = None) -> Tensor:
        """Return the micro-batches' summed loss (0 before the last stage), and add up `scale` times its gradient."""
        stage, stages, training = self.group.rank, self.group.size, scale is not None
        kinds = "F" if not training else "FBW" if self.split_backward else "FB"
        loss = torch.zeros((), dtype=torch.float64, device=self.store.grid.device)
        results: dict[Op, Stream] = {}  # of F and B, until they are sent
        inputs: dict[Op, Pending] = {}
        held: dict[tuple[int, int], Any] = {}  # from F for B, and from B for W
        sending = None

        for op in program(stage, stages, len(self.chunks), len(batches), kinds):
            if isinstance(op, Transfer):
                if op.source.chunk % stages == stage:
                    if sending:
                        sending.wait()
                    sending = self.group.send(results.pop(op.source)[0], op.target.chunk % stages)
                else:
                    empty = batches[op.target.microbatch].empty_stream()
                    inputs[op.target] = self.group.receive(empty, op.source.chunk % stages)
                continue
            batch, key, last = batches[op.microbatch], (op.microbatch, op.chunk), op.microbatch == len(batches) - 1
            stream: Stream = [inputs.pop(op).wait()] if op in inputs else []
            if op.kind == "F":
                results[op], held[key] = self._forward(op.chunk, batch, stream, training)
                if self.head and op.chunk == max(self.chunks):
                    share, grad = self._head(self.head, batch, results.pop(op)[0], scale, last)
                    loss += share
                    if grad is not None:
                        inputs[op._replace(kind="B")] = Pending(grad)
            elif op.kind == "B":
                results[op], held[key] = self._backward(op.chunk, batch, stream, held[key], last)
            else:
                self._weight_grads(held.pop(key), last)
        if sending:
            sending.wait()
        return loss

    def _forward(self, chunk: int, batch: MicroBatch, stream: Stream, training: bool) -> tuple[Stream, list[Kept]]:
        kept = [Kept() for _ in self.chunks[chunk]]
        for index, blocks in enumerate(self.chunks[chunk]):
            # The model's last segment is about to go backward, so recomputing it would save nothing.
            final = self.head is not None and blocks is self.chunks[max(self.chunks)][-1]
            if training and (final or not self.recompute):
                kept[index].tape = {}
            elif training and index % self.keep_every == 0:
                kept[index].input = stream
            stream = self._run_blocks(blocks, batch, stream, kept[index].tape)
        return stream, kept

    def _pop_tape(self, chunk: int, batch: MicroBatch, kept: list[Kept]) -> Tape:
        """That of the last segment in `kept`. If it has none, go forward again from the last input that was kept."""
        if kept[-1].tape is None:
            start = max(index for index, segment in enumerate(kept) if segment.input is not None)
            kept[-1].tape, stream = {}, kept[start].input or []
            for blocks, segment in zip(self.chunks[chunk][start:], kept[start:]):
                segment.input = stream
                stream = self._run_blocks(blocks, batch, stream, segment.tape)
        return kept.pop().tape or {}

    def _run_blocks(self, blocks: list[nn.Module], batch: MicroBatch, stream: Stream, tape: Tape | None) -> Stream:
        for block in self.store.visit(blocks):
            if tape is None or block in self.inert:
                with torch.no_grad():
                    stream = block(batch, *stream)
                continue
            record = tape[block] = Record()
            batch.deferred = record.deferred if self.split_backward else None
            stream = block(batch, *_Entry.apply(torch.empty(0, requires_grad=True), record.input_grads, *stream))
            record.outputs = [get_gradient_edge(x) for x in stream]
            stream = [x.detach() for x in stream]
        return stream

    def _head(
        self, head: nn.Module, batch: MicroBatch, x: Tensor, scale: Tensor | None, last: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The head goes forward and backward in one go, so that its logits are never kept."""
        if scale is not None:
            self.store.open_grads(head)
        (result,) = [block(batch, x, scale) for block in self.store.visit([head])]
        if scale is not None:
            self.store.reduce(head, last)
        return result

    def _backward(
        self, chunk: int, batch: MicroBatch, grads: Stream, kept: list[Kept], last: bool
    ) -> tuple[Stream, list]:
        """Return the gradient of the chunk's input, and the weight gradients that were put off."""
        put_off: list[tuple[nn.Module, Deferred]] = []
        for blocks in reversed(self.chunks[chunk]):
            if blocks[-1] in self.inert:
                return [], put_off
            tape = self._pop_tape(chunk, batch, kept)
            for block in self.store.visit([block for block in reversed(blocks) if block not in self.inert]):
                record = tape.pop(block)
                if not self.split_backward:
                    self.store.open_grads(block)
                torch.autograd.backward(record.outputs, grads)
                if self.split_backward:
                    put_off.append((block, record.deferred))
                else:
                    self.store.reduce(block, last)
                grads, record.input_grads[:] = record.input_grads[:], []
        return grads, put_off

    def _weight_grads(self, put_off: list[tuple[nn.Module, Deferred]], last: bool) -> None:
        for block, deferred in put_off:
            self.store.open_grads(block)
            while deferred:
                deferred.pop()()
            self.store.reduce(block, last)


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
